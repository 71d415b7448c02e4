"""Differentiable matrix penalties that make weights orthogonal, disjoint in support or low rank.

A penalty is a module: add ``alpha * Orthogonality(gamma=0)(layer.weight)`` to a loss.

- ``Orthogonality`` and ``AtomicNorm`` make rows orthogonal, and ``DisjointSupport`` disjoint.
- ``Coherence`` separates near-duplicate rows, as in sparse autoencoders and codebooks.
- ``TraceNorm``, ``SpectralKSupportNorm`` and ``SpectralBoxNorm`` lower the rank.
- ``L1Norm`` removes entries, and ``GroupLasso`` whole rows. Penalties add, as in ``P + 0.1 * Q``.
- ``LowRank``, ``KSparse`` and the ``constraints`` reach a chosen rank or other structure.
- ``Regularizer`` applies a penalty to a model's layers, with any optimizer; see ``training``.
- ``optim`` holds proximal and other optimizers, and ``solve`` fits one of the ``losses``.
- ``estimators`` holds multitask models and matrix completion for scikit-learn.
- ``compression`` makes a smaller model, or a LoRA adapter, to ship.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torchortho import constraints, couplings, functional
from torchortho._core.layouts import as_matrix
from torchortho.penalties._atomic import AtomicNorm
from torchortho.penalties._base import Penalty
from torchortho.penalties._box import BoxNorm
from torchortho.penalties._cluster import ClusterNorm
from torchortho.penalties._coherence import Coherence
from torchortho.penalties._disjoint import DisjointSupport
from torchortho.penalties._grouped import Grouped, GroupLasso
from torchortho.penalties._k_sparse import KSparse, LowRank
from torchortho.penalties._k_support import KSupportNorm, L1Norm
from torchortho.penalties._orthogonality import Orthogonality
from torchortho.penalties._sdp import AtomicDualSDP
from torchortho.penalties._spectral import (
    OperatorNorm,
    Spectral,
    SpectralBoxNorm,
    SpectralKSupportNorm,
    TraceNorm,
)
from torchortho.penalties._sum import Sum

__version__ = "0.3.0"

__all__ = [
    "AtomicDualSDP",
    "AtomicNorm",
    "BoxNorm",
    "ClusterNorm",
    "Coherence",
    "DisjointSupport",
    "GroupLasso",
    "Grouped",
    "KSparse",
    "KSupportNorm",
    "L1Norm",
    "LowRank",
    "OperatorNorm",
    "Orthogonality",
    "Penalty",
    "Regularizer",
    "Solution",
    "Spectral",
    "SpectralBoxNorm",
    "SpectralKSupportNorm",
    "Sum",
    "TraceNorm",
    "as_matrix",
    "constraints",
    "couplings",
    "functional",
    "solve",
]

# The upper layers load on first use, so that a program pays only for what it touches.
_LAZY_MODULES = ("compression", "estimators", "losses", "optim", "plot", "solvers", "training")
_LAZY_NAMES = {"Regularizer": "training", "Solution": "solvers", "solve": "solvers"}

if TYPE_CHECKING:
    from torchortho import compression as compression
    from torchortho import estimators as estimators
    from torchortho import losses as losses
    from torchortho import optim as optim
    from torchortho import plot as plot
    from torchortho import solvers as solvers
    from torchortho import training as training
    from torchortho.solvers import Solution, solve
    from torchortho.training import Regularizer
else:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"torchortho.{name}")
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(f"torchortho.{_LAZY_NAMES[name]}"), name)
        raise AttributeError(f"module 'torchortho' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, "__version__"})

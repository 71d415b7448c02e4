"""Differentiable matrix penalties that make weights orthogonal, disjoint in support or low rank."""

import importlib
from typing import TYPE_CHECKING, Any

from torchortho import couplings, functional
from torchortho.penalties._atomic import AtomicNorm
from torchortho.penalties._base import Penalty
from torchortho.penalties._box import BoxNorm
from torchortho.penalties._cluster import ClusterNorm
from torchortho.penalties._disjoint import DisjointSupport
from torchortho.penalties._k_support import KSupportNorm
from torchortho.penalties._orthogonality import Orthogonality
from torchortho.penalties._spectral import (
    Spectral,
    SpectralBoxNorm,
    SpectralKSupportNorm,
    TraceNorm,
)

__version__ = "0.1.0"

__all__ = [
    "AtomicNorm",
    "BoxNorm",
    "ClusterNorm",
    "DisjointSupport",
    "KSupportNorm",
    "Orthogonality",
    "Penalty",
    "Spectral",
    "SpectralBoxNorm",
    "SpectralKSupportNorm",
    "TraceNorm",
    "couplings",
    "functional",
]

# The upper layers load on first use, so that a program pays only for what it touches.
_LAZY_MODULES = ("estimators", "losses", "optim", "plot", "solvers", "training")
_LAZY_NAMES = {
    "AtomicDualSDP": "penalties._sdp",
    "Regularizer": "training",
    "Solution": "solvers",
    "as_matrix": "_layout",
    "solve": "solvers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"torchortho.{name}")
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(f"torchortho.{_LAZY_NAMES[name]}"), name)
        raise AttributeError(f"module 'torchortho' has no attribute {name!r}")
else:

    def __getattr__(name: str) -> Any: ...


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, *_LAZY_NAMES})

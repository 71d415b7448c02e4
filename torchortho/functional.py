"""The penalties as plain functions. Each takes the weights, then its class's arguments.

The arguments are checked on every call, so in a loop with a matrix ``K`` build the class once. A
``K`` on a GPU or under ``torch.compile`` cannot be checked, and an invalid one gives NaN.
"""

from torchortho.penalties._atomic import atomic_norm
from torchortho.penalties._box import box_norm
from torchortho.penalties._cluster import cluster_norm
from torchortho.penalties._coherence import coherence
from torchortho.penalties._disjoint import disjoint_support, project_abs_bound
from torchortho.penalties._grouped import group_lasso, grouped
from torchortho.penalties._k_sparse import k_sparse, low_rank
from torchortho.penalties._k_support import k_support_norm, l1_norm
from torchortho.penalties._orthogonality import orthogonality
from torchortho.penalties._spectral import (
    operator_norm,
    spectral,
    spectral_box_norm,
    spectral_k_support_norm,
    trace_norm,
)

__all__ = [
    "atomic_norm",
    "box_norm",
    "cluster_norm",
    "coherence",
    "disjoint_support",
    "group_lasso",
    "grouped",
    "k_sparse",
    "k_support_norm",
    "l1_norm",
    "low_rank",
    "operator_norm",
    "orthogonality",
    "project_abs_bound",
    "spectral",
    "spectral_box_norm",
    "spectral_k_support_norm",
    "trace_norm",
]

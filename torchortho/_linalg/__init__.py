"""The one place that chooses how singular values, and functions of them, are computed."""

from torch import Tensor

from torchortho._linalg.curvature import Symmetric
from torchortho._linalg.decomposition import (
    Decomposition,
    of_singular_values,
    spectral_direction,
    spectral_shrink,
)
from torchortho._linalg.factors import of_product, root
from torchortho._linalg.methods import exact_method
from torchortho._linalg.polar import stand_in_spectrum

__all__ = [
    "POLAR_METHODS",
    "Decomposition",
    "Symmetric",
    "exact_method",
    "of_product",
    "of_singular_values",
    "root",
    "spectral_direction",
    "spectral_shrink",
    "support_norm_of",
]

#: The approximate methods, which serve the values of the (k, p)-support norms.
POLAR_METHODS = ("polar", "polar-fast")


def support_norm_of(f: Symmetric, W: Tensor, method: str, k: float) -> Tensor:
    """Return f of the singular values, given that f is a function of a (k, p)-support norm."""
    if method in POLAR_METHODS and (k == 1 or 2 * k <= min(W.shape[-2:])):
        return f(stand_in_spectrum(W, k, method == "polar-fast"))
    return of_singular_values(f, W, method)

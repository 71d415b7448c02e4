"""The one place that chooses how singular values, and functions of them, are computed."""

from torch import Tensor

from torchortho._linalg.decomposition import (
    Decomposition,
    singular_values,
    spectral_direction,
    spectral_shrink,
)
from torchortho._linalg.methods import exact_method
from torchortho._linalg.polar import stand_in_spectrum

__all__ = [
    "Decomposition",
    "exact_method",
    "singular_values",
    "spectral_direction",
    "spectral_shrink",
    "spectrum",
]


def spectrum(W: Tensor, method: str, k: float) -> Tensor:
    """Return a vector whose (k, p)-support norms are those of W's singular values."""
    if method == "polar" and (k == 1 or 2 * k <= min(W.shape[-2:])):
        return stand_in_spectrum(W, k)
    return singular_values(W, method)

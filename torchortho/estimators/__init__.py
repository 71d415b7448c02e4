"""Estimators that follow scikit-learn's conventions."""

from torchortho.estimators._imputer import SpectralImputer
from torchortho.estimators._matrix_completion import MatrixCompletion

__all__ = ["MatrixCompletion", "SpectralImputer"]

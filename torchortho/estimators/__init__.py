"""Estimators that follow scikit-learn's conventions."""

from torchortho.estimators._hierarchy import HierarchicalClassifier
from torchortho.estimators._imputer import SpectralImputer
from torchortho.estimators._matrix_completion import MatrixCompletion
from torchortho.estimators._multitask import MultiTaskClassifier, MultiTaskRegressor

__all__ = [
    "HierarchicalClassifier",
    "MatrixCompletion",
    "MultiTaskClassifier",
    "MultiTaskRegressor",
    "SpectralImputer",
]

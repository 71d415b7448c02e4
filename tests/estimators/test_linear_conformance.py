"""scikit-learn's own checks of the estimators that are built on ``solve``."""

import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from torchortho.estimators import HierarchicalClassifier, MultiTaskClassifier, MultiTaskRegressor

KINDS = [MultiTaskRegressor, MultiTaskClassifier, HierarchicalClassifier]


@pytest.mark.slow
@parametrize_with_checks([kind() for kind in KINDS])
def test_scikit_learns_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, the array API check skips itself.
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_column_names_are_checked(kind):
    pytest.importorskip("pandas")
    check_dataframe_column_names_consistency(kind.__name__, kind(alpha=0.1))

"""scikit-learn's habits in ``fit``: sample weights, class weights and groups."""

import numpy as np
import pytest
import sklearn
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, cross_validate

import torchortho
from tests.estimators.test_multitask import RIDGE, long_format, problem
from torchortho.estimators import HierarchicalClassifier, MultiTaskClassifier, MultiTaskRegressor

KINDS = [MultiTaskRegressor, MultiTaskClassifier, HierarchicalClassifier]


def data(kind, layout="complete"):
    if kind is HierarchicalClassifier:
        X, Y = problem(holes=0, noise=2)
        y, settings = Y.argmax(1), {}
    else:
        X, y = problem(kind, noise=2, holes=0.2 * (layout != "complete"))
        settings = {"penalty": torchortho.TraceNorm()}
    if layout == "long":
        frame, y, _, tasks = long_format(X, y)
        X, settings["task_column"] = frame.assign(task=tasks).to_numpy(), 2
    return sparse.csr_array(X) if layout == "sparse" else X, y, settings


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(kind, layout) for kind in KINDS for layout in ("complete", "sparse")]
    + [(kind, "long") for kind in KINDS[:2]],
)
def test_a_weight_is_a_number_of_copies_and_the_gap_still_holds(kind, layout, device):
    X, y, settings = data(kind, layout)
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    rows = np.arange(len(y)).repeat(counts)
    settings.update(alpha=0.05, device=device)
    repeated, weighted = kind(**settings).fit(X[rows], y[rows]), kind(**settings).fit(X, y, counts)
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, atol=1e-6)
    np.testing.assert_allclose(weighted.intercept_, repeated.intercept_, atol=1e-6)
    best = kind(**settings, tol=weighted.tol / 100).fit(X[rows], y[rows]).objective_
    tiny = kind(**settings).fit(X, y, 1e-9 * counts)
    assert tiny.objective_ - best <= tiny.gap_ <= 1.001 * tiny.tol * tiny.objective_


@pytest.mark.parametrize("kind", KINDS)
def test_weights_count_in_validation_too(kind):
    X, y, _ = data(kind)
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    rows, splits = np.arange(len(y)).repeat(counts), [next(KFold(2).split(X))]
    copies = [[np.flatnonzero(np.isin(rows, part)) for part in splits[0]]]
    weighted, repeated = kind(cv=splits).fit(X, y, counts), kind(cv=copies).fit(X[rows], y[rows])
    np.testing.assert_allclose(weighted.validation_errors_, repeated.validation_errors_, 1e-6)


@pytest.mark.parametrize("setting", ["balanced", {0: 3, 1: 0.5}])
def test_class_weights_are_those_of_logistic_regression_for_each_task(setting):
    X, Y = problem(MultiTaskClassifier, noise=3, holes=0)
    frame, y, _, _ = long_format(X, Y)
    options = {"class_weight": setting, "tol": 1e-12}
    wide = MultiTaskClassifier(RIDGE, 0.05, **options).fit(X, Y)
    long = MultiTaskClassifier(RIDGE, 0.05 / 4, task_column="task", **options).fit(frame, y)
    total = len(X) if setting == "balanced" else np.where(Y, 0.5, 3).mean(1).sum()
    for t, place in enumerate([3, 1, 2, 0]):
        alone = LogisticRegression(C=1 / (0.05 * total), **options).fit(X, Y[:, t])
        np.testing.assert_allclose(
            [wide.coef_[t], long.coef_[place]], [alone.coef_[0]] * 2, 0, 1e-4
        )


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_weights_of_many_classes_multiply_those_of_their_rows(kind):
    X, y, _ = data(HierarchicalClassifier)
    weights = np.linspace(1, 2, len(y))
    by_class = kind(alpha=0.1, class_weight={2: 5}).fit(X, y, weights)
    by_row = kind(alpha=0.1).fit(X, y, weights * np.where(y == 2, 5, 1))
    np.testing.assert_allclose(by_class.coef_, by_row.coef_)


def test_groups_stay_together_by_argument_and_by_routing():
    X, Y, _ = data(MultiTaskRegressor)
    groups = np.array(list("abcdefgh")).repeat(5)
    listed = MultiTaskRegressor(cv=list(GroupKFold(2).split(X, groups=groups))).fit(X, Y)
    given = MultiTaskRegressor(cv=GroupKFold(2)).fit(X, Y, groups=groups)
    np.testing.assert_array_equal(given.validation_errors_, listed.validation_errors_)
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"cv": GroupKFold(2), "return_estimator": True, "return_indices": True}
        outer = cross_validate(given, X, Y, params={"groups": groups}, **options)
    rows = outer["indices"]["train"][0]
    assert outer["estimator"][0].alpha_ == given.fit(X[rows], Y[rows], groups=groups[rows]).alpha_


def test_a_number_of_folds_respects_groups():
    X, Y = (part.repeat(5, 0) for part in np.random.default_rng(0).normal(size=(2, 8, 10)))
    leaky, grouped = (MultiTaskRegressor(cv=2).fit(X, Y, groups=g) for g in (None, X[:, 0]))
    assert leaky.validation_errors_.min() < 0.3 < 0.8 < grouped.validation_errors_.min()


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"sample_weight": np.ones(3)}, "X has 40 rows"),
        ({}, {"sample_weight": np.arange(40) - 1}, "holds -1"),
        ({}, {"sample_weight": np.full(40, np.nan)}, "holds nan"),
        ({}, {"sample_weight": np.zeros(40)}, "zero in every row"),
        ({}, {"groups": [1, 2]}, "groups has 2 entries"),
        ({}, {"groups": np.ones(40)}, "only one group"),
        ({"class_weight": "even"}, {}, "balanced"),
        ({"class_weight": {"1": 2}}, {}, "names '1'"),
        ({"class_weight": {1: -2}}, {}, "at least 0"),
    ],
)
def test_bad_weights_and_groups_are_named(kind, settings, arguments, message):
    X, y, _ = data(HierarchicalClassifier)
    with pytest.raises(ValueError, match=message):
        kind(**settings).fit(X, y, **arguments)


def test_targets_in_very_different_units_are_named():
    X, Y = problem()
    with pytest.warns(UserWarning, match="task 2 have .* times the scale"):
        MultiTaskRegressor(alpha=0.1).fit(X, Y * [1, 1, 1000, 1])
    MultiTaskRegressor(alpha=0.1).fit(X, Y * [1, 1, 0, 1] + 0.3)

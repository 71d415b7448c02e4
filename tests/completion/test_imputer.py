import numpy as np
import pytest
import scipy.sparse
from sklearn.impute import SimpleImputer
from sklearn.utils.estimator_checks import check_estimator

from torchortho import TraceNorm
from torchortho.estimators import MatrixCompletion, SpectralImputer


def table(rows=120):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((rows, 2)) @ rng.standard_normal((2, 10))
    truth += 0.05 * rng.standard_normal(truth.shape)
    return np.where(rng.random(truth.shape) < 0.2, np.nan, truth), truth


def test_fills_seen_and_unseen_rows_at_any_scale(device):
    X, truth = table()
    scales = np.logspace(-200, 200, 10)
    scaled = (X + 50) * scales
    scaled.flags.writeable = False
    filled = SpectralImputer(device=device).fit(scaled[:80]).transform(scaled)
    gaps = np.isnan(X)
    np.testing.assert_array_equal(filled[~gaps], scaled[~gaps])
    errors = np.where(gaps, filled / scales - 50 - truth, np.nan) / truth.std(axis=0)
    assert np.nanstd(errors[:80]) < 0.25 and np.nanstd(errors[80:]) < 0.25


def test_the_default_search_limits_the_rank_of_a_noisy_table():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 60))
    gaps = rng.random(signal.shape) < 0.5
    X = np.where(gaps, np.nan, signal + rng.normal(size=signal.shape))
    default, free = SpectralImputer().fit(X), SpectralImputer(max_rank=None).fit(X)
    errors = [(imputer.transform(X) - signal)[gaps].std() for imputer in (default, free)]
    assert 3 <= default.rank_ <= 4 < free.rank_ and errors[0] < 0.9 * errors[1]


def test_agrees_with_completion_of_the_standardised_table():
    X, _ = table(30)
    Z, gaps = (X - np.nanmean(X, 0)) / np.nanstd(X, 0), np.isnan(X)
    model = MatrixCompletion(TraceNorm(), 1.0, biases=False, clip=False, tol=1e-8)
    expected = model.fit(np.argwhere(~gaps), Z[~gaps]).predict(np.argwhere(gaps))
    filled = SpectralImputer(TraceNorm(), 1.0, tol=1e-8).fit_transform(X)
    np.testing.assert_allclose(
        ((filled - np.nanmean(X, 0)) / np.nanstd(X, 0))[gaps], expected, atol=1e-4
    )


def test_empty_rows_and_empty_or_constant_columns():
    X, _ = table(30)
    X[:, 0], X[:, 1], X[4] = np.nan, 0.1, np.nan
    filled = SpectralImputer(alpha=0.1).fit_transform(X)
    np.testing.assert_array_equal(filled[:, :2], [[0, 0.1]] * 30)
    np.testing.assert_allclose(filled[4, 1:], np.nanmean(X[:, 1:], axis=0))
    np.testing.assert_array_equal(
        SpectralImputer().fit_transform([[3, 1], [np.nan, 1]]), [[3, 1]] * 2
    )
    with pytest.raises(ValueError, match="only NaN"):
        SpectralImputer().fit([[np.nan]])
    with pytest.raises(ValueError, match="infinity"):
        SpectralImputer().fit([[1, np.inf]])


def test_a_refused_table_leaves_the_fitted_imputer_as_it_was():
    X, _ = table(30)
    imputer = SpectralImputer(alpha=0.1)
    before = imputer.fit_transform(X)
    with pytest.raises(ValueError, match="only NaN"):
        imputer.fit(np.full((3, 3), np.nan))
    with pytest.raises(TypeError, match="use MatrixCompletion"):
        imputer.fit(scipy.sparse.eye_array(3))
    np.testing.assert_array_equal(imputer.transform(X), before)


def test_pandas_output():
    pd = pytest.importorskip("pandas")
    X = pd.DataFrame(table(20)[0], index=range(100, 120), columns=list("abcdefghij"))
    before = X.copy()
    filled = SpectralImputer(alpha=0.1).set_output(transform="pandas").fit_transform(X)
    assert not filled.isna().any(axis=None)
    pd.testing.assert_frame_equal(filled.where(X.notna()), before)
    pd.testing.assert_frame_equal(X, before)


@pytest.mark.slow
def test_check_estimator():
    results = check_estimator(SpectralImputer(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_masked_cells_are_filled_whatever_lies_beneath_them():
    X, _ = table(30)
    masked = np.ma.masked_equal(np.nan_to_num(X, nan=-999), -999)
    imputer = SpectralImputer(alpha=0.1)
    np.testing.assert_array_equal(imputer.fit_transform(masked), imputer.fit_transform(X))
    assert masked.mask.any() and masked.data.min() == -999


@pytest.mark.parametrize("width", [2, 4, pytest.param(12, marks=pytest.mark.slow)])
def test_copies_of_one_signal_fill_each_others_gaps(width):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(90, 1)) + 0.05 * rng.normal(size=(90, width))
    gaps = np.eye(3 * width, dtype=bool)[rng.integers(3 * width, size=90), :width]
    filled = SpectralImputer().fit_transform(np.where(gaps, np.nan, truth))
    assert (filled - truth)[gaps].std() < (0.25 if width == 2 else 0.1)


@pytest.mark.parametrize("values", [(0.3, 0.1 + 0.2), (0.3, np.float32(0.3)), (0, 0.1 + 0.2 - 0.3)])
def test_a_column_that_is_constant_up_to_rounding_sways_no_new_row(values):
    X, truth = table(60)
    imputer = SpectralImputer(alpha=0.01).fit(np.column_stack([X, np.resize(values, 60)]))
    filled = imputer.transform(np.column_stack([X, np.full(60, 0.31)]))
    assert (filled[:, :10] - truth)[np.isnan(X)].std() < 0.3


def test_converged_means_that_the_gap_is_within_tol():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(20, 1)) @ rng.normal(size=(1, 6))
    X = np.where(rng.random(truth.shape) < 0.1, np.nan, truth)
    model, exact = (SpectralImputer(TraceNorm(), 1e-3, tol=tol).fit(X) for tol in (1e-3, 1e-6))
    assert model.converged_
    assert model.objective_ - exact.objective_ <= model.gap_ <= 1e-3 * model.objective_


def test_indicators_and_limits_follow_scikit_learn():
    X, _ = table(30)
    X[:, 2] = 5.0
    low = np.linspace(-0.5, 0, 10)
    imputer = SpectralImputer(alpha=0.1, add_indicator=True, min_value=low, max_value=0.5).fit(X)
    simple, free = SimpleImputer(add_indicator=True).fit(X), SpectralImputer(alpha=0.1).fit(X)
    X[0, 2] = np.nan
    filled = imputer.transform(X)
    np.testing.assert_array_equal(filled[:, 10:], simple.transform(X)[:, 10:])
    np.testing.assert_array_equal(imputer.get_feature_names_out(), simple.get_feature_names_out())
    expected = np.where(np.isnan(X), free.transform(X).clip(low, 0.5), X)
    np.testing.assert_array_equal(filled[:, :10], expected)
    for limits in {"min_value": [0, 1]}, {"min_value": 1, "max_value": 0}, {"max_value": np.nan}:
        with pytest.raises(ValueError, match="_value"):
            SpectralImputer(**limits).fit(X)

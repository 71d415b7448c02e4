import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, log_loss, make_scorer, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchortho
from torchortho.estimators import MultiTaskClassifier, MultiTaskRegressor

pd = pytest.importorskip("pandas")

RIDGE = torchortho.SpectralKSupportNorm(100, squared=True)  # ½‖W‖², as k is above the rank.
BOTH = pytest.mark.parametrize("kind", [MultiTaskRegressor, MultiTaskClassifier])
NAMES = np.array(["d", "b", "c", "a"])


def problem(kind=MultiTaskRegressor, n=40, d=5, T=4, noise=0.5, holes=0.2):
    """Return tasks of rank one with intercepts, and a share of their targets missing."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    Y = X @ np.outer(rng.standard_normal(d), rng.uniform(1, 2, T)) + rng.standard_normal(T)
    Y += noise * rng.standard_normal((n, T))
    Y = Y if kind is MultiTaskRegressor else (Y > 0).astype(float)
    return X, np.where(rng.random((n, T)) < holes, np.nan, Y)


def long_format(X, Y):
    rows, tasks = np.nonzero(~np.isnan(Y))
    frame = pd.DataFrame(X[rows], columns=[f"x{j}" for j in range(X.shape[1])])
    frame.insert(2, "task", NAMES[tasks])
    return frame, Y[rows, tasks], rows, tasks


@pytest.mark.parametrize("intercept", [True, False])
@BOTH
def test_a_ridge_penalty_gives_scikit_learns_model_for_each_task(kind, intercept, device):
    X, Y = problem(kind)
    model = kind(RIDGE, 0.05, fit_intercept=intercept, tol=1e-12, device=device).fit(X, Y)
    for t, y in enumerate(Y.T):
        alone = (
            Ridge(0.05 * len(X), fit_intercept=intercept)
            if kind is MultiTaskRegressor
            else LogisticRegression(C=1 / (0.05 * len(X)), fit_intercept=intercept, tol=1e-10)
        ).fit(X[~np.isnan(y)], y[~np.isnan(y)])
        np.testing.assert_allclose(model.coef_[t], alone.coef_.ravel(), atol=1e-5)
        np.testing.assert_allclose(model.intercept_[t], alone.intercept_, atol=1e-5)


def test_the_gap_bounds_the_excess_over_cvxpy():
    cp = pytest.importorskip("cvxpy")
    X, Y = problem()
    W, b = cp.Variable((4, 5)), cp.Variable((1, 4))
    residual = cp.multiply(~np.isnan(Y), X @ W.T + np.ones((40, 1)) @ b - np.nan_to_num(Y))
    objective = cp.sum_squares(residual) / 80 + 0.3 * cp.normNuc(W)
    optimum = cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL")
    model = MultiTaskRegressor(torchortho.TraceNorm(), 0.3).fit(X, Y)
    W.value, b.value = model.coef_, model.intercept_[None]
    assert model.objective_ == pytest.approx(objective.value, rel=1e-10)
    assert model.objective_ - optimum <= model.gap_ <= 1.01e-6 * model.objective_
    assert np.linalg.matrix_rank(model.coef_) == 1


@BOTH
def test_long_format_with_string_ids_matches_columns(kind, device):
    X, Y = problem(kind)
    frame, y, rows, tasks = long_format(X, Y)
    wide = kind(alpha=0.05, tol=1e-12).fit(X, Y)
    long = kind(alpha=0.05 * len(X) / len(y), task_column="task", tol=1e-12, device=device)
    long.fit(frame, y)
    assert long.tasks_.tolist() == ["a", "b", "c", "d"]
    assert long.n_features_in_ == 6 and list(long.feature_names_in_) == list(frame)
    np.testing.assert_allclose(long.coef_, wide.coef_[NAMES.argsort()], atol=1e-5)
    np.testing.assert_allclose(long.predict(frame), wide.predict(X)[rows, tasks], atol=1e-4)


def coded(frame):
    return frame.assign(task=frame["task"].map({"a": 0, "b": 7, "c": 8, "d": 30}))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype({"task": "category"}),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.set_axis(frame.index[::-1]),
        lambda frame: frame.assign(task=pd.to_datetime(coded(frame)["task"], unit="D")),
        lambda frame: frame.to_numpy(),
        lambda frame: frame.to_numpy().astype(str),
        lambda frame: frame.to_numpy().tolist(),
        lambda frame: coded(frame).to_numpy(),
        lambda frame: sparse.coo_array(coded(frame).to_numpy()),
        lambda frame: sparse.csc_matrix(coded(frame).to_numpy()),
        lambda frame: torch.tensor(coded(frame).to_numpy(), requires_grad=True),
    ],
)
def test_every_container_of_long_data_gives_the_same_predictions(convert):
    frame, y, _, _ = long_format(*problem())
    model = MultiTaskRegressor(alpha=0.01, task_column=-4, tol=1e-12)
    expected = clone(model).fit(frame, y).predict(frame)
    X = convert(frame)
    np.testing.assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-4)


def test_integers_and_every_mark_of_a_missing_target():
    X, Y = problem()
    X, Y = (50 + 10 * X).astype(np.uint8), Y.round()
    model = MultiTaskRegressor(alpha=1.0)
    expected = clone(model).fit(X.astype(float), Y).coef_
    for y in [
        pd.DataFrame(Y).astype("Int64"),
        np.ma.array(np.nan_to_num(Y).astype(int), mask=np.isnan(Y)),
        np.where(np.isnan(Y), None, Y).tolist(),
    ]:
        np.testing.assert_allclose(model.fit(X, y).coef_, expected, atol=1e-10)


@BOTH
def test_auto_reports_the_true_validation_errors_and_refits_on_everything(kind, device):
    X, Y = problem(kind, noise=2.0)
    cv = KFold(2)
    model = kind(cv=cv, device=device).fit(X, Y)
    best = model.validation_errors_.argmin()
    assert model.alpha_ == model.alphas_[best] and 0 < best < len(model.alphas_) - 1
    errors = np.empty_like(Y)
    for train, held in cv.split(X):
        part = kind(alpha=model.alpha_).fit(X[train], Y[train])
        if kind is MultiTaskRegressor:
            errors[held] = (part.predict(X[held]) - Y[held]) ** 2
        else:
            errors[held] = -np.log(np.abs(1 - Y[held] - part.predict_proba(X[held])))
    assert model.validation_errors_[best] == pytest.approx(np.nanmean(errors), rel=1e-2)
    fixed = kind(alpha=model.alpha_, device=device).fit(X, Y)
    np.testing.assert_allclose(model.coef_, fixed.coef_, atol=1e-9)
    assert fixed.alphas_.size == 0


def test_a_constraint_needs_no_search():
    X, Y = problem(holes=0)
    model = MultiTaskRegressor(torchortho.constraints.Rank(1)).fit(X, Y)
    assert np.linalg.matrix_rank(model.coef_) == 1 and model.score(X, Y) > 0.9
    assert model.alphas_.size == 0
    with pytest.raises(ValueError, match="no alpha changes"):
        torchortho.solvers.path(torchortho.losses.LeastSquares(X, Y), model.penalty)


def test_auto_follows_the_scale_of_the_data():
    X, Y = problem(holes=0)
    model = MultiTaskRegressor(cv=2).fit(X, Y)
    scaled = MultiTaskRegressor(cv=2).fit(1e3 * X, 1e-4 * Y + 5)
    assert scaled.alpha_ == pytest.approx(1e6 * model.alpha_)
    np.testing.assert_allclose(1e7 * scaled.coef_, model.coef_, atol=1e-2)


def test_auto_goes_past_the_grid_on_data_without_noise():
    X, Y = problem(noise=0, holes=0)
    assert np.abs(MultiTaskRegressor(cv=None).fit(X, Y).predict(X) - Y).max() < 1e-4


@BOTH
def test_auto_takes_rows_sorted_by_task_and_a_task_with_one_row(kind):
    frame, y, _, _ = long_format(*problem(kind))
    frame.loc[0, "task"] = "alone"
    order = np.argsort(frame["task"].to_numpy(), kind="stable")
    model = kind(task_column="task", cv=2).fit(frame.iloc[order], y[order])
    assert model.coef_.shape == (5, 5) and model.score(frame, y) > 0.85


def test_a_task_without_targets_is_centred_on_the_others():
    X, Y = problem()
    X, Y = X + 3, Y + 100
    Y[:, 1] = np.nan
    model = MultiTaskRegressor(torchortho.ClusterNorm(0.1, 1, 1, squared=True), 0.1).fit(X, Y)
    assert model.predict(X)[:, 1].mean() == pytest.approx(np.nanmean(Y))
    np.testing.assert_allclose(model.coef_[1], model.coef_.mean(0), atol=1e-2)


def test_scores_skip_missing_targets():
    X, Y = problem()
    weights = np.linspace(1, 2, len(X))
    model = MultiTaskRegressor(alpha=0.1).fit(X, Y)
    P, seen = model.predict(X), ~np.isnan(Y)
    each = [r2_score(Y[s, t], P[s, t], sample_weight=weights[s]) for t, s in enumerate(seen.T)]
    assert model.score(X, Y, weights) == pytest.approx(np.mean(each))
    Y[1:, 0] = np.nan
    assert model.score(X, Y, weights) == pytest.approx(np.mean(each[1:]))

    X, Y = problem(MultiTaskClassifier, noise=3)
    model = MultiTaskClassifier(alpha=0.1).fit(X, Y)
    assert model.score(X, Y) == pytest.approx((model.predict(X) == Y).sum() / seen.sum())
    with pytest.raises(ValueError, match="nothing to score"):
        model.score(X, Y * np.nan)


def test_each_column_keeps_its_own_labels_and_name():
    X, Y = problem(MultiTaskClassifier, T=2)
    frame = pd.DataFrame(
        {"pet": pd.Series(Y[:, 0]).map({0: "cat", 1: "dog"}), "sign": 2 * Y[:, 1] - 1}
    )
    named, plain = (MultiTaskClassifier(alpha=0.1).fit(X, y) for y in (frame, Y))
    assert named.tasks_.tolist() == ["pet", "sign"]
    assert named.task_classes_.tolist() == [["cat", "dog"], [-1, 1]]
    np.testing.assert_array_equal(
        named.predict(X) == np.array(["dog", 1], object), plain.predict(X)
    )
    assert named.score(X, frame) == plain.score(X, Y)
    with pytest.raises(ValueError, match="same order"):
        named.score(X, frame[["sign", "pet"]])


def test_a_task_with_one_class_predicts_it():
    X, Y = problem(MultiTaskClassifier, holes=0)
    Y[:, 0], Y[:, 1] = 0, 1
    assert (MultiTaskClassifier(alpha=0.1).fit(X, Y).predict(X)[:, :2] == [0, 1]).all()


@pytest.mark.parametrize("T", [2, 4])
def test_scikit_learn_reads_the_probabilities_of_many_tasks(T):
    X, Y = problem(MultiTaskClassifier, T=T, noise=3, holes=0)
    model = MultiTaskClassifier(alpha=0.1).fit(X, Y)
    P = model.predict_proba(X)
    for scorer in "roc_auc", "roc_auc_ovr":
        assert get_scorer(scorer)(model, X, Y) == pytest.approx(roc_auc_score(Y, P))
    own = make_scorer(lambda y, p: log_loss(y.ravel(), p.ravel()), response_method="predict_proba")
    assert own(model, X, Y) == pytest.approx(-np.log(np.abs(1 - Y - P)).mean())
    held = cross_val_predict(model, X, Y, cv=2, method="predict_proba")
    np.testing.assert_allclose(held[:20], model.fit(X[20:], Y[20:]).predict_proba(X[:20]))


def test_many_classes_are_each_fitted_against_the_rest():
    X, Y = problem(holes=0, noise=3)
    y = NAMES[Y.argmax(1)]
    model = MultiTaskClassifier(RIDGE, 1 / len(X), tol=1e-12).fit(X, y)
    expected = OneVsRestClassifier(LogisticRegression(tol=1e-10)).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    assert model.tasks_.tolist() == expected.classes_.tolist()


@pytest.mark.parametrize("penalty", [None, torchortho.SpectralKSupportNorm(3, squared=True)])
def test_grid_search_over_k_leaves_the_users_penalty_alone(penalty):
    X, Y = problem()
    model = MultiTaskRegressor(penalty, 0.5)
    grid = {"multitaskregressor__penalty__k": [1, 4]}
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=2, error_score="raise")
    search.fit(X, Y)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert repr(search.best_estimator_[-1].penalty_) == "SpectralKSupportNorm(k=1, squared=True)"
    assert model.penalty is penalty
    assert model.set_params(penalty__k=4).get_params()["penalty__k"] == 4
    assert penalty is None or penalty.k == 3


def test_a_pipeline_passes_string_ids_through():
    frame, y, _, _ = long_format(*problem())
    scale = ColumnTransformer(
        [("scale", StandardScaler(), ["x0", "x1"])],
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    pipeline = make_pipeline(scale, MultiTaskRegressor(alpha=1e-3, task_column="task"))
    assert pipeline.set_output(transform="pandas").fit(frame, y).score(frame, y) > 0.9


@BOTH
def test_fit_changes_neither_the_data_nor_the_global_seeds_and_pickles_small(kind):
    frame, y, _, _ = long_format(*problem(kind, n=200))
    before, labels, penalty = frame.copy(), y.copy(), torchortho.Orthogonality(gamma="convex")
    seeds = torch.get_rng_state(), np.random.get_state()[1].copy()
    model = kind(penalty, task_column="task", cv=2, tol=1e-2).fit(frame, y)
    assert frame.equals(before) and (y == labels).all() and model.penalty_ is not penalty
    assert seeds[0].equal(torch.get_rng_state()) and (seeds[1] == np.random.get_state()[1]).all()
    saved = pickle.dumps(model)
    assert len(saved) < 5000
    np.testing.assert_array_equal(pickle.loads(saved).predict(frame), model.predict(frame))


@pytest.mark.slow
def test_a_users_penalty_needs_only_forward():
    class Squares(torchortho.Penalty):
        def forward(self, W):
            return W.square().sum() / 2

    X, Y = problem()
    own, built_in = (MultiTaskRegressor(p, 0.1, tol=1e-10).fit(X, Y) for p in (Squares(), RIDGE))
    np.testing.assert_allclose(own.coef_, built_in.coef_, atol=1e-4)


def test_stopping_early_gives_scikit_learns_warning():
    X, Y = problem(MultiTaskClassifier)
    with pytest.warns(ConvergenceWarning, match="stopped after 2 iterations"):
        assert not MultiTaskClassifier(alpha=1e-3, max_iter=2).fit(X, Y).converged_


def with_entry(array, value):
    array = array.copy()
    array[3, 0] = value
    return array


@BOTH
@pytest.mark.parametrize(
    "settings, change, error, message",
    [
        ({}, lambda X, Y: (with_entry(X, np.nan), Y), ValueError, "X contains NaN"),
        ({}, lambda X, Y: (X, with_entry(Y, np.inf)), ValueError, "inf"),
        ({}, lambda X, Y: (X, Y[1:]), ValueError, "X has 40 rows and y has 39"),
        ({}, lambda X, Y: (X, Y * np.nan), ValueError, "Every target"),
        ({}, lambda X, Y: (X, sparse.csr_array(Y)), TypeError, "y is sparse"),
        ({"task_column": 0}, None, ValueError, "one target per row"),
        ({"task_column": 5}, None, ValueError, "X has 5 columns"),
        ({"task_column": "task"}, None, ValueError, "no column names"),
        ({"task_column": "task"}, lambda X, Y: (pd.DataFrame(X), Y), ValueError, "columns are 0"),
        ({"task_column": 0}, lambda X, Y: (with_entry(X, np.nan), Y), ValueError, "in row 3"),
        ({"task_column": 0}, lambda X, Y: ([["a", 0], [1, 1]], [0, 1]), TypeError, "int and str"),
        ({"task_column": 0}, lambda X, Y: (X, Y[:, 0]), ValueError, "has 1 sample"),
        ({}, lambda X, Y: long_format(X, Y)[:2], ValueError, "name it as task_column"),
        ({"alpha": -1}, None, ValueError, "at least 0"),
        ({"alpha": "best"}, None, ValueError, '"auto"'),
        ({"cv": 1}, None, ValueError, "cv must be at least 2"),
        ({"penalty": "l2"}, None, TypeError, "Penalty"),
        ({"penalty": torchortho.Orthogonality(np.eye(3))}, None, ValueError, "3 × 3"),
        ({"device": "nowhere"}, None, ValueError, "device"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_unfitted(kind, settings, change, error, message):
    X, Y = problem(kind)
    model = kind(**settings)
    with pytest.raises(error, match=message):
        model.fit(*(change(X, Y) if change else (X, Y)))
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_labels_that_are_not_binary_are_named():
    X, Y = problem(MultiTaskClassifier)
    with pytest.raises(ValueError, match="column 0 of y has the labels"):
        MultiTaskClassifier().fit(X, with_entry(Y, 2))
    with pytest.raises(ValueError, match="continuous"):
        MultiTaskClassifier().fit(X, with_entry(Y, 0.5))


def test_an_unknown_task_is_named_even_if_only_its_type_differs():
    model = MultiTaskRegressor(alpha=0.1, task_column=0).fit([[1, 0], [1, 1], [2, 1]], [0, 1, 2])
    assert model.predict([[2.0, 5.0]]) == pytest.approx([2])
    for task in (3, "1"):
        with pytest.raises(ValueError, match=f"unknown task {task!r}; fit saw the tasks 1, 2"):
            model.predict([[task, 0]])


def test_a_sparse_tensor_is_read_as_its_dense_values(device):
    X = torch.randn(30, 4, dtype=torch.float64).relu().to(device)
    X[:, 0] = torch.arange(30) % 3
    model = MultiTaskRegressor(alpha=0.1, task_column=0, device=device)
    expected = model.fit(X, X[:, 1]).predict(X)
    np.testing.assert_allclose(model.fit(X.to_sparse(), X[:, 1]).predict(X.to_sparse()), expected)

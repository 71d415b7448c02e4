import numpy as np
import pytest

from tests.completion.reference import cells, problem
from torchortho import SpectralBoxNorm, SpectralKSupportNorm, TraceNorm
from torchortho.estimators import MatrixCompletion

PAIRS, Y, TRUTH = problem((50, 40), 0.5, noise=0.5)
HELD = np.random.default_rng(1).random(len(Y)) < 0.25
TRAIN, VALIDATION = (PAIRS[~HELD], Y[~HELD]), {"X_val": PAIRS[HELD], "y_val": Y[HELD]}
GRID = cells(TRUTH.shape)


def error(model):
    return np.sqrt(np.square(model.predict(GRID) - TRUTH.ravel()).mean())


@pytest.mark.parametrize("penalty", [None, TraceNorm(), SpectralBoxNorm(1e-3, 1, 2)], ids=str)
def test_auto_is_near_the_best_alpha_and_refits_on_everything(penalty, device):
    model = MatrixCompletion(penalty, tol=1e-4, device=device).fit(PAIRS, Y)
    chosen = {"bias_alpha": model.bias_alpha_, "max_rank": model.max_rank_}
    others = [
        MatrixCompletion(model.penalty_, model.alpha_ * ratio, **chosen, tol=tol)
        for ratio, tol in ((1, 1e-4), (0.3, 1e-2), (3, 1e-2))
    ]
    errors = [error(other.fit(PAIRS, Y)) for other in others]
    assert others[0].objective_ == pytest.approx(model.objective_, rel=2e-4)
    assert error(model) < min(0.4, 1.05 * min(errors))
    assert len(model.path_) >= 3 and others[0].path_ == []


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("metric", ["rmse", "mae"])
def test_given_validation_set_scores_but_never_trains(metric, biases):
    model = MatrixCompletion(metric=metric, biases=biases, threshold="auto")
    model.fit(*TRAIN, **VALIDATION)
    residual = model.predict(PAIRS[HELD]) - Y[HELD]
    actual = np.abs(residual).mean() if metric == "mae" else np.sqrt(np.square(residual).mean())
    assert actual == pytest.approx(min(trial["error"] for trial in model.path_), rel=0.01)
    unseen = {(row, c) for row, found in enumerate(model.recommend(n=40)) for c in found}
    assert unseen >= set(map(tuple, PAIRS[HELD]))
    assert model.rank_ <= 5


def test_a_list_of_penalties_is_chosen_from():
    frobenius, box = (
        SpectralKSupportNorm(40, squared=True),
        SpectralBoxNorm(0.5, 1, 2, squared=True),
    )
    penalties = [frobenius, SpectralKSupportNorm(2, 3, squared=True), box]
    for alpha in ("auto", 0.03):
        model = MatrixCompletion(penalties, alpha).fit(*TRAIN, **VALIDATION)
        assert (model.penalty_.k, model.penalty_.p) == (2, 3)
        assert model.penalty_ is not penalties[1]
        assert {trial["candidate"] for trial in model.path_} == {0, 1, 2}


def test_threshold_drops_small_singular_values():
    whole = MatrixCompletion(alpha=0.01, bias_alpha=0.1).fit(PAIRS, Y)
    level = whole.singular_values_[1:3].mean()
    cut = MatrixCompletion(alpha=0.01, bias_alpha=0.1, threshold=level).fit(PAIRS, Y)
    assert whole.rank_ > cut.rank_ == 2
    np.testing.assert_allclose(cut.row_factors_, whole.row_factors_[:, :2])
    assert error(cut) < error(whole)


def test_bias_ridge_estimates_the_ratio_of_variances():
    rng = np.random.default_rng(0)
    pairs = np.argwhere(rng.random((300, 300)) < 0.1)
    b, c = rng.standard_normal((2, 300)) / 2
    y = b[pairs[:, 0]] + c[pairs[:, 1]] + rng.standard_normal(len(pairs))
    assert MatrixCompletion(TraceNorm(), 1e3).fit(pairs, y).bias_alpha_ == pytest.approx(4, rel=0.2)


def test_the_search_crosses_the_plateau_that_clipping_makes():
    clipped, free = (
        MatrixCompletion(biases=False, clip=c).fit(PAIRS, Y + 30) for c in (True, False)
    )
    assert clipped.path_[0]["error"] == pytest.approx(clipped.path_[1]["error"])
    assert clipped.alpha_ < 10 * free.alpha_ < 0.1


@pytest.mark.parametrize("max_rank", ["auto", None])
def test_values_far_from_zero_need_no_biases(max_rank):
    model = MatrixCompletion(biases=False, max_rank=max_rank).fit(PAIRS, Y + 3000)
    assert np.sqrt(np.square(model.predict(GRID) - 3000 - TRUTH.ravel()).mean()) < TRUTH.std() / 3


@pytest.mark.parametrize("rank", [3, 11])
def test_the_default_search_finds_the_true_rank(rank, device):
    pairs, y, truth = problem((150, 120), 0.5, rank=rank, noise=1.0)
    errors = {}
    for limit in (rank, None, "auto"):
        model = MatrixCompletion(max_rank=limit, device=device).fit(pairs, y)
        errors[limit] = (model.predict(cells(truth.shape)) - truth.ravel()).std()
        if limit != "auto":
            assert {trial["max_rank"] for trial in model.path_} == {limit}
    assert model.rank_ == model.max_rank_ == rank and model.converged_
    assert errors["auto"] < min(1.02 * errors[rank], 0.95 * errors[None])


def test_a_given_alpha_sets_no_limit_on_the_rank():
    auto, free = (MatrixCompletion(alpha=0.01, max_rank=r).fit(PAIRS, Y) for r in ("auto", None))
    assert auto.rank_ > 8 and auto.gap_ <= auto.tol * auto.objective_
    np.testing.assert_array_equal(auto.predict(GRID), free.predict(GRID))


def test_the_chosen_settings_repeat_a_fit_that_has_a_threshold():
    model = MatrixCompletion(threshold=1.0, tol=1e-4).fit(PAIRS, Y)
    names = ["penalty", "alpha", "bias_alpha", "max_rank", "threshold"]
    again = MatrixCompletion(tol=1e-4, **{name: getattr(model, name + "_") for name in names})
    np.testing.assert_allclose(again.fit(PAIRS, Y).predict(GRID), model.predict(GRID), atol=0.05)


def test_the_search_of_sparse_ratings_stays_at_low_ranks_and_can_end_at_biases_alone():
    rng = np.random.default_rng(0)
    p = 1 / np.arange(1, 501)
    pairs = np.unique(rng.choice(500, (2000, 2), p=p / p.sum()), axis=0)
    y = rng.normal(size=500)[pairs].sum(1) + rng.normal(size=len(pairs))
    held = rng.random(len(y)) < 0.1
    data = {"X": pairs[~held], "y": y[~held], "X_val": pairs[held], "y_val": y[held]}
    model, alone = (MatrixCompletion(alpha=alpha).fit(**data) for alpha in ("auto", 1e8))
    assert max(trial["rank"] for trial in model.path_) < 30
    assert model.score(pairs[held], y[held]) >= alone.score(pairs[held], y[held]) - 1e-3

"""The threshold cuts the spectrum of the whole W, as a dense SVD would."""

import numpy as np
import pytest

from tests.completion.reference import cells, problem
from torchortho import SpectralBoxNorm, SpectralKSupportNorm
from torchortho.estimators import MatrixCompletion

BOX = SpectralBoxNorm(0.1, 1, 2, squared=True)
SLOW = pytest.mark.slow


def matrix(model, shape):
    full = model.predict(cells(shape)).reshape(shape)
    return full - model.mean_ - model.row_biases_[:, None] - model.column_biases_


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((12, 9), {"penalty": SpectralKSupportNorm(2, squared=True), "alpha": 0.05}),
        ((12, 9), {"penalty": BOX, "alpha": 0.1, "biases": False}),
        pytest.param((9, 12), {"penalty": SpectralBoxNorm(0.1, 2, 1), "alpha": 2.0}, marks=SLOW),
        pytest.param((12, 9), {"penalty": SpectralBoxNorm(0.1, 1, 1), "radius": 8.0}, marks=SLOW),
        ((70, 80), {"penalty": BOX, "alpha": 0.1}),  # wide enough for Lanczos
    ],
)
def test_every_cut_matches_the_dense_svd(shape, params, device):
    pairs, y, _ = problem(shape)
    model = MatrixCompletion(**params, clip=False, tol=1e-9, device=device).fit(pairs, y)
    U, values, Vh = np.linalg.svd(matrix(model, shape), full_matrices=False)
    low, whole = model.rank_, int((values > 1e-6).sum())
    assert whole > low + 2 or not hasattr(model.penalty, "a")
    for rank in {1, low, min(low + 2, whole), min(low + 20, whole)}:
        level = np.append(values, 0)[rank - 1 : rank + 1].mean()
        model.set_params(threshold=level).fit(pairs, y)
        np.testing.assert_allclose(model.singular_values_, values[:rank], atol=1e-3)
        expected = U[:, :rank] * values[:rank] @ Vh[:rank]
        np.testing.assert_allclose(matrix(model, shape), expected, atol=2e-3)


def test_max_rank_limits_what_a_low_cut_keeps():
    pairs, y, _ = problem((70, 80))
    model = MatrixCompletion(BOX, 0.1, threshold=1e-6, max_rank=10).fit(pairs, y)
    assert model.converged_ and model.rank_ == 10


@pytest.mark.parametrize("threshold", ["auto", 0.3, 5.0])
def test_validation_scores_the_cut_that_predicts(threshold, device):
    pairs, y, _ = problem((50, 40), 0.6)
    held = np.arange(len(y)) % 5 == 0
    model = MatrixCompletion([BOX, BOX], 0.01, threshold=threshold, device=device)
    model.fit(pairs[~held], y[~held], X_val=pairs[held], y_val=y[held])
    error = np.sqrt(np.square(model.predict(pairs[held]) - y[held]).mean())
    assert error == pytest.approx(min(trial["error"] for trial in model.path_), rel=0.01)


def test_the_cut_is_what_sets_the_box_norm_apart_at_unobserved_entries():
    pairs, y, truth = problem((50, 40), 0.6)
    unseen = np.ones(truth.shape, dtype=bool)
    unseen[tuple(pairs.T)] = False

    def error(penalty, alpha, threshold):
        model = MatrixCompletion(penalty, alpha, threshold=threshold, tol=1e-4).fit(pairs, y)
        return np.square(model.predict(np.argwhere(unseen)) - truth[unseen]).mean()

    support = SpectralKSupportNorm(2, squared=True), (0.01 + BOX.a) / (1 - BOX.a)
    assert error(BOX, 0.01, 0.0) == pytest.approx(error(*support, 0.0), rel=0.01)
    assert error(BOX, 0.01, "auto") < 0.8 * error(*support, "auto")

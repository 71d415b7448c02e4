import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from tests.completion.reference import cells, problem
from torchortho import Orthogonality, SpectralBoxNorm, SpectralKSupportNorm, TraceNorm
from torchortho.estimators import MatrixCompletion, SpectralImputer

PAIRS, Y, TRUTH = problem()
Y[3] = 0.0  # A stored zero is an observation.
GRID = cells(TRUTH.shape)


def fit(X=PAIRS, y=Y, **params):
    return MatrixCompletion(**{"alpha": 0.1, "tol": 1e-8, **params}).fit(X, y)


@pytest.fixture(scope="module")
def expected():
    return fit().predict(GRID)


def frame(pairs):
    pd = pytest.importorskip("pandas")
    users = pd.Categorical([f"u{row}" for row in pairs[:, 0]])
    return pd.DataFrame({"user": users, "item": 2**60 + pairs[:, 1]})


@pytest.mark.parametrize(
    "convert",
    [
        frame,
        torch.tensor,
        lambda pairs: pairs.astype(str),
        lambda pairs: 1000.0 * pairs - 3000,
        lambda pairs: pairs.astype("datetime64[ns]"),
        lambda pairs: [((r, "x"), c if c % 2 else str(c)) for r, c in pairs.tolist()],
    ],
)
def test_any_hashable_ids(convert, expected):
    np.testing.assert_allclose(fit(convert(PAIRS)).predict(convert(GRID)), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "torch coo", "torch csr"])
def test_sparse_input(kind, expected):
    if kind.startswith("torch"):
        X = torch.sparse_coo_tensor(PAIRS.T, Y, TRUTH.shape, check_invariants=True)
        X = X.to_sparse_csr() if "csr" in kind else X
    else:
        X = scipy.sparse.coo_array((Y, PAIRS.T)).asformat(kind)
    model = fit(X, None)
    np.testing.assert_allclose(model.predict(GRID), expected, atol=1e-3)
    assert model.score(X) == pytest.approx(model.score(PAIRS, Y))


def test_folds_of_a_sparse_matrix_are_refused():
    X = scipy.sparse.csr_array((Y, PAIRS.T))
    with pytest.raises(ValueError, match="renumbered"):
        cross_val_score(MatrixCompletion(alpha=0.1), X, cv=3, error_score="raise")


def test_repeated_pairs_count_once_with_their_mean(expected):
    pairs, y = np.vstack([PAIRS, PAIRS[:2]]), np.append(Y, Y[:2] + 1)
    y[:2] -= 1
    for X, values in (pairs, y), (scipy.sparse.coo_array((y, pairs.T)), None):
        np.testing.assert_allclose(fit(X, values).predict(GRID), expected, atol=1e-3)


@pytest.mark.parametrize("biases", [True, False])
def test_empty_and_unknown_ids_get_the_baseline(biases):
    X = scipy.sparse.coo_array(([4.0, 5, 5, 4], ([0, 0, 1, 1], [0, 1, 0, 1])), shape=(3, 3))
    model = MatrixCompletion(biases=biases).fit(X)
    assert len(model.row_factors_) == 3
    predicted = model.predict([(2, 0), (0, 2), (2, 2), (7, 1), (1, "new")])
    np.testing.assert_allclose(predicted, 4.5, atol=0.1)


def test_unknown_ids_keep_the_known_bias_and_warn_if_all_are_unknown():
    model = fit()
    assert model.predict([(0, 0), (99, 2)])[1] == pytest.approx(Y.mean() + model.column_biases_[2])
    with pytest.warns(UserWarning, match="2 of 2 row ids are unknown.*'u1'"):
        model.predict([("u1", 1), ("u2", 1)])
    with pytest.raises(ValueError, match="1 and '1' look like one id"):
        model.predict([("1", 1), ("2", 1)])
    assert model.predict(np.empty((0, 2))).shape == (0,)


@pytest.mark.parametrize("biases", [True, False])
@pytest.mark.parametrize("penalty", [None, TraceNorm(), SpectralBoxNorm(0.1, 1, 2)], ids=str)
@pytest.mark.parametrize("pairs", [[(0, 0)], [(0, 0), (0, 1), (0, 2)], [(0, 0), (1, 1), (2, 0)]])
def test_tiny_and_constant_data(pairs, penalty, biases):
    value = 2.0 if biases else 0.0
    model = MatrixCompletion(penalty, biases=biases, clip=False).fit(pairs, [value] * len(pairs))
    np.testing.assert_allclose(model.predict(pairs), value)
    assert model.fit(pairs, np.arange(len(pairs)) + 1).converged_


def test_recommend_takes_candidates_and_a_least_number_of_ratings():
    model, counts = fit(), np.bincount(PAIRS[:, 1])
    least = int(np.median(counts))
    filtered = model.recommend(n=2, candidates={0, 2, 3, 5, 6, 99}, min_ratings=least)
    for everything, found in zip(model.recommend(n=7), filtered, strict=True):
        assert (
            found.tolist() == [c for c in everything if c not in (1, 4) and counts[c] >= least][:2]
        )
    assert any(map(len, filtered)) and not any(map(len, model.recommend(candidates=[])))


def test_recommend_refuses_to_rank_equal_values():
    with pytest.raises(ValueError, match="All observed values equal 1"):
        fit(y=np.ones(len(Y))).recommend()


def test_clipping():
    y = Y.clip(2, 4)
    free, clipped = (fit(y=y, alpha=0.01, tol=1e-2, clip=c).predict(GRID) for c in (False, True))
    assert free.max() > 4 or free.min() < 2
    np.testing.assert_array_equal(clipped, free.clip(2, 4))


@pytest.mark.parametrize("biases", [True, False])
def test_recommend_ranks_the_unseen_columns(biases, device):
    model = fit([(f"u{r}", 10 * c) for r, c in PAIRS], biases=biases, clip=False, device=device)
    rows = ["u3", "stranger", "u0", "u3"]
    for row, ids, scores in zip(rows, *model.recommend(rows, 3, return_scores=True), strict=True):
        unseen = sorted({*range(0, 70, 10)} - {10 * c for r, c in PAIRS if f"u{r}" == row})
        predicted = model.predict([("u1", 0)] + [(row, c) for c in [*ids, *unseen]])[1:]
        assert set(ids) <= set(unseen)
        np.testing.assert_allclose(scores, predicted[: len(ids)])
        np.testing.assert_allclose(scores, np.sort(predicted[len(ids) :])[::-1][:3])


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"biases": False, "threshold": 2.0},
        {"penalty": TraceNorm(), "alpha": "auto", "radius": 4.0},
        {"penalty": SpectralBoxNorm(0.05, 1, 2, squared=True)},
        {"penalty": SpectralBoxNorm(0.2, 1, 2, squared=True), "threshold": 2.0},
        {"penalty": SpectralBoxNorm(0.2, 1, 1, squared=True), "threshold": 0.01},
    ],
)
def test_a_folded_in_copy_of_a_row_gets_that_row_s_predictions(params, device):
    model = fit(**params, device=device)
    before = model.predict(GRID)
    model.fold_in([(f"copy {r}", c) for r, c in PAIRS] + [("copy 0", 99)], np.append(Y, 50))
    np.testing.assert_allclose(
        model.predict([(f"copy {r}", c) for r, c in GRID]), before, atol=1e-3
    )
    np.testing.assert_array_equal(model.predict(GRID), before)
    copy, original = model.recommend(["copy 1", 1])
    np.testing.assert_array_equal(copy, original)


def test_fold_in_updates_a_known_row_and_takes_sparse_rows():
    model = fit().fold_in([("a", 0), ("a", 1)], [1, 2]).fold_in([("a", 1), ("a", 4)], [5, 3])
    model.fold_in([("b", 0), ("b", 1), ("b", 4)], [1, 5, 3])
    np.testing.assert_allclose(model.row_factors_[-2], model.row_factors_[-1])
    other = fit().fold_in(scipy.sparse.coo_array(([1.0, 5, 3], ([9] * 3, [0, 1, 4])), (10, 7)))
    np.testing.assert_allclose(other.row_factors_[9], model.row_factors_[-1])
    with pytest.raises(ValueError, match="stack the new rows"):
        other.fold_in(scipy.sparse.coo_array(np.ones((2, 7))))


def test_follows_scikit_learn_and_leaves_its_inputs_alone():
    penalty, pairs, y = SpectralKSupportNorm(3, squared=True), PAIRS.copy(), Y.copy()
    pairs.flags.writeable = y.flags.writeable = False
    state = torch.get_rng_state()
    model = MatrixCompletion(penalty).fit(pairs, y)
    assert MatrixCompletion().set_params(penalty__k=5).penalty.k == 5
    assert torch.equal(state, torch.get_rng_state())
    assert model.penalty is penalty and model.get_params()["penalty__k"] == 3
    for twin in pickle.loads(pickle.dumps(model)), clone(model).fit(pairs, y):
        np.testing.assert_array_equal(twin.predict(GRID), model.predict(GRID))
    search = GridSearchCV(model, {"penalty__k": [1, 2]}, cv=KFold(2, shuffle=True, random_state=0))
    assert np.isfinite(search.fit(pairs, y).best_score_) and penalty.k == 3
    with pytest.raises(NotFittedError):
        clone(model).predict(GRID)


@pytest.mark.parametrize("kind", [MatrixCompletion, SpectralImputer])
def test_a_pickle_holds_only_plain_data_besides_the_estimator_and_its_penalty(kind):
    def plain(value):
        if type(value) in (dict, list, tuple):
            return all(map(plain, value.items() if type(value) is dict else value))
        return type(value) in (np.ndarray, bool, int, float, str, type(None))

    state = vars(kind(SpectralBoxNorm(0.1, 1, 2, squared=True)).fit(PAIRS, Y))
    assert {name for name, value in state.items() if not plain(value)} == {"penalty", "penalty_"}


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        inside = fit(tol=1e-2).predict(GRID)
    np.testing.assert_array_equal(inside, fit(tol=1e-2).predict(GRID))


@pytest.mark.parametrize("as_index", [False, True])
def test_frames_and_indices_lend_their_names_and_cannot_be_swapped(as_index, expected):
    def read(pairs, names=("user", "item")):
        X = frame(pairs)[list(names)]
        return X.set_index(list(names)).index if as_index else X

    model = fit(read(PAIRS))
    np.testing.assert_allclose(model.predict(read(GRID)), expected, atol=1e-3)
    assert model.feature_names_in_.tolist() == ["user", "item"]
    with pytest.raises(ValueError, match="order"):
        model.predict(read(GRID, ("item", "user")))
    assert not hasattr(model.fit(PAIRS, Y), "feature_names_in_")


def test_pairs_can_come_from_an_iterator():
    model = fit(zip(*PAIRS.T, strict=True))
    assert model.score(zip(*PAIRS.T, strict=True), Y) == model.score(PAIRS, Y)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([(0, 0), (1, 1)], [1, np.nan], "non-finite.*position 1"),
        ([(0, 0), (1, 1)], [np.inf, 1], "non-finite"),
        (scipy.sparse.coo_array([[1, np.nan]]), None, "non-finite"),
        (scipy.sparse.coo_array([[1, 2]]), [1, 2], "must be None"),
        ([(0, 0), (None, 1)], [1, 2], "missing value"),
        (np.array([[0, np.nan]]), [1], "missing value"),
        ([(0, 0)], ["good"], "real numbers"),
        ([(0, 0)], [1, 2], "1 pairs"),
        ([(0, 0)], None, "one value for each"),
        ([], [], "empty"),
        (np.ones((4, 3)), np.ones(4), "SpectralImputer"),
        (["ab", "cd"], [1, 2], "pairs"),
    ],
)
def test_bad_data(X, y, message):
    with pytest.raises(ValueError, match=message):
        fit(X, y)


@pytest.mark.parametrize(
    "params",
    [
        {"penalty": Orthogonality()},
        {"penalty": []},
        {"alpha": 0},
        {"alpha": "best"},
        {"radius": 1.0},
        {"bias_alpha": -1},
        {"threshold": -1},
        {"biases": "no"},
        {"max_rank": 0},
        {"max_rank": "best"},
        {"metric": "r2"},
        {"validation_fraction": 1},
        {"device": "gpu"},
    ],
    ids=str,
)
def test_bad_parameters(params):
    with pytest.raises((ValueError, TypeError), match=next(iter(params))):
        fit(**params)


def test_masked_values_and_block_padding_are_never_observations():
    with pytest.raises(ValueError, match="non-finite"):
        fit(y=np.ma.masked_equal(Y, 0.0))
    with pytest.raises(ValueError, match="missing value"):
        fit(np.ma.masked_equal(PAIRS, 0))
    with pytest.raises(ValueError, match="blocks"):
        fit(scipy.sparse.eye_array(4).tobsr((2, 2)), None)


def test_torchs_default_device_does_not_matter():
    expected = MatrixCompletion().fit(PAIRS, Y).predict(GRID)
    with torch.device("meta"):
        np.testing.assert_array_equal(MatrixCompletion().fit(PAIRS, Y).predict(GRID), expected)

"""Ids that real files mangle, and sparse matrices that are indexed by raw ids."""

import pickle

import numpy as np
import pytest
import scipy.sparse

from tests.completion.reference import cells, problem
from torchortho.estimators import MatrixCompletion, MultiTaskRegressor

PAIRS, Y, TRUTH = problem()
GRID = cells(TRUTH.shape)
NAMED = [(str(row), column) for row, column in PAIRS.tolist()]


def fit(X=PAIRS, y=Y):
    return MatrixCompletion(alpha=0.1, tol=1e-8).fit(X, y)


@pytest.mark.parametrize("twin", [3, 3.0, " 3", "3\n", "3.0", b"3"])
def test_an_id_in_two_forms_is_refused_wherever_it_arrives(twin):
    model, rows = fit(NAMED), [*NAMED, (twin, 0)]
    for call in (
        lambda: fit(rows, np.append(Y, 1)),
        lambda: model.predict(rows),
        lambda: model.recommend(["1", "2", twin]),
        lambda: MatrixCompletion(alpha=0.1).fit(NAMED, Y, X_val=rows, y_val=np.append(Y, 1)),
        lambda: model.fold_in([(twin, 0)], [1]),
    ):
        with pytest.raises(ValueError, match=r"row ids .*3.* look like one id"):
            call()
    np.testing.assert_array_equal(model.row_factors_, fit(NAMED).row_factors_)


@pytest.mark.parametrize(("dtype", "start"), [(np.float32, 2**24), (np.float64, 2**53)])
def test_floats_that_cannot_tell_ids_apart_are_refused(dtype, start):
    with pytest.raises(ValueError, match="floats as large"):
        fit((PAIRS + np.array([start, 0])).astype(dtype))


def test_mostly_unknown_ids_are_named():
    with pytest.warns(UserWarning, match="2 of 3 column ids are unknown"):
        fit().predict([(0, 0), (0, 50), (0, 51)])


def test_task_ids_get_the_same_care():
    X, y = [[2**60 + i % 2, 0.5 * i] for i in range(6)], [0, 1, 0, 1, 0, 1]
    model = MultiTaskRegressor(alpha=0.1, task_column=0)
    assert model.fit(X, y).tasks_.tolist() == [2**60, 2**60 + 1]
    with pytest.raises(ValueError, match="floats as large"):
        model.fit(np.array(X), y)
    with pytest.raises(ValueError, match="task ids 'a' and 'a ' look like one id"):
        model.fit([["a" + " " * (i % 2), i] for i in range(6)], y)


def test_raw_ids_in_a_sparse_matrix_keep_their_places_at_the_cost_of_pairs():
    raw = np.array([20_000, 1000])
    pairs, model = fit(PAIRS * raw), fit(scipy.sparse.coo_array((Y, (PAIRS * raw).T)), None)
    assert len(pickle.dumps(model)) < 1.1 * len(pickle.dumps(pairs))
    model = pickle.loads(pickle.dumps(model))
    for each in pairs, model:
        each.fold_in([("new", 0), ("new", 1000), (7, 2000)], [1.0, 5, 3])
    np.testing.assert_array_equal(model.predict(GRID * raw), pairs.predict(GRID * raw))
    np.testing.assert_array_equal(*(each.recommend([7, "new"], 3) for each in (model, pairs)))
    assert model.predict([(1, 1)]) == pytest.approx(Y.mean())

    assert model.row_ids_.tolist() == [*range(160_001), "new"]
    places = [-1 if row == "new" else row for row in pairs.row_ids_]
    np.testing.assert_array_equal(model.row_factors_[places], pairs.row_factors_)
    np.testing.assert_array_equal(model.column_biases_[::1000], pairs.column_biases_)
    assert not model.row_factors_[1].any() and len(model.fit(PAIRS, Y).row_ids_) == 9

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import torchortho
from benchmarks import _newsgroups
from torchortho import couplings
from torchortho.estimators import HierarchicalClassifier

TREE = {"cat": "pet", "pet": "root", "dog": "pet", "oak": "tree", "tree": "root", "ash": "tree"}
# A binary tree of depth three, on which a strength of 1 is not convex.
DEEP = {node: node // 2 for node in range(2, 16)}


def blobs(labels, n=40, d=16, spread=1.0):
    rng = np.random.default_rng(0)
    codes = np.arange(n) % len(labels)
    X = 2 * rng.standard_normal((len(labels), d))[codes] + spread * rng.standard_normal((n, d))
    return X + 1, np.array(labels)[codes]


def children(parents, node):
    return [child for child, parent in parents.items() if parent == node]


@pytest.mark.slow
def test_the_gap_bounds_the_excess_over_cvxpy(device):
    cp = pytest.importorskip("cvxpy")
    X, y = blobs(["cat", "dog", "oak", "ash"], n=20, d=8, spread=3)
    model = HierarchicalClassifier(alpha=0.3, parents=TREE, device=device).fit(X, y)
    mean, constant = X.mean(0), X.var(0).sum() ** 0.5 / 4
    w = {node: cp.Variable(9) for node in TREE}
    hinges = [
        cp.maximum(
            0,
            *[
                1 - (w[v] - w[u]) @ np.append(x - mean, constant)
                for v in (leaf, TREE[leaf])
                for u in children(TREE, TREE[v])
                if u != v
            ],
        )
        for x, leaf in zip(X, y, strict=True)
    ]
    # ‖u‖² + ‖v‖² + 2|u·v| = max(‖u + v‖², ‖u − v‖²), and each inner node has one ‖v‖² left over.
    pairs = [(w[leaf], w[TREE[leaf]]) for leaf in set(y)]
    penalty = sum(cp.maximum(cp.sum_squares(u + v), cp.sum_squares(u - v)) for u, v in pairs)
    penalty += cp.sum_squares(w["pet"]) + cp.sum_squares(w["tree"])
    objective = sum(hinges) / len(X) + 0.3 * penalty / 2
    optimum = cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL")
    for node, coef, intercept in zip(model.nodes_, model.coef_, model.intercept_, strict=True):
        w[node].value = np.append(coef, (intercept + coef @ mean) / constant)
    assert model.objective_ == pytest.approx(objective.value, rel=1e-10)
    assert model.objective_ - optimum <= model.gap_ <= 1.01e-3 * model.objective_


def test_with_no_tree_it_is_crammer_and_singers_machine():
    X, y = blobs([3, 5, 9], spread=2)
    model = HierarchicalClassifier(alpha=1.0, fit_intercept=False, tol=1e-7).fit(X, y)
    expected = LinearSVC(
        C=1 / len(X), fit_intercept=False, multi_class="crammer_singer", tol=1e-9, random_state=0
    ).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-3)
    assert not model.intercept_.any()


def test_the_fit_follows_a_shift_and_a_scaling_of_the_features():
    X, y = blobs([3, 5, 9], spread=2)
    model = HierarchicalClassifier(alpha=1.0).fit(X, y)
    moved = HierarchicalClassifier(alpha=100.0).fit(10 * X + 1e4, y)
    np.testing.assert_allclose(
        moved.decision_function(10 * X + 1e4), model.decision_function(X), atol=1e-5
    )


def test_prediction_descends_greedily_and_the_decision_function_agrees():
    parents = {**DEEP, 16: 15, 17: 1}  # With an only child, and a leaf on the root.
    X, y = blobs([*range(8, 15), 16, 17], spread=3)
    model = HierarchicalClassifier(alpha=3.0, parents=parents, tol=1e-2).fit(X, y)
    points = 4 * np.random.default_rng(1).standard_normal((200, 16))
    expected = []
    for x in points:
        scores, node = dict(zip(model.nodes_, model.coef_ @ x + model.intercept_, strict=True)), 1
        while children(parents, node):
            node = max(children(parents, node), key=scores.get)
        expected.append(node)
    assert model.predict(points).tolist() == expected and len(set(expected)) > 5
    winners = model.decision_function(points) > 0
    np.testing.assert_array_equal(winners, model.classes_ == np.array(expected)[:, None])


def test_the_default_coupling_is_weakened_only_where_it_must_be():
    model = HierarchicalClassifier(alpha=3.0, parents=TREE).fit(*blobs(["cat", "dog", "oak"]))
    assert model.penalty_.K.dense().equal(couplings.tree(TREE).dense())

    assert couplings.tree(DEEP).least_eigenvalue(comparison=True) <= 0
    model = HierarchicalClassifier(alpha=3.0, parents=DEEP).fit(*blobs(range(8, 16)))
    strength = model.penalty_.K.dense()[0, 2].item()
    assert model.penalty_.K.least_eigenvalue(comparison=True) > 0
    assert couplings.tree(DEEP, strength=strength / 0.89).least_eigenvalue(comparison=True) < 0
    assert model.gap_ <= 1.01e-3 * model.objective_


def test_a_leaf_without_examples_is_never_predicted():
    X, y = blobs(["cat", "dog"])
    model = HierarchicalClassifier(alpha=3.0, parents=TREE).fit(X, y)
    points = 100 * np.random.default_rng(1).standard_normal((100, 16))
    assert set(model.predict(points)) == {"cat", "dog"}
    assert np.isfinite(model.decision_function(points)).all()


def test_sparse_features_give_the_dense_fit_and_nothing_given_is_changed(device):
    X, y = blobs(["cat", "dog", "oak", "ash"])
    X = sparse.csr_matrix(np.where(X > 0, X, 0).round().astype(int))
    parents, before = copy.copy(TREE), X.copy()
    model = HierarchicalClassifier(alpha=3.0, parents=parents, tol=1e-2, device=device)
    dense = clone(model).fit(X.toarray(), y)
    model.fit(X, y)
    assert parents == TREE and (before != X).nnz == 0
    np.testing.assert_allclose(model.coef_, dense.coef_, atol=1e-6)
    parents.clear()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), dense.predict(X))


def test_auto_takes_tensors_and_gives_arrays(device):
    X, y = blobs([8, 9, 10], n=15, d=4)
    parents = {4: 1, 8: 4, 9: 4, 10: 1}
    given = torch.tensor(X, device=device), torch.tensor(y, device=device)
    model = HierarchicalClassifier(parents=parents, tol=1e-2, device=device).fit(*given)
    assert isinstance(model.coef_, np.ndarray) and model.score(given[0], y) > 0.8


@pytest.mark.slow
def test_auto_classifies_text_in_a_pipeline():
    train, test = _newsgroups.synthetic(10)
    parents = {group: group.split(".")[0] for group in _newsgroups.GROUPS}
    parents |= {"comp": None, "rec": None}
    pipeline = make_pipeline(TfidfVectorizer(), HierarchicalClassifier(parents=parents))
    flat = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(*train)
    assert pipeline.fit(*train).score(*test) > flat.score(*test) - 0.1
    model = pipeline[-1]
    assert model.validation_errors_[model.alphas_ == model.alpha_] == model.validation_errors_.min()


def test_grid_search_reaches_a_given_penalty_but_not_the_default():
    X, y = blobs(["cat", "dog", "oak", "ash"])
    model = HierarchicalClassifier(torchortho.SpectralKSupportNorm(3, squared=True), 3.0)
    grid = {"penalty__k": [1, 2], "parents": [TREE], "tol": [1e-2]}
    search = GridSearchCV(model, grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_estimator_.penalty_.k == search.best_params_["penalty__k"]
    assert model.penalty.k == 3
    with pytest.raises(ValueError, match="built from the tree"):
        HierarchicalClassifier().set_params(penalty__k=2)


@pytest.mark.parametrize(
    "parents, labels, error, message",
    [
        ({**TREE, "root": "cat"}, ["dog", "oak"], ValueError, "cycle"),
        ({"cat": "cat", "dog": "root"}, ["cat", "dog"], ValueError, "cycle through 'cat'"),
        (TREE, ["cat", "eel"], ValueError, "'eel', which is not in the tree"),
        (TREE, ["cat", "tree"], ValueError, "'tree', which is not a leaf"),
        (TREE, ["cat", None], ValueError, "no label"),
        (TREE, ["cat"], ValueError, "only one class"),
        ({"pet": ["cat", "dog"]}, ["cat", "dog"], TypeError, "its one parent"),
        ({"cat": "pet", "oak": "tree"}, ["cat", "oak"], ValueError, "neither 'pet' nor 'tree'"),
        (list(TREE.items()), ["cat", "dog"], TypeError, "map each child"),
    ],
)
def test_a_bad_tree_or_label_is_named(parents, labels, error, message):
    with pytest.raises(error, match=message):
        HierarchicalClassifier(parents=parents).fit(*blobs(labels))

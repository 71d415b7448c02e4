"""Small convex problems whose optima, found by cvxpy, are kept in optima.json."""

from pathlib import Path

import numpy as np

import torchortho as to

PATH = Path(__file__).with_name("optima.json")
T, D = 4, 5
TREE = {"a": "root", "b": "root", "a1": "a", "a2": "a"}
K = np.array([[4, 1, 2, 0], [1, 2, 0, 1], [2, 0, 3, 0.5], [0, 1, 0.5, 2]])
# The last row is not penalised at all.
PARTIAL = np.array([[2, 1, 1, 0], [1, 2, 1, 0], [1, 1, 2, 0], [0, 0, 0, 0.0]])


def numbers(*shape, seed):
    # RandomState's stream is frozen, so the fixture outlives NumPy's releases.
    return np.random.RandomState(seed).standard_normal(shape)


def arguments(name):
    """Return the class of a loss, its arguments and its options."""
    n = 3 if name == "wide" else 24
    X = numbers(n, D, seed=1) * [1, 3, 0.5, 1, 1] + 0.5
    Y = X @ numbers(D, 2, seed=2) @ numbers(2, T, seed=3) / 2 + 2 * numbers(n, T, seed=4)
    holes = numbers(n, T, seed=5) > 0.5
    if name == "hinge":
        labels = np.array(["b", "a1", "a2"])[Y[:, :3].argmax(1)]
        return to.losses.HierarchicalHinge, (X, labels, TREE), {}
    kind, _, layout = name.rpartition(" ")
    if kind == "logistic":
        Y = (numbers(n, T, seed=6) * 6 < Y).astype(float)
    options = {"intercept": layout in ("missing", "long")}
    if layout == "missing":
        Y[holes] = np.nan
    if layout == "long":
        options["tasks"] = np.minimum(np.arange(n) % 6, T - 1)
        Y = Y[np.arange(n), options["tasks"]]
    return to.losses.Logistic if kind else to.losses.LeastSquares, (X, Y), options


LOSSES = ["shared", "wide", "missing", "long", "logistic shared", "logistic missing", "hinge"]

#: A name for each penalty, with what `solve` gets besides.
PENALTIES = {
    "limit": (to.Orthogonality(gamma="convex"), {"alpha": 0.05}),
    "strict": (to.Orthogonality(K), {"alpha": 0.2}),
    "partial": (to.Orthogonality(PARTIAL), {"alpha": 0.1}),
    "exclusive": (to.DisjointSupport(), {"alpha": 0.1}),
    "elastic": (to.DisjointSupport(gamma=2), {"alpha": 0.1}),
    "disjoint": (to.DisjointSupport(K), {"alpha": 0.1}),
    "trace": (to.TraceNorm(), {"alpha": 0.15}),
    "trace ball": (to.TraceNorm(), {"radius": 1.0}),
    "k-support": (to.SpectralKSupportNorm(2, squared=True), {"alpha": 0.1}),
    "cluster": (to.ClusterNorm(0.1, 1, 1, squared=True), {"alpha": 0.05}),
    "lasso": (to.KSupportNorm(1), {"alpha": 0.05}),
    "row balls": (to.KSupportNorm(1), {"radius": 0.5}),
    "quartic": (to.Orthogonality(power=2), {"alpha": 0.1}),
}

SUMS_PATH = Path(__file__).with_name("sum_optima.json")
#: Convex sums, to be solved at ``SUM_ALPHA``.
SUM_ALPHA = 0.1
SUMS = {
    "scaled": 1.5 * to.TraceNorm(),
    "low rank and sparse": to.TraceNorm() + 0.3 * to.L1Norm(),
    "sparse groups": 0.5 * to.L1Norm() + to.GroupLasso(),
    "three": to.OperatorNorm() + 0.2 * to.L1Norm() + to.SpectralKSupportNorm(2, squared=True),
    "non-negative lasso": to.constraints.NonNegative() + to.L1Norm(),
    "bounded": 0.5 * to.L1Norm() + to.constraints.SpectralBound(0.5),
    "two sets": to.constraints.NonNegative() + to.constraints.Ball(to.TraceNorm(), 1.0),
    "free mean": to.ClusterNorm(0.1, 1, 1, squared=True) + 0.2 * to.L1Norm(),
    "coupled": to.Orthogonality(K) + 0.5 * to.L1Norm(),
    "no prox": to.Orthogonality(power=2) + 0.5 * to.L1Norm(),
}


def build(name, convert=lambda X: X):
    kind, (X, *rest), options = arguments(name)
    return kind(convert(X), *rest, **options)

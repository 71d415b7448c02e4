"""Write optima.json with cvxpy: ``python -m tests.solvers.make_optima``."""

import json
import warnings

import numpy as np

from tests.solvers.make_prox_optima import orthogonality
from tests.solvers.problems import (
    LOSSES,
    PARTIAL,
    PATH,
    PENALTIES,
    SUM_ALPHA,
    SUMS,
    SUMS_PATH,
    D,
    K,
    T,
    arguments,
)


def _loss(cp, name, W):
    _, (X, Y, *_), options = arguments(name)
    Z = X @ W.T
    if name == "hinge":
        a, b, a1, a2 = range(4)
        contests = {"b": [(b, a)], "a1": [(a, b), (a1, a2)], "a2": [(a, b), (a2, a1)]}
        hinges = [
            cp.maximum(0, *(1 - Z[i, v] + Z[i, u] for v, u in contests[label]))
            for i, label in enumerate(Y)
        ]
        return sum(hinges) / len(X)
    if options["intercept"]:
        Z = Z + np.ones((len(X), 1)) @ cp.Variable((1, T))
    if "tasks" in options:
        z, y = Z[np.arange(len(X)), options["tasks"]], Y
    else:
        z, y = Z[np.nonzero(~np.isnan(Y))], Y[~np.isnan(Y)]
    if name.startswith("logistic"):
        return cp.sum(cp.logistic(cp.multiply(1 - 2 * y, z))) / len(X)
    return cp.sum_squares(z - y) / (2 * len(X))


def _box(cp, W, a, b, k):
    """Return ½‖W‖² in the spectral box norm, as a semidefinite program."""
    theta, slack = cp.Variable((T, T), symmetric=True), cp.Variable((D, D), symmetric=True)
    return cp.trace(slack) / 2, [
        cp.bmat([[theta, W], [W.T, slack]]) >> 0,
        theta >> a * np.eye(T),
        theta << b * np.eye(T),
        cp.trace(theta) <= T * a + k * (b - a),
    ]


def _penalty(cp, name, W):
    if name in ("limit", "strict", "partial"):
        limit = np.ones((T, T)) + (T - 2) * np.eye(T)
        return orthogonality(W, {"limit": limit, "strict": K, "partial": PARTIAL}[name]), []
    if name in ("exclusive", "elastic", "disjoint"):
        V, M = cp.Variable((T, D)), K if name == "disjoint" else 1 + (name == "elastic") * np.eye(T)
        return sum(cp.quad_form(V[:, j], cp.psd_wrap(M)) for j in range(D)) / 2, [cp.abs(W) <= V]
    if name == "k-support":
        return _box(cp, W, 0, 1, 2)
    if name == "cluster":
        return _box(cp, (np.eye(T) - 1 / T) @ W, 0.1, 1, 1)
    if name == "quartic":
        G = cp.Variable((T, T), symmetric=True)
        return cp.sum_squares(G) / 2, [cp.bmat([[G, W], [W.T, np.eye(D)]]) >> 0]
    if name.startswith("trace"):
        return cp.normNuc(W), []
    return (cp.sum(cp.abs(W)) if name == "lasso" else cp.max(cp.sum(cp.abs(W), axis=1))), []


def _sum(cp, name, W):
    def beside(other, added):
        value, constraints = _penalty(cp, other, W)
        return value + added, constraints

    l1, trace, top = cp.sum(cp.abs(W)), cp.normNuc(W), cp.sigma_max(W)
    return {
        "scaled": (1.5 * trace, []),
        "low rank and sparse": (trace + 0.3 * l1, []),
        "sparse groups": (0.5 * l1 + cp.sum(cp.norm(W, axis=1)), []),
        "three": beside("k-support", top + 0.2 * l1),
        "non-negative lasso": (l1, [W >= 0]),
        "bounded": (0.5 * l1, [top <= 0.5]),
        "two sets": (0, [W >= 0, trace <= 1]),
        "free mean": beside("cluster", 0.2 * l1),
        "coupled": beside("strict", 0.5 * l1),
        "no prox": beside("quartic", 0.5 * l1),
    }[name]


def optimum(loss, penalty):
    import cvxpy as cp

    W, setting = (
        cp.Variable((T, D)),
        {"alpha": SUM_ALPHA} if penalty in SUMS else PENALTIES[penalty][1],
    )
    objective = _loss(cp, loss, W)
    value, constraints = (_sum if penalty in SUMS else _penalty)(cp, penalty, W)
    if "alpha" in setting:
        objective = objective + setting["alpha"] * value
    else:
        constraints = [*constraints, value <= setting["radius"]]
    problem = cp.Problem(cp.Minimize(objective), constraints)
    with warnings.catch_warnings(action="ignore"):
        problem.solve(cp.CLARABEL)
    if problem.status == cp.OPTIMAL_INACCURATE:
        problem.solve(cp.SCS, eps=1e-9)
    assert problem.status == cp.OPTIMAL
    return float(problem.value)


def main():
    for path, names in (PATH, PENALTIES), (SUMS_PATH, SUMS):
        optima = {loss: {name: round(optimum(loss, name), 10) for name in names} for loss in LOSSES}
        path.write_text(json.dumps(optima, indent=1) + "\n")


if __name__ == "__main__":
    main()

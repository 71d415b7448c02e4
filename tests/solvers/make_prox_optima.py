"""Write prox_optima.json with cvxpy: ``python -m tests.solvers.make_prox_optima``."""

import json
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("prox_optima.json")


def orthogonality(W, K):
    """Return ½ Σ K_ij |w_i·w_j| as a cvxpy expression, for a diagonally dominant K."""
    import cvxpy as cp

    T = len(K)
    slack = np.maximum(2 * K.diagonal() - K.sum(1), 0)
    terms = [slack[i] * cp.sum_squares(W[i]) for i in range(T)]
    for i, j in zip(*np.triu_indices(T, 1), strict=True):
        if K[i, j] > 0:
            terms.append(K[i, j] * cp.maximum(*(cp.sum_squares(W[i] + s * W[j]) for s in (1, -1))))
    return cp.sum(cp.hstack(terms)) / 2


def main():
    import cvxpy as cp

    rng = np.random.default_rng(0)
    cases = []
    for T, d, step, slack, rows in [
        (2, 3, 0.5, 0, "random"),
        (4, 9, 0.3, 0, "random"),
        (5, 5, 3.0, 1, "random"),
        (6, 2, 0.2, 0, "random"),
        (7, 3, 2.0, 0.5, "random"),
        (4, 1, 1.0, 0, "random"),
        (4, 3, 1.0, 0, "identical"),
        (4, 5, 1.0, 0, "zero"),
        (5, 4, 0.7, 0, "graded"),
    ]:
        K = np.triu(rng.integers(0, 3, (T, T)), 1) + np.eye(T, k=1)
        K = K + K.T
        K += np.diag(K.sum(1) + slack)
        Z = rng.standard_normal((T, d)).round(2)
        if rows == "identical":
            Z[1:3] = Z[0]
        elif rows == "zero":
            Z[1] = 0
        elif rows == "graded":
            Z /= 4.0 ** np.arange(T)[:, None]
        X = cp.Variable((T, d))
        problem = cp.Problem(cp.Minimize(cp.sum_squares(X - Z) / 2 + step * orthogonality(X, K)))
        problem.solve(cp.CLARABEL)
        assert problem.status == cp.OPTIMAL
        solution = X.value.round(8).tolist()
        cases.append({"Z": Z.tolist(), "K": K.tolist(), "step": step, "X": solution})
    PATH.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    main()

"""The solvers against cvxpy and the subgradient method of Vervier et al.

python -m benchmarks.solvers [speed] [growth] [nonconvex] [--quick] [--device cuda]
"""

import argparse
import math
import statistics
import warnings

import numpy as np
import torch

import torchortho as to
from benchmarks._harness import describe, race, seconds, table
from torchortho.solvers import ConvergenceWarning

TOL = 1e-6


def regression(n, d, T, seed=0, *, noise=1.0, disjoint=False, device="cpu"):
    """Return Gaussian X, and Y from orthonormal (or one-hot) rows plus Gaussian noise."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    W = torch.linalg.qr(normal(max(T, d), max(T, d))).Q[:T, :d]
    W = torch.eye(T, d, dtype=torch.float64) if disjoint else W
    X = normal(n, d)
    return X.to(device), (X @ W.T + noise * normal(n, T)).to(device)


class Objectives:
    """Least squares and a uniform K by hand, from XᵀX and YᵀX, for the paper's methods."""

    def __init__(self, X, Y, gamma, alpha):
        self.A, self.B = X.T @ X / len(X), Y.T @ X / len(X)
        self.constant = Y.square().sum() / (2 * len(X))
        self.K = alpha * X.new_ones(Y.shape[1], Y.shape[1]).fill_diagonal_(gamma)

    def __call__(self, W, disjoint=False):
        V = W.abs() if disjoint else W
        terms = (W * (W @ self.A / 2 - self.B)).sum((-2, -1))
        return self.constant + terms + (self.K * (V @ V.mT).abs()).sum((-2, -1)) / 2

    def rates(self, factors):
        curvature = torch.linalg.eigvalsh(self.A)[-1] + self.K[0, 0]
        return (self.A.new_tensor(factors) / curvature).view(-1, 1, 1)

    def subgradient(self, rate, steps):
        """Yield the iterates from 0, with steps rate/√t; for a batch of rates, a batch of them."""
        W = torch.zeros_like(rate * self.B)
        for t in range(1, steps + 1):
            gradient = W @ self.A - self.B + (self.K * (W @ W.mT).sign()) @ W
            W = W - rate / math.sqrt(t) * gradient
            yield W

    def projected_subgradient(self, rate, steps):
        """Yield the iterates of the paper's scheme on |W| ≤ V."""
        W = V = torch.zeros_like(rate * self.B)
        for t in range(1, steps + 1):
            step = rate / math.sqrt(t)
            W, V = W - step * (W @ self.A - self.B), V - step * (self.K @ V)
            V = torch.maximum(V, (W.abs() + V) / 2).clamp_min(0)
            W = W.clamp(-V, V)
            yield W


def with_cvxpy(X, Y, alpha, solver, **options):
    """Solve for the limit K as a sum of squared atomic norms, with X reduced by QR."""
    import cvxpy as cp

    X, Y = X.cpu().numpy(), Y.cpu().numpy()
    (Q, R), T = np.linalg.qr(X), Y.shape[1]
    W, (i, j) = cp.Variable((T, X.shape[1])), np.triu_indices(T, 1)
    norms = cp.Variable(len(i))
    cones = [cp.SOC(norms, W[i] + sign * W[j], axis=1) for sign in (1, -1)]
    loss = cp.sum_squares(W @ R.T - Y.T @ Q) / (2 * len(X))
    cp.Problem(cp.Minimize(loss + alpha / 2 * cp.sum_squares(norms)), cones).solve(
        solver, **options
    )
    return torch.from_numpy(W.value)


def ours(X, Y, penalty, alpha, **options):
    return to.solve(to.losses.LeastSquares(X, Y), penalty, alpha, progress=False, **options)


def against_baselines(shape, alpha, steps, device):
    """Time each method from the raw data to a relative excess of 1e-6."""
    X, Y = regression(*shape, device=device)
    penalty, exact = to.Orthogonality(gamma="convex"), Objectives(X, Y, shape[2] - 1, alpha)
    optimum = ours(X, Y, penalty, alpha, tol=1e-12).objective

    def excess(W):
        return exact(W.to(device)) / optimum - 1

    # The subgradient method is told its best rate and when to stop, at no charge.
    rates = exact.rates([0.2, 0.3, 0.5, 0.7, 1, 2, 3])
    least, needed = math.inf, 0
    for W in exact.subgradient(rates, steps):
        error, best = excess(W).nan_to_num(math.inf, math.inf).min(0)
        needed += 1
        if error < least:
            least, rate = error.item(), rates[best].item()
        if least <= TOL:
            break

    def by_subgradient():
        for _ in Objectives(X, Y, shape[2] - 1, alpha).subgradient(rate, needed):
            pass

    fit = ours(X, Y, penalty, alpha, tol=TOL)
    runs = {"ours": lambda: ours(X, Y, penalty, alpha, tol=TOL), "theirs": by_subgradient}
    own, theirs = (race({"": run}, device, rounds=3, min_seconds=0.5)[""] for run in runs.values())
    results = [
        (f"solve, {fit.n_iter} iterations", own, excess(fit.weight).item()),
        (f"subgradient, {needed} steps", theirs, least),
    ]
    # SCS too gets the loosest tolerance that is enough.
    for eps in (1e-3, 1e-4, 1e-5, 1e-6, 1e-7):
        found = []
        taken = seconds(lambda: found.append(with_cvxpy(X, Y, alpha, "SCS", eps=eps)))  # noqa: B023
        if excess(found[0]) <= TOL:
            break
    results.append((f"cvxpy with SCS, eps={eps:g}", taken, excess(found[0]).item()))
    return [
        {
            "alpha": alpha,
            "method": name,
            "ms": f"{1e3 * taken:.1f}",
            "excess": f"{error:.1e}",
            "time / ours": f"{'> ' * (error > TOL)}{taken / own:.1f}",
        }
        for name, taken, error in results
    ]


def speed(quick, device):
    shape, steps = ((40, 8, 3), 300) if quick else ((500, 100, 30), 10_000)
    with_cvxpy(*regression(10, 3, 2), 0.1, "SCS")  # Imports are not timed.
    alphas = [0.01] if quick else [0.001, 0.01, 0.1]
    return [row for alpha in alphas for row in against_baselines(shape, alpha, steps, device)]


def growth(quick, device):
    n, d, T = (20, 4, 2) if quick else (500, 100, 30)
    rows, penalty = [], to.Orthogonality(gamma="convex")
    for shape in [(n, d, T), (10 * n, d, T), (n, 10 * d, T), (n, d, 10 * T)]:
        X, Y = regression(*shape, device=device)
        alpha = 0.01 * (T - 1) / (shape[2] - 1)  # the same weight decay at every T
        fit = ours(X, Y, penalty, alpha)
        run = {"": lambda X=X, Y=Y, alpha=alpha: ours(X, Y, penalty, alpha)}
        taken = race(run, device, rounds=3, min_seconds=0.05 if quick else 0.5)[""]
        first = float(rows[0]["ms"]) / 1e3 if rows else taken
        rows.append(
            {
                "n, d, T": ", ".join(map(str, shape)),
                "iterations": fit.n_iter,
                "gap / objective": f"{fit.gap / fit.objective:.0e}",
                "ms": f"{1e3 * taken:.1f}",
                "growth": f"{taken / first:.1f}",
            }
        )
    return rows


def nonconvex(quick, device):
    """Compare objectives on the paper's problems, d = T = 10, and on harder shapes."""
    settings = [
        ("orthogonal", 50, 10, 10, 0.1, 0.02),
        ("orthogonal", 50, 10, 10, 0.1, 0.2),
        ("orthogonal", 50, 10, 10, 0.1, 2.0),
        ("orthogonal", 50, 10, 10, 3, 0.2),
        ("orthogonal", 8, 10, 10, 0.1, 0.2),
        ("orthogonal", 50, 5, 10, 0.1, 0.2),
        ("disjoint", 50, 10, 10, 0.1, 0.2),
        ("disjoint", 30, 10, 10, 0.1, 1.0),
        ("disjoint", 10, 10, 10, 0.1, 0.2),
    ]
    seeds, steps = (1, 200) if quick else (10, 5000)
    rows = []
    for kind, n, d, T, gamma, alpha in settings[1::5] if quick else settings:
        disjoint = kind == "disjoint"
        penalty = (to.DisjointSupport if disjoint else to.Orthogonality)(gamma=gamma)
        ratios, proved, iterations = [], 0, []
        data = [
            regression(n, d, T, seed, disjoint=disjoint, device=device) for seed in range(seeds)
        ]
        for (X, Y), theirs in zip(data, papers(data, gamma, alpha, disjoint, steps), strict=True):
            fit = ours(X, Y, penalty, alpha)
            ratios.append(fit.objective / theirs)
            proved += fit.gap is not None and fit.gap <= 1.001 * TOL * fit.objective
            iterations.append(fit.n_iter)
        rows.append(
            {
                "penalty": kind,
                "n, d, T": f"{n}, {d}, {T}",
                "gamma": gamma,
                "alpha": alpha,
                "proved global": f"{proved}/{seeds}",
                "no worse": f"{sum(ratio <= 1 + TOL for ratio in ratios)}/{seeds}",
                "median ratio": f"{statistics.median(ratios):.4f}",
                "worst ratio": f"{max(ratios):.4f}",
                "iterations": f"{statistics.median(iterations):.0f}",
            }
        )
    return rows


def papers(data, gamma, alpha, disjoint, steps):
    """Return each problem's least objective by the paper's method, over rates and iterates."""
    problems = [Objectives(X, Y, gamma, alpha) for X, Y in data]
    rates = torch.stack([problem.rates([0.1, 0.3, 1, 3]) for problem in problems])
    batch = Objectives(*data[0], gamma, alpha)
    for name in ("A", "B", "constant"):
        setattr(batch, name, torch.stack([getattr(one, name) for one in problems]).unsqueeze(1))
    method = batch.projected_subgradient if disjoint else batch.subgradient
    least = rates.new_full((len(data),), math.inf)
    for W in method(rates, steps):
        least = least.minimum(batch(W, disjoint).nan_to_num(math.inf, math.inf, math.inf).amin(1))
    return least.tolist()


def main():
    parts = {"speed": speed, "growth": growth, "nonconvex": nonconvex}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    warnings.simplefilter("always", ConvergenceWarning)
    print(describe(arguments.device))
    for name in arguments.parts or parts:
        print(f"\n{name}\n{table(parts[name](arguments.quick, arguments.device))}", flush=True)


if __name__ == "__main__":
    main()

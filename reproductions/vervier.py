"""Reproduce figures 1 to 3 of Vervier et al. (2014), at their 100 repeats."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import wilcoxon
from tqdm import tqdm

from reproductions import _vervier_figures as figures
from reproductions._common import describe, estimate, options, save, table
from reproductions._regression import LASSO, RIDGE, TASKS
from reproductions._vervier_protocol import Result, convexity, supports
from torchortho import DisjointSupport, Orthogonality, Penalty

Row = dict[str, object]


class Plan(NamedTuple):
    repeats: int
    variances: tuple[float, ...]
    gammas: tuple[float, ...]  # of figure 2
    strengths: int
    sizes: tuple[int, ...]
    validated_strengths: int
    mesh: int


FULL = Plan(100, (1, 2.5, 4), (0.1, 0.3, 1, 3, 9, 15, 30), 21, (10, 20, 30, 40, 50), 13, 24)
QUICK = Plan(4, (1,), (0.1, 9), 7, (30,), 5, 4)
PROPOSED = "disjoint 0.1"
# The paper's four, and each of its penalties at the least gamma that makes it convex.
METHODS: dict[str, Penalty] = {
    "ridge": RIDGE,
    "lasso": LASSO,
    "orthogonal 0.1": Orthogonality(gamma=0.1),
    "orthogonal 9": Orthogonality(gamma=9),
    "disjoint 0.1": DisjointSupport(gamma=0.1),
    "disjoint 1": DisjointSupport(gamma=1),
}


class Store:
    """Runs each point of a curve and saves it, so that an interrupted run can go on."""

    def __init__(self, folder: Path, resume: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.resume = folder, resume
        self.seen: dict[str, list[Result]] = defaultdict(list)

    def run(
        self, experiment: Callable[..., Result], name: str, penalty: Penalty, at: float, *rest: int
    ) -> Result:
        path = self.folder / f"{experiment.__name__}, {name}, {at:g}.npz"
        if not (self.resume and path.exists()):
            unfinished = self.folder / "unfinished.npz"
            np.savez(unfinished, allow_pickle=False, **experiment(penalty, at, *rest))
            unfinished.replace(path)
        with np.load(path) as saved:
            result = dict(saved)
        convex = penalty.is_convex(TASKS)
        self.seen["convex" if convex else f"non-convex {name.split()[0]}"].append(result)
        return result


def _convexity_rows(curves: Mapping[float, Mapping[float, Result]]) -> list[Row]:
    return [
        {
            "σ²": variance,
            "γ": gamma,
            "test MSE": estimate(result["error"]),
            "minus that at γ = 9": estimate(result["error"] - results[9]["error"], 4),
            "deviation": estimate(result["deviation"]),
        }
        for variance, results in curves.items()
        for gamma, result in results.items()
    ]


def _by_size(curves: Mapping[str, Mapping[int, Result]], cell: Callable[[int, Result], str]) -> str:
    return table(
        [
            {"method, γ": name, **{f"n = {n}": cell(n, result) for n, result in results.items()}}
            for name, results in curves.items()
        ]
    )


def _supports_tables(curves: Mapping[str, Mapping[int, Result]]) -> dict[str, str]:
    def contrast(n: int, result: Result) -> str:
        excess = result["error"] - curves[PROPOSED][n]["error"]
        return f"{estimate(excess)}, p = {wilcoxon(excess).pvalue:.0e}"

    sparse = {name: c for name, c in curves.items() if name.startswith(("lasso", "disjoint"))}
    rivals = {name: c for name, c in curves.items() if name != PROPOSED}
    return {
        "Figure 3: test MSE": _by_size(curves, lambda _, result: estimate(result["error"])),
        "Figure 3: recovery": _by_size(sparse, lambda _, result: estimate(result["recovery"])),
        f"Figure 3: test MSE minus that of {PROPOSED}, and Wilcoxon's signed-rank test": _by_size(
            rivals, contrast
        ),
    }


def _audit_rows(seen: Mapping[str, list[Result]]) -> list[Row]:
    rows: list[Row] = []
    for kind, results in seen.items():
        for stage in ("grid", "final"):
            fall, change, proved = np.concatenate([r[f"{stage}_audit"] for r in results]).T
            rows.append(
                {
                    "penalty": kind,
                    "fits": f"{len(fall)} {stage}",
                    "objective falls by: median": f"{np.median(fall):.0e}",
                    "at most": f"{fall.max():.0e}",
                    "by over 1e-4": int((fall > 1e-4).sum()),
                    "test MSE changes by": estimate(change, 4),
                    "proved global": int(proved.sum()),
                }
            )
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__)
    parser.add_argument("--resume", action="store_true", help="keep the fits already in DIR")
    given = parser.parse_args(arguments)
    plan, output = QUICK if given.quick else FULL, given.output
    store = Store(output / ("vervier-quick" if given.quick else "vervier"), given.resume)
    save(figures.level_sets(plan.mesh), output, "vervier-level-sets")

    by_noise: dict[float, dict[float, Result]] = {variance: {} for variance in plan.variances}
    for gamma in tqdm(plan.gammas, "figure 2", disable=None):
        name, penalty = f"orthogonal {gamma:g}", Orthogonality(gamma=gamma)
        for variance, results in by_noise.items():
            results[gamma] = store.run(
                convexity, name, penalty, variance, plan.repeats, plan.strengths
            )
    save(figures.convexity(by_noise), output, "vervier-convexity")

    by_method = {
        name: {
            n: store.run(supports, name, method, n, plan.repeats, plan.validated_strengths)
            for n in plan.sizes
        }
        for name, method in tqdm(METHODS.items(), "figure 3", disable=None)
    }
    save(figures.supports(by_method), output, "vervier-supports")

    at_edge = np.concatenate([r["at_edge"] for results in store.seen.values() for r in results])
    sections = {
        "Vervier et al.": f"{describe()}; mean ± standard error of {plan.repeats} repeats. "
        f"The chosen alpha was at an end of its grid in {at_edge.mean():.1%} of them.",
        "Figure 2": table(_convexity_rows(by_noise)),
        **_supports_tables(by_method),
        "torchortho.solve, going on from a sample of the fits": table(_audit_rows(store.seen)),
    }
    report = "\n".join(f"## {title}\n\n{body}\n" for title, body in sections.items())
    (output / "vervier.md").write_text(report, encoding="utf-8")
    print(f"{report}\nFigures and tables are in {output}.")


if __name__ == "__main__":
    main()

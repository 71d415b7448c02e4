"""Reproduce the unit balls and the completion experiments of McDonald, Pontil and Stamos."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from benchmarks.completion_data import DATASETS, Ratings, load, split, synthetic
from reproductions import _mcdonald_figures as figures
from reproductions._common import describe, estimate, options, save, table
from reproductions._mcdonald_protocol import (
    Norm,
    Record,
    pilot,
    ratings_table,
    simulation,
    spectra,
    unlimited,
)

Row = dict[str, object]
Repeats = Sequence[Mapping[str, Record]]


class Grid(NamedTuple):
    """What is tried on one data set."""

    norms: tuple[Norm, ...]
    max_rank: int
    unlimited_splits: int  # on which the trace norm is also searched with no limit on the rank


class Plan(NamedTuple):
    splits: int
    grids: Mapping[str, Grid]
    repeats: int  # of the synthetic test and of the spectra
    ks: tuple[float, ...]
    strengths: tuple[float, ...]
    ps: tuple[float, ...]
    role_repeats: int
    noises: tuple[float, ...]
    ranks: tuple[int, ...]
    mesh: int


FULL = Plan(
    splits=5,
    # The first two (k, p) of each are the published choices.
    grids={
        "movielens": Grid(((1.87, 2), (2, 1.16), (1.3, 2), (1.3, 4)), 100, 0),
        "jester1": Grid(((6.38, 2), (2, 6.5), (3, 2), (6, 4)), 30, 1),
        "jester3": Grid(((2.13, 2), (3, 1.14), (6, 2), (6, 4)), 30, 1),
    },
    repeats=20,
    ks=(1, 3, 5, 8),
    strengths=(0.016, 0.008, 0.004, 0.002),
    ps=(1, 1.5, 2, 4, math.inf),
    role_repeats=5,
    noises=(0.5, 1, 2, 3),
    ranks=(2, 5, 10, 15),
    mesh=24,
)
QUICK = Plan(
    2, {"stand-in": Grid(((2, 2), (2, 4)), 5, 1)}, 2, (1, 4), (0.03,), (1, 4), 2, (1,), (5,), 4
)
ROLE_GRID = (1, 2, 4, 8, 16), (0.04, 0.016, 0.006)  # of k, and of the strength over k


class Store:
    """Runs each repeat of an experiment and saves it, so that an interrupted run can go on."""

    def __init__(self, folder: Path, resume: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.resume = folder, resume

    def run(self, name: str, experiment: Callable[[int], Any], repeats: int) -> list[Any]:
        paths = [self.folder / f"{name}, {seed}.json" for seed in range(repeats)]
        for seed, path in enumerate(tqdm(paths, name, disable=None)):
            if not (self.resume and path.exists()):
                unfinished = self.folder / "unfinished.json"
                unfinished.write_text(json.dumps(experiment(seed)), encoding="utf-8")
                unfinished.replace(path)
        return [json.loads(path.read_text(encoding="utf-8")) for path in paths]


def _stand_in() -> Ratings:
    pairs, values = synthetic((40, 30), 1000, 2)
    return Ratings(pairs, values - 3)  # Centred values need fewer steps.


def _ratings(name: str, folder: Path | None, plan: Plan, store: Store) -> str:
    """Run one of ``DATASETS``, or small synthetic ratings under any other name."""
    if name in DATASETS:
        read, (*_, span, train) = cache(partial(load, name, folder)), DATASETS[name]
    else:
        read, span, train = _stand_in, 4.0, 0.5
    grid = plan.grids[name]

    def search(seed: int) -> list[Record]:
        return pilot(split(read(), train, seed), grid.norms, grid.max_rank)

    def experiment(seed: int) -> dict[str, Record]:
        return ratings_table(split(read(), train, seed), span, found, grid.max_rank)

    def control(seed: int) -> Record:
        return unlimited(split(read(), train, seed), span)

    (found,) = store.run(f"{name} pilot", search, 1)
    trials = [
        {
            "k, p": f"{trial['k']:g}, {trial['p']:g}",
            "alpha": f"{trial['alpha']:.3g}",
            "validation NMAE, first split": f"{trial['error'] / span:.5f}",
        }
        for trial in found
    ]
    repeats = store.run(name, experiment, plan.splits)
    controls = [
        {
            "split": seed,
            f"trace norm's test NMAE, rank ≤ {grid.max_rank}": f"{limited['trace']['test']:.4f}",
            "with no limit": f"{free['test']:.4f}",
        }
        for seed, (limited, free) in enumerate(
            zip(
                repeats,
                store.run(f"{name} unlimited", control, grid.unlimited_splits),
                strict=False,
            )
        )
    ]
    tables = trials, _rows(repeats, {"test": "test NMAE"}), controls
    return "\n\n".join(table(rows) for rows in tables if rows)


def _rows(repeats: Repeats, errors: Mapping[str, str]) -> list[Row]:
    def column(norm: str, key: str) -> np.ndarray:
        return np.array([repeat[norm][key] for repeat in repeats])

    return [
        {
            "norm": norm,
            **{title: estimate(column(norm, key), 4) for key, title in errors.items()},
            "test minus trace, paired": estimate(column(norm, "test") - column("trace", "test"), 5),
            **{
                f"median {key}": f"{np.median(column(norm, key)):.3g}"
                for key in ("k", "p", "a", "alpha", "rank")
            },
        }
        for norm in repeats[0]
    ]


def _role_rows(name: str, curve: Mapping[Any, Repeats]) -> list[Row]:
    return [
        {
            name: at,
            "validated a": estimate([r["box"]["a"] for r in repeats]),
            "validated k": estimate([r["box"]["k"] for r in repeats], 1),
            "trace's test error": estimate([r["trace"]["test"] for r in repeats], 4),
            **{
                f"{norm} minus trace": estimate(
                    [r[norm]["test"] - r["trace"]["test"] for r in repeats], 4
                )
                for norm in ("k-support", "box")
            },
        }
        for at, repeats in curve.items()
    ]


def _spectrum_rows(curves: Mapping[str, np.ndarray]) -> list[Row]:
    return [
        {"matrix": name, "σ₅/σ₁": estimate(values[:, 4] / values[:, 0])}
        for name, values in curves.items()
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = options(__doc__, data=True)
    parser.add_argument("--resume", action="store_true", help="keep the fits already in DIR")
    given = parser.parse_args(arguments)
    plan, output = QUICK if given.quick else FULL, given.output
    store = Store(output / ("mcdonald-quick" if given.quick else "mcdonald"), given.resume)

    ratings = {
        f"{name}, {plan.splits} splits": _ratings(name, given.data, plan, store)
        for name in plan.grids
    }

    experiment = partial(simulation, 5, 1, 0.2, ks=plan.ks, strengths=plan.strengths)
    simulated = store.run("synthetic test", experiment, plan.repeats)
    readings = {"test": "test entries", "all": "all entries", "signal": "test entries of ABᵀ"}

    repeats = store.run("spectra", partial(spectra, ps=plan.ps), plan.repeats)
    curves = {name: np.array([repeat[name] for repeat in repeats]) for name in repeats[0]}

    @cache
    def role(rank: int, noise: float) -> Repeats:
        ks, strengths = (plan.ks, plan.strengths) if given.quick else ROLE_GRID
        experiment = partial(simulation, rank, noise, 0.5, ks=ks, strengths=strengths)
        return store.run(f"rank {rank}, noise {noise:g}", experiment, plan.role_repeats)

    by_noise = {noise: role(5, noise) for noise in plan.noises}
    by_rank = {rank: role(rank, 1) for rank in plan.ranks}

    save(figures.unit_balls(plan.mesh), output, "mcdonald-unit-balls")
    save(figures.parameters(curves, by_noise, by_rank), output, "mcdonald-parameters")
    sections = {
        "McDonald, Pontil and Stamos": f"{describe()}; mean ± standard error.",
        **ratings,
        f"Synthetic test, {plan.repeats} repeats: relative squared error": table(
            _rows(simulated, readings)
        ),
        f"The effect of p, {plan.repeats} repeats": table(_spectrum_rows(curves)),
        f"The role of a, {plan.role_repeats} repeats": table(_role_rows("noise", by_noise)),
        f"The role of k, {plan.role_repeats} repeats": table(_role_rows("rank", by_rank)),
    }
    report = "\n".join(f"## {title}\n\n{body}\n" for title, body in sections.items())
    (output / "mcdonald.md").write_text(report, encoding="utf-8")
    print(f"{report}\nFigures and tables are in {output}.")


if __name__ == "__main__":
    main()

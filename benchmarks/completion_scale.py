"""What matrix completion costs as the ratings grow.

The first table has the default search on ratings of true rank 5, in CPU seconds on one thread.

The second has the time and peak memory of one rank-32 fit of a 200,000 × 20,000 matrix. Each size
runs in a fresh process, whose peak includes torch itself and the caller's copy of the data. The
number of steps depends on the data, so --steps fixes it for a comparison of sizes.

    python -m benchmarks.completion_scale
    python -m benchmarks.completion_scale --millions  # only the first table
"""

import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from benchmarks._command import Floors, command
from benchmarks._harness import describe, seconds, table
from reproductions.ratings import Ratings, rmse, synthetic
from torchortho import TraceNorm
from torchortho.estimators import MatrixCompletion

FORMATS = {"ratings": ",", "steps": "d", "rank": "d", "test RMSE": ".3f"}


def skewed_ratings(side: int, count: int) -> tuple[Ratings, Ratings]:
    """Training and test ratings of rank 5 with noise of 0.7, in which a few items are popular."""
    rng, total = np.random.default_rng(0), count + count // 2
    tastes, traits = rng.standard_normal((side, 5)), rng.standard_normal((side, 5))
    popularity = np.arange(1, side + 1) ** -0.5
    users = rng.integers(side, size=total)
    items = rng.choice(side, total, p=popularity / popularity.sum())
    signal = np.einsum("ij,ij->i", tastes[users], traits[items]) / 3
    ratings = Ratings(np.column_stack([users, items]), rng.normal(3 + signal, 0.7))
    return ratings.take(np.arange(count)), ratings.take(np.arange(count, total))


def search(side: int, count: int, rounds: int, **settings: int) -> tuple[float, int, float]:
    """The least CPU time of ``rounds`` searches, and the rank and test error of their model."""
    train, test = skewed_ratings(side, count)
    model, times = MatrixCompletion(**settings), []
    for _ in range(rounds):
        start = time.process_time()
        model.fit(*train)
        times.append(time.process_time() - start)
    return min(times), model.rank_, rmse(model.predict(test.pairs), test.values)


def searches(side: int, count: int, rounds: int, floors: Floors) -> list[dict[str, str]]:
    """Compare a search with those of ten times the ratings, in denser or larger matrices."""
    rows, smallest = [], None
    for size, ratings in (side, count), (3 * side, 10 * count), (10 * side, 10 * count):
        busy, rank, error = search(size, ratings, rounds)
        told_busy, _, told_error = search(size, ratings, rounds, max_rank=10)
        name, smallest = f"{ratings:,} in {size:,}²", smallest or busy
        if ratings > count:
            floors.at_most(15, f"{name}: CPU time over that of {count:,}", busy / smallest)
        floors.at_most(1.005, f"{name}: test RMSE over that of max_rank=10", error / told_error)
        rows.append(
            {
                "ratings": name,
                "CPU seconds": f"{busy:.2f}",
                "over the first row's": f"{busy / smallest:.1f}",
                "over max_rank=10's": f"{busy / told_busy:.1f}",
                "rank": str(rank),
                "test RMSE": f"{error:.3f}",
                "at max_rank=10": f"{told_error:.3f}",
            }
        )
    return rows


def measure(
    shape: tuple[int, int], count: int, rank: int, steps: int | None, device: str
) -> dict[str, float]:
    pairs, values = synthetic(shape, count + count // 100, rank)
    # Half the spectral norm of a residual of unit variance.
    alpha = sum((count / size) ** 0.5 for size in shape) / 2
    model = MatrixCompletion(TraceNorm(), alpha, max_rank=rank, device=device)
    if steps:
        model.set_params(max_iter=steps)
        warnings.simplefilter("ignore", ConvergenceWarning)
    start = time.process_time()
    elapsed = seconds(lambda: model.fit(pairs[:count], values[:count]), device)
    busy = time.process_time() - start
    error = rmse(model.predict(pairs[count:]), values[count:])
    unit = 1 if sys.platform == "darwin" else 2**10
    result = {
        "ratings": count,
        "seconds": elapsed,
        "CPU seconds": busy,
        "steps": model.n_iter_,
        "rank": model.rank_,
        "test RMSE": error,
        "peak GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30,
    }
    if torch.device(device).type == "cuda":
        result["device GiB"] = torch.cuda.max_memory_allocated(device) / 2**30
    return result


def main(arguments: list[str] | None = None) -> None:
    parser = command(__doc__)
    parser.add_argument("--millions", nargs="*", type=float, default=[2.5, 5, 10])
    parser.add_argument("--steps", type=int, help="stop every size after this many steps")
    options, floors = parser.parse_args(arguments), Floors()
    shape, rank = ((2000, 200), 4) if options.quick else ((200_000, 20_000), 32)
    print(describe(options.device))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    print(table(searches(*((10, 200, 1) if options.quick else (600, 30_000, 3)), floors)))
    torch.set_num_threads(threads)
    results = []
    for millions in [0.04] if options.quick else sorted(options.millions):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = shape, round(millions * 1e6), rank, options.steps, options.device
            results.append(pool.submit(measure, *job).result())
        if millions <= 10:
            floors.at_most(3, f"{millions:g} million: peak GiB", results[-1]["peak GiB"])
    if results:
        rows = [{key: f"{x:{FORMATS.get(key, '.2f')}}" for key, x in r.items()} for r in results]
        print(f"\n{table(rows)}")
    if options.steps and len(results) > 1:
        costs = [result["CPU seconds"] / result["ratings"] for result in results]
        floors.at_most(1, "time for a rating, largest size over smallest", costs[-1] / costs[0])
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

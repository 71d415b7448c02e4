"""What an awkward table costs, beside an easy one of the same size.

python -m benchmarks.fitting [--quick] [--check]
"""

import argparse
import pickle
import sys
import tracemalloc

import numpy as np
import scipy.sparse

from benchmarks._harness import describe, race, table
from torchortho.estimators import MatrixCompletion, MultiTaskRegressor


def raw_ids(rng, size):
    """Ratings in a sparse matrix whose row ids reach 3 million, and as pairs."""
    shape = [int(300 * size), int(200 * size)]
    users, items = rng.integers(shape, size=(int(12_000 * size), 2)).T
    y = 3 + (rng.normal(size=(300, 3))[users] * rng.normal(size=(200, 3))[items]).sum(1) / 2
    y, pairs = y + 0.2 * rng.normal(size=len(y)), np.column_stack([10_000 * users, items])
    matrix = scipy.sparse.coo_array((y, pairs.T))
    return lambda: MatrixCompletion().fit(matrix), lambda: MatrixCompletion().fit(pairs, y)


def sparse_ratings(rng, size):
    """Some 5,000 ratings, four or so for each user, with no limit on the rank and with 20."""
    side = int(1400 * size)
    popularity = 1 / np.arange(1, side + 1)
    ids = [rng.choice(side, int(6000 * size), p=p / p.sum()) for p in (popularity**0.7, popularity)]
    pairs = np.unique(np.column_stack(ids), axis=0)
    y = 60 + rng.normal(size=(1400, 2))[pairs, [0, 1]] @ [25, 8] + 17 * rng.normal(size=len(pairs))
    return [lambda rank=rank: MatrixCompletion(max_rank=rank).fit(pairs, y) for rank in (None, 20)]


def collinear(rng, size):
    """Three targets of 161 smooth spectra with 100 channels, and of independent features."""
    n, d = 161, int(100 * size)
    sources = rng.normal(size=(n, 30))
    X = sources * 0.6 ** np.arange(30) @ np.cos(np.outer(np.arange(30), np.linspace(0, np.pi, d)))
    X, plain = (X - X.mean(0)) / X.std(0), rng.normal(size=(n, d))
    weights, noise = rng.normal(size=(12, 3)), rng.normal(size=(n, 3))
    tables = (X, sources[:, :12] @ weights + noise), (plain, plain[:, :12] @ weights + noise)
    return [lambda data=data: MultiTaskRegressor().fit(*data) for data in tables]


#: Each job, with the most that its ratio of times may be.
JOBS = {raw_ids: 1.5, sparse_ratings: 3, collinear: 3}


def memory(fit):
    """Return the peak of NumPy's and Python's allocations, and the pickle's size, in MB."""
    tracemalloc.start()
    model = fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.1f}, {len(pickle.dumps(model)) / 1e6:.2f}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--check", action="store_true", help="fail if a ratio is too high")
    options = parser.parse_args(arguments)
    size, rounds = (0.15, 1) if options.quick else (1, 3)
    rows, slow = [], []
    for job, most in JOBS.items():
        fits = dict(zip(("awkward", "easy"), job(np.random.default_rng(0), size), strict=True))
        times = race(fits, rounds=rounds, min_seconds=0)
        ratio = times["awkward"] / times["easy"]
        slow += [job.__name__] * (ratio > most)
        row = {"job": job.__name__, **{f"{key}, s": f"{times[key]:.2f}" for key in fits}}
        row["ratio"] = f"{ratio:.2f}"
        rows.append(row | {f"{key}: peak, pickle, MB": memory(fit) for key, fit in fits.items()})
    print(describe("cpu"), table(rows), sep="\n")
    if options.check and slow:
        sys.exit(f"Too slow: {', '.join(slow)}")


if __name__ == "__main__":
    main()

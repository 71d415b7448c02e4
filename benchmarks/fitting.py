"""What an awkward table costs, beside an easy one of the same size."""

import pickle
import tracemalloc
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse

from benchmarks._command import Floors, command
from benchmarks._harness import describe, race, table
from torchortho.estimators import MatrixCompletion, MultiTaskRegressor

#: The fit of an awkward table, and that of an easy one.
Fits = Sequence[Callable[[], object]]


def raw_ids(rng: np.random.Generator, size: float) -> Fits:
    """Ratings in a sparse matrix whose row ids reach 3 million, and as pairs."""
    shape = [int(300 * size), int(200 * size)]
    users, items = rng.integers(shape, size=(int(12_000 * size), 2)).T
    y = 3 + (rng.normal(size=(300, 3))[users] * rng.normal(size=(200, 3))[items]).sum(1) / 2
    y, pairs = y + 0.2 * rng.normal(size=len(y)), np.column_stack([10_000 * users, items])
    matrix = scipy.sparse.coo_array((y, pairs.T))
    return lambda: MatrixCompletion().fit(matrix), lambda: MatrixCompletion().fit(pairs, y)


def sparse_ratings(rng: np.random.Generator, size: float) -> Fits:
    """Some 5,000 ratings, four or so for each user, with the default max_rank and with 20."""
    side = int(1400 * size)
    popularity = 1 / np.arange(1, side + 1)
    ids = [rng.choice(side, int(6000 * size), p=p / p.sum()) for p in (popularity**0.7, popularity)]
    pairs = np.unique(np.column_stack(ids), axis=0)
    y = 60 + rng.normal(size=(1400, 2))[pairs, [0, 1]] @ [25, 8] + 17 * rng.normal(size=len(pairs))
    models = MatrixCompletion(), MatrixCompletion(max_rank=20)
    return [lambda model=model: model.fit(pairs, y) for model in models]


def collinear(rng: np.random.Generator, size: float) -> Fits:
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


def memory(fit: Callable[[], object]) -> str:
    """Return the peak of NumPy's and Python's allocations, and the pickle's size, in MB."""
    tracemalloc.start()
    model = fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.1f}, {len(pickle.dumps(model)) / 1e6:.2f}"


def main(arguments: list[str] | None = None) -> None:
    options, floors = command(__doc__, device=False).parse_args(arguments), Floors()
    size, rounds = (0.15, 1) if options.quick else (1, 3)
    rows = []
    for job, most in JOBS.items():
        fits = dict(zip(("awkward", "easy"), job(np.random.default_rng(0), size), strict=True))
        times = race(fits, rounds=rounds, min_seconds=0)
        ratio = times["awkward"] / times["easy"]
        floors.at_most(most, f"{job.__name__}: time ratio", ratio)
        row = {"job": job.__name__, **{f"{key}, s": f"{times[key]:.2f}" for key in fits}}
        row["ratio"] = f"{ratio:.2f}"
        rows.append(row | {f"{key}: peak, pickle, MB": memory(fit) for key, fit in fits.items()})
    print(describe("cpu"), table(rows), sep="\n")
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

"""Time and peak memory of a rank-32 fit of a 200,000 × 20,000 matrix, as the ratings grow.

Each size runs in a fresh process, whose peak includes torch itself and the caller's copy of the
data. The targets are under 3 GiB at 10 million ratings, and time linear in the ratings.

    python -m benchmarks.completion_scale
"""

import argparse
import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from sklearn.exceptions import ConvergenceWarning

from benchmarks._harness import describe, seconds, table
from reproductions.ratings import rmse, synthetic
from torchortho import TraceNorm
from torchortho.estimators import MatrixCompletion


def measure(
    shape: tuple[int, int], count: int, rank: int, steps: int | None, device: str
) -> dict[str, str]:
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
    row = {
        "ratings": f"{count:,}",
        "seconds": f"{elapsed:.1f}",
        "CPU seconds": f"{busy:.1f}",
        "steps": str(model.n_iter_),
        "rank": str(model.rank_),
        "test RMSE": f"{error:.3f}",
        "peak GiB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f}",
    }
    if torch.device(device).type == "cuda":
        row["device GiB"] = f"{torch.cuda.max_memory_allocated(device) / 2**30:.2f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", nargs="+", type=float, default=[2.5, 5, 10])
    parser.add_argument("--steps", type=int, help="stop every size after this many steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="one small size")
    args = parser.parse_args()
    shape, rank = ((2000, 200), 4) if args.quick else ((200_000, 20_000), 32)
    print(describe(args.device))
    rows = []
    for millions in [0.04] if args.quick else args.millions:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            count = round(millions * 1e6)
            rows.append(pool.submit(measure, shape, count, rank, args.steps, args.device).result())
    print(table(rows))


if __name__ == "__main__":
    main()

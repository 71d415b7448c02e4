"""The time of one fit beside cmfrec's, on equal threads, with the test errors of both.

Both are timed from arrays of ratings to a fitted model, at settings chosen on validation data.
The target is half of cmfrec's time, at a test RMSE at most 0.3% above its own.

    python -m benchmarks.completion_speed --data FOLDER
"""

import argparse
import importlib.util
from pathlib import Path

import torch

from benchmarks._harness import describe, race, table
from benchmarks.completion_baselines import fit_cmfrec
from reproductions.ratings import DATASETS, Split, load, rmse, split, synthetic
from torchortho.estimators import MatrixCompletion

# What `python -m benchmarks.completion` chooses for cmfrec on the split of seed 0.
CMFREC = {
    "movielens": {"k": 20, "ridge": 10.2, "bias_ridge": 1},
    "jester1": {"k": 10, "ridge": 39.1, "bias_ridge": 0.0625},
    "jester3": {"k": 20, "ridge": 31.2, "bias_ridge": 0.25},
    "synthetic": {"k": 5, "ridge": 2, "bias_ridge": 4},
}


def compare(name: str, parts: Split, device: str, rounds: int) -> list[dict[str, str]]:
    train, validation, test = parts
    shape = tuple(max(part.pairs[:, axis].max() for part in parts) + 1 for axis in (0, 1))
    settings = CMFREC[name]
    fits = {}
    if importlib.util.find_spec("cmfrec"):
        threads = torch.get_num_threads()
        fits["cmfrec"] = lambda: fit_cmfrec(train, shape, **settings, threads=threads)
    for limit in (settings["k"], None):
        model = MatrixCompletion(max_rank=limit, metric="mae", device=device)
        model.fit(*train, X_val=validation.pairs, y_val=validation.values)
        model.set_params(alpha=model.alpha_, bias_alpha=model.bias_alpha_)
        fits[f"torchortho, max_rank={limit}"] = lambda model=model: model.fit(*train).predict

    predictors = {}
    times = race(
        {key: lambda key=key: predictors.update({key: fits[key]()}) for key in fits},
        device,
        rounds=rounds,
    )
    errors = {key: rmse(predict(test.pairs), test.values) for key, predict in predictors.items()}
    first = next(iter(fits))
    return [
        {
            "data": name,
            "method": key,
            "seconds": f"{times[key]:.3f}",
            "time ratio": f"{times[key] / times[first]:.2f}",
            "test RMSE": f"{errors[key]:.4f}",
            "RMSE change": f"{errors[key] / errors[first] - 1:+.2%}",
        }
        for key in fits
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="a small synthetic data set")
    args = parser.parse_args()
    print(describe(args.device))
    for name in ["synthetic"] if args.quick else args.datasets:
        if args.quick:
            parts = split(synthetic((80, 60), 3000, 2), 0.5, seed=0)
        else:
            parts = split(load(name, args.data), DATASETS[name].train, seed=0)
        print(table(compare(name, parts, args.device, 1 if args.quick else 3)), flush=True)


if __name__ == "__main__":
    main()

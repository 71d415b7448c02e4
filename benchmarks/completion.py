"""Test error of matrix completion beside biases alone, cmfrec and Surprise.

Every method trains on the same ratings, and chooses all of its settings by the mean absolute
error on the same validation ratings.

    python -m benchmarks.completion --data FOLDER
"""

import argparse
import functools
import importlib.util
from pathlib import Path

import numpy as np

from benchmarks._harness import table
from benchmarks.completion_baselines import BASELINES, Predictor, Shape, tune
from reproductions.ratings import DATASETS, Split, load, nmae, rmse, split, synthetic
from torchortho import SpectralKSupportNorm
from torchortho.estimators import MatrixCompletion

METHODS = ["biases", "cmfrec", "surprise", "default", "tuned"]


def fit(method: str, parts: Split, shape: Shape, device: str) -> tuple[Predictor, str]:
    """Return the method's predictor, and the settings that validation chose for it."""
    if method in BASELINES:
        fitter, ladders = BASELINES[method]
        predict, settings = tune(
            functools.partial(fitter, parts.train, shape),
            ladders,
            lambda predict: nmae(predict(parts.validation.pairs), parts.validation.values, 1.0),
        )
        return predict, ", ".join(f"{name}={value:g}" for name, value in settings.items())
    if method == "default":
        model = MatrixCompletion(metric="mae", device=device)
    else:
        penalties = [SpectralKSupportNorm(k, squared=True) for k in (1, 2, 4, 8)]
        model = MatrixCompletion(penalties, threshold="auto", metric="mae", device=device)
    model.fit(*parts.train, X_val=parts.validation.pairs, y_val=parts.validation.values)
    settings = f"k={model.penalty_.k}, alpha={model.alpha_:.3g}, bias_alpha={model.bias_alpha_:.3g}"
    return model.predict, f"{settings}, rank {model.rank_}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--splits", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="a small synthetic data set")
    args = parser.parse_args()

    for name in ["synthetic"] if args.quick else args.datasets:
        if args.quick:
            ratings, span, train = synthetic((80, 60), 3000, 2), 4.0, 0.5
        else:
            ratings, span, train = load(name, args.data), DATASETS[name].span, DATASETS[name].train
        shape = tuple(ratings.pairs.max(axis=0) + 1)
        rows = []
        for method in args.methods:
            if method in ("cmfrec", "surprise") and not importlib.util.find_spec(method):
                print(f"{method} is not installed, and is left out.")
                continue
            errors = []
            for seed in range(args.splits):
                parts = split(ratings, train, seed)
                predict, settings = fit(method, parts, shape, args.device)
                predicted, actual = predict(parts.test.pairs), parts.test.values
                errors.append((nmae(predicted, actual, span), rmse(predicted, actual)))
                if seed == 0:
                    first = settings
            mean = np.mean(errors, axis=0)
            row = {"method": method, "NMAE": f"{mean[0]:.4f}", "RMSE": f"{mean[1]:.4f}"}
            if args.splits > 1:
                row["NMAE"] += f" ± {np.std(errors, axis=0, ddof=1)[0] / args.splits**0.5:.4f}"
            rows.append({**row, "settings on the first split": first})
        print(f"\n{name}, {args.splits} split(s)\n\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()

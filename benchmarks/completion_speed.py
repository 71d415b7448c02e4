"""The time of one fit beside cmfrec's, on equal threads, with the test errors of both.

Both are timed from arrays of ratings to a fitted model, at settings chosen on validation data.
cmfrec keeps its default ten iterations. torchortho runs at cmfrec's rank and with no limit, and its
time includes its duality gap.

    python -m benchmarks.completion_speed --data FOLDER
"""

from functools import partial

import torch

from benchmarks._command import Floors, command
from benchmarks._completion_baselines import fit_cmfrec
from benchmarks._harness import describe, race, table
from reproductions.ratings import DATASETS, STAND_IN, Split, load, rmse, split
from torchortho.estimators import MatrixCompletion

# What `python -m benchmarks.completion` chooses for cmfrec on the split of seed 0.
CMFREC = {
    "movielens": {"k": 20, "ridge": 10.2, "bias_ridge": 1},
    "jester1": {"k": 10, "ridge": 39.1, "bias_ridge": 0.0625},
    "jester3": {"k": 20, "ridge": 31.2, "bias_ridge": 0.25},
    STAND_IN: {"k": 5, "ridge": 2, "bias_ridge": 4},
}


def compare(
    name: str, parts: Split, device: str, rounds: int, floors: Floors
) -> list[dict[str, str]]:
    train, validation, test = parts
    settings, threads = CMFREC[name], torch.get_num_threads()
    fits = {"cmfrec": partial(fit_cmfrec, train, parts.shape, **settings, threads=threads)}
    for limit in (settings["k"], None):
        model = MatrixCompletion(max_rank=limit, metric="mae", device=device)
        model.fit(*train, X_val=validation.pairs, y_val=validation.values)
        model.set_params(penalty=model.penalty_, alpha=model.alpha_, bias_alpha=model.bias_alpha_)
        fits[f"torchortho, max_rank={limit}"] = lambda model=model: model.fit(*train).predict

    times = race(fits, device, rounds=rounds)
    errors = {key: rmse(fit()(test.pairs), test.values) for key, fit in fits.items()}
    rows = []
    for key in fits:
        ratio, change = times[key] / times["cmfrec"], errors[key] / errors["cmfrec"] - 1
        rows.append(
            {
                "data": name,
                "method": key,
                "seconds": f"{times[key]:.3f}",
                "time ratio": f"{ratio:.2f}",
                "test RMSE": f"{errors[key]:.4f}",
                "RMSE change": f"{change:+.2%}",
            }
        )
        if key != "cmfrec":
            floors.at_most(0.5, f"{name}, {key}: time ratio", ratio)
            floors.at_most(0.3, f"{name}, {key}: RMSE change, %", 100 * change)
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = command(__doc__, data=True)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    options, floors = parser.parse_args(arguments), Floors()
    rounds = 1 if options.quick else 3
    print(describe(options.device))
    for name in [STAND_IN] if options.quick else options.datasets:
        ratings, protocol = load(name, options.data)
        parts = split(ratings, protocol.train, seed=0)
        print(table(compare(name, parts, options.device, rounds, floors)), flush=True)
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

"""Train a small language model so that it can be made smaller, and compare ways to do so.

    python training_for_size.py --data FOLDER [--device cuda] [--bfloat16] [--plot size.png]
    python training_for_size.py --quick

A transformer learns the characters of the 20 Newsgroups (Lang, 1995) from scratch, is cut to each
of three sizes, and is then retrained. At each size every method is tuned by the same rule, on
validation posts and with a seed that is not used again.

FOLDER holds 20news-bydate.tar.gz, from http://qwone.com/~jason/20Newsgroups/. Without --data,
--quick takes the text of Python's own help topics.
"""

import argparse
import copy
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from language_model import (
    LanguageModel,
    Protocol,
    adamw,
    batches,
    load,
    loss,
    parse,
    score,
    size,
    train,
    widest_within,
)
from torch import Tensor, nn
from tuning import Setting, climb, describe, mean_and_error

import torchortho
from torchortho import Regularizer, constraints
from torchortho.compression import compress, narrow

#: The sizes to reach, as shares of the whole model's parameters, in the order of their tuning.
SHARES = (1 / 4, 1 / 2, 1 / 8)
STAGES = ("straight after the cut", "after retraining")
RETRAINING_LR = 3e-3

#: Where each method's search begins, unless a setting chosen for another size does better.
#: A method with no "decay" has a norm in place of weight decay.
METHODS = {
    "AdamW": {"lr": 1e-2, "decay": 0.9},
    "spectral decay": {"lr": 1e-2, "alpha": 1.0},
    "trace norm": {"lr": 5e-3, "alpha": 8e-4},
    "k-support, k = 4": {"lr": 5e-3, "alpha": 1.6e-3},
    "k-support, k = 16": {"lr": 5e-3, "alpha": 3.2e-3},
    "LowRank": {"lr": 5e-3, "decay": 0.1, "alpha": 4e-3},
    "Rank": {"lr": 5e-3, "decay": 0.1},
    "dense": {"lr": 1e-2, "decay": 0.1},
}
#: The factor by which the search moves each setting.
FACTORS = {"alpha": 2.0, "decay": 3.0, "lr": 2.0}
NORMS = {
    "trace norm": torchortho.TraceNorm(),
    "k-support, k = 4": torchortho.SpectralKSupportNorm(4),
    "k-support, k = 16": torchortho.SpectralKSupportNorm(16),
}
#: These methods train for one size. A run of the others serves every size.
TRAINED_TO_SIZE = ("LowRank", "Rank", "dense")
#: The cuts after a method, unless `compress` is the only one, and the sizes that they reach.
#: The hidden units hold 64% of the parameters, so `narrow` alone cannot go down to a quarter.
CUTS = {
    "AdamW": {"compress": SHARES, "narrow, compress": SHARES, "narrow": (1 / 2,), "none": (1.0,)},
    "dense": {"none": SHARES},
}


class Run(NamedTuple):
    method: str
    seed: int
    #: The size that the model is trained for, if the method needs to know.
    share: float | None
    lr: float
    decay: float = 0.0
    alpha: float = 0.0


class Point(NamedTuple):
    """One method and cut at one size, with the setting that tuning chose."""

    method: str
    cut: str
    share: float
    setting: Setting
    parameters: int
    #: The test loss for each seed and stage.
    losses: np.ndarray


def regularize(
    model: nn.Module, optimizer: torch.optim.Optimizer, run: Run, ramp: int
) -> list[Regularizer]:
    """Attach the method's penalty or constraint to the layers of the blocks."""
    how = {"mode": "prox", "every": 10}
    if run.method == "spectral decay":
        regs = [Regularizer(model, torchortho.TraceNorm(), "blocks", alpha=run.alpha)]
        how = {"mode": "decoupled", "every": 5}
    elif run.method in NORMS:
        regs = [Regularizer(model, NORMS[run.method], "blocks", alpha=run.alpha)]
    elif run.method in ("LowRank", "Rank"):
        regs, how["ramp"] = [], ramp
        layers = [layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
        keep = 1 - (1 - run.share) * size(model) / sum(map(size, layers))
        for layer in layers:
            rank = int(keep * size(layer) / sum(layer.weight.shape))
            if run.method == "Rank":
                regs.append(Regularizer(layer, constraints.Rank(rank)))
            else:
                regs.append(Regularizer(layer, torchortho.LowRank(rank), alpha=run.alpha))
    else:
        regs = []
    for reg in regs:
        reg.attach(optimizer, **how)
    return regs


def pretrain(run: Run, data: list[Tensor], protocol: Protocol) -> nn.Module:
    torch.manual_seed(run.seed)
    model = LanguageModel(protocol.width, 4 * protocol.width, protocol)
    if run.method == "dense":
        model = widest_within(run.share * size(model), protocol)
    model.to(protocol.device)
    optimizer = adamw(model, run.lr, run.decay, protocol)
    regs = regularize(model, optimizer, run, ramp=len(data))
    train(model, optimizer, data, protocol)
    for reg in regs:
        reg.finish()
    return model


def smaller(model: nn.Module, cut: str, share: float, data: list[Tensor]) -> nn.Module:
    """Return a copy of the model that has been cut to a share of its parameters."""
    if cut == "none":
        return copy.deepcopy(model)
    inputs = [batch[:, :-1] for batch in data]
    if cut == "narrow":
        return narrow(model, keep=share, data=inputs, verbose=False)
    budget = share * size(model)
    if cut == "narrow, compress":
        width = int(share * model.blocks[0].mlp[1].out_features)
        model = narrow(model, width=width, data=inputs, verbose=False)
    return compress(model, "blocks", keep=budget / size(model), data=data, loss=loss, verbose=False)


def study(method: str, texts: dict[str, Tensor], protocol: Protocol) -> list[Point]:
    """Choose a setting for each cut and size on seed 0, and run it on the other seeds."""
    torch.set_num_threads(1)

    def stream(seed: int) -> list[Tensor]:
        return list(batches(texts["train"], protocol.steps * 6 // 5, seed, protocol))

    @functools.cache
    def pretrained(run: Run) -> nn.Module:
        return pretrain(run, stream(run.seed)[: protocol.steps], protocol)

    @functools.cache
    def measure(cut: str, share: float, run: Run) -> tuple[int, float, float]:
        """Return the parameters after the cut, and the loss at each stage."""
        data = stream(run.seed)
        small = smaller(pretrained(run), cut, share, data[:16])
        before = score(small, texts, run.seed, protocol)
        train(small, adamw(small, RETRAINING_LR, 0.0, protocol), data[protocol.steps :], protocol)
        return size(small), before, score(small, texts, run.seed, protocol)

    def result(cut: str, share: float, setting: Setting, seed: int) -> tuple[int, float, float]:
        run = Run(method, seed, share if method in TRAINED_TO_SIZE else None, **setting)
        return measure(cut, share, run)

    def merit(cut: str, share: float, setting: Setting) -> float:
        return -np.mean(result(cut, share, setting, 0)[1:])

    points: list[Point] = []
    for cut, shares in CUTS.get(method, {"compress": SHARES}).items():
        for share in shares:
            judge = functools.partial(merit, cut, share)
            first = max([METHODS[method], *(point.setting for point in points)], key=judge)
            setting = climb(judge, first, FACTORS, protocol.margin)
            runs = np.array([result(cut, share, setting, s + 1) for s in range(protocol.seeds)])
            points.append(Point(method, cut, share, setting, round(runs[:, 0].mean()), runs[:, 1:]))
            print(line(points[-1]), flush=True)
    return points


def line(point: Point) -> str:
    losses = " → ".join(mean_and_error(stage, 3) for stage in point.losses.T)
    model = f"{point.method:19}{point.cut:17}{point.parameters:10,}"
    return f"{model}  {losses}  {describe(point.setting)}"


def draw(points: list[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    uncut = max(points, key=lambda point: point.share)
    curves: dict[str, list[Point]] = {}
    for point in sorted(points, key=lambda point: point.share):
        if point is not uncut:
            label = f"AdamW, {point.cut}" if point.method == "AdamW" else point.method
            curves.setdefault(label, []).append(point)
    for stage, ax in enumerate(figure.subplots(1, len(STAGES), sharey=True)):
        for label, own in curves.items():
            losses = [point.losses[:, stage].mean() for point in own]
            sizes = [point.parameters for point in own]
            ax.plot(sizes, losses, "o-", markersize=4, label=None if stage else label)
        level = uncut.losses[:, stage].mean()
        ax.axhline(level, color="0.5", linestyle=":", label=None if stage else "uncut")
        ax.set(xscale="log", xlabel="parameters", title=STAGES[stage].capitalize())
        ticks = [share * uncut.parameters for share in SHARES]
        ax.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
        ax.minorticks_off()
    figure.axes[0].set_ylabel("test loss, nats a character")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, help="a file for the figure; it needs matplotlib")
    parser.add_argument("--jobs", type=int, default=2, help="processes (default: 2)")
    options, protocol = parse(parser)

    print(f"Test loss in nats a character: mean ± standard error of {protocol.seeds} seeds")
    print(f"{'method':19}{'cut':17}parameters  after the cut → and retraining  setting", flush=True)
    run = functools.partial(study, texts=load(options.data), protocol=protocol)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        points = [point for own in pool.map(run, METHODS) for point in own]
    if options.plot:
        draw(points, options.plot)


if __name__ == "__main__":
    main()

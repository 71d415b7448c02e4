"""Keep a network able to learn through a long sequence of tasks, and compare ways to do so.

    python plasticity.py [--data FOLDER] [--plot plasticity.png]
    python plasticity.py --quick

Each task shuffles the pixels and the labels of Fashion-MNIST anew. Every batch is scored before it
is learnt, so the accuracy says how fast the network still learns. Every method is tuned by the same
rule, with a seed and images that are not used again.

FOLDER holds Fashion-MNIST; see fashion_mnist.py.
"""

import argparse
import functools
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fashion_mnist import Data, parse, read
from torch import Tensor, nn
from tuning import Setting, climb, describe, mean_and_error

import torchortho
from torchortho import constraints

WIDTH, BATCH = 100, 32
#: The steps from one use of the penalty, the constraint or the Parseval step to the next.
EVERY = 5

#: Where each method's search begins. Every weight starts with orthogonal rows of length "scale",
#: which is also the length to which the last four methods hold them.
METHODS = {
    "Adam": {"lr": 2e-3, "scale": 1.0},
    "AdamW": {"lr": 2e-3, "scale": 1.0, "strength": 0.3},
    "L2 toward the start": {"lr": 3e-3, "scale": 2**0.5, "strength": 0.03},
    "shrink and perturb": {"lr": 2e-3, "scale": 1.0, "strength": 1e-3, "noise": 4e-3},
    "shrink and perturb, told of each task": {"lr": 3e-3, "scale": 2**0.5, "strength": 27.0},
    "rows rescaled by hand": {"lr": 3e-3, "scale": 2**0.5},
    "Parseval step by hand": {"lr": 3e-3, "scale": 2**0.5, "strength": 0.5},
    "orthonormality penalty": {"lr": 3e-3, "scale": 2**0.5, "strength": 9.0},
    "Orthonormal constraint": {"lr": 3e-3, "scale": 2**0.5},
}
#: The factor by which the search moves each setting.
FACTORS = {"strength": 3.0, "lr": 1.5, "scale": 2**0.5, "noise": 3.0}
COLOURS = ("0.7", "0.3", "C2", "C8", "C4", "C5", "C3", "C1", "C0")


class Protocol(NamedTuple):
    tasks: int = 40
    steps: int = 150
    #: The least gain in accuracy, in points, for which tuning moves to another setting.
    margin: float = 0.1
    seeds: int = 5


QUICK = Protocol(tasks=4, steps=15, margin=math.inf, seeds=2)


class Result(NamedTuple):
    method: str
    setting: Setting
    #: In %, for each seed and task.
    accuracy: np.ndarray
    #: The second layer's weight after the first seed's last task.
    weight: np.ndarray


def load(folder: Path | None) -> tuple[Data, Data]:
    """Return a third of the images to tune on, and the rest to report on."""
    images, labels = read(folder, "train")
    images, third = nn.functional.avg_pool2d(images, 2).flatten(1), len(labels) // 3
    images = (images - images[:third].mean(0)) / images[:third].std()
    return (images[:third], labels[:third]), (images[third:], labels[third:])


def tasks(data: Data, seed: int, protocol: Protocol) -> Iterator[Data]:
    images, labels = data
    shuffled = functools.partial(torch.randperm, generator=torch.Generator().manual_seed(seed))
    for _ in range(protocol.tasks):
        chosen = shuffled(len(labels))[: protocol.steps * BATCH]
        yield images[chosen][:, shuffled(images.shape[1])], shuffled(10)[labels[chosen]]


def network(inputs: int, scale: float) -> nn.Sequential:
    sizes = [(inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 10)]
    layers = [nn.Linear(*size) for size in sizes]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, scale)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]


@torch.no_grad()
def correct_by_hand(method: str, weights: list[Tensor], setting: Setting, step: int) -> None:
    """Apply the baselines that change the weights after the optimizer's step."""
    scale, strength = setting["scale"], setting.get("strength", 0.0)
    for W in weights:
        if method == "shrink and perturb":
            W.mul_(1 - strength).add_(torch.randn_like(W), alpha=setting["noise"])
        elif method == "rows rescaled by hand" and W.ndim == 2:
            W.mul_(scale / W.norm(dim=1, keepdim=True))
        elif method == "Parseval step by hand" and W.ndim == 2 and step % EVERY == 0:
            W.copy_((1 + strength) * W - strength / scale**2 * W @ W.T @ W)


def learn(
    method: str, setting: Setting, data: Data, seed: int, protocol: Protocol
) -> tuple[list[float], nn.Sequential]:
    """Return the accuracy on each task, and the network after the last."""
    torch.manual_seed(seed)
    scale, strength = setting["scale"], setting.get("strength", 0.0)
    model = network(data[0].shape[1], scale)
    weights = list(model.parameters())
    initial = [weight.detach().clone() for weight in weights]
    decay = strength if method == "AdamW" else 0.0
    optimizer = torch.optim.AdamW(weights, setting["lr"], weight_decay=decay, fused=True)

    if method == "orthonormality penalty":
        penalty = torchortho.Orthogonality(power=2, target=scale**2)
        reg = torchortho.Regularizer(model, penalty, alpha=strength, layout="wide")
        reg.attach(optimizer, mode="decoupled", every=EVERY)
    elif method == "Orthonormal constraint":
        reg = torchortho.Regularizer(model, constraints.Orthonormal(scale))
        reg.attach(optimizer, mode="prox", every=EVERY)

    accuracies = []
    for images, labels in tasks(data, seed, protocol):
        if method == "shrink and perturb, told of each task":
            fresh = network(images.shape[1], scale)
            for weight, drawn in zip(weights, fresh.parameters(), strict=True):
                weight.data.lerp_(drawn.data, strength / (1 + strength))
            optimizer.state.clear()
        right = 0
        for step, (x, y) in enumerate(
            zip(images.split(BATCH), labels.split(BATCH), strict=True), 1
        ):
            optimizer.zero_grad()
            logits = model(x)
            right += int((logits.argmax(1) == y).sum())
            nn.functional.cross_entropy(logits, y).backward()
            if method == "L2 toward the start":
                for weight, first in zip(weights, initial, strict=True):
                    weight.grad.add_(weight.data - first, alpha=strength)
            optimizer.step()
            correct_by_hand(method, weights, setting, step)
        accuracies.append(100 * right / len(labels))
    return accuracies, model


def late(accuracy: np.ndarray) -> np.ndarray:
    """Return the mean over the last quarter of the tasks."""
    return accuracy[..., -accuracy.shape[-1] // 4 :].mean(-1)


def study(method: str, folder: Path | None, protocol: Protocol) -> Result:
    """Tune a method on seed 0, and run the best setting on the other seeds."""
    torch.set_num_threads(1)
    tuning, reported = load(folder)

    def score(setting: Setting) -> float:
        return late(np.array(learn(method, setting, tuning, 0, protocol)[0]))

    setting = climb(score, METHODS[method], FACTORS, protocol.margin)
    runs = [learn(method, setting, reported, s + 1, protocol) for s in range(protocol.seeds)]
    accuracy = np.array([accuracies for accuracies, _ in runs])
    return Result(method, setting, accuracy, runs[0][1][2].weight.detach().numpy())


def line(result: Result) -> str:
    first, last = result.accuracy[:, 0].mean(), mean_and_error(late(result.accuracy), 1)
    return f"{result.method:39}{first:10.1f}{last:>14}  {describe(result.setting)}"


def draw(results: list[Result], path: Path) -> None:
    """Draw each method's accuracy, and what became of one layer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    curves, spectra = figure.subplots(1, 2, width_ratios=(3, 2))
    for result, colour in zip(results, COLOURS, strict=True):
        style = {"color": colour, "linewidth": 2.5 if "rthonormal" in result.method else 1.2}
        label = f"{result.method}: {late(result.accuracy).mean():.1f}%"
        accuracy = result.accuracy.mean(0)
        curves.plot(range(1, len(accuracy) + 1), accuracy, label=label, **style)
        sigma = np.linalg.svdvals(result.weight)
        spectra.plot(range(1, len(sigma) + 1), sigma / sigma[0], **style)
    curves.set(xlabel="task", ylabel="accuracy while learning it, %", title="Learning new tasks")
    spectra.set(xlabel="index", ylabel="singular value / largest", title="A layer at the end")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, reverse=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, help="a file for the figure; it needs matplotlib")
    options = parse(parser)
    protocol = QUICK if options.quick else Protocol()

    print(f"Accuracy in %: mean ± standard error of {protocol.seeds} seeds")
    print(f"{'method':39}first task  last quarter  setting", flush=True)
    run, results = functools.partial(study, folder=options.data, protocol=protocol), []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(run, METHODS):
            results.append(result)
            print(line(result), flush=True)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()

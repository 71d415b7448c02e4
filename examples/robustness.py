"""Train networks whose answers provably survive small changes to an image, in several ways.

    python robustness.py [--data FOLDER]
    python robustness.py --quick

No change of length r moves a network's outputs by more than L·r, where L is the product of its
layers' gains. An image is therefore *certified* if the right class leads by over √2·L·r. The gains
are computed from the trained layers, whatever the method promised, and a gradient search then tries
to break the certificates.

FOLDER holds Fashion-MNIST; see fashion_mnist.py.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fashion_mnist import Data, parse, read
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from tuning import Setting, climb, describe, mean_and_error

import torchortho
from torchortho import constraints

RADIUS, BATCH, WIDTH = 0.5, 256, 128
NETWORKS = ("dense", "convolutional")

#: Where each method's search begins. The loss multiplies the outputs by "sharpness".
FIRST = {"lr": 4e-3, "sharpness": 2.0}
METHODS = {
    "AdamW": {"lr": 4e-3, "sharpness": 0.25, "decay": 3.0},
    "torch's spectral_norm": FIRST,
    "clipping by hand": FIRST,
    "SpectralBound": FIRST,
    "torch's orthogonal": FIRST,
    "polar factor by hand": FIRST,
    "Orthonormal": FIRST,
}
#: The factor by which the search moves each setting.
FACTORS = {"sharpness": 2.0, "lr": 2.0, "decay": 3.0}
CONSTRAINTS = {
    "SpectralBound": constraints.SpectralBound(),
    "Orthonormal": constraints.Orthonormal(),
}
#: What each projection by hand multiplies the singular values by.
PROJECTIONS = {
    "clipping by hand": lambda sigma: 1 / sigma.clamp_min(1),
    "polar factor by hand": lambda sigma: 1 / sigma,
}


class Protocol(NamedTuple):
    steps: int = 400
    #: The test images that the gradient search tries, and its steps on each.
    searched: int = 1000
    search_steps: int = 30
    #: The least gain in certified accuracy, in points, for which tuning moves to another setting.
    margin: float = 0.2
    seeds: int = 3


QUICK = Protocol(steps=15, searched=50, search_steps=5, margin=math.inf, seeds=2)


class Result(NamedTuple):
    network: str
    method: str
    setting: Setting
    #: For each seed: clean and certified accuracy, and that after the gradient search, in %.
    accuracies: np.ndarray
    #: The images, of all seeds, whose answer the search changed within their certified radius.
    broken: int


class MaxMin(nn.Module):
    """Sorts pairs of channels, which unlike ReLU keeps the length of every small change."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        excess = (first - second).relu()
        return torch.cat([second + excess, first - excess], 1)


class MatrixConv(nn.Module):
    """A convolution that stores its filters as one matrix, as torch's ``orthogonal`` needs."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.shape, self.geometry = conv.weight.shape, (conv.stride, conv.padding)
        self.weight, self.bias = nn.Parameter(conv.weight.detach().flatten(1)), conv.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.conv2d(x, self.weight.reshape(self.shape), self.bias, *self.geometry)


def load(folder: Path | None) -> dict[str, Data]:
    """Return the images less their mean, with a sixth of the training set kept for validation."""
    (images, labels), (test, test_labels) = read(folder, "train"), read(folder, "test")
    sixth = len(labels) // 6
    mean = images[sixth:].mean(0)
    return {
        "train": (images[sixth:] - mean, labels[sixth:]),
        "validation": (images[:sixth] - mean, labels[:sixth]),
        "test": (test - mean, test_labels),
    }


def weighted(model: nn.Sequential) -> list[nn.Module]:
    return [layer for layer in model if not isinstance(layer, MaxMin | nn.Flatten)]


def build(network: str, method: str) -> nn.Sequential:
    if network == "dense":
        body = [nn.Flatten(), nn.Linear(784, WIDTH), MaxMin(), nn.Linear(WIDTH, WIDTH)]
    else:
        body = [nn.Conv2d(1, 8, 4, 2, 1), MaxMin(), nn.Conv2d(8, 16, 4, 2, 1), MaxMin()]
        body += [nn.Flatten(), nn.Linear(784, WIDTH)]
    model = nn.Sequential(*body, MaxMin(), nn.Linear(WIDTH, 10))
    for layer in weighted(model):
        nn.init.orthogonal_(layer.weight)
    if method == "torch's spectral_norm":
        for layer in weighted(model):
            parametrizations.spectral_norm(layer)
    elif method == "torch's orthogonal":
        model = nn.Sequential(*(MatrixConv(m) if isinstance(m, nn.Conv2d) else m for m in model))
        for layer in weighted(model):
            parametrizations.orthogonal(layer, orthogonal_map="cayley")  # The quickest of the maps.
    return model


@torch.no_grad()
def project(weight: Tensor, factor: Callable[[Tensor], Tensor]) -> None:
    """Rescale the singular values through the Gram matrix, which is far quicker than an SVD."""
    rows = weight.flatten(1)
    squares, U = torch.linalg.eigh(rows @ rows.T)
    rows.copy_((U * factor(squares.clamp_min(0).sqrt())) @ U.T @ rows)


def training(
    model: nn.Sequential, method: str, setting: Setting, data: Data, steps: int
) -> Iterator[None]:
    """Train at a rate that falls to 0, and pause after every step."""
    decay = setting.get("decay", 0.0)
    optimizer = torch.optim.AdamW(model.parameters(), setting["lr"], weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    if method in CONSTRAINTS:
        reg = torchortho.Regularizer(model, CONSTRAINTS[method])
        reg.attach(optimizer, mode="prox")
    images, labels = data
    for batch in torch.randint(len(labels), (steps, BATCH)):
        optimizer.zero_grad()
        logits = setting["sharpness"] * model(images[batch])
        nn.functional.cross_entropy(logits, labels[batch]).backward()
        optimizer.step()
        schedule.step()
        if method in PROJECTIONS:
            for layer in weighted(model):
                project(layer.weight, PROJECTIONS[method])
        yield
    if method in CONSTRAINTS:
        reg.finish()


@torch.no_grad()
def lipschitz_bound(model: nn.Sequential) -> float:
    """Return the product of the layers' true gains, each from the whole matrix of its map."""
    x, bound = torch.zeros(1, 1, 28, 28), 1.0
    for layer in model:
        if layer in weighted(model):
            basis = torch.eye(x.numel()).view(-1, *x.shape[1:])
            matrix = (layer(basis) - layer(0 * x)).flatten(1).double()
            gram = matrix @ matrix.T if len(matrix) < len(matrix.T) else matrix.T @ matrix
            bound *= torch.linalg.eigvalsh(gram)[-1].sqrt().item()
        x = layer(x)
    return bound


def lead(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Return by how much the right class's output exceeds the largest of the others."""
    logits, right = model(images), nn.functional.one_hot(labels, 10).bool()
    return logits[right] - logits.masked_fill(right, -math.inf).amax(1)


def survives(model: nn.Module, data: Data, radii: Tensor, steps: int) -> Tensor:
    """Say which answers stay right while projected gradient descent lowers their lead."""
    (images, labels), radii = data, radii.view(-1, 1, 1, 1)
    change, right = torch.zeros_like(images), torch.ones(len(labels), dtype=torch.bool)

    def length(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True).clamp_min(1e-20)

    for step in range(steps):
        leads = lead(model, images + change.requires_grad_(), labels)
        right &= leads > 0
        (gradient,) = torch.autograd.grad(leads.sum(), change)
        change = change.detach() - (1 - step / steps) * radii * gradient / length(gradient)
        change *= (radii / length(change)).clamp_max(1)
    return right


def study(network: str, method: str, folder: Path | None, protocol: Protocol) -> Result:
    """Tune a method for certified accuracy on seed 0, and run that setting on the other seeds."""
    torch.set_num_threads(1)
    data = load(folder)

    def certify(setting: Setting, seed: int, part: str) -> tuple[nn.Module, Tensor]:
        """Train a network, and return it with each image's certified radius, negative if wrong."""
        torch.manual_seed(seed)
        model = build(network, method)
        list(training(model, method, setting, data["train"], protocol.steps))
        model.eval().requires_grad_(False)
        return model, lead(model, *data[part]) / (math.sqrt(2) * lipschitz_bound(model))

    def percent(flags: Tensor) -> float:
        return 100 * flags.float().mean().item()

    def score(setting: Setting) -> float:
        return percent(certify(setting, 0, "validation")[1] > RADIUS)

    setting = climb(score, METHODS[method], FACTORS, protocol.margin)
    searched = tuple(tensor[: protocol.searched] for tensor in data["test"])
    accuracies, broken = [], 0
    for seed in range(1, protocol.seeds + 1):
        model, radii = certify(setting, seed, "test")
        own = radii[: protocol.searched]
        # The search is run at the study's radius, and just inside each image's own certificate.
        at_radius, at_own = (
            survives(model, searched, r, protocol.search_steps)
            for r in (torch.full_like(own, RADIUS), 0.999 * own.relu())
        )
        broken += int(((own > RADIUS) & ~at_radius | (own > 0) & ~at_own).sum())
        accuracies.append([percent(radii > 0), percent(radii > RADIUS), percent(at_radius)])
    return Result(network, method, setting, np.array(accuracies), broken)


def step_times(results: list[Result], data: Data, steps: int) -> np.ndarray:
    """Return the mean milliseconds of a step, from runs that take turns on one thread."""
    torch.set_num_threads(1)
    runs = [training(build(r.network, r.method), r.method, r.setting, data, steps) for r in results]
    seconds = np.zeros((steps // 5, len(runs)))
    for turn, (index, run) in itertools.product(range(steps // 5), enumerate(runs)):
        start = time.perf_counter()
        list(itertools.islice(run, 5))
        seconds[turn, index] = time.perf_counter() - start
    return 1000 * seconds[1:].mean(0) / 5  # The first turn also sets each run up.


def line(result: Result) -> str:
    accuracies = "".join(f"{mean_and_error(column, 1):>12}" for column in result.accuracies.T)
    name = f"{result.network:15}{result.method:22}"
    return f"{name}{accuracies}{result.broken:8}  {describe(result.setting)}"


def main() -> None:
    options = parse(argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    protocol = QUICK if options.quick else Protocol()

    print(f"Accuracy in %, at radius {RADIUS}: mean ± standard error of {protocol.seeds} seeds")
    print(f"{'network':15}{'method':29}clean   certified    searched  broken  setting", flush=True)
    run, results = functools.partial(study, folder=options.data, protocol=protocol), []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(run, *pair) for pair in itertools.product(NETWORKS, METHODS)]:
            results.append(job.result())
            print(line(results[-1]), flush=True)
    times = step_times(results, load(options.data)["train"], protocol.steps)
    for result, milliseconds in zip(results, times, strict=True):
        print(f"{result.network:15}{result.method:22}{milliseconds:6.1f} ms a step")


if __name__ == "__main__":
    main()

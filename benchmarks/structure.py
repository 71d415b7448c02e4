"""Exact structure in training, beside torch's parametrizations, geotorch, torchao and projection.

Every method gets the same learning rates, and keeps the best. ``steps`` times a step of one layer,
``optima`` solves ill-conditioned least squares, and ``ramp`` lowers a trained network's rank.
"""

import copy
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import geotorch
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parametrizations
from torchao.prototype.pat.optim import PruneOptimizer

import torchortho
from benchmarks._command import Floors, command
from benchmarks._harness import describe, race, table
from torchortho.constraints import Orthonormal, Rank, SpectralBound

Row = dict[str, str]
#: Prepares a layer for a learning rate and a number of steps. It returns the optimizer, and what
#: to call after each step and at the end.
Method = Callable[[nn.Linear, nn.Module, float, int], tuple[Any, Callable, Callable]]


def nothing() -> None:
    pass


def ours(
    penalty: torchortho.Penalty, mode: str = "prox", ramp: float = 0, **options: Any
) -> Method:
    def prepare(layer: nn.Linear, model: nn.Module, lr: float, steps: int) -> Any:
        optimizer = torch.optim.Adam(model.parameters(), lr)
        reg = torchortho.Regularizer(model, penalty, layer, alpha=0.1)
        reg.attach(optimizer, mode, ramp=int(ramp * steps), **options)
        return optimizer, nothing, reg.finish

    return prepare


def unconstrained(layer: nn.Linear, model: nn.Module, lr: float, steps: int) -> Any:
    return torch.optim.Adam(model.parameters(), lr), nothing, nothing


def parametrized(register: Callable[[nn.Linear], object]) -> Method:
    def prepare(layer: nn.Linear, model: nn.Module, lr: float, steps: int) -> Any:
        register(layer)
        return unconstrained(layer, model, lr, steps)

    return prepare


def projected(spectrum: Callable[[Tensor], Tensor]) -> Method:
    """Replace the singular values after each step, by the SVD of the tall orientation."""

    def prepare(layer: nn.Linear, model: nn.Module, lr: float, steps: int) -> Any:
        @torch.no_grad()
        def project() -> None:
            V, sigma, Uh = torch.linalg.svd(layer.weight.T, full_matrices=False)
            layer.weight.copy_((V * spectrum(sigma) @ Uh).T)

        return torch.optim.Adam(model.parameters(), lr), project, nothing

    return prepare


def by_gram_matrix(layer: nn.Linear, model: nn.Module, lr: float, steps: int) -> Any:
    """Make the rows orthonormal after each step, by an eigendecomposition in place of the SVD."""

    @torch.no_grad()
    def project() -> None:
        squares, U = torch.linalg.eigh(layer.weight @ layer.weight.T)
        layer.weight.copy_(U * squares.rsqrt() @ U.T @ layer.weight)

    return torch.optim.Adam(model.parameters(), lr), project, nothing


def by_torchao(k: int, ramp: float = 0) -> Method:
    def prepare(layer: nn.Linear, model: nn.Module, lr: float, steps: int) -> Any:
        share = 1 - (k + 0.5) / min(layer.weight.shape)
        own = {"params": [layer.weight], "prox_type": "MinRankConstraint", "min_sparsity": share}
        own |= {"group_type": "SVDGrouper", "min_sparsity_schedule": bool(ramp)}
        rest = [p for p in model.parameters() if p is not layer.weight]
        adam = torch.optim.Adam([own, {"params": rest}] if rest else [own], lr)
        end = int(ramp * steps) or sys.maxsize
        return PruneOptimizer(adam, healing_start_step=end), nothing, nothing

    return prepare


def by_geotorch(constraint: torchortho.Penalty, register: Callable, *settings: int) -> Method:
    """geotorch draws a new weight, so the projection of the layer's own is put back."""

    def keep_start(layer: nn.Linear) -> None:
        start = constraint.prox(layer.weight.detach(), 1.0)
        register(layer, "weight", *settings)
        layer.weight = start

    return parametrized(keep_start)


def truncated(k: int) -> Method:
    return projected(lambda sigma: sigma * (torch.arange(len(sigma), device=sigma.device) < k))


ORTHONORMAL = {
    "Orthonormal": ours(Orthonormal()),
    "torch's parametrization": parametrized(parametrizations.orthogonal),
    "geotorch": by_geotorch(Orthonormal(), geotorch.orthogonal),
    "projection": projected(torch.ones_like),
}


class Run:
    """One method training a copy of a model, with a learning rate that falls linearly to 0."""

    def __init__(self, method: Method, model: nn.Module, loss: Callable, lr: float, steps: int):
        torch.manual_seed(0)
        self.model, self.loss, self.lr = copy.deepcopy(model), loss, lr
        self.steps, self.count = steps, 0
        self.layer = next(part for part in self.model.modules() if isinstance(part, nn.Linear))
        self.optimizer, self.after, self.finish = method(self.layer, self.model, lr, steps)

    def step(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * max(1 - self.count / self.steps, 0.01)
        self.optimizer.zero_grad()
        self.loss(self.model, self.count).backward()
        self.optimizer.step()
        self.after()
        self.count += 1

    def complete(self) -> nn.Module:
        while self.count < self.steps:
            self.step()
        self.finish()
        return self.model.requires_grad_(False)


def step_times(shape: tuple[int, int], count: int, device: str, floors: Floors) -> list[Row]:
    """Fit a noisy orthonormal teacher, on batches of 256 and from an orthonormal start."""
    T, d = shape
    teacher = nn.init.orthogonal_(torch.empty(T, d)).to(device)
    X = torch.randn(17, 256, d, device=device)
    Y = X @ teacher.T + 0.3 * torch.randn(17, 256, T, device=device)
    layer = nn.Linear(d, T, bias=False, device=device)
    layer.weight.data = Orthonormal().prox(teacher + torch.randn_like(teacher) * 0.5 / d**0.5)

    def loss(model: nn.Module, step: int) -> Tensor:
        return mse_loss(model(X[step % 16]), Y[step % 16])

    def held_out(method: Method, lr: float) -> float:
        return mse_loss(Run(method, layer, loss, lr, count).complete()(X[16]), Y[16]).item()

    free = torchortho.Orthogonality(gamma=0)
    methods = {"Orthogonality by gradient": ours(free, "grad"), "Orthogonality by prox": ours(free)}
    methods |= ORTHONORMAL | {"projection by the Gram matrix": by_gram_matrix}
    best = {n: min((held_out(m, lr), lr) for lr in (1e-3, 3e-3, 1e-2)) for n, m in methods.items()}
    runs = {name: Run(method, layer, loss, 1e-3, 10**6) for name, method in methods.items()}
    times = {}
    # The slow methods take their turns apart, so that the quick ones get many.
    for names in ([*methods][:3], [*methods][3:]):
        times |= race(
            {name: runs[name].step for name in names}, device, min_seconds=min(count / 12, 2)
        )
    rows = []
    for name, run in runs.items():
        W = run.layer.weight.detach().double()
        cosines = (W @ W.T / W.norm(dim=1).outer(W.norm(dim=1))).fill_diagonal_(0)
        rows.append(
            {
                "shape": f"{T} × {d}",
                "method": name,
                "ms a step": f"{1e3 * times[name]:.1f}",
                "largest cosine": f"{cosines.abs().max():.0e}",
                "loss": f"{best[name][0]:.4f}",
                "at lr": f"{best[name][1]:g}",
            }
        )
    by_prox = times["Orthogonality by prox"] / times["Orthogonality by gradient"]
    floors.at_most(3, f"{T} × {d}: time by prox / by gradient", by_prox)
    rival, title = "torch's parametrization", f"{T} × {d}, Orthonormal against torch"
    floors.at_least(5 if d == T else 20, f"{title}: speed-up", times[rival] / times["Orthonormal"])
    floors.at_most(1, f"{title}: loss ratio", best["Orthonormal"][0] / best[rival][0])
    return rows


def optima(count: int, device: str, floors: Floors) -> list[Row]:
    """Fit 12 targets to 24 features whose variances span a factor of 100, in whole batches."""
    rotation = torch.linalg.qr(torch.randn(24, 24)).Q
    X = (torch.randn(200, 24) * torch.logspace(0, -1, 24) @ rotation).to(device)
    Y = X @ torch.randn(24, 12, device=device) * 0.3 + 0.1 * torch.randn(200, 12, device=device)
    layer = nn.Linear(24, 12, bias=False, device=device)
    datafit = torchortho.losses.LeastSquares(X, Y)

    def loss(model: nn.Module, step: int) -> Tensor:
        return (model(X) - Y).square().sum() / (2 * len(X))

    contests = {
        Rank(4): {
            "Rank": ours(Rank(4)),
            "geotorch": by_geotorch(Rank(4), geotorch.low_rank, 4),
            "torchao": by_torchao(4),
            "torchao, with its ramp": by_torchao(4, 0.5),
            "projection": truncated(4),
        },
        SpectralBound(): {
            "SpectralBound": ours(SpectralBound()),
            "torch's parametrization": parametrized(parametrizations.spectral_norm),
            "projection": projected(lambda sigma: sigma.clamp_max(1)),
        },
        Orthonormal(): ORTHONORMAL,
    }
    rows = []
    for constraint, methods in contests.items():
        optimum = torchortho.solve(datafit, constraint, restarts=3, progress=False).objective
        for name, method in methods.items():
            # A result that is off the set is put on it first, so that none wins by straying.
            ends = [Run(method, layer, loss, lr, count).complete() for lr in (1e-2, 3e-2)]
            ratio = min(datafit(constraint.prox(end.weight)).item() for end in ends) / optimum
            rows.append({"set": repr(constraint), "method": name, "loss / optimum": f"{ratio:.3f}"})
            if name == type(constraint).__name__:
                floors.at_most(1.01, f"{name}: loss / optimum", ratio)
    return rows


def lower_rank(count: int, device: str) -> list[Row]:
    """Take the first layer of a trained 64-128-10 network on digits to rank 4, on three seeds."""
    digits = load_digits()
    X = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
    y = torch.tensor(digits.target, device=device)
    methods = {
        "Rank": ours(Rank(4)),
        "Rank, ramp": ours(Rank(4), ramp=0.5),
        "Rank, ramp, every=10": ours(Rank(4), ramp=0.5, every=10),
        "geotorch": by_geotorch(Rank(4), geotorch.low_rank, 4),
        "torchao, with its ramp": by_torchao(4, 0.5),
        "projection": truncated(4),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
    seen: list[float] = []  # the losses of the current run's batches

    def batch_loss(batches: Tensor, model: nn.Module, step: int) -> Tensor:
        value = cross_entropy(model(X[batches[step]]), y[batches[step]])
        seen.append(value.item())
        return value

    for seed in range(3):
        torch.manual_seed(seed)
        train, *held_out = torch.randperm(len(X), device=device).split([1200, 300, 297])
        loss = partial(batch_loss, train[torch.randint(1200, (count, 64), device=device)])
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
        model = Run(unconstrained, model, loss, 1e-2, count).complete().requires_grad_()
        for name, method in methods.items():
            tried = []
            for lr in (3e-3, 1e-2):
                seen.clear()
                end = Run(method, model, loss, lr, count).complete()
                validation, test = (cross_entropy(end(X[i]), y[i]).item() for i in held_out)
                tried.append((validation, test, max(seen)))
            results[name].append(min(tried)[1:])
    rows = []
    for name, found in results.items():
        losses, peaks = zip(*found, strict=True)
        error = statistics.stdev(losses) / math.sqrt(len(losses))
        rows.append({"method": name, "test loss": f"{statistics.mean(losses):.3f} ± {error:.3f}"})
        rows[-1]["highest loss of a batch"] = f"{statistics.mean(peaks):.2f}"
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = command(__doc__)
    parser.add_argument("--only", choices=["steps", "optima", "ramp"])
    options, floors = parser.parse_args(arguments), Floors()
    quick, device = options.quick, options.device
    square, wide = [(8, 8), (4, 16)] if quick else [(512, 512), (256, 1024)]
    parts = [
        ("steps", partial(step_times, square, 3 if quick else 96, device, floors)),
        ("steps", partial(step_times, wide, 3 if quick else 24, device, floors)),
        ("optima", partial(optima, 4 if quick else 1000, device, floors)),
        ("ramp", partial(lower_rank, 4 if quick else 400, device)),
    ]
    print(describe(device))
    for name, part in parts:
        if options.only in (None, name):
            torch.manual_seed(0)
            print(f"\n{table(part())}", flush=True)
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

"""The cost of a spectral step at a real layer's width, beside the other ways to take one.

Each contestant trains one linear layer by fused Adam on batches of 256, from a start near a noisy
teacher. A time is that of a whole step, forward and backward passes included.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.utils.parametrizations import spectral_norm
from torchao.prototype.pat.optim import PruneOptimizer

import torchortho
from benchmarks._command import Floors, command
from benchmarks._harness import describe, race, table
from torchortho.constraints import Rank, SpectralBound

LR = 3e-4
#: Given a copy of the layer, returns the model to train and the call that updates it.
Method = Callable[[nn.Linear], tuple[nn.Module, Callable[[], object]]]


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), LR, fused=True)


def plain(layer: nn.Module) -> tuple[nn.Module, Callable[[], object]]:
    return layer, adam(layer).step


def ours(penalty: torchortho.Penalty, alpha: float, layer: nn.Linear):
    optimizer = adam(layer)
    torchortho.Regularizer(layer, penalty, alpha=alpha).attach(optimizer, "prox")
    return layer, optimizer.step


def by_torchao(k: int, layer: nn.Linear):
    group = {"params": [layer.weight], "prox_type": "MinRankConstraint", "group_type": "SVDGrouper"}
    group["min_sparsity"] = 1 - (k + 0.5) / min(layer.weight.shape)
    return layer, PruneOptimizer(torch.optim.Adam([group], LR, fused=True)).step


def two_factors(k: int, layer: nn.Linear):
    return plain(torchortho.training.factorize(layer, rank=k))


def warm_projection(k: int, layer: nn.Linear):
    """One step of subspace iteration by Householder QR, which does not correct for Adam."""
    optimizer, W = adam(layer), layer.weight.detach()
    basis = torch.linalg.svd(W, full_matrices=False).Vh[:k].contiguous()

    def step() -> None:
        optimizer.step()
        Q = torch.linalg.qr(W @ basis.T).Q
        torch.mm(Q.T, W, out=basis)
        torch.mm(Q, basis, out=W)

    return layer, step


def low_rank(penalty: Rank, k: int) -> dict[str, Method]:
    return {
        repr(penalty): partial(ours, penalty, 1.0),
        "warm projection by hand": partial(warm_projection, k),
        "two factors": partial(two_factors, k),
        "torchao": partial(by_torchao, k),
    }


class Contest(NamedTuple):
    shape: tuple[int, int]
    #: The teacher's singular values.
    spectrum: Tensor
    methods: dict[str, Method]
    #: The most plain steps that a method's step may cost.
    floors: dict[str, float]


def contests(scale: int) -> list[Contest]:
    """``scale`` divides the sizes, for a quick run."""
    square, wide = (1024 // scale,) * 2, (512 // scale, 2048 // scale)
    k, half = 32 // scale, wide[0] * wide[1] // sum(wide) // 2
    trace, support = torchortho.TraceNorm(), torchortho.SpectralKSupportNorm(8, squared=True)
    thin = low_rank(Rank(k), k) | {
        "TraceNorm": partial(ours, trace, 0.15),
        "squared k-support": partial(ours, support, 0.04),
    }
    full = {
        "TraceNorm": partial(ours, trace, 0.02),
        "SpectralBound": partial(ours, SpectralBound(1.0), 1.0),
        "torch's spectral_norm": lambda layer: plain(spectral_norm(layer)),
    }
    thin_floors = {repr(Rank(k)): 2.5, "TraceNorm": 3, "squared k-support": 3}
    halved = low_rank(Rank(keep=0.5), half)
    return [
        Contest(square, torch.linspace(1.5, 0.5, k), thin, thin_floors),
        Contest(wide, torch.linspace(1.5, 0.5, half), halved, {"Rank(keep=0.5)": 3.2}),
        Contest(wide, torch.linspace(1.1, 0.3, wide[0]), full, {"TraceNorm": 7}),
    ]


def run(contest: Contest, steps: int, device: str, floors: Floors) -> list[dict[str, str]]:
    (T, d), count = contest.shape, len(contest.spectrum)
    U, V = (torch.linalg.qr(torch.randn(side, count)).Q for side in (T, d))
    teacher = (U * contest.spectrum @ V.T).to(device)
    X = torch.randn(65, 256, d, device=device)
    Y = X @ teacher.T + 0.1 * torch.randn(65, 256, T, device=device)
    start = nn.Linear(d, T, bias=False, device=device)
    start.weight.data = teacher + torch.randn_like(teacher) * 0.02 / d**0.5
    models, runs = {}, {}
    for name, method in {"plain": plain, **contest.methods}.items():
        models[name], update = method(copy.deepcopy(start))
        batches = iter(range(10**9))

        def step(model=models[name], update=update, batches=batches) -> None:
            index = next(batches) % 64
            model.zero_grad()
            (mse_loss(model(X[index]), Y[index]) * (T / 2)).backward()
            update()

        runs[name] = step
        # torchao decomposes at every step, so it needs no warming, and that would take long.
        for _ in range(2 if name == "torchao" else steps):
            step()
    times = race(runs, device, rounds=max(1, steps // 6), min_seconds=0)
    rows = []
    for name, model in models.items():
        with torch.no_grad():
            sigma = torch.linalg.svdvals(model.eval()(torch.eye(d, device=device)))
        ratio = times[name] / times["plain"]
        rows.append(
            {
                "layer": f"{T} × {d}",
                "method": name,
                "ms a step": f"{1e3 * times[name]:.1f}",
                "plain steps": f"{ratio:.2f}",
                "rank": str(int((sigma > 1e-4 * sigma[0]).sum())),
                "σ₁": f"{sigma[0]:.3f}",
            }
        )
        if name in contest.floors:
            floors.at_most(contest.floors[name], f"{T} × {d}, {name}: plain steps", ratio)
    return rows


def main(arguments: list[str] | None = None) -> None:
    options, floors = command(__doc__).parse_args(arguments), Floors()
    torch.manual_seed(0)
    print(describe(options.device))
    for contest in contests(16 if options.quick else 1):
        rows = run(contest, 2 if options.quick else 120, options.device, floors)
        print(f"\n{table(rows)}", flush=True)
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

"""Race each penalty's forward and backward against hand-written autograd, eager and compiled.

"Peak MiB" is what torch allocates beyond the input, the gradient included. "Product rate" is the
operations that our method needs, per second, over the rate of a large square product in the same
run. The floors are set for a CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

import torchortho as to
from benchmarks import _handwritten as by_hand
from benchmarks._command import Floors, command
from benchmarks._harness import (
    describe,
    forward_backward,
    matrix_product_rate,
    peak_bytes,
    race,
    table,
)

MIB = 2**20


@dataclass
class Race:
    name: str
    shape: tuple[int, int]
    ours: to.Penalty
    #: The hand-written formulas by name. The first is the one that is also compiled.
    theirs: dict[str, Callable[[Tensor], Tensor]]
    #: The least ratio that ``--check`` accepts, to a formula or to the quickest, "eager".
    floors: dict[str, float] = field(default_factory=dict)
    #: The operations in the matrix products that our method needs, given T and d.
    flops: Callable[[int, int], float] | None = None
    #: The most MiB that ``--check`` accepts.
    memory_limit: float | None = None


def orthogonality(shape: tuple[int, int], floor: float) -> Race:
    theirs = {"abs": by_hand.orthogonality, "norm": by_hand.orthogonality_by_norm}
    return Race("orthogonality", shape, to.Orthogonality(), theirs, {"eager": floor}, triangle)


def triangle(T: int, d: int) -> float:
    return 3.0 * T * T * d


def disjoint(name: str, gamma: float) -> Race:
    theirs = {"sums": partial(by_hand.disjoint_support, gamma=gamma)}
    return Race(name, (1024, 1024), to.DisjointSupport(gamma=gamma), theirs, {"eager": 1})


def spectral(shape: tuple[int, int], floor: float) -> Race:
    formula = partial(by_hand.spectral_k_support_squared, k=8)
    theirs = {"gram": partial(formula, gram=True), "svdvals": formula}
    ours = to.SpectralKSupportNorm(8, squared=True)
    return Race("spectral k-support", shape, ours, theirs, {"svdvals": floor, "eager": 1})


def familiar(name: str, ours: to.Penalty, formula: Callable[[Tensor], Tensor]) -> Race:
    return Race(f"familiar: {name}", (1024, 1024), ours, {"one line": formula}, {"eager": 1})


RACES = [
    orthogonality((4096, 768), 2),
    orthogonality((8192, 256), 4),
    orthogonality((64, 2560), 1),
    Race("orthogonality", (32768, 256), to.Orthogonality(), {}, {}, triangle, 1024),
    Race(
        "squared cosines",
        (8192, 256),
        to.Orthogonality(power=2, normalize=True),
        {"d × d": partial(by_hand.orthogonality, power=2, normalize=True)},
        {"eager": 1},
        lambda T, d: 4.0 * T * d * d,
    ),
    disjoint("disjoint supports", 1),
    disjoint("disjoint supports, γ = 0", 0),
    spectral((768, 3072), 2),
    spectral((64, 4096), 3),
    spectral((1024, 1024), 1),
    familiar("ℓ₁", to.L1Norm(), lambda W: W.abs().sum()),
    familiar("group lasso", to.GroupLasso(), lambda W: W.norm(dim=1).sum()),
    familiar("operator norm", to.OperatorNorm(), lambda W: torch.linalg.matrix_norm(W, 2)),
    familiar(
        "unsquared orthogonality",
        to.Orthogonality(power=2, target=1, squared=False),
        lambda W: (W @ W.T - torch.eye(len(W), device=W.device)).norm(),
    ),
]


def measure(
    case: Race, device: str, rate: float, compiled: bool, quick: bool, floors: Floors
) -> dict[str, object]:
    """Return a race's row of the table."""
    shape = tuple(max(16, size // 64) for size in case.shape) if quick else case.shape
    W = torch.randn(shape, device=device) / shape[1] ** 0.5
    runs = {name: forward_backward(f, W) for name, f in {"ours": case.ours, **case.theirs}.items()}
    for name in case.theirs:
        ours, theirs = runs["ours"](), runs[name]()
        # Products within rounding error of zero may differ in sign, so this is no tighter.
        if (ours - theirs).norm() > 0.02 * theirs.norm():
            raise AssertionError(f"{case.name}: our gradient is not that of {name}")
    if compiled and case.theirs:
        torch.compiler.reset()
        formula = torch.compile(next(iter(case.theirs.values())), dynamic=False)
        runs["compiled"] = forward_backward(formula, W)
    times = race(runs, device, rounds=3 if case.theirs else 1, min_seconds=0 if quick else 1.5)
    memory = [peak_bytes(runs["ours"], device)]
    if case.theirs:
        quickest = min(case.theirs, key=times.__getitem__)
        times["eager"] = times[quickest]
        memory.append(peak_bytes(runs[quickest], device))
    ratios = {name: time / times["ours"] for name, time in times.items()}
    title = " × ".join(map(str, shape))
    for name, floor in case.floors.items():
        floors.at_least(floor, f"{case.name}, {title}: speed-up over {name}", ratios[name])
    if case.memory_limit:
        floors.at_most(case.memory_limit, f"{case.name}, {title}: peak MiB", memory[0] / MIB)
    return {
        "Penalty": case.name,
        "Shape": title,
        "ms": f"{1e3 * times['ours']:.4g}",
        **{
            f"vs {name}": f"{ratios[name]:.1f}×" if name in ratios else ""
            for name in ("eager", "compiled", "svdvals")
        },
        "Peak MiB (eager)": f"{memory[0] / MIB:.1f}"
        + "".join(f" ({m / MIB:.1f})" for m in memory[1:]),
        "Product rate": f"{case.flops(*shape) / times['ours'] / rate:.0%}" if case.flops else "",
    }


def spectral_accuracy(device: str, quick: bool) -> list[dict[str, object]]:
    """Compare our float32 errors with those of a float32 SVD, both against float64."""
    T, d = (24, 40) if quick else (256, 1024)
    U, V = (torch.linalg.qr(torch.randn(n, T, dtype=torch.float64)).Q for n in (T, d))
    spectra = {
        "flat, 1 to 0.5": torch.linspace(1, 0.5, T),
        "decaying, 1 to 1e-2": torch.logspace(0, -2, T),
        "decaying, 1 to 1e-4": torch.logspace(0, -4, T),
    }
    ours = to.SpectralKSupportNorm(8, squared=True)
    theirs = partial(by_hand.spectral_k_support_squared, k=8)
    rows = []
    for name, sigma in spectra.items():
        W = ((U * sigma) @ V.T).to(device, torch.float32)
        value, gradient = theirs(W.double()), forward_backward(theirs, W.double())()
        row: dict[str, object] = {"Spectrum": name}
        for label, penalty in (("ours", ours), ("float32 SVD", theirs)):
            error = (forward_backward(penalty, W)() - gradient).norm() / gradient.norm()
            row[f"Value, {label}"] = f"{abs(penalty(W) / value - 1):.0e}"
            row[f"Gradient, {label}"] = f"{error:.0e}"
        rows.append(row)
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = command(__doc__)
    parser.add_argument("--only", default="", help="race the penalties whose name holds this")
    parser.add_argument("--no-compile", action="store_true", help="skip the compiled baseline")
    options, floors = parser.parse_args(arguments), Floors()
    cases = [case for case in RACES if options.only in case.name]
    if not cases:
        parser.error(f"no penalty's name holds {options.only!r}")
    torch.manual_seed(0)
    rate = matrix_product_rate(options.device)
    print(f"{describe(options.device)}; float32 products at {rate / 1e9:.0f} GFLOP/s\n")
    compiled = not options.no_compile
    print(table([measure(x, options.device, rate, compiled, options.quick, floors) for x in cases]))
    print("\n" + table(spectral_accuracy(options.device, options.quick)))
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

"""Race each penalty's forward and backward against hand-written autograd, eager and compiled.

python -m benchmarks.penalties [--device cuda] [--only TEXT] [--no-compile] [--quick]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torchortho as to
from benchmarks import _handwritten as by_hand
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
    theirs: Callable[[Tensor], Tensor] | None
    #: The least ratio to eager that we accept, on a CPU.
    floor: float | None = None
    #: The operations in the matrix products that our method needs, given T and d.
    flops: Callable[[int, int], float] | None = None
    memory_limit: int | None = None


def orthogonality(shape: tuple[int, int], floor: float) -> Race:
    ours, theirs = to.Orthogonality(), by_hand.orthogonality
    return Race("orthogonality", shape, ours, theirs, floor, triangle)


def triangle(T: int, d: int) -> float:
    return 3.0 * T * T * d


def spectral(shape: tuple[int, int], floor: float) -> Race:
    theirs = partial(by_hand.spectral_k_support_squared, k=8)
    return Race(
        "spectral k-support", shape, to.SpectralKSupportNorm(8, squared=True), theirs, floor
    )


RACES = [
    orthogonality((4096, 768), 2),
    orthogonality((8192, 256), 4),
    orthogonality((64, 2560), 1),
    Race("orthogonality", (32768, 256), to.Orthogonality(), None, None, triangle, 1024 * MIB),
    Race(
        "squared cosines",
        (8192, 256),
        to.Orthogonality(power=2, normalize=True),
        partial(by_hand.orthogonality, power=2, normalize=True),
        flops=lambda T, d: 4.0 * T * d * d,
    ),
    Race("disjoint supports", (1024, 1024), to.DisjointSupport(), by_hand.disjoint_support, 15),
    Race(
        "disjoint supports, γ = 0",
        (1024, 1024),
        to.DisjointSupport(gamma=0),
        partial(by_hand.disjoint_support, gamma=0),
        15,
    ),
    spectral((768, 3072), 2),
    spectral((64, 4096), 3),
    spectral((1024, 1024), 1),
]


def measure(case: Race, device: str, rate: float, compiled: bool, quick: bool) -> dict[str, object]:
    shape = tuple(max(16, size // 64) for size in case.shape) if quick else case.shape
    W = torch.randn(shape, device=device) / shape[1] ** 0.5
    runs = {"ours": forward_backward(case.ours, W)}
    if case.theirs:
        runs["eager"] = forward_backward(case.theirs, W)
        ours, theirs = runs["ours"](), runs["eager"]()
        # Products within rounding error of zero may differ in sign, so this is no tighter.
        if (ours - theirs).norm() > 0.02 * theirs.norm():
            raise AssertionError(f"{case.name}: the two gradients differ")
        if compiled:
            torch.compiler.reset()
            runs["compiled"] = forward_backward(torch.compile(case.theirs, dynamic=False), W)
    times = race(runs, device, rounds=5 if case.theirs else 1, min_seconds=0 if quick else 2)
    memory = {name: peak_bytes(runs[name], device) for name in ("ours", "eager") if name in runs}

    def ratio(name: str) -> str:
        return f"{times[name] / times['ours']:.1f}×" if name in times else ""

    target = ""
    if case.floor and device == "cpu" and not quick:
        met = times["eager"] / times["ours"] >= case.floor
        target = f"{case.floor:g}× {'met' if met else 'MISSED'}"
    elif case.memory_limit and not quick:
        met = memory["ours"] < case.memory_limit
        target = f"{case.memory_limit // MIB} MiB {'met' if met else 'MISSED'}"
    return {
        "Penalty": case.name,
        "Shape": " × ".join(map(str, shape)),
        "ms": f"{1e3 * times['ours']:.4g}",
        "vs eager": ratio("eager"),
        "vs compiled": ratio("compiled"),
        "Peak MiB (eager)": " ".join(
            f"{size / MIB:.1f}" if name == "ours" else f"({size / MIB:.1f})"
            for name, size in memory.items()
        ),
        "Product rate": f"{case.flops(*shape) / times['ours'] / rate:.0%}" if case.flops else "",
        "Floor": target,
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default="", help="race the penalties whose name holds this")
    parser.add_argument("--no-compile", action="store_true", help="skip the compiled baseline")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to check that it runs")
    options = parser.parse_args(arguments)
    cases = [case for case in RACES if options.only in case.name]
    if not cases:
        parser.error(f"no penalty's name holds {options.only!r}")
    torch.manual_seed(0)
    rate = matrix_product_rate(options.device)
    print(f"{describe(options.device)}; float32 products at {rate / 1e9:.0f} GFLOP/s\n")
    compiled = not options.no_compile
    print(table([measure(case, options.device, rate, compiled, options.quick) for case in cases]))
    print("\n" + table(spectral_accuracy(options.device, options.quick)))


if __name__ == "__main__":
    main()

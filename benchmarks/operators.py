"""Race the k-support proxes against modopt, lripy and bisection, in float64 on the CPU.

python -m benchmarks.operators [--check] [--quick]     (needs the ``bench`` extra)
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from lripy import proxnormrast_square
from modopt.opt.proximity import KSupportNorm as ModoptKSupport

import torchortho as to
from benchmarks import _handwritten as by_hand
from benchmarks._harness import describe, race, table

STEP = 0.5


class Rival(NamedTuple):
    name: str
    run: Callable[[], np.ndarray]
    #: The least speed-up that ``--check`` accepts.
    floor: float


def compare(
    name: str, ours: Callable[[], torch.Tensor], rivals: list[Rival], short: list[str]
) -> list[dict[str, object]]:
    """Return a row for each rival, and add to ``short`` the floors that are not reached."""
    times = race({"ours": ours, **{rival.name: rival.run for rival in rivals}}, rounds=3)
    rows = []
    for rival in rivals:
        expected, ratio = rival.run(), times[rival.name] / times["ours"]
        difference = np.abs(ours().numpy() - expected).max() / np.abs(expected).max()
        if ratio < rival.floor:
            short.append(f"{name}: {ratio:.2f}× {rival.name}, under {rival.floor:g}×")
        rows.append(
            {
                "Prox of ½‖·‖²": name,
                "ms": f"{1e3 * times['ours']:.4g}",
                "Against": rival.name,
                "Ratio": f"{ratio:.1f}×",
                "Largest difference": f"{difference:.0e}",
            }
        )
    return rows


def vectors(
    count: int, length: int, k: int, floor: float, short: list[str]
) -> list[dict[str, object]]:
    Z = torch.randn(count, length, dtype=torch.float64)
    ours, theirs, rows = to.KSupportNorm(k, squared=True), ModoptKSupport(STEP, k), Z.numpy()
    rivals = [
        Rival("bisection", lambda: by_hand.k_support_prox(Z, k, STEP).numpy(), 1),
        Rival("modopt", lambda: np.stack([theirs.op(row) for row in rows]), floor),
    ]
    name = f"k-support, {count:,} × {length:,}, k = {k}"
    return compare(name, lambda: ours.prox(Z, STEP), rivals, short)


def matrix(shape: tuple[int, int], method: str, short: list[str]) -> list[dict[str, object]]:
    Z = torch.randn(shape, dtype=torch.float64)
    ours = to.SpectralKSupportNorm(8, squared=True, method=method)
    rival = Rival("lripy", lambda: proxnormrast_square(Z.numpy(), 8, 2, STEP)[0], 2)
    name = f'spectral k-support, {shape[0]} × {shape[1]}, method="{method}"'
    return compare(name, lambda: ours.prox(Z, STEP), [rival], short)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a ratio is under its floor")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to check that it runs")
    options, short = parser.parse_args(arguments), list[str]()
    torch.manual_seed(0)
    if options.quick:
        rows = vectors(10, 100, 10, 0, short) + matrix((16, 32), "auto", short)
    else:
        rows = vectors(1000, 100, 10, 25, short) + vectors(1, 10**6, 1000, 2, short)
        rows += matrix((768, 3072), "auto", short) + matrix((768, 3072), "gram", short)
    print(f"{describe()}\n\n{table(rows)}")
    if options.check and short:
        raise SystemExit("\n".join(short))


if __name__ == "__main__":
    main()

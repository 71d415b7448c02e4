"""Race the k-support proxes against modopt's and lripy's, in float64 on the CPU.

python -m benchmarks.operators [--quick]     (needs the ``bench`` extra)
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from lripy import proxnormrast_square
from modopt.opt.proximity import KSupportNorm as ModoptKSupport

import torchortho as to
from benchmarks._harness import describe, race, table

STEP = 0.5


def compare(
    name: str,
    rival: str,
    floor: float | None,
    ours: Callable[[], torch.Tensor],
    theirs: Callable[[], np.ndarray],
) -> dict[str, object]:
    expected = theirs()
    difference = np.abs(ours().numpy() - expected).max() / np.abs(expected).max()
    times = race({"ours": ours, "theirs": theirs}, rounds=3)
    ratio = times["theirs"] / times["ours"]
    return {
        "Prox of ½‖·‖²": name,
        "ms": f"{1e3 * times['ours']:.4g}",
        "Against": rival,
        "Ratio": f"{ratio:.1f}×",
        "Largest difference": f"{difference:.0e}",
        "Floor": f"{floor:g}× {'met' if ratio >= floor else 'MISSED'}" if floor else "",
    }


def vectors(count: int, length: int, k: int, floor: float | None) -> dict[str, object]:
    Z = torch.randn(count, length, dtype=torch.float64)
    ours, theirs, rows = to.KSupportNorm(k, squared=True), ModoptKSupport(STEP, k), Z.numpy()
    return compare(
        f"k-support, {count:,} × {length:,}, k = {k}",
        "modopt",
        floor,
        lambda: ours.prox(Z, STEP),
        lambda: np.stack([theirs.op(row) for row in rows]),
    )


def matrix(shape: tuple[int, int], method: str, floor: float | None) -> dict[str, object]:
    Z = torch.randn(shape, dtype=torch.float64)
    ours = to.SpectralKSupportNorm(8, squared=True, method=method)
    return compare(
        f'spectral k-support, {shape[0]} × {shape[1]}, method="{method}"',
        "lripy",
        floor,
        lambda: ours.prox(Z, STEP),
        lambda: proxnormrast_square(Z.numpy(), 8, 2, STEP)[0],
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to check that it runs")
    torch.manual_seed(0)
    if parser.parse_args(arguments).quick:
        rows = [vectors(10, 100, 10, None), matrix((16, 32), "auto", None)]
    else:
        rows = [vectors(1000, 100, 10, 25), vectors(1, 10**6, 1000, 2)]
        rows += [matrix((768, 3072), method, 2) for method in ("auto", "gram")]
    print(f"{describe()}\n\n{table(rows)}")


if __name__ == "__main__":
    main()

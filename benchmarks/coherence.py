"""Coherence, forward plus backward, against the two formulas that people write by hand."""

import argparse

import torch
from torch import Tensor, nn

from benchmarks._harness import describe, forward_backward, peak_bytes, race, table
from torchortho import Coherence

LEAST_SPEED_UP, MOST_BYTES = 3.0, 2**30


def by_autograd(W: Tensor) -> Tensor:
    """Differentiate through the whole matrix of cosines."""
    units = nn.functional.normalize(W, dim=-1)
    return (units @ units.mT).fill_diagonal_(0).abs().max(-1).values.square().sum()


def by_search(W: Tensor) -> Tensor:
    """Find the neighbours outside autograd, some rows at a time, and differentiate those pairs."""
    units, nearest = nn.functional.normalize(W, dim=-1), []
    size = 512 if W.is_cpu else 8192
    with torch.no_grad():
        for start in range(0, len(W), size):
            cosines = units[start : start + size] @ units.mT
            cosines.diagonal(start).zero_()
            nearest.append(cosines.abs_().max(-1).indices)
    return (units * units.index_select(0, torch.cat(nearest))).sum(-1).square().sum()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if short of a floor")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to check that it runs")
    options = parser.parse_args(arguments)
    raced, large = [(64, 8), (128, 8)] if options.quick else [(4096, 384), (65536, 256)]
    torch.manual_seed(0)
    W, functions = (
        torch.randn(raced),
        {"ours": Coherence(), "autograd": by_autograd, "search": by_search},
    )
    runs = {name: forward_backward(function, W) for name, function in functions.items()}
    for run in runs.values():
        torch.testing.assert_close(run(), runs["ours"]())
    times = race(runs, min_seconds=0 if options.quick else 5)
    rows = [
        {
            "Formula": name,
            "ms": f"{1e3 * time:.0f}",
            "Over ours": f"{time / times['ours']:.1f}×",
            "Peak MiB": f"{peak_bytes(runs[name]) / 2**20:.0f}",
        }
        for name, time in times.items()
    ]
    print(f"{describe('cpu')}; float32, {raced[0]} × {raced[1]}\n\n{table(rows)}\n")
    memory = peak_bytes(forward_backward(Coherence(), torch.randn(large)))
    print(f"{large[0]} × {large[1]} peaks at {memory / 2**20:.0f} MiB.")
    if options.check and times["autograd"] < LEAST_SPEED_UP * times["ours"]:
        raise SystemExit(f"Coherence is under {LEAST_SPEED_UP:g}× autograd.")
    if options.check and memory >= MOST_BYTES:
        raise SystemExit(f"Coherence takes {MOST_BYTES / 2**30:g} GiB or more.")


if __name__ == "__main__":
    main()

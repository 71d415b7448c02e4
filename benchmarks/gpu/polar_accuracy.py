"""Measure ``method="polar"`` against the float64 Gram decomposition, on a CPU.

The "halves" columns round every factor to float16 as CUDA does, and sum in the CPU's float32.
"""

import argparse
from unittest import mock

import torch

import torchortho as to
from benchmarks._harness import describe, table
from benchmarks.gpu.problems import SPECTRA, by, distance, evaluate, with_spectrum
from torchortho import _polar


def measure(name: str, shape: tuple[int, int]) -> dict[str, str]:
    """Return the worst errors over the trace norm, a k-support norm and a (k, p) norm."""
    W, norms = with_spectrum(name, *shape), [(1, 2.0), (8, 2.0), (min(shape) // 8, 3.0)]
    # The float32 input's own noise floor decides which directions get no gradient.
    exact = [evaluate(to.SpectralKSupportNorm(*kp, method="gram"), W) for kp in norms]
    row = {"Spectrum": name}
    for label, halves in (("", False), (", halves", True)):
        with mock.patch.object(_polar, "has_mixed_products", return_value=halves):
            ours = [evaluate(to.SpectralKSupportNorm(*kp, method="polar"), W) for kp in norms]
        for index, part in enumerate(("Value", "Gradient")):
            errors = [distance(a[index], b[index]) for a, b in zip(ours, exact, strict=True)]
            row[part + label] = f"{max(errors):.0e}"
    return row


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to check that it runs")
    shape = (16, 24) if parser.parse_args(arguments).quick else (512, 768)
    torch.manual_seed(0)
    print(f"{describe()}; float32, {by(shape)}\n")
    print(table([measure(name, shape) for name in SPECTRA]))


if __name__ == "__main__":
    main()

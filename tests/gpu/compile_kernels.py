"""Compile, with no GPU, the kernels that real calls would launch, and describe their code.

``python -m tests.gpu.compile_kernels 90 bfloat16:plain:large ...`` prints a JSON line for each.
Triton specialises the launches itself, so alignments and constants are those of a real run.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import torchortho as to
from benchmarks.gpu import checks, problems
from torchortho._kernels import fused

#: For each class of tile, a shape that needs padding and masks, and a model's shape.
SHAPES = {
    "tiny": (3, 13, 200),
    "small": (3, 150, 77),
    "large": (2, 1801, 200),
    "model": (4096, 768),
}


class Driver:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiler:
    """Stands in for a kernel, and compiles where that would launch."""

    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            result = self.kernel.warmup(*args, grid=grid, **kwargs)
            self.compiled[result.hash] = result

        return launch


def describe(kernel, capability):
    ptx = kernel.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(capability).path, "-v", f"-arch={target}", source]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return {
        "kernel": kernel.name,
        "products": sorted(
            set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]+", ptx))
        ),
        "pipelined": "cp.async" in ptx,
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", report.stderr))),
        "registers": int(re.search(r"Used (\d+) registers", report.stderr)[1]),
        "serialised": "serialized" in report.stderr,
        "shared": kernel.metadata.shared,
    }


def call(precision, form, size):
    """Call the penalty; a form that ends in "!" asks for no gradient."""
    options, shape = dict(checks.FORMS[form.rstrip("!")]), SHAPES[size]
    if "K" in options:
        options["K"] = checks.coupling(options["K"], shape[-2])[0]
    with problems.precision(precision) as dtype:
        W = torch.zeros(shape, dtype=dtype, requires_grad=not form.endswith("!"))
        inputs = [W, W] if options.pop("other", None) else [W]
        to.Orthogonality(**options, backend="triton")(*inputs)


def main(capability, *calls):
    triton.runtime.driver.set_active(Driver(int(capability)))
    compiled = {}
    for name in ("measure_rows", "pair_slopes", "finish_rows"):
        setattr(fused.kernels, name, Compiler(getattr(fused.kernels, name), compiled))
    fused.check = fused.add_product = lambda *args, **kwargs: None
    for label in calls:
        known = len(compiled)
        call(*label.split(":"))
        for kernel in list(compiled.values())[known:]:
            print(json.dumps({"call": label, **describe(kernel, int(capability))}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

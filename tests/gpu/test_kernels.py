"""The Triton kernels, run and compiled. Triton picks one or the other once for each process."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import checks

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

#: The shared memory that one program may use, by compute capability. An 8.6 card has the least.
SHARED = {80: 99 * 1024, 90: 227 * 1024}
#: Every precision and class of tile, and the forms that need most registers at the largest.
CALLS = [
    "bfloat16:plain:model",
    "bfloat16:cosines:model",
    "bfloat16:dense K:large",
    "float16:squared cosines in groups:large",
    "tf32:cosines:large",
    "float32:target:large",
    "bfloat16:other, squared cosines:small",
    "tf32:groups:tiny",
    "float16:squares!:tiny",
]
#: The whole product takes some ten minutes for each target. Run it after changing a tile.
if os.environ.get("TORCHORTHO_COMPILE_ALL"):
    CALLS += [
        f"{precision}:{form}:{size}"
        for precision in checks.TOLERANCES
        for form in checks.FORMS
        for size in ("tiny", "small", "large", "model")
    ]


def python(*arguments, interpret=False):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


@needs_triton
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_kernels_run(marks):
    arguments = "-m", "pytest", "-q", "--tb=short", "-m", marks, "tests/gpu/kernel_suite.py"
    assert " passed" in python(*arguments, interpret=not torch.cuda.is_available())


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED)
def test_the_kernels_compile_to_tensor_cores_without_spills(capability):
    output = python("-m", "tests.gpu.compile_kernels", str(capability), *CALLS)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {k["kernel"] for k in kernels} == {"measure_rows", "pair_slopes", "finish_rows"}
    assert not [k for k in kernels if k["spilled"] or k["shared"] > SHARED[capability]]
    for kernel in kernels:
        precision, _, size = kernel["call"].split(":")
        if kernel["kernel"] != "pair_slopes":
            continue
        assert kernel["pipelined"] and not kernel["serialised"], kernel
        if precision == "float32":
            assert not kernel["products"], "TF32 is off, so no factor may be rounded"
            continue
        # Hopper's warpgroup instruction takes 64 rows or more.
        instruction = "wgmma" if capability == 90 and size != "tiny" else "mma.sync"
        factor = {"bfloat16": "bf16", "float16": "f16", "tf32": "tf32"}[precision]
        assert kernel["products"], kernel
        for product in kernel["products"]:
            assert product.startswith(instruction) and f".f32.{factor}.{factor}" in product, kernel
    if capability == 90:
        # Two programs share a multiprocessor, so that one multiplies while the other stores.
        assert max(k["registers"] for k in kernels if k["call"] in CALLS[:2]) <= 128


def test_triton_is_optional_and_loaded_late():
    script = """
import sys, pytest, torch, torchortho as to
W = torch.eye(3, requires_grad=True)
(to.Orthogonality()(W) + to.TraceNorm(method="polar")(W)).backward()
assert "triton" not in sys.modules
sys.modules["triton"] = None
with pytest.raises(ImportError, match="needs Triton 3.6 or later"):
    to.Orthogonality(backend="triton")(W)
del sys.modules["triton"]
import importlib.util
if importlib.util.find_spec("triton"):
    with pytest.raises(ValueError, match="needs CUDA tensors.*TRITON_INTERPRET=1"):
        to.Orthogonality(backend="triton")(W)
print(W.grad.trace().item())
"""
    assert float(python("-c", script)) == pytest.approx(6, rel=1e-3)

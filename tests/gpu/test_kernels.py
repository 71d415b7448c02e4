"""The Triton kernels, run and compiled. Triton picks one or the other once for each process."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torchortho as to
from benchmarks.gpu import checks, problems
from torchortho import _kernels
from torchortho._kernels.pairs import Pairs

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

#: The KiB of shared memory that one program may use, by compute capability.
SHARED = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
#: Every precision and class of tile, and the forms that need most registers at the largest.
CALLS = [
    "bfloat16:cosines:model",
    "float32:target:large",
    "bfloat16:plain:model",
    "bfloat16:dense K:large",
    "float16:squared cosines in groups:large",
    "tf32:cosines:large",
    "bfloat16:other, squared cosines:small",
    "float32:cosines:small",
    "tf32:groups:tiny",
    "float16:squares!:tiny",
]
#: The whole product takes some ten minutes for each target. Run it after changing a tile.
EVERYTHING = bool(os.environ.get("TORCHORTHO_COMPILE_ALL"))
if EVERYTHING:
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
    calls = CALLS if EVERYTHING or capability == 90 else CALLS[:2]
    output = python("-m", "tests.gpu.compile_kernels", str(capability), *calls)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {k["kernel"] for k in kernels} == {"measure_rows", "pair_slopes", "finish_rows"}
    assert not [k for k in kernels if k["spilled"] or k["shared"] > 1024 * SHARED[capability]]
    for kernel in kernels:
        precision, _, size = kernel["call"].split(":")
        if kernel["kernel"] != "pair_slopes":
            continue
        assert kernel["pipelined"] and not kernel["serialised"], kernel
        # With TF32 off, a float32 factor is split into bfloat16 terms rather than rounded.
        factor = {"float16": "f16", "tf32": "tf32"}.get(precision, "bf16")
        instruction, types = "mma.sync", f".f32.{factor}.{factor}"
        # The wide instructions of Hopper and Blackwell take 64 rows or more.
        if capability == 90 and size != "tiny":
            instruction = "wgmma"
        elif capability == 100 and size != "tiny":
            instruction, types = "tcgen05.mma", f"kind::{factor.removeprefix('b')}"
        assert kernel["products"], kernel
        for product in kernel["products"]:
            assert product.startswith(instruction) and types in product, kernel
    if capability == 90:
        # Two programs share a multiprocessor, so that one multiplies while the other stores.
        assert max(k["registers"] for k in kernels if k["call"] in CALLS[0:3:2]) <= 128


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


@needs_triton
@pytest.mark.parametrize(
    ("shape", "precision", "options", "card", "taken"),
    [
        ((16384, 768), "bfloat16", {}, (9, 0), True),
        ((16384, 768), "float32", {}, (8, 6), True),
        ((16384, 768), "float16", {}, (12, 0), True),
        ((16384, 768), "float16", {}, (7, 5), False),
        ((512, 768), "bfloat16", {}, (9, 0), False),
        ((4096, 768), "tf32", {}, (9, 0), False),
        ((8192, 2048), "bfloat16", {"power": 2}, (9, 0), False),
        ((8192, 2048), "bfloat16", {"power": 2, "normalize": True}, (9, 0), True),
        ((8192, 2048), "float32", {"power": 2, "normalize": True}, (9, 0), False),
        ((65536, 256), "bfloat16", {"power": 2, "normalize": True}, (9, 0), False),
    ],
)
def test_auto_takes_the_kernels_on_any_card(
    shape, precision, options, card, taken, stand_in, monkeypatch
):
    monkeypatch.setattr(_kernels, "trial", SimpleNamespace(passes=lambda *_: True), raising=False)
    stand_in.capability = card
    with problems.precision(precision) as dtype:
        for kind, expected in (dtype, taken), (torch.float64, False):
            W = torch.zeros((), dtype=kind, device="cuda").expand(1, *shape)
            assert _kernels._suits_kernels([W], Pairs(**options), (True,)) == expected


@needs_triton
def test_the_kernels_refuse_an_old_card_by_name(stand_in):
    stand_in.capability = (7, 5)
    with pytest.raises(ValueError, match=r"8\.0 or above, but the weights are on stand-in"):
        to.Orthogonality(backend="triton")(torch.eye(3, device="cuda"))


def test_auto_does_without_triton(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    W = torch.zeros((), device="cuda").expand(1, 16384, 768)
    assert not _kernels._suits_kernels([W], Pairs(), (True,))


@needs_triton
def test_a_kernel_is_launched_on_the_weights_card(stand_in, monkeypatch):
    from torchortho._kernels import fused

    def stop(*_):
        raise LookupError(f"on card {torch.cuda.current_device()}")

    monkeypatch.setattr(fused, "_measure", stop)
    with pytest.raises(LookupError, match="on card 1"):
        to.Orthogonality(backend="triton")(torch.eye(3, device="cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_auto_on_cuda_agrees_with_torch_at_a_size_for_the_kernels():
    W = problems.lattice(4096, 512, device="cuda").bfloat16()
    expected = problems.evaluate(to.Orthogonality(gamma=0, backend="torch"), W)
    penalty = to.Orthogonality(gamma=0)
    for ours in (penalty, torch.compile(penalty, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(problems.evaluate(ours, W), expected)
    torch.testing.assert_close(torch.func.grad(penalty)(W) / 64, expected[1])

"""The choice of exact method and of driver, for tensors described rather than allocated."""

from types import SimpleNamespace

import pytest
import torch

from torchortho._linalg.methods import exact_method, svd_driver


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "method", "driver"),
    [
        ("cpu", (9, 16, 32), torch.float32, "gram", None),
        ("cpu", (40, 50), torch.float64, "svd", None),
        ("mps", (40, 50), torch.float32, "svd", None),
        ("cuda", (500, 32, 32), torch.bfloat16, "svd", None),
        ("cuda", (500, 16, 33), torch.float32, "gram", "gesvd"),
        ("cuda", (4096, 11008), torch.float32, "gram", "gesvd"),
        ("cuda", (4096, 11008), torch.float64, "svd", None),
    ],
)
def test_the_choice(kind, shape, dtype, method, driver):
    W = SimpleNamespace(shape=shape, dtype=dtype, device=torch.device(kind), is_cuda=kind == "cuda")
    assert [exact_method(name, W) for name in ("auto", "polar")] == [method, method]
    assert [exact_method(name, W) for name in ("svd", "gram")] == ["svd", "gram"]
    assert svd_driver(W) == driver

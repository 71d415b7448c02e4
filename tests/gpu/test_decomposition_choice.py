"""Which decomposition, and which of cuSOLVER's drivers, a matrix gets on its device."""

import pytest
import torch

import torchortho as to
from tests.penalties.cases import assert_near, value_and_gradient
from torchortho._linalg.methods import exact_method, svd_driver
from torchortho.training import product_penalty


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
def test_the_choice(kind, shape, dtype, method, driver, stand_in):
    W = torch.zeros((), dtype=dtype, device=kind).expand(shape)
    assert [exact_method(name, W) for name in ("auto", "polar")] == [method, method]
    assert exact_method("svd", W) == "svd"
    assert exact_method("gram", W) == ("svd" if kind == "mps" else "gram")
    assert svd_driver(W) == driver


@pytest.mark.parametrize("batch", [(33_000,), (200, 165), (2, 16_500)])
def test_a_batch_beyond_cusolvers_limit(batch, gpu):
    W, penalty = torch.randn(*batch, 2, 3), to.TraceNorm(method="gram", reduction="none")
    for function in penalty, lambda W: value_and_gradient(penalty, W)[1]:
        assert_near(function(W.to(gpu)), function(W), 1e-5)
    found = product_penalty(penalty, W.mT.to(gpu), W.to(gpu))
    assert_near(found, W.square().sum((-2, -1)), 1e-5)

"""Penalties of B A from its factors, against the same penalties of the formed product."""

import pytest
import torch

import torchortho
from tests.stand_in import Recorder
from torchortho.training import product_penalty


class MeanRoot(torchortho.Penalty):
    """Depends on the number of singular values, and is not homogeneous."""

    def forward(self, sigma):
        return (1 + sigma.square()).sqrt().mean()


PENALTIES = [
    torchortho.TraceNorm(),
    torchortho.TraceNorm(squared=True),
    torchortho.SpectralKSupportNorm(2),
    torchortho.SpectralKSupportNorm(2.5, 3.0, squared=True),
    torchortho.SpectralKSupportNorm(6, float("inf")),
    torchortho.SpectralBoxNorm(0.1, 1.0, 2, squared=True),
    torchortho.SpectralBoxNorm(0.1, 1.0, 6),
    torchortho.Spectral(MeanRoot()),
]
TRACE = PENALTIES[0]


def factors(case):
    """Return small multiples of 1/4, so that every dtype holds the same factors."""
    m, r, n = {"r above m": (3, 5, 9), "r above both": (2, 5, 3)}.get(case, (11, 4, 9))
    B, A = torch.randint(-8, 9, (m, r)) / 4, torch.randint(-8, 9, (r, n)) / 4
    if case in ("B is 0", "both are 0"):
        B.zero_()
    if case in ("A is 0", "both are 0"):
        A.zero_()
    if case == "dead column":
        B[:, 0] = 0
    if case == "repeats":
        B[:, 1], A[3] = B[:, 0], -A[2]
    if case == "cancels":
        B[:, 2:], A[2:] = B[:, :2], -A[:2]
    if case == "ties":
        B, A = torch.eye(m, r), torch.eye(r, n)
    return B, A


def evaluate(function, B, A):
    B, A = B.detach().requires_grad_(), A.detach().requires_grad_()
    value = function(B, A)
    return value, *torch.autograd.grad(1.5 * value, (B, A))


CASES = ["full", "r above m", "r above both", "B is 0", "A is 0", "both are 0"]
CASES += ["dead column", "repeats", "cancels", "ties"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("penalty", PENALTIES, ids=repr)
def test_equals_the_penalty_of_the_product(penalty, case, device):
    B, A = (x.to(device) for x in factors(case))
    expected = evaluate(lambda B, A: penalty(-0.5 * B @ A), B.double(), A.double())
    for dtype, tol in [(torch.float64, 1e-9), (torch.float32, 2e-5), (torch.bfloat16, 1e-2)]:
        found = evaluate(
            lambda B, A: product_penalty(penalty, B, A, scaling=-0.5), B.to(dtype), A.to(dtype)
        )
        assert found[0].dtype == torch.promote_types(dtype, torch.float32)
        for ours, right in zip(found, expected, strict=True):
            assert (ours - right).abs().max() <= tol * max(1, right.abs().max())


def test_trace_norm_against_torch_and_finite_differences():
    B, A = (x.double().requires_grad_() for x in factors("full"))
    torch.testing.assert_close(product_penalty(TRACE, B, A), torch.linalg.norm(B @ A, "nuc"))
    assert torch.autograd.gradcheck(lambda B, A: product_penalty(TRACE, B, A), (B, A))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_moving_scale_between_the_factors_changes_nothing(dtype):
    B, A = (x.to(dtype) for x in factors("full"))
    scales = torch.tensor([2.0**60, 2.0**-60, 1.0, 2.0**20], dtype=dtype)

    def moved(B, A):
        return product_penalty(TRACE, B * scales, A / scales[:, None])

    expected = evaluate(lambda B, A: torch.linalg.norm(B @ A, "nuc"), B, A)
    torch.testing.assert_close(evaluate(moved, B, A), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_scales(scale):
    B, A = factors("full")
    value, of_B, of_A = evaluate(lambda B, A: product_penalty(TRACE, B, A), B * scale, A)
    expected = evaluate(lambda B, A: torch.linalg.norm(B @ A, "nuc"), B, A)
    torch.testing.assert_close((value / scale, of_B, of_A / scale), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_item_spoils_only_itself(bad, dtype):
    B, A = torch.randn(3, 7, 2, dtype=dtype), torch.randn(2, 5, dtype=dtype)
    B[1, 0, 0] = bad
    values = product_penalty(torchortho.TraceNorm(reduction="none"), B.requires_grad_(), A)
    values.sum().backward()
    assert values.isfinite().tolist() == [True, False, True]
    assert B.grad.isfinite().all((1, 2)).tolist() == [True, False, True]
    torch.testing.assert_close(values[2], torch.linalg.norm(B[2] @ A, "nuc"))


def test_nothing_larger_than_a_factor_is_made():
    with Recorder() as seen:
        evaluate(
            lambda B, A: product_penalty(TRACE, B, A), torch.randn(300, 4), torch.randn(4, 200)
        )
    assert seen.largest == 300 * 4


def test_autocast_vmap_and_meta():
    B, A = torch.randn(3, 7, 2), torch.randn(3, 2, 5)

    def function(B, A):
        return product_penalty(TRACE, B, A)

    expected = evaluate(function, B, A)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(evaluate(function, B, A), expected, rtol=0, atol=0)
    mapped = torch.func.vmap(torch.func.grad(function, (0, 1)))(B, A)
    torch.testing.assert_close(tuple(1.5 * g for g in mapped), expected[1:])
    assert evaluate(function, B.to("meta"), A.to("meta"))[1].shape == B.shape


def test_bad_arguments():
    B, A = factors("full")
    with pytest.raises(ValueError, match=r"\(\.\.\., m, r\)"):
        product_penalty(TRACE, A, B)
    with pytest.raises(TypeError, match="singular values"):
        product_penalty(torchortho.Orthogonality(), B, A)
    with pytest.raises(ValueError, match="scaling"):
        product_penalty(TRACE, B, A, scaling=float("nan"))

"""Every penalty's value and gradient, against its slow reference."""

import copy
import pickle

import pytest
import torch
from sklearn.base import clone

from tests.penalties.cases import assert_near, over, value_and_gradient


def per_item(case):
    return clone(case.penalty).set_params(reduction="none")


def uses_gram(case):
    return getattr(case.penalty, "method", None) == "gram"


@over()
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_value_and_gradient_match_the_reference(case, dtype, device):
    W = case.draw(device=device, dtype=dtype)
    value, gradient = value_and_gradient(case.penalty, W)
    expected, slope = value_and_gradient(case.reference, W.cpu().double())
    assert value.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert (gradient.dtype, gradient.device, value.shape) == (dtype, W.device, ())
    assert_near(value, expected, 1e-12 if dtype == torch.float64 else 2e-6)
    assert_near(
        gradient, slope, max(1e-10, 1e-5 * (dtype != torch.float64), torch.finfo(dtype).eps)
    )
    with torch.no_grad():
        assert_near(case.penalty(W), value, 1e-6)


@over()
def test_gradcheck(case, device):
    W = case.draw(2, device=device).requires_grad_()
    assert torch.autograd.gradcheck(per_item(case), W, fast_mode=True, check_batched_grad=True)


@over()
def test_batches_and_reductions(case, device):
    W = case.draw(2, 3, device=device)
    values = per_item(case)(W)
    singles = torch.stack([case.penalty(item) for item in W.flatten(0, 1)])
    assert_near(values, singles.view(2, 3), 1e-13)
    assert_near(case.penalty(W), singles.sum(), 1e-13)
    for reduction, expected in [("none", values), ("sum", values.sum()), ("mean", values.mean())]:
        assert_near(case.function(W, reduction), expected, 1e-13)
    value, gradient = value_and_gradient(case.penalty, W[:0])
    assert value == 0 and gradient.shape == W[:0].shape


@over(lambda case: case.has_norm)
def test_norm_is_the_unsquared_value(case, device):
    W = case.draw(3, device=device)

    def from_norm(W):
        norms = case.penalty.norm(W)
        return norms if case.degree == 1 else norms**2 / 2

    for ours, theirs in zip(
        value_and_gradient(from_norm, W), value_and_gradient(per_item(case), W), strict=True
    ):
        assert_near(ours, theirs, 1e-12)


@over()
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_ties_zeros_and_deficient_rank(case, dtype, device):
    inputs = case.awkward().to(device, dtype)
    values, gradients = value_and_gradient(per_item(case), inputs)
    tolerance = 3e-6 if dtype == torch.float32 else 2e-7 if uses_gram(case) else 1e-12
    assert gradients.isfinite().all()
    for W, value, gradient in zip(inputs.cpu().double(), values, gradients.cpu(), strict=True):
        expected = case.reference(W)
        assert_near(value, expected, tolerance, scale=max(expected, 1e-3))
        if case.penalty.is_convex(case.shape[0]):
            # A subgradient's tangent plane lies below the penalty, near and far.
            for X in [0 * W, 2 * W, *(W + size * case.draw() for size in (1e-2, 1.0))]:
                tangent = expected + (gradient * (X - W)).sum()
                assert case.reference(X) >= tangent - 10 * tolerance * (1 + expected)


@over()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_has_no_gradient(case, dtype, device):
    W = torch.zeros(case.shape, device=device, dtype=dtype)
    value, gradient = value_and_gradient(case.penalty, W)
    assert value.item() == pytest.approx(case.reference(W.cpu().double()).item())
    assert not gradient.any()
    if case.has_norm:
        value, gradient = value_and_gradient(case.penalty.norm, W)
        assert value == 0 and not gradient.any()


@over()
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_scales(case, dtype, device):
    base, limits = case.draw(), torch.finfo(dtype)
    checked = 0
    for scale in (1e-12, 1e-6, 1e6, 1e12):
        W = (scale * base).to(device, dtype)
        ours = value_and_gradient(case.penalty, W)
        expected = value_and_gradient(case.reference, W.cpu().double())
        for actual, wanted in zip(ours, expected, strict=True):
            if 10 * limits.tiny < wanted.abs().max() < limits.max / 10:
                assert_near(actual, wanted, 1e-5 if dtype == torch.float32 else 1e-10)
                checked += 1
    assert checked >= 4


@over(lambda case: case.has_norm or case.degree == 0)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 2.0**100), (torch.float64, 2.0**900)])
def test_norms_and_cosines_survive_scales_whose_squares_do_not(case, dtype, scale, device):
    W = case.draw(device=device, dtype=dtype)
    function, degree = (case.penalty.norm, 1) if case.operators else (case.penalty, 0)
    value, gradient = value_and_gradient(function, W)
    for factor in (scale, 1 / scale):
        scaled, slope = value_and_gradient(function, W * factor)
        assert_near(scaled / factor**degree, value, 1e-5)
        assert_near(slope / factor ** (degree - 1), gradient, 1e-5)


@over()
def test_non_contiguous_input_is_read_and_left_alone(case, device):
    W = case.draw(3, device=device, dtype=torch.float32)
    strided = W.repeat_interleave(2, -1).transpose(0, -1).contiguous().transpose(0, -1)[..., ::2]
    expected = value_and_gradient(per_item(case), W)
    for actual, wanted in zip(value_and_gradient(per_item(case), strided), expected, strict=True):
        assert_near(actual, wanted, 1e-5)
    assert torch.equal(strided, W)
    assert_near(per_item(case)(W[0].expand(W.shape)), expected[0][0].expand(3), 1e-5)


@over()
def test_autocast_changes_nothing(case, device):
    W = case.draw(2, device=device, dtype=torch.float32)
    expected = value_and_gradient(case.penalty, W)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        actual = value_and_gradient(case.penalty, W)
    torch.testing.assert_close(actual, expected)


@over()
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_non_finite_weights_spoil_their_own_item_alone(case, dtype, device):
    W = case.draw(4, device=device, dtype=dtype)
    clean = value_and_gradient(per_item(case), W)
    W.flatten(1)[:3, 2] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    values, gradients = value_and_gradient(per_item(case), W)
    assert not values[:3].isfinite().any()
    assert not gradients[:3].flatten(1).isfinite().all(1).any()
    torch.testing.assert_close((values[3], gradients[3]), (clean[0][3], clean[1][3]))
    if case.has_norm:
        assert case.penalty.norm(W).isfinite().tolist() == [False, False, False, True]


@over()
def test_is_stateless_and_can_be_copied(case, device):
    W = case.draw(device=device)
    expected = case.penalty(W)
    model = torch.nn.ModuleList([copy.deepcopy(case.penalty)]).half()
    assert not model.state_dict()
    for copied in (model[0], pickle.loads(pickle.dumps(case.penalty)), clone(case.penalty)):
        assert repr(copied) == repr(case.penalty)
        assert_near(copied(W), expected, 1e-14)

"""The k-support, (k, p)-support and box norms: known values, limits and seeded hard inputs."""

import math

import pytest
import torch

import torchortho as to
from tests.penalties import reference as ref
from tests.penalties.cases import assert_near, value_and_gradient
from torchortho.penalties._prox.k_support import survivors


@pytest.mark.parametrize(
    ("norm", "z", "step", "expected"),
    [
        (to.KSupportNorm(2, squared=True), [3, 2, 1], 0.1, [30 / 11, 1.75, 0.75]),
        (to.KSupportNorm(1, squared=True), [5, 5, 5], 1.7, [5 / 6.1] * 3),
        (to.BoxNorm(0, 1, 1, squared=True), [5, 5, 5], 1.7, [5 / 6.1] * 3),
        (to.KSupportNorm(3, math.inf), [2, 1, 1], 0.5, [1.5, 1, 1]),
        (to.KSupportNorm(2, squared=True), [5, 5, 5, 1], 1e15, [10 / 3e15] * 3 + [0]),
        (to.KSupportNorm(1, squared=True), [5, 4], 1e20, [5e-20, 0]),
    ],
)
def test_known_proxes(norm, z, step, expected, device):
    x = norm.prox(torch.tensor(z, dtype=torch.float64, device=device), step)
    assert x.tolist() == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("p", [1, 1.01, 2, 7, 500, math.inf])
def test_the_ends_of_k_are_l1_and_lp(p, device):
    w = torch.randn(4, 9, dtype=torch.float64, device=device)
    assert_near(to.KSupportNorm(1, p).norm(w), w.abs().sum(-1), 1e-13)
    for k in (9, 9.5, math.inf):
        assert_near(to.KSupportNorm(k, p).norm(w), w.norm(p, -1), 1e-13)


@pytest.mark.parametrize("p", [1.5, 2, 3, math.inf])
@pytest.mark.parametrize("squared", [False, True])
def test_small_entries_become_exact_zeros(p, squared, device):
    z = torch.tensor([5.0, 4.0, -3.9, 0.01, -0.02], dtype=torch.float64, device=device)
    norm = to.KSupportNorm(2, p, squared=squared)
    assert not norm.prox(z, 0.5)[3:].any() and not norm.project(z, 2.0)[3:].any()


def test_the_gradient_of_a_tiny_entry_is_not_noise(device):
    w = torch.tensor([1.0, 0.5, 0.5, 3e-16, -1e-30], dtype=torch.float64, device=device)
    for norm in (to.KSupportNorm(2, squared=True), to.BoxNorm(0, 1, 2, squared=True)):
        assert value_and_gradient(norm, w)[1].tolist() == pytest.approx([1, 1, 1, 1, -1])


def hard_vectors(d):
    """Smooth, tied, sparse, nearly tied and widely spread vectors."""
    smooth = torch.randn(6, d, dtype=torch.float64)
    spread = smooth * 10 ** (-12 * torch.rand(6, d, dtype=torch.float64))
    return torch.cat([smooth, smooth.round(), smooth * (smooth > 1), 1 + 1e-15 * smooth, spread])


@pytest.mark.parametrize("p", [1.001, 1.3, 2, 5, 300, math.inf])
@pytest.mark.parametrize(("d", "k"), [(1, 2), (2, 1.5), (6, 2), (40, 7.3), (40, 39), (300, 300)])
def test_operators_are_optimal_on_hard_vectors(p, d, k, device):
    z = hard_vectors(d).to(device)
    share = torch.logspace(-9, -1e-6, len(z), dtype=z.dtype)[torch.randperm(len(z))].to(device)
    norm, size = to.KSupportNorm(k, p), to.KSupportNorm(k, p).dual(z)
    squared = to.KSupportNorm(k, p, squared=True).prox(z, 100 * share)
    nearest = norm.project(z, share * norm.norm(z))
    torch.testing.assert_close(norm.norm(nearest), share * norm.norm(z), rtol=1e-9, atol=0)
    for x, pull in [
        (norm.prox(z, share * size), share * size),
        (squared, 100 * share * norm.norm(squared)),
        (nearest, norm.dual(z - nearest)),
    ]:
        assert ((norm.dual(z - x) - pull).abs() <= 1e-9 * size).all()
        assert (
            (((z - x) * x).sum(-1) - pull * norm.norm(x)).abs() <= 1e-9 * size * norm.norm(x)
        ).all()


@pytest.mark.parametrize("shape", [(1, 5000), (3000, 3), (50, 100)])
def test_the_search_at_every_fan_out(shape, device):
    w = torch.randn(shape, dtype=torch.float64)
    k = shape[1] / 2.3
    values = to.BoxNorm(0.1, 2.0, k).norm(w.to(device))
    assert_near(values[:5], torch.stack([ref.box(row, 0.1, 2.0, k) for row in w[:5]]), 1e-12)


@pytest.mark.parametrize("p", [1.5, 2, 3, math.inf])
@pytest.mark.parametrize("z", [[5, 5, 0.1, 0], [3, 2, 2, -2], [4, 0.05, 3, 3]])
def test_prox_derivatives_at_ties_and_zeros(p, z, device):
    z = torch.tensor(z, dtype=torch.float64, device=device, requires_grad=True)
    for squared in (False, True):
        norm = to.KSupportNorm(2, p, squared=squared)
        assert torch.autograd.gradcheck(lambda z: norm.prox(z, 0.7), z)  # noqa: B023


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("k", "step"), [(1.5, 0.05), (20, 0.5), (20, 1e9), (200.5, 30)])
def test_long_vectors_need_only_their_largest_entries(k, step, dtype):
    """The box norm is the same function, and sorts every entry."""
    smooth = torch.randn(8, 4096, dtype=torch.float64)
    Z = torch.cat([smooth, 1e-20 * smooth, (4 * smooth).round()]).to(dtype).requires_grad_()
    steps = (step * torch.linspace(1, 2, len(Z), dtype=torch.float64)).requires_grad_()
    ours, whole = to.KSupportNorm(k, squared=True), to.BoxNorm(0, 1, k, squared=True)
    assert survivors(Z, steps, k) is not None
    X, expected = ours.prox(Z, steps), whole.prox(Z, steps)
    assert torch.equal(X != 0, expected != 0)
    torch.testing.assert_close(X, expected, atol=0, rtol=max(1e-9, torch.finfo(dtype).eps))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (Z, steps)) for x in (X, expected)))
    for odd in (0, math.nan, math.inf):
        spoiled = Z.detach().index_fill(0, torch.tensor(0), odd)
        found, expected = ours.prox(spoiled, step), whole.prox(spoiled, step)
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_grouped_prox_has_the_right_slope_at_a_zero_row():
    W = torch.tensor([[3.0, 4.0], [0.0, 0.0]], dtype=torch.float64, requires_grad=True)
    for base in to.L1Norm(), to.BoxNorm(0.5, 2.0, 1, squared=True):
        assert torch.autograd.gradcheck(lambda W, base=base: to.Grouped(base).prox(W, 0.5), W)


@pytest.mark.parametrize("penalty", [to.L1Norm(), to.GroupLasso()], ids=repr)
def test_the_lassos_never_sort(penalty):
    W = torch.randn(8, 9, requires_grad=True)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as trace:
        penalty(W).backward()
        penalty.prox(W.detach(), 0.1)
    names = {event.name for event in trace.events()}
    assert "aten::sum" in names and not names & {"aten::sort", "aten::topk", "aten::cumsum"}

"""What is particular to spectral penalties: noise in σ, and derivatives where σ repeats or is 0."""

import pytest
import torch

import torchortho as to
from tests.penalties.cases import assert_near, value_and_gradient

METHODS = ["svd", "gram"]


def with_spectrum(sigma, T, d, device="cpu"):
    U, V = (torch.linalg.qr(torch.randn(n, len(sigma), dtype=torch.float64)).Q for n in (T, d))
    return ((U * torch.as_tensor(sigma, dtype=torch.float64)) @ V.T).to(device)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("shape", "rank"), [((256, 400), 4), ((520, 300), 1), ((40, 40), 9)])
def test_rounding_noise_has_no_gradient(method, shape, rank, device):
    W = (torch.rand(shape[0], rank) @ torch.rand(rank, shape[1])).to(device)
    gradient = value_and_gradient(to.TraceNorm(method=method), W)[1]
    assert gradient.norm().item() == pytest.approx(rank**0.5, rel=1e-4)


@pytest.mark.parametrize("decades", [0.3, 2, 4])
def test_gram_is_as_accurate_as_a_float32_svd(decades, device):
    W = with_spectrum(torch.logspace(0, -decades, 260), 260, 500, device).float()
    expected, slope = value_and_gradient(lambda W: torch.linalg.svdvals(W).sum(), W.double())
    theirs = value_and_gradient(lambda W: torch.linalg.svdvals(W).sum(), W)[1]
    value, gradient = value_and_gradient(to.TraceNorm(method="gram"), W)
    assert_near(value, expected, 3e-7)
    assert (gradient - slope).norm() <= 1.5 * (theirs - slope).norm()


def test_auto_keeps_float64s_precision(device):
    W = with_spectrum([1, 1e-11], 3, 4, device)
    assert to.TraceNorm()(W).item() == pytest.approx(1 + 1e-11, rel=1e-14)


def test_the_known_derivative_of_a_rank_deficient_prox(device):
    W = torch.diag(torch.tensor([2.0, 0, 0], device=device))
    gradient = value_and_gradient(lambda W: to.TraceNorm().prox(W, 0.5), W)[1]
    assert_near(gradient, torch.tensor([[1, 0.75, 0.75], [0.75, 0, 0], [0.75, 0, 0]]), 1e-6)


@pytest.mark.parametrize(
    "norm",
    [
        to.TraceNorm(),
        to.SpectralKSupportNorm(2, squared=True),
        to.SpectralKSupportNorm(9),
        to.SpectralKSupportNorm(2, 3.0),
        to.SpectralBoxNorm(0.3, 2.0, 2),
        to.ClusterNorm(0.3, 2.0, 1, mean_weight=0.5),
    ],
    ids=repr,
)
@pytest.mark.parametrize("sigma", [[2, 2, 2, 2], [3, 3, 0, 0], [4, 2, 2, 0]], ids=str)
def test_derivatives_at_repeated_and_zero_singular_values(norm, sigma, device):
    for shape, operator in [((4, 6), norm.prox), ((5, 4), norm.project)]:
        W = with_spectrum(sigma, *shape, device).requires_grad_()
        assert torch.autograd.gradcheck(lambda W: operator(W, 0.7), W, fast_mode=True)  # noqa: B023


@pytest.mark.parametrize("method", METHODS)
def test_the_prox_has_exact_rank(method, device):
    W = with_spectrum(torch.logspace(0, -3, 30), 30, 50, device).float()
    sigma = torch.linalg.svdvals(to.TraceNorm(method=method).prox(W, 0.3).double())
    assert (sigma > 1e-3).sum() == (sigma > 1e-6).sum() == 6


@pytest.mark.parametrize("step", [1e-13, 1e-6, 0.5])
def test_a_wide_float64_prox_keeps_float64s_precision(step, device):
    W = with_spectrum(torch.logspace(0, -15, 8), 8, 300, device)
    U, sigma, Vh = torch.linalg.svd(W, full_matrices=False)
    assert_near(to.TraceNorm().prox(W, step), U * (sigma - step).clamp_min(0) @ Vh, 1e-14)


def test_the_cluster_seminorm_ignores_the_mean(device):
    norm, W = to.ClusterNorm(0.2, 2.0, 2), torch.randn(6, 4, device=device)
    value, gradient = value_and_gradient(norm, W[:1].expand(6, 4) / 3)
    assert value == 0 and not gradient.any()
    assert_near(norm(W + 5), norm(W), 1e-5)
    assert_near(norm.project(W, 0.0), W.mean(0).expand(6, 4), 1e-6)
    assert norm.dual(W) == torch.inf
    centred = W - W.mean(0)
    assert_near(norm.dual(centred), to.SpectralBoxNorm(0.2, 2.0, 2).dual(centred), 1e-6)


class Lasso(to.Penalty):
    """A user's penalty, written for one vector at a time."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def forward(self, w):
        return self.scale * w.abs().sum()

    def prox(self, w, step, *, state=None):
        return torch.nn.functional.softshrink(w, self.scale * float(step))


def test_a_users_vector_penalty_can_be_lifted(device):
    W = torch.randn(2, 3, 4, 5, device=device)
    ours, trace = to.Spectral(Lasso(), reduction="none"), to.TraceNorm(reduction="none")
    torch.testing.assert_close(value_and_gradient(ours, W), value_and_gradient(trace, W))
    torch.testing.assert_close(ours.set_params(base__scale=2.0).prox(W, 0.3), trace.prox(W, 0.6))
    with pytest.raises(NotImplementedError, match="Lasso has no dual"):
        ours.dual(W)

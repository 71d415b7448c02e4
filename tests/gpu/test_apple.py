"""Apple's GPUs, as the stand-in has them: with no float64, no ``frexp`` and no ``eigh``."""

import pytest
import torch
from torch import nn

import torchortho as to
from tests.gpu.test_tf32 import operators
from tests.penalties.cases import assert_near, over, value_and_gradient
from torchortho import constraints
from torchortho._core.numerics import power_of_two_below
from torchortho.compression import compress
from torchortho.training import product_penalty

pytestmark = pytest.mark.usefixtures("stand_in")


def assert_as_on_the_cpu(function, W, tolerance=2e-5):
    result = function(W.to("mps"))
    assert result.is_mps and result.dtype == W.dtype
    assert_near(result, function(W.double()), tolerance)


@pytest.mark.slow
@over()
def test_every_penalty_and_operator(case):
    penalty, W = case.penalty, case.draw(dtype=torch.float32)
    norms = [penalty.norm] if case.has_norm else []
    for function in penalty, lambda W: value_and_gradient(penalty, W)[1], *norms, *operators(case):
        assert_as_on_the_cpu(function, W)


@pytest.mark.parametrize(
    "constraint",
    [constraints.Rank(2), constraints.SpectralBound(0.5), constraints.Orthonormal()],
    ids=repr,
)
def test_constraints(constraint):
    assert_as_on_the_cpu(constraint.prox, torch.randn(2, 5, 7))


@pytest.mark.parametrize("k", [1, 3])
def test_the_polar_method(k):
    penalty = to.SpectralKSupportNorm(k, method="polar")
    assert_as_on_the_cpu(lambda W: value_and_gradient(penalty, W)[1], torch.randn(12, 20), 2e-4)


def test_the_penalty_of_a_product():
    def penalty(factors):
        return product_penalty(to.TraceNorm(), factors[0].T, factors[1])

    for function in penalty, lambda factors: value_and_gradient(penalty, factors)[1]:
        assert_as_on_the_cpu(function, torch.randn(2, 3, 8))


def test_the_exact_prox_starts_warm_from_a_state_on_the_device():
    penalty, state = to.Orthogonality(gamma=0), {}
    for _ in range(2):
        X = penalty.prox(torch.randn(6, 40, device="mps"), 1.0, state=state)
        assert (X @ X.T).triu(1).abs().max() < 1e-4 and state["multipliers"].is_mps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_scaling_by_a_power_of_two_needs_no_frexp(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny, 0.3, 1, 48, limits.max, torch.inf, torch.nan]
    x = torch.tensor(sizes, dtype=dtype).unsqueeze(1)
    found = power_of_two_below(x.to("mps"), 1).cpu()
    torch.testing.assert_close(found, power_of_two_below(x, 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("penalty", "mode"),
    [
        (to.Orthogonality(gamma=0), "prox"),
        (to.TraceNorm(), "prox"),
        (to.DisjointSupport(), "prox"),
        (constraints.Orthonormal(), "prox"),
        (to.Coherence(), "grad"),
        (to.TraceNorm(), "decoupled"),
    ],
    ids=str,
)
def test_training(penalty, mode):
    def trained(W):
        # The second weight is tall, and so takes the exact prox of `Orthogonality`.
        model = nn.Sequential(nn.Linear(4, 3, False), nn.Linear(3, 4, False)).to(W)
        model.load_state_dict({"0.weight": W[0], "1.weight": W[1].T})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        reg = to.Regularizer(model, penalty, alpha=0.05, layout="linear")
        reg.attach(optimizer, mode)
        for _ in range(3):
            optimizer.zero_grad()
            model(W[0]).sin().mean().backward()
            optimizer.step()
        reg.finish()
        assert len(reg.report()) == 2
        return torch.stack([model[0].weight, model[1].weight.T])

    assert_as_on_the_cpu(trained, torch.randn(2, 3, 4), 1e-3)


def test_compression():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(40, 16)
    expected = compress(model, keep=0.6, data=[x])(x)
    assert_near(compress(model.to("mps"), keep=0.6, data=[x])(x.to("mps")), expected, 1e-3)

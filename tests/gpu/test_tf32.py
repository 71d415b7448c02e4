"""With TF32 allowed, a gradient is rounded as any layer's is, but an operator's result is not."""

import pytest
import torch

import torchortho as to
from tests.penalties.cases import CASES, assert_near, over, value_and_gradient
from torchortho import constraints

pytestmark = pytest.mark.usefixtures("tf32")


def operators(case):
    """Return the operators that a case's penalty has, as functions of the weights alone."""
    penalty, found = case.penalty, []
    if case.operators:
        found.append(lambda W: penalty.prox(W, 0.3))
    if case.operators.endswith("norm"):
        found.append(lambda W: penalty.project(W, 1.0))
    if case.operators == "norm":
        found += [penalty.dual, penalty.lmo]
    return found


@pytest.mark.slow
@over(lambda case: case.operators and not case.name.startswith(("k-", "box", "orthogonality-")))
def test_operators_keep_float32s_digits(case, gpu):
    W = case.draw(2, dtype=torch.float32)
    for operator in operators(case):
        assert_near(operator(W.to(gpu)), operator(W.double()), 2e-5)


def test_the_orthogonality_prox_keeps_float32s_digits(gpu):
    X = to.Orthogonality(gamma=0).prox(torch.randn(6, 40, device=gpu), 1.0).double()
    assert (X @ X.T).triu(1).abs().max() < 1e-6 * X.square().sum(1).max()


@pytest.mark.parametrize("shape", [(10, 30), (3, 8, 8), (50, 40)])
@pytest.mark.parametrize(
    "constraint",
    [
        constraints.Rank(3),
        constraints.SpectralBound(0.5),
        constraints.Orthonormal(),
        constraints.Ball(to.TraceNorm(method="svd"), 1.0),
        constraints.Ball(to.ClusterNorm(0.2, 2.0, 2), 1.0),
    ],
    ids=repr,
)
def test_a_projection_lies_in_its_set(constraint, shape, gpu):
    assert constraint(constraint.prox(torch.randn(shape, device=gpu))) == 0


@pytest.mark.parametrize("method", ["svd", "gram"])
def test_small_singular_values_do_not_amplify_the_rounding(method, gpu):
    U, V = (torch.linalg.qr(torch.randn(20, 20)).Q for _ in "UV")
    W = (U * torch.logspace(0, -3, 20)) @ V
    _, gradient = value_and_gradient(to.TraceNorm(method=method), W.to(gpu))
    assert_near(gradient, U @ V, 2**-9)


def test_values_and_gradients_lose_no_more_than_tf32_does(gpu):
    for case in CASES:
        W = case.draw(dtype=torch.float32)
        ours, exact = (value_and_gradient(case.penalty, x) for x in (W.to(gpu), W.double()))
        assert_near(ours[0], exact[0], 2**-9)
        assert_near(ours[1], exact[1], 2**-8)


@pytest.mark.parametrize(
    "constraint",
    [constraints.Rank(3), constraints.SpectralBound(0.3), constraints.Orthonormal()],
    ids=repr,
)
def test_a_small_weight_ends_training_in_its_set(constraint, gpu):
    layer = torch.nn.Linear(30, 10, device=gpu)
    optimizer, reg = torch.optim.SGD(layer.parameters(), 0.1), to.Regularizer(layer, constraint)
    reg.attach(optimizer, "prox")
    for _ in range(3):
        layer(torch.randn(8, 30, device=gpu)).sin().mean().backward()
        optimizer.step()
    reg.finish()
    assert constraint(layer.weight.detach().cpu()) == 0


@torch.no_grad()
def test_a_thin_layers_weight_has_its_rank(gpu):
    thin = to.training.factorize(torch.nn.Linear(40, 30, device=gpu), rank=3)
    sigma = torch.linalg.svdvals(thin.weight.cpu().double())
    assert sigma[3] < 1e-6 * sigma[0]

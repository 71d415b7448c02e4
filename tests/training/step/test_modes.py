"""What each mode minimises, against hand-written loops and known optima."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.training.common import (
    Ridge,
    adam,
    assert_same,
    by_hand,
    momentum,
    network,
    train,
)
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adafactor"])
@pytest.mark.parametrize("attached", [False, True])
def test_the_loss_term_and_grad_mode_equal_a_hand_written_loop(name, attached, device):
    model, expected = network().to(device), network()
    make = getattr(torch.optim, name)
    train(expected, make(expected.parameters()), 4, lambda: 0.02 * by_hand(expected))
    optimizer, reg = make(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.02)
    if attached:
        reg.attach(optimizer)
    assert_same(train(model, optimizer, 4, (lambda: 0.0) if attached else reg), expected, 1e-9)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.125)])
def test_decoupled_ridge_is_weight_decay_at_each_groups_rate(lr):
    def optimizer(model):
        groups = [{"params": model[:2].parameters(), "lr": lr}, {"params": model[2:].parameters()}]
        return adam(groups)

    model, expected = network(), network()
    ours, theirs = optimizer(model), optimizer(expected)
    Regularizer(model, Ridge(), alpha=0.25).attach(ours, "decoupled")
    for _ in range(3):
        train(expected, theirs, 1)
        for layer, rate in zip(expected[::2], [float(lr), 0.01, 0.01], strict=True):
            layer.weight.data *= 1 - rate * 0.25
    assert_same(train(model, ours, 3), expected)


def test_small_decoupled_steps_survive_bfloat16():
    layer = nn.Linear(4, 4).bfloat16()
    start = layer.weight.detach().float()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    reg = Regularizer(layer, Ridge(), alpha=0.5)
    with reg.attach(optimizer, "decoupled"):
        for _ in range(400):
            optimizer.step()
    torch.testing.assert_close(layer.weight.float(), start * (1 - 5e-4) ** 400, rtol=5e-3, atol=0)
    with pytest.warns(UserWarning, match="half precision") as caught:
        reg.attach(optimizer, "prox")
    assert caught[0].filename == __file__


def denoise(penalties, make, steps, every=1):
    """Minimise ½‖W − A‖² + Σ alpha·penalty(W)."""
    target = torch.randn(4, 6, dtype=torch.float64)
    layer = nn.Linear(6, 4, bias=False).double()
    optimizer = make(layer.parameters())
    for penalty, alpha, mode in penalties:
        Regularizer(layer, penalty, alpha=alpha).attach(optimizer, mode, every=every)

    def closure():
        optimizer.zero_grad()
        loss = (layer.weight - target).square().sum() / 2
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return layer.weight.detach(), target


def shrink(matrix, amount):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * (values - amount).clamp_min(0) @ right


def lbfgs(parameters, **options):
    return torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe", **options)


@pytest.mark.parametrize(
    ("make", "steps", "every"),
    [(lambda p: torch.optim.Adam(p, lr=0.05), 500, 1), (momentum, 400, 1), (momentum, 640, 16)],
)
def test_prox_reaches_the_true_optimum_and_its_rank(make, steps, every):
    found, target = denoise([(TraceNorm(), 1.8, "prox")], make, steps, every)
    expected = shrink(target, 1.8)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert torch.linalg.matrix_rank(found) == torch.linalg.matrix_rank(expected) < 4


@pytest.mark.parametrize("modes", [("prox", "grad"), ("prox", "prox")])
def test_two_regularizers_share_a_weight_and_an_optimizer(modes):
    penalties = [(Ridge(), 0.5, modes[1]), (TraceNorm(), 1.8, modes[0])]
    found, target = denoise(penalties, momentum, 500)
    torch.testing.assert_close(found, shrink(target, 1.8) / 1.5, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_a_line_search_sees_the_penalty(mode):
    if mode == "prox":
        with pytest.raises(ValueError, match="max_iter=1"):
            denoise([(Ridge(), 0.5, mode)], lbfgs, 1)
    make = lbfgs if mode == "grad" else partial(lbfgs, max_iter=1, max_eval=25)
    found, target = denoise([(Ridge(), 0.5, mode)], make, 3 if mode == "grad" else 300)
    torch.testing.assert_close(found, target / 1.5, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("penalty", "alpha", "exact"),
    [
        (Orthogonality(gamma=0), 0.05, lambda row: row["max_cosine"] < 1e-5),
        (DisjointSupport(gamma=0.1), 0.3, lambda row: row["sparsity"] >= 2 / 3),
        (TraceNorm(), 0.4, lambda row: 0 < row["rank"] < 3),
    ],
    ids=["orthogonal", "disjoint", "low rank"],
)
def test_prox_gives_a_network_exact_structure(penalty, alpha, exact, device):
    model = network(torch.float32).to(device)
    optimizer, reg = adam(model.parameters()), Regularizer(model, penalty, "4", alpha=alpha)
    reg.attach(optimizer, "prox")
    assert not exact(reg.report()[0])
    train(model, optimizer, 150)
    assert exact(reg.report()[0]), reg.report()

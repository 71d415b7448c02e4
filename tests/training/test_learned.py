"""An alpha, gamma or K that requires a gradient gets one from reg(), and is refused elsewhere."""

import pytest
import torch
from torch import nn

from tests.training.common import MODES, Ridge, adam, assert_same, by_hand, network, train
from torchortho import Orthogonality, Regularizer, TraceNorm, optim


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("scheduled", [False, True])
def test_alpha_gets_its_gradient_on_every_step(scheduled, compiled):
    model, a = network(), nn.Parameter(torch.tensor([0.5]))
    reg = Regularizer(model, TraceNorm(), alpha=(lambda step: a * (step + 1)) if scheduled else a)
    call = torch.compile(reg, backend="aot_eager", fullgraph=True) if compiled else reg
    optimizer = adam([*model.parameters(), a])
    for step in range(2):
        optimizer.zero_grad()
        value, slope = call(), by_hand(model).item() * (step + 1 if scheduled else 1)
        value.backward()
        assert value.shape == () and value.item() == pytest.approx(slope * a.item())
        assert a.grad.item() == pytest.approx(slope)
        optimizer.step()
    reg.load_state_dict(Regularizer(model, TraceNorm(), alpha=7.0).state_dict())
    assert reg.state_dict()["alpha"] is None and reg().item() != pytest.approx(
        7 * by_hand(model).item()
    )


@pytest.mark.parametrize("mode", MODES)
def test_attaching_refuses_a_learned_alpha_and_takes_a_detached_one(mode):
    model, a = network(), nn.Parameter(torch.tensor(0.1))
    optimizer = adam(model.parameters())
    for alpha in (a, lambda step: a.exp()):
        with torch.no_grad(), pytest.raises(ValueError, match=r"alpha\.detach"):
            Regularizer(model, TraceNorm(), alpha=alpha).attach(optimizer, mode)
    reg = Regularizer(model, TraceNorm(), alpha=a.detach())
    reg.attach(optimizer, mode)
    reg.alpha = a
    with pytest.raises(ValueError, match=r"alpha\.detach"):
        train(model, optimizer, 1)
    assert_same(model, network(), 0)
    with pytest.raises(ValueError, match="tensor alpha"):
        reg.calibrate()


@pytest.mark.parametrize("name", ["gamma", "K"])
def test_a_learned_coupling_is_refused_by_steps_and_served_by_the_loss(name):
    layer = nn.Linear(5, 3, bias=False)
    given = nn.Parameter(torch.tensor(2.0) if name == "gamma" else torch.ones(3, 3))
    reg = Regularizer(layer, penalty := Orthogonality(**{name: given}), alpha=1.0)
    with pytest.raises(ValueError, match="requires a gradient"):
        reg.attach(adam(layer.parameters()))
    with pytest.raises(ValueError, match="requires a gradient"):
        optim.Subgradient(layer.parameters(), 0.1, penalty=penalty, alpha=1.0)
    reg().backward()
    assert given.grad.abs().min() > 0
    given.requires_grad_(False)
    reg.attach(optimizer := adam(layer.parameters()))
    optimizer.step()


def test_a_users_trainable_penalty_warns():
    layer, penalty = nn.Linear(5, 3), Ridge()
    penalty.scale = nn.Parameter(torch.ones(()))
    with pytest.warns(UserWarning, match="gives it none"):
        Regularizer(layer, penalty).attach(adam(layer.parameters()))

"""A first alpha from the lengths of the gradients."""

import pytest
import torch
from torch import nn

from tests.training.common import (
    data,
    network,
    task,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm


@pytest.mark.parametrize("after_backward", [False, True])
def test_calibrate_sets_the_ratio_of_gradient_lengths(after_backward, device):
    model = network().to(device)
    reg, loss = Regularizer(model, Orthogonality(), "[02]"), task(model)
    if after_backward:
        loss.backward()
    alpha = reg.calibrate(ratio=0.25) if after_backward else reg.calibrate(loss, ratio=0.25)
    if not after_backward:
        assert all(p.grad is None for p in model.parameters())
        loss.backward()
    weights = [model[0].weight, model[2].weight]
    ours = torch.stack(torch.autograd.grad(reg(), weights)).norm()
    assert reg.alpha == alpha
    assert (ours / torch.stack([w.grad for w in weights]).norm()).item() == pytest.approx(0.25)


def test_calibrate_refuses_what_fixes_no_alpha():
    model = network()
    reg = Regularizer(model, TraceNorm(), alpha=0.5)
    for loss, message in [
        (None, "has length 0.0"),
        (task(model) * torch.nan, "has length nan"),
        (task(network()), "has length 0.0"),
        (task(model).detach(), "with a graph"),
        (model(data()[0]), "must be a scalar"),
    ]:
        with pytest.raises(ValueError, match=message):
            reg.calibrate(loss)
    with pytest.raises(ValueError, match="replace the schedule"):
        Regularizer(model, TraceNorm(), alpha=warm_up).calibrate(task(model))
    for layer in model[::2]:
        nn.init.zeros_(layer.weight)
    with pytest.raises(ValueError, match="after a few steps"):
        reg.calibrate(task(model))
    assert reg.alpha == 0.5

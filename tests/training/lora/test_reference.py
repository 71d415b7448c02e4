"""Adapters that begin with a part of the pretrained weight, whose update is B A − B₀ A₀."""

import copy

import pytest
import torch
from torch import nn

from torchortho import Orthogonality, TraceNorm
from torchortho.training import LoRARegularizer

peft = pytest.importorskip("peft")


def adapted(init):
    """Return the pretrained weights, and a model of two like layers, which form a batch."""
    base = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 12))
    weights = [layer.weight.detach().clone() for layer in base]
    config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=["0", "1"], init_lora_weights=init)
    return weights, peft.get_peft_model(base, config)


def moved(model):
    parameters = [p for p in model.parameters() if p.requires_grad]
    for parameter in parameters:
        parameter.data += 0.1 * torch.randn_like(parameter)
    return parameters


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora"])
def test_the_penalty_is_that_of_the_change_to_the_pretrained_weight(init):
    weights, model = adapted(init)
    reg, first = LoRARegularizer(model, TraceNorm(), alpha=1.0), copy.deepcopy(model.state_dict())
    fresh = reg()
    fresh.backward()
    assert fresh == 0 and [row["rank"] for row in reg.report()] == [0, 0]
    assert not any(p.grad.any() for p in model.parameters() if p.requires_grad)
    parameters, expected = moved(model), 0
    for layer, weight in zip(model.base_model.model, weights, strict=True):
        update = layer.base_layer.weight + layer.get_delta_weight("default") - weight
        expected = expected + torch.linalg.svdvals(update)[:6].sum()
    gradients = torch.autograd.grad(expected, parameters)
    resumed = LoRARegularizer(model, TraceNorm())
    resumed.load_state_dict(reg.state_dict())
    for each in (reg, resumed, LoRARegularizer(model, TraceNorm(), reference=first)):
        torch.testing.assert_close(each(), expected)
        assert [row["rank"] for row in each.report()] == [6, 6]
    reg.attach(optimizer := torch.optim.SGD(parameters, lr=0.0))
    optimizer.step()
    torch.testing.assert_close([p.grad for p in parameters], gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("init", ["corda", "loftq", "lora_ga", "astra", True, "gaussian"])
def test_the_config_says_whether_the_base_was_split(init):
    _, model = adapted(True)
    model.peft_config["default"].init_lora_weights = init
    moved(model)
    assert (LoRARegularizer(model, TraceNorm())() > 0) == (init in (True, "gaussian"))


def test_what_cannot_be_known_or_done_is_said():
    _, model = adapted("pissa")
    with pytest.warns(UserWarning, match="whole PEFT model"):
        LoRARegularizer(model.base_model.model[0], TraceNorm())
    with pytest.raises(ValueError, match="reference= is for a spectral penalty"):
        LoRARegularizer(model, Orthogonality(), reference="initial")

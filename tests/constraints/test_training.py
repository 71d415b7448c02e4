"""The constraints on real layers: layouts, autocast, the ramp and checkpoints."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.constraints.test_sets import each
from tests.training.common import adam, assert_same, network, task, train
from torchortho import Regularizer, TraceNorm, as_matrix
from torchortho.constraints import Orthonormal, Rank


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, groups=2).to(memory_format=torch.channels_last)
        self.experts = nn.Parameter(torch.randn(3, 8, 5) / 3)
        self.head = nn.Linear(5, 9)

    def forward(self, x):
        return self.head((self.conv(x).mean((2, 3)) @ self.experts).tanh())


@each
def test_on_convolutions_and_experts_under_autocast(constraint, device):
    model = Layers().to(device)
    keys, optimizer = list(model.state_dict()), adam(model.parameters())
    reg = Regularizer(model, constraint, "*", alpha=0.0, layout={"experts": "batch_inputs_first"})
    reg.attach(optimizer, "prox", every=3)
    x = torch.randn(16, 4, 5, 5, device=device)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            (model(x) - 1).square().mean().backward()
            optimizer.step()
    with torch.autocast(device.type, torch.bfloat16):
        reg.finish()
    for rows in (as_matrix(model.conv.weight, ("conv", 2)), model.experts.mT, model.head.weight):
        assert constraint(rows) == 0
    assert list(model.state_dict()) == keys and type(model.head) is nn.Linear


@pytest.mark.parametrize("shape", [(64, 64), (24, 96), (96, 24)])
@pytest.mark.parametrize("start", [1.0, 0.0])
def test_orthonormal_holds_at_every_step_and_closely_after_finish(shape, start, device):
    layer = nn.Linear(*shape).to(device)
    layer.weight.data *= start
    optimizer, reg = adam(layer.parameters()), Regularizer(layer, Orthonormal(0.5))
    reg.attach(optimizer, "prox")

    def error():
        return (torch.linalg.svdvals(layer.weight.detach().double()) - 0.5).abs().max()

    for _ in range(6):
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
        assert error() < 1e-4
    reg.finish()
    assert error() < 1e-6


@each
@pytest.mark.parametrize("stop", [4, 11])
def test_a_resumed_run_equals_an_unbroken_one(constraint, stop, device):
    def start():
        model = network(torch.float32).to(device)
        parts = model, adam(model.parameters()), Regularizer(model, constraint)
        parts[2].attach(parts[1], "prox", every=3, ramp=8)
        return parts

    unbroken, resumed, file = start(), start(), io.BytesIO()
    train(*unbroken[:2], stop)
    torch.save([part.state_dict() for part in unbroken], file)
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert_same(train(*resumed[:2], 6), train(*unbroken[:2], 6), 0)


def test_a_ramp_takes_a_trained_model_to_its_rank_with_no_jump():
    trained = network(torch.float32)
    train(trained, adam(trained.parameters()), 150)
    peaks = {}
    for ramp in (0, 100):
        model = copy.deepcopy(trained)
        optimizer, reg = adam(model.parameters()), Regularizer(model, Rank(3), "[02]")
        reg.attach(optimizer, "prox", ramp=ramp)
        losses, distances = [], []
        for _ in range(100):
            losses.append(task(train(model, optimizer, 1)).item())
            distances.append(reg.report()[0]["value"])
        peaks[ramp] = max(losses)
        assert [row["rank"] for row in reg.report()] == [3, 3]
    assert peaks[100] < 0.5 * peaks[0]
    assert distances[0] > 4 * distances[49] > 40 * distances[89] > 0


def test_finish_completes_a_ramp_and_needs_no_step():
    model = network(torch.float32)
    optimizer, reg = adam(model.parameters()), Regularizer(model, Rank(2))
    with reg.attach(optimizer, "prox", ramp=1000):
        train(model, optimizer, 2)
    assert reg.report()[0]["rank"] == 7
    untrained = Regularizer(network(), Rank(2))
    for one in (reg, untrained):
        one.finish()
        assert [row["rank"] for row in one.report()] == [2, 2, 2]


def test_finish_ends_a_ramp_for_good_and_follows_a_new_setting():
    model = network(torch.float32)
    optimizer, reg = adam(model.parameters()), Regularizer(model, Rank(3), "0")
    reg.attach(optimizer, "prox", ramp=1000)
    train(model, optimizer, 3)
    with torch.inference_mode():
        reg.finish()
    earlier = copy.deepcopy(model)
    train(model, optimizer, 3)
    assert reg.report()[0]["rank"] == 3
    reg.finish()
    model.load_state_dict(earlier.state_dict())
    reg.finish()
    assert_same(model, earlier, 0)
    reg.penalty.k = 2
    reg.finish()
    assert reg.report()[0]["rank"] == 2


@pytest.mark.parametrize("mode", ["grad", "prox", "decoupled"])
def test_a_ramp_warms_a_penaltys_alpha_up(mode):
    models = []
    for alpha, ramp in [(0.1, 4), (lambda step: 0.1 * min(1, (step + 1) / 4), 0)]:
        models.append(network())
        optimizer = adam(models[-1].parameters())
        Regularizer(models[-1], TraceNorm(), alpha=alpha).attach(optimizer, mode, ramp=ramp)
        train(models[-1], optimizer, 6)
    assert_same(*models)

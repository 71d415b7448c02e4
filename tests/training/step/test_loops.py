"""The strength stays right in every kind of training loop."""

import copy

import pytest
import torch
from torch import nn

from tests.training.common import (
    MODES,
    Ridge,
    adam,
    assert_same,
    by_hand,
    momentum,
    network,
    plain_run,
    task,
    train,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("keyword", [False, True])
def test_closures(mode, keyword):
    model = network()
    optimizer = momentum(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)

    def closure():
        optimizer.zero_grad()
        task(model).backward()

    for _ in range(4):
        assert (optimizer.step(closure=closure) if keyword else optimizer.step(closure)) is None
    assert_same(model, plain_run(mode, 4, make=momentum))


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_accumulation_with_a_schedule(mode):
    model = network()
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    unrelated = momentum(network().parameters())
    if mode != "loss":
        reg.attach(optimizer, mode)
    for _ in range(5):
        optimizer.zero_grad()
        for part in range(4):
            loss = task(model, slice(part, None, 4)) + (reg() if mode == "loss" else 0)
            (loss / 4).backward()
        optimizer.step()
        unrelated.step()
    assert reg.steps == 5
    assert_same(model, plain_run(mode.replace("loss", "grad"), 5, alpha=warm_up, make=momentum))


def test_the_schedule_and_every_set_each_steps_strength():
    layer = nn.Linear(2, 2).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    schedule = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    Regularizer(layer, Ridge(), alpha=schedule.__getitem__).attach(optimizer, every=3)
    strengths = []
    for _ in schedule:
        before = layer.weight[0, 0].item()
        optimizer.zero_grad()
        optimizer.step()
        strengths.append(1 - layer.weight[0, 0].item() / before)
    assert strengths == pytest.approx([0, 0, 0.09, 0, 0, 0.18])


@pytest.mark.parametrize("mode", [*MODES, "loss"])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [adam, momentum])
def test_grad_scaler_with_a_skipped_step(mode, unscale, fused, make, device):
    model = network(torch.float32).to(device)
    optimizer = make(model.parameters(), fused=fused)
    reg, scaler = Regularizer(model, TraceNorm(), alpha=warm_up), torch.amp.GradScaler(device.type)
    if mode != "loss":
        reg.attach(optimizer, mode)
    for step in range(6):
        before = copy.deepcopy(model)
        optimizer.zero_grad()
        scaler.scale(task(model) + (reg() if mode == "loss" else 0)).backward()
        if step == 3:
            model[4].bias.grad[0] = torch.inf
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if step == 3:
            assert_same(model, before, atol=0)
    assert reg.steps == 5
    expected = plain_run(
        mode.replace("loss", "grad"), 5, dtype=torch.float32, alpha=warm_up, make=make
    )
    assert_same(model, expected, 1e-5)


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_autocast_changes_nothing(mode, device):
    def run(enabled):
        model = network(torch.float32).to(device)
        optimizer, reg = (
            momentum(model.parameters()),
            Regularizer(model, Orthogonality(), alpha=0.1),
        )
        if mode != "loss":
            reg.attach(optimizer, mode)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled):
                if mode == "loss":
                    reg().backward()
                optimizer.step()
        return model

    assert_same(run(True), run(False), atol=0)


def test_clipping_before_the_step_leaves_the_penalty_whole():
    layer = nn.Linear(3, 3).double()
    start = layer.weight.detach().clone()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    Regularizer(layer, Ridge(), alpha=2.0).attach(optimizer)
    layer.weight.sum().backward()
    nn.utils.clip_grad_value_(layer.parameters(), 0.01)
    optimizer.step()
    torch.testing.assert_close(layer.weight, start - 0.1 * (0.01 + 2 * start))


@pytest.mark.parametrize("mode", MODES)
def test_a_subclass_that_calls_its_parents_step_is_penalised_once(mode):
    class Logged(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    expected = plain_run(mode, 3)
    assert_same(plain_run(mode, 3, make=lambda p: Logged(p, lr=0.01)), expected)


@pytest.mark.parametrize("mode", MODES)
def test_an_interrupted_step_leaves_no_trace(mode):
    model = network()
    optimizer = adam(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    train(model, optimizer, 1)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_same(train(model, optimizer, 2), plain_run(mode, 3))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_distributed_checkpointings_dummy_step_is_not_a_step(mode):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = network()
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.02)
    reg.attach(optimizer, mode)
    get_optimizer_state_dict(model, optimizer)
    assert reg.steps == 0
    assert_same(train(model, optimizer, 3), plain_run(mode, 3, make=momentum))


@pytest.mark.parametrize(("mode", "share"), [("grad", 0.5), ("prox", 0), ("decoupled", 0)])
def test_what_a_step_with_a_closure_returns(mode, share):
    model = network()
    optimizer = momentum(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.5).attach(optimizer, mode)
    expected = (task(model) + share * by_hand(model)).item()
    assert optimizer.step(lambda: task(model).item()) == pytest.approx(expected)


def test_sparse_gradients():
    table = nn.Embedding(5, 3, sparse=True)
    start = table.weight.detach().clone()
    optimizer = torch.optim.SGD(table.parameters(), lr=1.0)
    Regularizer(table, Ridge(), "*", alpha=0.5).attach(optimizer)
    table(torch.tensor([2])).sum().backward()
    optimizer.step()
    torch.testing.assert_close(table.weight, start / 2 - torch.eye(5)[:, 2:3])


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_frozen_during_training_stays_put(mode):
    model = network()
    optimizer = adam(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.1).attach(optimizer, mode)
    train(model, optimizer, 2)
    model[0].requires_grad_(False)
    before = copy.deepcopy(model)
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight, before[0].weight)
    assert not torch.equal(model[2].weight, before[2].weight)

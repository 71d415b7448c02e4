"""Optimizers that climb, take sparse gradients, or step through another."""

import pytest
import torch
from torch import nn

from tests.training.common import MODES, assert_same, momentum, network, plain_run, task, train
from torchortho import Regularizer, TraceNorm


@pytest.mark.parametrize("mode", MODES)
def test_a_maximising_optimizer_still_lowers_the_penalty(mode):
    model = network()
    optimizer = momentum(model.parameters(), maximize=True)
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    for _ in range(4):
        optimizer.zero_grad()
        (-task(model)).backward()
        optimizer.step()
    assert_same(model, plain_run(mode, 4, make=momentum))


def embedding_run(make, mode, *, sparse, alpha=0.1, idle=()):
    torch.manual_seed(0)
    table = nn.Embedding(5, 3, sparse=sparse, dtype=torch.float64)
    optimizer = make(list(table.parameters()))
    Regularizer(table, TraceNorm(), "*", alpha=alpha).attach(optimizer, mode)
    for step in range(4):
        optimizer.zero_grad()
        if step not in idle:
            table(torch.tensor([step, 4, 4])).square().sum().backward()
        optimizer.step()
    return table


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_sparse_adam_takes_the_steps_of_adam(mode):
    # The two add eps in different places.
    options = {"lr": 0.01, "eps": 1e-30}
    found = embedding_run(
        lambda p: torch.optim.SparseAdam(p, **options), mode, sparse=True, idle=[2]
    )
    assert_same(
        found, embedding_run(lambda p: torch.optim.Adam(p, **options), mode, sparse=False, idle=[2])
    )


@pytest.mark.parametrize("mode", MODES)
def test_sparse_momentum_survives_a_warm_up_from_zero(mode):
    runs = [
        embedding_run(momentum, mode, sparse=s, alpha=lambda step: step / 10) for s in (True, False)
    ]
    assert_same(*runs)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = momentum(self.param_groups[0]["params"])

    def step(self, closure=None):
        return self.inner.step(closure)


def test_a_schedule_counts_a_wrapped_optimizers_step_once():
    model = network()
    reg = Regularizer(model, TraceNorm(), alpha=lambda step: 0.01 * step)
    train(model, Wrapper(model.parameters()), 3, reg)
    assert reg.steps == 3

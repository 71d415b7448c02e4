"""Attaching and removing, and the attachments that are refused."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from tests.training.common import (
    adam,
    assert_same,
    by_hand,
    network,
    plain_run,
    train,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm


def test_remove_and_double_counting():
    model = network()
    keys = list(model.state_dict())
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=1.0)
    handle = reg.attach(optimizer, "prox")
    with pytest.warns(UserWarning, match="twice"):
        reg()
    with torch.no_grad():
        torch.testing.assert_close(reg(), by_hand(model))
    with pytest.raises(ValueError, match="already"):
        reg.attach(optimizer)
    handle.remove()
    handle.remove()
    assert reg().requires_grad
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert_same(train(model, optimizer, 2), plain_run("grad", 2, alpha=0.0))
    assert list(model.state_dict()) == keys
    assert not isinstance(reg, nn.Module)


def test_the_penalty_lasts_as_long_as_the_optimizer_and_does_not_keep_that_alive():
    model = network()
    optimizer = adam(model.parameters())
    Regularizer(model, TraceNorm(), alpha=warm_up).attach(optimizer)
    gc.collect()
    assert_same(train(model, optimizer, 3), plain_run("grad", 3, alpha=warm_up))
    reg = Regularizer(model, Orthogonality(), alpha=warm_up)
    reg.attach(optimizer)
    held = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert held() is None and reg().requires_grad


def hooks_of(optimizer):
    return [hook for name, own in vars(optimizer).items() if "_hooks" in name for hook in own]


@pytest.mark.parametrize("mode", ["grad", "prox", "decoupled", "loss"])
def test_a_regularizer_that_is_gone_leaves_no_hook(mode):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    if mode == "loss":
        train(model, optimizer, 2, reg)
        assert hooks_of(optimizer)
        del reg
        train(model, optimizer, 1)
    else:
        with reg.attach(optimizer, mode):
            train(model, optimizer, 2)
    assert not hooks_of(optimizer) and not model[0].weight._post_accumulate_grad_hooks


@pytest.mark.parametrize("mode", ["grad", "decoupled", "loss"])
def test_the_state_of_a_prox_ends_with_the_first_step_in_another_mode(mode):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.1)
    with reg.attach(optimizer, "prox", every=2):
        train(model, optimizer, 5)
    reg()
    assert reg.state_dict()["state"]
    if mode != "loss":
        reg.attach(optimizer, mode)
    before = copy.deepcopy(train(model, optimizer, 3, reg if mode == "loss" else lambda: 0.0))
    reg.finish()
    assert_same(model, before, 0)
    assert not reg.state_dict()["state"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("mode", ["grad", "prox", "decoupled"])
def test_a_copy_of_model_optimizer_and_regularizer_stays_attached(mode, order, clone):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    reg.attach(optimizer, mode, every=2)
    copies = clone((train(model, optimizer, 3), optimizer, reg)[::order])[::order]
    assert_same(train(*copies[:2], 4), train(model, optimizer, 4), 0)
    assert copies[2].steps == reg.steps == 7


@pytest.mark.parametrize("end", ["remove", "attach"])
def test_a_copied_attachment_ends_without_touching_the_original(end):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.1)
    *copies, twin, handle = copy.deepcopy((model, optimizer, reg, reg.attach(optimizer)))
    handle.remove() if end == "remove" else twin.attach(copies[1], "prox")
    train(model, optimizer, 2), train(*copies, 3)
    assert (reg.steps, twin.steps) == (2, 0 if end == "remove" else 3)


def test_bad_attachments_leave_the_optimizer_alone():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm())
    with pytest.raises(ValueError, match="mode must be one of"):
        reg.attach(optimizer, "proximal")
    with pytest.raises(ValueError, match="every must be at least 1"):
        reg.attach(optimizer, every=0)
    for wrong in (model, torch.optim.lr_scheduler.StepLR(optimizer, 1)):
        with pytest.raises(TypeError, match=r"must be a torch\.optim\.Optimizer"):
            reg.attach(wrong)
    with pytest.raises(ValueError, match=r"does not hold 2\.weight"):
        reg.attach(adam(model[0].parameters()))
    with pytest.raises((NotImplementedError, ValueError), match="power"):
        Regularizer(model, Orthogonality(power=2)).attach(optimizer, "prox")
    with pytest.raises(ValueError, match="7"):
        Regularizer(model, Orthogonality(torch.ones(7, 7))).attach(optimizer, "decoupled")
    with pytest.raises(ValueError, match="has none"):
        reg.attach(torch.optim.Optimizer(model.parameters(), {}), "decoupled")
    assert not optimizer._optimizer_step_pre_hooks
    assert_same(model, network(), atol=0)


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_a_regularizer_left_on_the_optimizer_by_an_earlier_cell_is_reported(mode):
    model = network()
    optimizer = adam(model.parameters())
    first = Regularizer(model, TraceNorm(), "2", alpha=0.1).attach(optimizer, "prox")
    with pytest.warns(UserWarning, match=r"earlier Regularizer.*TraceNorm\(\) to 2.weight"):
        Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    first.remove()
    assert_same(train(model, optimizer, 3), plain_run(mode, 3))


def test_another_penalty_weight_layout_or_reference_is_no_leftover():
    model = network()
    optimizer = adam(model.parameters())
    regs = [
        Regularizer(model, Orthogonality(), "0", alpha=1.0),
        Regularizer(model, TraceNorm(), "0", alpha=1.0),
        Regularizer(model, Orthogonality(), "2", alpha=1.0),
        Regularizer(model, Orthogonality(), "0", layout="columns", alpha=1.0),
        Regularizer(model, Orthogonality(), "0", reference="initial", alpha=1.0),
    ]
    for reg in regs:
        reg.attach(optimizer)
    train(model, optimizer, 1)
    assert [reg.steps for reg in regs] == [1] * 5

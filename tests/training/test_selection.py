"""Batches that are skipped, runs that are rewound, and weights that are unfrozen."""

import copy
import pickle
from unittest import mock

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
from torchortho import Regularizer, TraceNorm


def start(mode, make=momentum):
    model = network()
    optimizer, reg = make(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    if mode != "loss":
        reg.attach(optimizer, mode)
    return model, optimizer, reg, reg if mode == "loss" else lambda: 0.0


def expected(mode, steps):
    return plain_run(mode.replace("loss", "grad"), steps, alpha=warm_up, make=momentum)


@pytest.mark.parametrize("mode", [*MODES, "loss"])
@pytest.mark.parametrize("closure", [False, True])
def test_a_skipped_batch_is_no_step(mode, closure):
    model, optimizer, reg, extra = start(mode)
    for _ in range(3):
        train(model, optimizer, 1, extra)
        if closure:
            optimizer.step(optimizer.zero_grad)
        else:
            optimizer.zero_grad()
            optimizer.step()
    assert reg.steps == 3
    assert_same(model, expected(mode, 3))


def test_a_schedule_counts_an_optimizer_that_frees_its_gradients():
    class Frugal(torch.optim.SGD):
        def step(self):
            super().step()
            self.zero_grad()

    model, optimizer, reg, _ = start("loss", lambda p: Frugal(p, lr=0.05, momentum=0.9))
    assert_same(train(model, optimizer, 4, reg), expected("loss", 4))


def test_a_warm_up_from_a_rate_of_zero_counts():
    model, optimizer, reg, _ = start("grad", lambda p: torch.optim.SGD(p, lr=0.0))
    task(model).backward()
    optimizer.step(closure=None)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert reg.steps == 2


def test_an_ordinary_step_does_not_read_the_stack():
    model, optimizer, reg, _ = start("prox")
    with mock.patch(
        "torchortho.training._step.watcher.steps_under_way", side_effect=AssertionError
    ):
        train(model, optimizer, 2)
    assert reg.steps == 2 and not model[0].weight._post_accumulate_grad_hooks


@pytest.mark.parametrize("mode", [*MODES, "loss"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_finder_that_puts_the_weights_back_puts_the_count_back(mode, order):
    model, optimizer, reg, extra = start(mode)
    for _ in range(2):
        saved = [(part, copy.deepcopy(part.state_dict())) for part in (model, optimizer)]
        train(model, optimizer, 5, extra)
        for part, state in saved[::order]:
            part.load_state_dict(state)
    assert_same(train(model, optimizer, 4, extra), expected(mode, 4))
    saved = [(part, copy.deepcopy(part.state_dict())) for part in (model, optimizer)]
    train(model, optimizer, 2, extra)
    for part, state in saved[::order]:
        part.load_state_dict(state)
    train(model, optimizer, 1, extra)
    assert reg.steps == 5


def test_loading_the_optimizer_alone_or_the_count_too_rewinds_nothing():
    model, optimizer, reg, _ = start("prox")
    first = copy.deepcopy(model.state_dict())
    train(model, optimizer, 2)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(train(model, optimizer, 2), expected("prox", 4))
    reg.steps = 7
    model.load_state_dict(first)
    optimizer.load_state_dict(optimizer.state_dict())
    assert reg.steps == 7


def test_accumulation_before_the_first_step_is_not_mistaken_for_training():
    model, optimizer, reg, _ = start("grad")
    model.load_state_dict(network(seed=1).state_dict())
    for _ in range(5):
        task(model).backward()
    optimizer.step()
    assert reg.steps == 1


def test_an_optimizer_that_the_loop_does_not_use_is_reported():
    model, _unused, _reg, _ = start("grad")
    with pytest.warns(UserWarning, match="never acted") as caught:
        train(model, adam(model.parameters()), 9)
    assert len(caught) == 1


def frozen_first(select="[024]", mode="grad", **options):
    model = network()
    model[0].requires_grad_(False)
    optimizer = momentum(model[2:].parameters())
    reg = Regularizer(model, TraceNorm(), select, alpha=0.1, **options)
    if mode != "loss":
        reg.attach(optimizer, mode)
    return model, optimizer, reg


def thaw(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})


@pytest.mark.parametrize("mode", [*MODES, "loss"])
@pytest.mark.parametrize("reference", [None, "initial", network(seed=1)], ids=["", "own", "other"])
def test_a_named_weight_joins_when_it_is_unfrozen(mode, reference):
    """The run must equal one in which the weight was frozen only after it had been selected."""
    model, optimizer, reg = frozen_first(mode=mode, reference=reference)
    twin = network()
    twin_reg = Regularizer(twin, TraceNorm(), alpha=0.1, reference=reference)
    twin[0].requires_grad_(False)
    twin_optimizer = momentum(twin[2:].parameters())
    if mode != "loss":
        twin_reg.attach(twin_optimizer, mode)
    assert reg.names == ("2.weight", "4.weight")
    for one, own, term in [(model, optimizer, reg), (twin, twin_optimizer, twin_reg)]:
        extra = term if mode == "loss" else lambda: 0.0
        thaw(train(one, own, 2, extra), own)
        train(one, own, 3, extra)
    assert reg.names == twin_reg.names
    assert_same(model, twin)


def test_a_run_resumes_after_the_unfreezing():
    model, optimizer, reg = frozen_first(mode="prox")
    thaw(train(model, optimizer, 2), optimizer)
    train(model, optimizer, 2)
    again = frozen_first(mode="prox")
    again[2].load_state_dict(reg.state_dict())
    thaw(*again[:2])
    for part, saved in zip(again, (model, optimizer), strict=False):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert_same(train(*again[:2], 2), train(model, optimizer, 2))


def test_an_unfrozen_weight_joins_the_default_selection_once_the_optimizer_holds_it():
    for exclude, count in [(None, 3), ("0", 2)]:
        model, optimizer, reg = frozen_first(select=None, exclude=exclude)
        thaw(model, optimizer)
        train(model, optimizer, 1)
        assert len(reg.names) == count

    model, optimizer, reg = frozen_first()
    model[0].requires_grad_()
    with pytest.warns(UserWarning, match="add_param_group") as caught:
        train(model, optimizer, 3)
    assert len(caught) == 1 and len(reg.names) == 2
    thaw(model, optimizer)
    train(model, optimizer, 1)
    assert len(reg.names) == 3


def test_a_copy_still_waits_and_a_function_does_not_stop_it():
    model, _, reg = frozen_first(lambda name, module: True, "loss")
    model, reg = pickle.loads(pickle.dumps((model, reg)))
    model.requires_grad_()
    torch.testing.assert_close(reg(), 0.1 * by_hand(model))


def test_a_list_of_names_is_not_matched_against_every_layer():
    model = nn.Sequential(*[nn.Linear(2, 2, device="meta") for _ in range(300)])
    names = [f"{index}.weight" for index in range(300)]
    with mock.patch("fnmatch.translate", side_effect=AssertionError):
        reg = Regularizer(
            model, Ridge(), names, exclude=names[1::2], layout=dict.fromkeys(names[::2], "columns")
        )
    assert reg.names == tuple(names[::2])


def test_an_optimizer_of_copies_is_refused_and_the_remedy_works():
    model, master = network(), network()
    optimizer, reg = momentum(master.parameters()), Regularizer(model, TraceNorm(), alpha=0.02)
    with pytest.raises(ValueError, match=r"steps on copies.*add `reg\(\)` to the loss"):
        reg.attach(optimizer)
    for _ in range(3):
        gradients = torch.autograd.grad(task(model) + reg(), [*model.parameters()])
        for parameter, gradient in zip(master.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        model.load_state_dict(master.state_dict())
    assert_same(model, plain_run("grad", 3, make=momentum))


def test_a_regularizer_that_was_refused_does_not_listen_to_the_optimizers():
    model = network()
    with pytest.raises(ValueError, match="matches no weight") as kept:
        Regularizer(model, TraceNorm(), "typo", alpha=lambda step: 0.1)
    train(model, torch.optim.SGD(model.parameters()), 1)
    assert kept.traceback  # As at a prompt, it has kept the half-made object alive.


@pytest.mark.parametrize("use", ["loss", "report", "step"])
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("whole_block", [False, True])
def test_a_replaced_layer_is_refused(use, copied, whole_block):
    model = nn.Sequential(network(), nn.Linear(3, 3).double())
    reg = Regularizer(model, TraceNorm(), "0.4", alpha=0.1)
    model, reg = pickle.loads(pickle.dumps((model, reg))) if copied else (model, reg)
    optimizer = adam(model.parameters())
    if use == "step":
        reg.attach(optimizer)
    run = {"loss": reg, "report": reg.report, "step": lambda: train(model, optimizer, 1)}[use]
    run()
    if whole_block:
        model[0] = network(seed=1)
    else:
        model[0][4] = nn.Linear(7, 3).double()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"0\.4\.weight has been replaced"):
            run()


def test_a_layer_that_is_wrapped_or_passes_its_weight_on_is_not_replaced():
    model = network()
    reg, wanted = Regularizer(model, TraceNorm()), by_hand(model)
    successor = nn.Linear(7, 7)
    successor.weight = model[2].weight
    model[0], model[1], model[2] = nn.Sequential(model[0]), nn.ReLU(), successor
    torch.testing.assert_close(reg(), wanted)
    model[0][0] = nn.Linear(7, 7)
    with pytest.raises(ValueError, match=r"0\.weight has been replaced"):
        reg()

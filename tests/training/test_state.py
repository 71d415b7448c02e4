"""Saving, resuming and copying a regularizer."""

import copy
import io
import pickle

import pytest
import torch

import torchortho
from tests.training.common import (
    Ridge,
    adam,
    assert_same,
    by_hand,
    network,
    train,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm


@pytest.mark.parametrize(
    ("mode", "penalty", "dtype"),
    [
        ("loss", TraceNorm(), torch.float32),
        ("grad", TraceNorm(), torch.float32),
        ("prox", TraceNorm(), torch.float32),
        ("prox", Orthogonality(gamma=0), torch.float32),
        ("prox", torchortho.KSupportNorm(2), torch.float64),
        ("decoupled", TraceNorm(), torch.bfloat16),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(mode, penalty, dtype, device):
    def start(seed):
        model = network(dtype, seed).to(device)
        optimizer, reg = adam(model.parameters()), Regularizer(model, penalty, alpha=warm_up)
        if mode != "loss":
            reg.attach(optimizer, mode, every=2)
        return (model, optimizer, reg), reg if mode == "loss" else lambda: 0.0

    unbroken, extra = start(0)
    train(*unbroken[:2], 5, extra)
    snapshot, file = unbroken[2].state_dict(), io.BytesIO()
    torch.save([part.state_dict() for part in unbroken[:2]], file)
    train(*unbroken[:2], 5, extra)
    other = io.BytesIO()
    torch.save(snapshot, other)

    resumed, extra = start(1)
    saved = [torch.load(io.BytesIO(f.getvalue()), weights_only=True) for f in (file, other)]
    for part, state in zip(resumed, [*saved[0], saved[1]], strict=True):
        part.load_state_dict(state)
    assert_same(train(*resumed[:2], 5, extra), unbroken[0], atol=0)


def test_a_state_of_other_weights_is_refused():
    reg = Regularizer(network(), TraceNorm(), alpha=0.3)
    with pytest.raises(ValueError, match=r"2\.weight is absent in the saved state"):
        reg.load_state_dict(Regularizer(network(), TraceNorm(), "0").state_dict())
    with pytest.raises(ValueError, match="Expected a Regularizer"):
        reg.load_state_dict(network().state_dict())
    assert reg.alpha == 0.3
    reg.load_state_dict(Regularizer(network(), TraceNorm(), alpha=0.7).state_dict())
    assert reg.alpha == 0.7


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_the_copied_model_and_starts_detached(clone):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    reg.attach(optimizer, "prox")
    twin, twin_reg = clone((train(model, optimizer, 2), reg))
    train(twin, adam(twin.parameters()), 2, twin_reg)
    assert (reg.steps, twin_reg.steps) == (2, 4)
    torch.testing.assert_close(twin_reg(), 0.02 * by_hand(twin))


def prox_run(model, penalty, saved=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    reg = Regularizer(model, penalty, alpha=0.3, **options)
    reg.attach(optimizer, "prox")
    if saved is not None:
        reg.load_state_dict(saved)
    train(model, optimizer, 3)
    return reg


@pytest.mark.parametrize("penalty", [TraceNorm(), Orthogonality(gamma=0)], ids=repr)
@pytest.mark.parametrize("layout", [None, {"[02]": "columns"}])
def test_a_saved_state_does_not_depend_on_the_batches(penalty, layout, monkeypatch):
    model = network()
    saved = prox_run(model, penalty, layout=layout).state_dict()
    assert list(dict(saved["state"])) == ["0.weight", "2.weight", "4.weight"]
    apart, fresh = copy.deepcopy(model), copy.deepcopy(model)
    prox_run(model, penalty, saved, layout=layout)
    prox_run(fresh, penalty, layout=layout)
    monkeypatch.setattr("torchortho.training._step.proximal._PROX_ENTRIES", 1)
    prox_run(apart, penalty, saved, layout=layout)
    assert_same(apart, model, 1e-7)
    assert (fresh[0].weight - model[0].weight).abs().max() > 1e-4


def test_transposed_weights_resume_to_the_last_bit():
    unbroken = network(torch.float32)
    optimizer = torch.optim.SGD(unbroken.parameters(), lr=0.05)
    reg = Regularizer(unbroken, TraceNorm(), alpha=0.3, layout="columns")
    reg.attach(optimizer, "prox")
    resumed = copy.deepcopy(train(unbroken, optimizer, 3))
    prox_run(resumed, TraceNorm(), reg.state_dict(), layout="columns")
    assert_same(resumed, train(unbroken, optimizer, 3), atol=0)


def test_freezing_one_weight_keeps_the_state_of_the_rest_of_its_batch():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.1)
    reg.attach(optimizer, "prox")
    train(model, optimizer, 2)
    model[0].requires_grad_(False)
    train(model, optimizer, 1)
    windows = {name: own["window"].item() for name, own in reg.state_dict()["state"]}
    assert windows == {"2.weight": 3, "4.weight": 3}


def test_a_state_loads_into_another_dtype():
    model = network(torch.float32)
    saved = prox_run(model, TraceNorm()).state_dict()
    wide = copy.deepcopy(model).double()
    for each in (model, wide):
        prox_run(each, TraceNorm(), saved)
    assert_same(wide, model.double(), 1e-5)


def test_a_half_precision_run_goes_on_to_the_optimum_in_float32():
    layer, target = torch.nn.Linear(7, 3, bias=False).bfloat16(), torch.randn(3, 7)

    def run(steps, saved=None):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.2)
        reg = Regularizer(layer, TraceNorm(), alpha=0.1)
        reg.attach(optimizer, "prox")
        reg.load_state_dict(saved or reg.state_dict())
        for _ in range(steps):
            layer.weight.grad = (layer.weight.detach() - target).to(layer.weight.dtype)
            optimizer.step()
        return reg.state_dict()

    with pytest.warns(UserWarning, match="half precision"):
        saved = run(5)
    layer.float()
    run(100, saved)
    torch.testing.assert_close(layer.weight, TraceNorm().prox(target, 0.1), atol=1e-4, rtol=0)


def test_a_users_prox_may_keep_plain_values():
    class Counted(Ridge):
        def prox(self, W, step, *, state=None):
            if state is not None:
                state["calls"] = state.get("calls", 0) + 1
            return super().prox(W, step)

    model = network()
    saved = prox_run(model, Counted()).state_dict()
    own = dict(prox_run(model, Counted(), saved).state_dict()["state"])["0.weight"]
    assert [value for key, value in own.items() if key.endswith("calls")] == [6]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpointing_fills_a_fresh_regularizer(tmp_path):
    from torch.distributed import checkpoint

    reg, fresh = prox_run(network(), TraceNorm()), Regularizer(network(), TraceNorm())
    checkpoint.save({"reg": reg}, checkpoint_id=tmp_path)
    checkpoint.load({"reg": fresh}, checkpoint_id=tmp_path)
    found, expected = (dict(each.state_dict()["state"]) for each in (fresh, reg))
    assert (fresh.alpha, fresh.steps, len(found)) == (0.3, 3, 3)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("penalty", [TraceNorm(), Orthogonality(gamma=0)], ids=repr)
@pytest.mark.parametrize("fault", ["not finite", "a tensor of shape"])
def test_a_spoilt_entry_is_refused_with_nothing_changed(penalty, fault):
    reg, target = prox_run(network(), penalty), prox_run(network(seed=1), penalty)
    target.steps, target.alpha = 9, 0.5
    before = dict(target.state_dict()["state"])
    for key in dict(reg.state_dict()["state"])["4.weight"]:
        saved = reg.state_dict()
        own = dict(saved["state"])["4.weight"]
        own[key] = own[key] + torch.inf if fault == "not finite" else own[key][0]
        with pytest.raises(ValueError, match=f"{key} of 4.weight is.*{fault}"):
            target.load_state_dict(saved)
    assert (target.steps, target.alpha) == (9, 0.5)
    torch.testing.assert_close(dict(target.state_dict()["state"]), before, atol=0, rtol=0)

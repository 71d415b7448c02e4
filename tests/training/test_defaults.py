"""Calls that once gave a wrong result in silence, and now give the right one or are refused."""

import copy

import pytest
import torch
from torch import nn

from tests.training.common import MODES, adam, assert_same, network, task, train
from torchortho import (
    L1Norm,
    OperatorNorm,
    Orthogonality,
    Regularizer,
    TraceNorm,
    constraints,
    optim,
)

TARGET = torch.tensor([8.0, 4.0, 1.0]).diag()


@pytest.mark.parametrize("mode", ["grad", "prox"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_loop_that_clips_ends_at_the_optimum(mode, scaled, device):
    layer, target = nn.Linear(3, 3, bias=False).to(device), TARGET.to(device)
    optimizer = torch.optim.Adam(layer.parameters(), 0.2, fused=scaled)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, 200)
    regs = [Regularizer(layer, TraceNorm(), alpha=1.0, layout=one) for one in (None, "columns")]
    for reg in regs:
        reg.attach(optimizer, mode)
    scaler = torch.amp.GradScaler(device.type, enabled=scaled, init_scale=64)
    for _ in range(200):
        optimizer.zero_grad()
        scaler.scale((layer.weight - target).square().sum() / 2).backward()
        scaler.unscale_(optimizer)
        reg.clipped(nn.utils.clip_grad_norm_(layer.parameters(), 1.0), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    assert torch.linalg.svdvals(layer.weight).tolist() == pytest.approx([6, 2, 0], abs=0.05)


def test_clipping_is_forgotten_after_its_step():
    layer = nn.Linear(2, 2, bias=False)
    optimizer, reg = torch.optim.SGD(layer.parameters(), 0.0), Regularizer(layer, L1Norm(), alpha=1)
    reg.attach(optimizer)
    reg.clipped(4.0, 1.0)
    for expected in (0.25, 1.0):
        layer.weight.grad = torch.zeros(2, 2)
        optimizer.step()
        torch.testing.assert_close(layer.weight.grad, expected * layer.weight.sign())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["set", "calibrate", "load"])
def test_a_step_needs_an_alpha_that_was_chosen(mode, way):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm())
    reg.attach(optimizer, mode)
    reg.load_state_dict(reg.state_dict())
    with pytest.raises(ValueError, match=r"No alpha has been chosen.*calibrate"):
        train(model, optimizer, 1)
    assert torch.equal(model[0].weight, network()[0].weight) and reg.steps == 0
    if way == "set":
        reg.alpha = 1e-3
    elif way == "calibrate":
        reg.calibrate(task(model))
    else:
        reg.load_state_dict(Regularizer(model, TraceNorm(), alpha=1e-3).state_dict())
    train(model, optimizer, 1)
    assert reg.steps == 1


def test_orthogonal_rows_that_cannot_exist_need_a_layout():
    model = nn.Sequential(nn.Linear(2, 5).requires_grad_(False), nn.Linear(5, 2))
    optimizer = adam(model.parameters())
    handle = Regularizer(model, Orthogonality(), alpha=0.1).attach(optimizer, "prox")
    model.requires_grad_()
    with pytest.raises(ValueError, match=r"0\.weight: 5 rows of length 2.*'wide'.*'linear'"):
        optimizer.step()
    handle.remove()
    with pytest.raises(ValueError, match="5 rows of length 2"):
        optim.ProxAdam([model[0].weight], penalty=Orthogonality() + L1Norm(), alpha=0.1)
    for layout in ("wide", "linear"):
        with Regularizer(model, Orthogonality(), alpha=0.1, layout=layout).attach(
            optimizer, "prox"
        ):
            optimizer.step()


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_half_precision_is_named_with_advice_that_suits_a_reference(mode):
    layer = nn.Linear(3, 3).bfloat16()
    reg = Regularizer(layer, TraceNorm(), alpha=0.1, reference="initial")
    with pytest.warns(UserWarning, match=r"half precision.*model\.float\(\)"):
        reg.attach(adam(layer.parameters()), mode)


def test_the_default_covers_recurrent_layers_and_loads_a_state_that_did_not():
    model = nn.ModuleDict({"rnn": nn.GRU(4, 3), "head": nn.Linear(3, 2)})
    reg = Regularizer(model, TraceNorm(), reference="initial")
    assert reg.names == ("rnn.weight_ih_l0", "rnn.weight_hh_l0", "head.weight")
    earlier = Regularizer(model, TraceNorm(), "head", alpha=0.3, reference="initial")
    optimizer = adam(model.parameters())
    with earlier.attach(optimizer, "prox"):
        optimizer.step()
    reg.load_state_dict(earlier.state_dict())
    with reg.attach(optimizer, "prox"):
        optimizer.step()
    assert (reg.steps, reg.alpha, len(reg.state_dict()["state"])) == (2, 0.3, 3)


@pytest.mark.parametrize("shape", [(6, 9), (9, 4)])
@pytest.mark.parametrize(
    "constraint", [constraints.Orthonormal(), constraints.UnitRows()], ids=repr
)
def test_a_padding_row_stays_zero_and_the_others_obey(constraint, shape, device):
    table = nn.Embedding(*shape, padding_idx=2).to(device)
    optimizer, reg = adam(table.parameters()), Regularizer(table, constraint, table)
    reg.attach(optimizer, "prox", every=2)
    for _ in range(5):
        optimizer.zero_grad()
        (table(torch.arange(shape[0], device=device)) - 1).square().sum().backward()
        optimizer.step()
    reg.finish()
    assert not table.weight[2].any()
    assert constraint(torch.cat([table.weight[:2], table.weight[3:]]).detach()) == 0


def test_a_padding_row_that_is_in_use_is_a_row_like_any_other():
    tied = nn.Sequential(nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 6))
    tied[1].weight = tied[0].weight
    loaded = nn.Embedding.from_pretrained(torch.randn(6, 4), freeze=False, padding_idx=0)
    for model in (tied, loaded):
        assert Regularizer(model, TraceNorm(), nn.Embedding).report()[0]["shape"] == (6, 4)


@pytest.mark.parametrize(
    ("layer", "penalty", "layout"),
    [
        (nn.Embedding(6, 4, padding_idx=0), constraints.Rank(2), "embedding"),
        (nn.ConvTranspose1d(2, 3, 2), constraints.SpectralBound(), "conv_transpose"),
    ],
    ids=["padding", "transposed"],
)
def test_a_state_of_rows_that_were_read_in_the_former_way_loads(layer, penalty, layout):
    optimizer, former = adam(layer.parameters()), Regularizer(layer, penalty, layer, layout=layout)
    with former.attach(optimizer, "prox"):
        optimizer.step()
    reg = Regularizer(layer, penalty, layer)
    reg.load_state_dict(former.state_dict() | {"torchortho_format": 2})
    with reg.attach(optimizer, "prox"):
        optimizer.step()
    assert reg.steps == 2 and reg() == 0


def pull(model, optimizer, steps):
    for _ in range(steps):
        for p in filter(lambda p: p.requires_grad, model.parameters()):
            p.grad = p.detach() - torch.arange(p.numel()).square().sin().view_as(p)
        optimizer.step()
    return model


@pytest.mark.parametrize("row", [0.0, 1.0])
def test_a_prox_leaves_a_padding_row_as_it_finds_it(row):
    table = nn.Embedding(6, 4, padding_idx=0)
    reg = Regularizer(table, TraceNorm(), table, alpha=0.1, reference={"weight": torch.randn(6, 4)})
    reg.attach(optimizer := adam(table.parameters()), "prox")
    table.weight.data[0] = row
    table(torch.arange(6)).sum().backward()
    optimizer.step()
    assert (table.weight[0] == row).all()


@pytest.mark.parametrize("kind", ["padding in use", "square transposed"])
def test_a_run_resumes_exactly_with_the_rows_that_it_read(kind):
    def start(loaded):
        if kind == "padding in use":
            layer, penalty = nn.Embedding(6, 4, padding_idx=0), constraints.Rank(2)
            layer.weight.data[0] = loaded
        else:
            layer, penalty = nn.ConvTranspose1d(4, 4, 3), constraints.SpectralBound()
        optimizer, reg = adam(layer.parameters()), Regularizer(layer, penalty, layer)
        reg.attach(optimizer, "prox", every=3)
        return layer, optimizer, reg

    unbroken, resumed = start(1.0), start(0.0)
    pull(*unbroken[:2], 7)
    for part, saved in zip(resumed, unbroken, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert_same(pull(*resumed[:2], 5), pull(*unbroken[:2], 5), 0)


def test_a_state_from_before_a_weight_was_unfrozen_loads_afterwards():
    model = network()
    model[0].requires_grad_(False)
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.1)
    reg.attach(optimizer, "prox")
    train(model, optimizer, 2)
    saved = reg.state_dict()
    train(model.requires_grad_(True), optimizer, 2)
    reg.load_state_dict(saved)
    assert (reg.steps, len(reg.names)) == (2, 3)


def test_a_weight_that_the_saved_run_left_out_is_not_drawn_to_a_fresh_start():
    trained, fresh = (nn.ModuleList([nn.GRU(8, 8), nn.Linear(8, 2)]) for _ in range(2))
    saved = Regularizer(trained, TraceNorm(), "1", alpha=0.1, reference="initial").state_dict()
    reg = Regularizer(fresh, TraceNorm(), reference="initial")
    fresh.load_state_dict(trained.state_dict())
    reg.load_state_dict(saved | {"steps": 5})
    reg.attach(optimizer := adam(fresh.parameters()), "prox")
    with pytest.raises(ValueError, match=r"0\.weight_.h_l0 is no longer anything like"):
        optimizer.step()


def test_a_ramp_starts_after_loading_a_run_that_had_none():
    model = network()
    optimizer, first = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.0)
    with first.attach(optimizer):
        train(model, optimizer, 30)
    before, reg = model[0].weight.detach().clone(), Regularizer(model, constraints.Rank(1))
    reg.load_state_dict(first.state_dict())
    reg.attach(optimizer, "prox", ramp=100)
    assert (train(model, optimizer, 1)[0].weight - before).norm() < 0.1 * before.norm()


def test_one_axis_weights_take_a_reference_and_may_be_excluded():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    assert Regularizer(model, L1Norm(), nn.BatchNorm1d, reference="initial")() == 0
    assert Regularizer(model, TraceNorm(), exclude=["*.bias", "1.weight"]).names == ("0.weight",)


def test_joined_rows_cannot_be_wide():
    with pytest.raises(ValueError, match="'wide' cannot serve"):
        Regularizer(network(), Orthogonality(), layout="wide", joined=True)


def test_a_large_weight_stays_in_a_ball_of_the_operator_norm():
    layer = nn.Linear(64, 64)
    ball = constraints.Ball(OperatorNorm(), 0.5)
    optimizer = optim.ProxAdam([layer.weight], 0.02, penalty=ball)
    for _ in range(5):
        layer.weight.grad = torch.randn(64, 64)
        optimizer.step()
        assert torch.linalg.matrix_norm(layer.weight, 2) < 0.5001

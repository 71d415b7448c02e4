"""Narrowing torch's own modules: which units go, the refit, the proof and bad input."""

import copy
import itertools
import weakref

import pytest
import torch
from torch import nn

import torchortho
from tests.compression.models import Mixed, assert_same, size, tokens
from torchortho.compression import _batches, _narrow, compress, narrow, restore
from torchortho.compression._blocks import find_blocks
from torchortho.compression._elimination import Statistics


def mlp(*widths, between=nn.GELU, bias=True):
    layers = [nn.Linear(a, b, bias) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[m for layer in layers for m in (layer, between())][:-1])


def widths(model):
    return [block.width for block in find_blocks(model)]


class Gated(nn.Module):
    def __init__(self, activation=nn.functional.silu, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(6, 12, bias), nn.Linear(6, 12, bias)
        self.down_proj, self.activation = nn.Linear(12, 6, bias), activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_dead_units_go_on_either_side_and_the_model_is_left_alone(dtype, device):
    model, x = mlp(6, 12, 10, 3).to(device, dtype), torch.randn(20, 6, device=device, dtype=dtype)
    model[0].weight.data[:3] = 0
    model[2].weight.data[:, 2:5] = 0
    # The second block's unit 0 reads only dead units, and its unit 1 alone reads the first's 11.
    model[2].weight.data[0, 2:] = model[2].weight.data[:, 11] = 0
    model[2].weight.data[1, 11] = 1
    model[4].weight.data[:, 1] = 0
    model[0].requires_grad_(False)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        small = narrow(model)
    assert torch.equal(random, torch.get_rng_state())
    assert widths(small) == [6, 8] and [type(m) for m in small] == [type(m) for m in model]
    assert [p.requires_grad for p in small.parameters()] == [False] * 2 + [True] * 4
    assert_same(small(x), model(x), 4 * torch.finfo(dtype).eps)
    small(x).sum().backward()
    for tensor in small.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("activation", "bias", "left"),
    [(nn.functional.silu, False, 7), (torch.sigmoid, False, 9), (nn.functional.silu, True, 11)],
)
def test_a_zero_row_kills_a_gated_unit_only_if_it_leaves_a_constant(activation, bias, left):
    model, x = Gated(activation, bias), torch.randn(20, 6)
    model.gate_proj.weight.data[:3] = model.up_proj.weight.data[2:5] = 0
    small = narrow(model)
    assert widths(small) == [left]
    assert_same(small(x), model(x), 1e-6)


def test_a_constant_stays_if_there_is_no_bias_and_one_unit_always_stays():
    for bias, left in (False, 12), (True, 1):
        model, x = mlp(6, 12, 3, between=nn.Sigmoid, bias=bias), torch.randn(4, 6)
        model[0].weight.data.zero_()
        small = narrow(model)
        assert widths(small) == [left] and small.state_dict().keys() == model.state_dict().keys()
        assert_same(small(x), model(x), 1e-6)


@pytest.mark.parametrize(("select", "layout"), [("0", None), ("2", "columns")])
def test_after_training_with_a_group_penalty(select, layout):
    model, x = mlp(4, 16, 2), torch.randn(100, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    penalty = torchortho.KSupportNorm(torch.inf)
    reg = torchortho.Regularizer(model, penalty, select, alpha=0.1, layout=layout)
    reg.attach(optimizer, "prox")
    for _ in range(40):
        optimizer.zero_grad()
        (model(x) - x[:, :2].abs()).square().mean().backward()
        optimizer.step()
    reg.finish()
    small = narrow(model, select)
    assert 1 < widths(small)[0] == 16 - reg.report()[0]["dead_rows"] < 16
    assert_same(small(x), model(x), 1e-5)


def slow_elimination(hidden, W, width, damping):
    """Try dropping each unit in turn, refit by ridge regression, and go by relative error."""
    C, sizes = hidden.T @ hidden, (hidden @ W.T).square().sum(0)
    C = C + damping * C.diag().diag()

    def refit(kept):
        new = torch.zeros_like(W)
        new[:, kept] = torch.linalg.solve(C[kept][:, kept], C[kept] @ W.T).T
        return (((W - new) @ C @ (W - new).T).diag() / sizes).sum(), kept, new[:, kept]

    kept = list(range(len(C)))
    while len(kept) > width:
        _, kept, new = min(refit([i for i in kept if i != j]) for j in kept)
    return kept, new


@pytest.mark.parametrize("bias", [True, False])
def test_it_is_greedy_least_squares(bias, device):
    model, x = mlp(5, 14, 4, bias=bias).double().to(device), torch.randn(90, 5).double().to(device)
    small = narrow(model, width=6, data=x.cpu().split(40))
    with torch.no_grad():
        hidden = model[:2](x)
        centred = hidden - bias * hidden.mean(0)
        kept, W = slow_elimination(centred, model[2].weight, 6, _narrow.RIDGES[0] * 14 / 90)
    assert torch.equal(small[0].weight, model[0].weight[kept])
    assert_same(small[2].weight, W, 1e-7)
    if bias:
        assert_same(small(x).mean(0), model(x).mean(0), 1e-12)


def test_one_of_each_pair_of_like_units_stays():
    model, x = mlp(100, 200, 8), torch.randn(8000, 100)
    for parameter in model[0].weight, model[0].bias, model[2].weight.T:
        parameter.data[100:] = parameter.data[:100]
    assert_same(narrow(model, width=100, data=x.split(1000))(x), model(x), 2e-3)


def test_dead_units_go_before_those_that_the_data_leave_silent():
    model, x = mlp(4, 12, 3, between=nn.ReLU), torch.randn(64, 4)
    model[0].weight.data[8:], model[0].bias.data[:4] = 0, -20
    assert_same(narrow(model, width=8, data=[x])(100 * x), model(100 * x), 1e-6)


def test_a_large_mean_costs_no_precision():
    model, x = mlp(4, 6, 3, between=nn.Identity), torch.randn(400, 4)
    model[0].bias.data += 3000
    statistics = Statistics(model, blocks := find_blocks(model))
    for batch in x.split(70):
        statistics.add(batch)
    assert_same(statistics.sums[blocks[0]][2] / 399, model[0](x).double().T.cov(), 1e-3)


def test_the_damping_is_chosen_on_held_back_batches(monkeypatch):
    model, batches = mlp(8, 32, 4), torch.randn(256, 8).split(32)
    results = []
    for ridges in (1e3, 0.1), (0.1, 1e3), (1e3,):
        monkeypatch.setattr(_narrow, "RIDGES", ridges)
        results.append(narrow(model, width=12, data=iter(batches))(batches[0]))
    assert torch.equal(results[0], results[1]) and not torch.allclose(results[0], results[2])


def test_batches_are_streamed():
    alive, most = weakref.WeakValueDictionary(), []

    def batches():
        for number in range(60):
            alive[number] = batch = torch.randn(2, 8)
            most.append(len(alive))
            yield batch

    narrow(mlp(8, 8, 8), width=4, data=batches())
    assert len(most) == 60 and max(most) <= _batches.HELD_BACK + 6


@pytest.mark.parametrize("sizes", [(10, 40, 20, 4), (8, 1000, 8)])
def test_it_lands_just_under_the_budget(sizes):
    model, x = mlp(*sizes), torch.randn(50, sizes[0])
    for keep in 0.2, 0.55, 1:
        small = narrow(model, keep=keep, data=[x])
        assert keep - 0.04 <= size(small) / size(model) <= keep
        assert sizes[1] < 128 or widths(small)[0] % 8 == 0
        assert_same(restore(mlp(*sizes), small.state_dict())(x), small(x), 1e-6)


def test_selection_nesting_and_what_is_left_alone(capsys):
    first, second = (nn.Sequential(nn.Linear(*s), nn.ReLU()) for s in [(6, 12), (12, 10)])
    model, x = nn.Sequential(first, nn.Dropout(), second, nn.Linear(10, 6)), torch.randn(40, 6)
    for options, expected in [
        ({}, [4, 4]),
        ({"select": first}, [4, 10]),
        ({"select": "3"}, [12, 4]),
        ({"exclude": "3"}, [4, 10]),
    ]:
        small = narrow(model, width=4, data=[x], **options)
        assert widths(small) == expected and small.training
    model = nn.Sequential(Gated(), Gated(), Gated(), compress(Gated(), keep=0.6))
    model[1].up_proj.weight = model[2].up_proj.weight
    assert narrow(model, width=4, data=[x])[0].down_proj.in_features == 4
    printed = capsys.readouterr().out
    assert "1.down_proj and 1 more (a weight is also used elsewhere" in printed
    assert "3.down_proj (ThinLayer is a pair of factors already)" in printed


def test_a_residual_sequential_is_narrowed_and_a_layer_that_is_used_twice_is_not():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    twice, x = nn.Linear(6, 6), torch.randn(9, 6)
    model = nn.Sequential(Residual(*mlp(6, 12, 6)), nn.Linear(6, 6), twice, nn.ReLU(), twice)
    model[0][0].weight.data[:2] = model[1].weight.data[:2] = 0
    small = narrow(model)
    assert small[0][0].out_features == 10 and small[1].out_features == 6
    assert_same(small(x), model(x), 1e-6)


def test_torchs_transformer_layers(device, capsys):
    model, x = Mixed().eval().to(device), tokens(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert widths(narrow(model, width=16, data=[x] * 4)) == [16]
    assert "attention heads are not narrowed" in capsys.readouterr().out
    layer, x = nn.TransformerDecoderLayer(8, 2, 20).eval(), torch.randn(5, 3, 8)
    layer.linear1.weight.data[:7] = 0
    small = narrow(layer)
    assert widths(small) == [13]
    assert_same(small(x, x), layer(x, x), 1e-6)


class Custom(nn.Module):
    def __init__(self, compute, outputs=12):
        super().__init__()
        self.fc1, self.fc2, self.compute = nn.Linear(6, outputs), nn.Linear(12, 6), compute

    def forward(self, x):
        return self.compute(self, x, self.fc1(x))


UNSOUND = {
    "layer norm": lambda: mlp(6, 12, 6, between=lambda: nn.LayerNorm(12)),
    "batch norm": lambda: mlp(6, 12, 6, between=lambda: nn.BatchNorm1d(12)),
    "softmax": lambda: mlp(6, 12, 6, between=lambda: nn.Softmax(1)),
    "faint norm": lambda: Custom(lambda m, x, h: x + 1e-9 * m.fc2(nn.functional.normalize(h))),
    "top k": lambda: Custom(lambda m, x, h: m.fc2(h.where(h >= h.topk(2)[0][:, 1:], 0))),
    "second reader": lambda: Custom(lambda m, x, h: m.fc2(h) + h.mean(-1, keepdim=True)),
    "returned": lambda: Custom(lambda m, x, h: (m.fc2(h), h)),
    "interleaved": lambda: Custom(lambda m, x, h: m.fc2(h[:, ::2] * h[:, 1::2]), 24),
    "not called": lambda: Custom(lambda m, x, h: h @ m.fc2.weight.T),
}


@pytest.mark.parametrize("name", UNSOUND)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_that_cannot_be_proved_is_refused(name, dtype):
    model, x = nn.Sequential(Gated(), UNSOUND[name]()).to(dtype), torch.randn(30, 6, dtype=dtype)
    next(model[1].parameters()).data[:2] = 0
    for options in {}, {"data": [x]}, {"width": 5, "data": [x]}:
        with pytest.raises(ValueError, match=r"ends in 1\.\w+ does not do what zeroing"):
            narrow(model, **options)
    assert sorted(widths(narrow(model, width=5, data=[x], exclude="1"))) == [5, 12]


def test_a_fused_block_and_a_model_that_samples():
    fused = nn.Sequential(nn.Linear(6, 24), nn.GLU(), nn.Linear(12, 6))
    for model in fused, Custom(lambda m, x, h: m.fc2(h.relu()) + torch.randn_like(x)):
        assert widths(narrow(model, width=5, data=[torch.randn(30, 6)])) == [5]


def test_a_block_that_needs_real_inputs_asks_for_them():
    model = Custom(lambda m, x, h: m.fc2(h.view(3, h.shape[1]).relu()))
    model.fc1.weight.data[:2] = 0
    with pytest.raises(ValueError, match=r"Pass data=\[batch\]"):
        narrow(model)
    assert widths(narrow(model, data=[torch.randn(3, 6)])) == [10]


def test_bad_input():
    model, x = mlp(8, 8, 8), torch.ones(2, 8)
    broken = mlp(8, 8, 8)
    broken[0].weight.data[0, 0] = torch.inf
    for given, options, error, message in [
        (model.state_dict(), {}, TypeError, "nn.Module"),
        (broken, {}, ValueError, "0.weight must hold finite"),
        (nn.Linear(8, 8), {}, ValueError, "No selected feed-forward block"),
        (model, {"select": "*.mlp"}, ValueError, "matches no weight"),
        (model, {"width": 4}, ValueError, "need data"),
        (model, {"width": 4, "keep": 0.5, "data": [x]}, ValueError, "both"),
        (model, {"width": 0, "data": [x]}, ValueError, "at least 1"),
        (model, {"width": 0.5, "data": [x]}, TypeError, "integer"),
        (model, {"width": 9, "data": [x]}, ValueError, "widest block's 8"),
        (model, {"keep": 50, "data": [x]}, ValueError, "at most 1"),
        (model, {"keep": 0.1, "data": [x]}, ValueError, "out of reach.* 0.1737 "),
        (model, {"width": 4, "data": x}, TypeError, "must yield batches"),
        (model, {"width": 4, "data": []}, ValueError, "no batch"),
        (model, {"data": []}, ValueError, "no batch"),
        (model, {"width": 4, "data": [x / 0]}, ValueError, "not finite"),
        (model, {"width": 4, "data": [x, x, x, x / 0]}, ValueError, "not finite"),
    ]:
        with pytest.raises(error, match=message):
            narrow(given, **options)

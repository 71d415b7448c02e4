"""Compressing by the weights alone: lossless cuts, budgets, selection and bad input."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn
from tqdm import tqdm

import torchortho
from tests.compression.models import Mixed, assert_same, lowered, size, token_loss, tokens
from torchortho.compression import _batches, compress, narrow
from torchortho.training import factorize


def stack(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def rank(layer):
    return layer[0].out_features if isinstance(layer, nn.Sequential) else None


def test_it_is_lossless_and_leaves_the_original_alone(device):
    model, x = lowered(Mixed()).eval().to(device), tokens(device)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = compress(model)
    assert torch.equal(random, torch.get_rng_state())
    assert size(small) == 3224 and not any(module.training for module in small.modules())
    assert type(small.convolutions[3]) is nn.Conv1d
    assert_same(small(x), model(x))
    with torch.inference_mode():
        assert_same(small(x), model(x))
    for tensor in small.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_lossless_to_the_rounding_of_each_dtype(dtype, scale, device):
    model = stack(20, 50, 20).double()
    for layer in lowered(model):
        layer.weight.data *= scale
    model.to(device, dtype)[0].requires_grad_(False)
    with torch.autocast(device.type):
        small = compress(model)
    assert [p.requires_grad for p in small.parameters()] == [False] * 3 + [True] * 3
    for thin, layer in zip(small, model, strict=True):
        assert rank(thin) == 3 and thin.weight.dtype == dtype
        tol = torch.finfo(dtype).eps * (16 if dtype == torch.float64 else 2)
        assert_same(thin.weight.double(), layer.weight.double(), tol)


def test_a_small_singular_value_of_a_long_table_is_no_rounding_error():
    table = nn.Embedding(20_000, 16)
    table.weight.data *= torch.tensor([1, 1, 1e-3] + [0] * 13)
    assert compress(table)[0].embedding_dim == 3


def test_after_training_by_prox():
    model, x = stack(16, 12), torch.randn(200, 16)
    y = x @ torch.randn(16, 3) @ torch.randn(3, 12) / 4 + 0.1 * torch.randn(200, 12)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    torchortho.Regularizer(model, torchortho.TraceNorm(), alpha=0.2).attach(optimizer, "prox")
    for _ in range(60):
        optimizer.zero_grad()
        ((model(x) - y).square().sum(1).mean() / 2).backward()
        optimizer.step()
    small = compress(model)
    assert rank(small[0]) == 3
    assert_same(small(x), model(x), 1e-6)


def test_full_rank_stays_dense_and_zero_takes_rank_one(capsys):
    model = stack(12, 12, 12)
    assert list(map(rank, compress(model))) == [None, None]
    assert "reg.finish() first; otherwise pass keep= or tol=" in capsys.readouterr().out
    model[1].weight.data.zero_()
    for options in {}, {"tol": 0.01}, {"keep": 0.7}, {"keep": 0.7, "data": [torch.ones(3, 12)]}:
        small = compress(model, **options)
        assert rank(small[1]) == 1 and not small[1].weight.any()


def test_ties_and_shared_layers_stay():
    small = compress(lowered(Mixed()))
    assert small.head[1].weight is small.embedding[0].weight
    assert small.head[0].weight is small.embedding[1].weight
    assert isinstance(compress(lowered(Mixed()), "head").embedding, nn.Sequential)
    assert isinstance(compress(lowered(Mixed()), exclude="head").embedding, nn.Embedding)
    layer = lowered(nn.Linear(12, 12))
    small = compress(nn.Sequential(layer, nn.ReLU(), layer))
    assert small[0] is small[2] and rank(small[0]) == 3


@pytest.mark.parametrize("widths", [(30, 50, 20, 4), (256, 384, 256, 512, 256), (200, 200)])
def test_it_lands_just_under_the_budget(widths):
    model = stack(*widths)
    for keep in 0.1, 0.23, 0.5, 0.77, 0.93:
        small = compress(model, keep=keep)
        assert keep - 0.02 <= size(small) / size(model) <= keep
        assert all(size(thin) <= size(layer) for thin, layer in zip(small, model, strict=True))
        if len(widths) == 5:
            assert size(small) >= 0.98 * keep * size(model)
            assert all(rank(layer) is None or rank(layer) % 8 == 0 for layer in small)


def test_a_lossless_rank_is_not_padded_and_tol_rounds_up_only_to_it():
    model, x = lowered(stack(128, 160, 128), rank=11), torch.randn(4, 128)
    for options in {}, {"keep": 0.9}, {"tol": 1e-3}:
        small = compress(model, **options)
        assert list(map(rank, small)) == [11, 11]
        assert_same(small(x), model(x), 1e-5)
    assert list(map(rank, compress(model, tol=0.99))) == [8, 8]


def test_it_can_be_silent(capsys, monkeypatch):
    monkeypatch.setattr(_batches, "tqdm", lambda *args, delay, **rest: tqdm(*args, **rest))
    data, loss = torch.randn(32, 8).split(8), lambda model, x: model(x).sum()
    for verbose in False, True:
        compress(stack(8, 8), verbose=verbose)
        compress(stack(8, 8), keep=0.6, data=data, loss=loss, verbose=verbose)
        narrow(stack(8, 8, 8), width=4, data=data, verbose=verbose)
        assert [bool(text) for text in capsys.readouterr()] == [verbose, verbose]


def test_a_model_with_accelerates_hooks():
    accelerate = pytest.importorskip("accelerate")
    model, x = lowered(Mixed()).eval(), tokens()
    expected, places = model(x), {name: "cpu" for name, _ in model.named_children()}
    accelerate.dispatch_model(model, places, force_hooks=True)
    small = compress(model)
    assert size(small) == 3224 and small.head._hf_hook.execution_device == "cpu"
    assert_same(small(x), expected)
    assert small.to(torch.float64) is small and model.head.weight.dtype == torch.float32
    assert size(compress(model, keep=0.5, data=[x])) <= size(model) / 2
    assert narrow(model, width=8, data=[x]).encoder.linear1.out_features == 8
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    small = compress(model)
    assert size(small) == 3224
    assert_same(small(x), expected)
    with pytest.raises(ValueError, match="offloaded"):
        compress(accelerate.cpu_offload(stack(8, 8), torch.device("cpu")))


def test_a_budget_goes_where_it_is_needed_and_gives_the_truncated_svd():
    model = stack(40, 40, 40)
    model[0].weight.data = lowered(nn.Linear(40, 40)).weight + 1e-4 * torch.randn(40, 40)
    small = compress(model, keep=0.5)
    assert list(map(rank, small)) == [3, 16]
    assert_same(small[1].weight, factorize(model[1], rank=16).weight, 1e-5)
    assert_same(small[1][0].weight.norm(dim=1), small[1][1].weight.norm(dim=0))
    assert size(compress(lowered(model), keep=0.9)) == size(compress(model))


def test_an_impossible_budget_says_what_can_be_reached():
    model = stack(128, 128, 128)
    with pytest.raises(ValueError, match="out of reach") as error:
        compress(model, "0", keep=0.4)
    reach = float(re.search(r"still has ([\d.]+)", str(error.value))[1])
    assert rank(compress(model, "0", keep=reach)[0]) == 1


def test_tol_is_relative_to_the_largest_singular_value():
    layer = nn.Linear(8, 8)
    layer.weight.data = torch.diag(torch.tensor([0.5, 4, 0.01, 2, 0, 0, 0, 0]))
    torch.testing.assert_close(compress(layer, tol=0.2).weight, layer.weight * (layer.weight > 1))


def test_what_thin_layers_would_not_reproduce_is_left_alone(capsys):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = lowered(stack(*[12] * 6))
    model[0].__class__ = Doubled
    model[1].forward = torch.tanh
    model[2] = factorize(model[2])
    model[3].register_forward_hook(lambda module, inputs, output: output + 1)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model[4])
    small, x = compress(model), torch.randn(3, 12)
    assert list(map(rank, small)) == [None, None, 3, 3, 3]
    assert_same(small(x), model(x))
    printed = capsys.readouterr().out
    assert "Left alone: 0.weight (Doubled has a forward pass of its own)" in printed
    assert "2.0.weight and 1 more (it is a factor already)" in printed
    assert_same(compress(model, "3")(x), model(x))


def test_wrappers_come_off():
    model = lowered(stack(12, 12))
    assert rank(compress(torch.compile(model, backend="eager"), "0")[0]) == 3


def test_it_can_be_fine_tuned_and_copied(device):
    model, x = Mixed().to(device), tokens(device)
    with torch.inference_mode():
        small = compress(model, keep=0.5)
    optimizer, losses = torch.optim.Adam(small.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(token_loss(small, x))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2 and all(p.grad is not None for p in small.parameters())
    for twin in pickle.loads(pickle.dumps(small.eval())), copy.deepcopy(small):
        assert size(twin) == size(small)
        assert_same(twin(x), small(x), 1e-6)


@pytest.mark.slow
def test_it_compiles_and_exports(device):
    small, x = compress(Mixed().eval().to(device), keep=0.5), tokens(device)
    compiled = torch.compile(small, backend="aot_eager", fullgraph=True)
    assert_same(compiled(x), small(x))
    program = torch.export.export(small, (x,))
    assert_same(program.module()(x), small(x))
    assert size(program.module()) == size(small)


def test_bad_input():
    model, x = stack(8, 8), torch.ones(2, 8)
    broken = stack(8, 8)
    broken[0].weight.data[0, 0] = torch.inf
    for given, options, error, message in [
        (model.state_dict(), {}, TypeError, "nn.Module"),
        (broken, {}, ValueError, "0.weight must hold finite"),
        (nn.Linear(8, 8, device="meta"), {}, ValueError, "load or repair"),
        (nn.LazyLinear(8), {}, ValueError, "lazy"),
        (nn.LSTM(8, 8), {}, ValueError, "No selected weight can be factored"),
        (nn.ReLU(), {}, ValueError, "No selected weight can be factored"),
        (model, {"select": "*.mlp"}, ValueError, "matches no weight"),
        (model, {"keep": 50}, ValueError, "at most 1"),
        (model, {"keep": 0}, ValueError, "above 0"),
        (model, {"keep": torch.nan}, ValueError, "finite"),
        (model, {"tol": 1}, ValueError, "below 1"),
        (model, {"keep": 0.5, "tol": 0.1}, ValueError, "both"),
        (model, {"keep": 0.5, "data": x}, TypeError, "must yield batches"),
        (model, {"data": [x]}, ValueError, "would ignore"),
        (model, {"keep": 0.5, "data": []}, ValueError, "no batch"),
        (model, {"keep": 0.5, "loss": token_loss}, ValueError, "no data"),
        (model, {"keep": 0.5, "data": [x], "loss": nn.MSELoss()}, TypeError, "model, batch"),
    ]:
        with pytest.raises(error, match=message):
            compress(given, **options)


def test_a_size_that_only_a_cut_of_factors_could_reach_says_so():
    small = compress(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), "0", keep=0.5)
    with pytest.raises(ValueError, match=r"out of reach.*0\.0\.weight: it is a factor already"):
        compress(small, keep=0.5)


@pytest.mark.parametrize("key_width", [16, 12])
def test_the_factors_of_thin_attention_can_be_regularized(key_width):
    attention = nn.MultiheadAttention(16, 2, kdim=key_width, vdim=key_width)
    small = compress(attention, keep=0.5, verbose=False)
    factors = [p for name, p in small.named_parameters() if "bias" not in name]
    expected = sum(torch.linalg.svdvals(factor).sum() for factor in factors)
    torch.testing.assert_close(torchortho.Regularizer(small, torchortho.TraceNorm())(), expected)

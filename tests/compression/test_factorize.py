"""Two thin layers give the output of the one that they replace."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchortho
from torchortho._core.layouts import from_matrix
from torchortho.training import factorize


def conv1d():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(12, 20)


def channels_last():
    return nn.Conv2d(4, 12, 3).to(memory_format=torch.channels_last)


LAYERS = {
    "linear": (lambda: nn.Linear(20, 12), "linear", (5, 20)),
    "no bias": (lambda: nn.Linear(12, 20, bias=False), "linear", (2, 5, 12)),
    "GPT-2": (conv1d, "inputs_first", (2, 5, 20)),
    "1-D": (lambda: nn.Conv1d(4, 12, 4, padding="same", dilation=2), "conv", (2, 4, 9)),
    "2-D": (lambda: nn.Conv2d(4, 12, (3, 2), 2, 1, padding_mode="reflect"), "conv", (2, 4, 7, 7)),
    "3-D": (lambda: nn.Conv3d(3, 12, 2), "conv", (1, 3, 4, 4, 4)),
    "channels last": (channels_last, "conv", (2, 4, 5, 5)),
    "grouped": (lambda: nn.Conv2d(6, 18, 3, groups=3), ("conv", 3), (2, 6, 5, 5)),
    "transposed": (
        lambda: nn.ConvTranspose2d(4, 12, 3, 2, 1, output_padding=1, groups=2),
        ("conv_transpose", 2),
        (2, 4, 5, 5),
    ),
}


def low_rank(layer, layout="linear", rank=2):
    *batch, T, d = torchortho.as_matrix(layer.weight, layout).shape
    rows = torch.randn(*batch, T, rank) @ torch.randn(*batch, rank, d) / d
    with torch.no_grad():
        layer.weight.copy_(from_matrix(rows, layer.weight.shape, layout))
        if layer.bias is not None:
            layer.bias.normal_()
    return layer


@pytest.mark.parametrize("name", LAYERS)
def test_same_output_at_the_weights_rank(name, device):
    make, layout, shape = LAYERS[name]
    layer = low_rank(make(), layout).to(device, torch.float32)
    x, before = torch.randn(shape, device=device), layer.weight.clone()
    random = torch.get_rng_state()
    thin = factorize(layer)
    assert torch.equal(random, torch.get_rng_state())
    assert thin[0](x).shape[-1 if layer.weight.ndim == 2 else 1] == 2 * getattr(layer, "groups", 1)
    with torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(thin(x), layer(x))
    assert torch.equal(layer.weight, before)
    assert not {p.data_ptr() for p in thin.parameters()} & {
        p.data_ptr() for p in layer.parameters()
    }


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_keeps_dtype_mode_and_freezing(dtype):
    layer = low_rank(nn.Linear(20, 12)).eval().to(dtype)
    if dtype == torch.float64:
        layer.weight.data = torch.randn(12, 2, dtype=dtype) @ torch.randn(2, 20, dtype=dtype)
    layer.weight.requires_grad_(False)
    thin, x = factorize(layer), torch.randn(5, 20, dtype=dtype)
    assert thin[0].out_features == 2 and not thin[0].training
    assert [p.requires_grad for p in thin.parameters()] == [False, False, True]
    tol = 64 * torch.finfo(dtype).eps if dtype == torch.float64 else 2 * torch.finfo(dtype).eps
    assert (thin(x) - layer(x)).norm() <= tol * layer(x).norm()


def test_after_training_by_prox():
    layer, x = nn.Linear(16, 12), torch.randn(200, 16)
    y = x @ torch.randn(16, 3) @ torch.randn(3, 12) / 4 + 0.1 * torch.randn(200, 12)
    optimizer = torch.optim.SGD(layer.parameters(), 0.3)
    reg = torchortho.Regularizer(layer, torchortho.TraceNorm(), alpha=0.2)
    reg.attach(optimizer, "prox")
    for _ in range(60):
        optimizer.zero_grad()
        ((layer(x) - y).square().sum(1).mean() / 2).backward()
        optimizer.step()
    thin = factorize(layer)
    assert thin[0].out_features == reg.report()[0]["rank"] == 3
    torch.testing.assert_close(thin(x), layer(x))


def test_rank_and_tol_give_the_best_approximation():
    layer = nn.Linear(8, 8)
    layer.weight.data = torch.diag(torch.tensor([0.5, 4, 0.01, 2, 0, 0, 0, 0]))
    for thin in factorize(layer, rank=2), factorize(layer, tol=0.2):
        torch.testing.assert_close(
            thin[1].weight @ thin[0].weight, layer.weight * (layer.weight > 1)
        )


def test_zero_and_parametrized_weights():
    x = torch.randn(3, 20)
    for layer in (
        low_rank(nn.Linear(20, 12), rank=0),
        nn.utils.parametrizations.weight_norm(low_rank(nn.Linear(20, 12))),
    ):
        torch.testing.assert_close(factorize(layer)(x), layer(x))


def test_a_full_rank_layer_warns_and_stays_exact():
    layer, x = nn.Linear(6, 5), torch.randn(3, 6)
    with pytest.warns(UserWarning, match="no smaller"):
        torch.testing.assert_close(factorize(layer)(x), layer(x))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("gradients", [True, False])
def test_the_pair_answers_for_the_layer(name, gradients, device):
    make, layout, _ = LAYERS[name]
    layer = low_rank(make(), layout).to(device)
    thin = factorize(layer)
    with torch.set_grad_enabled(gradients):
        weight, values = thin.weight, thin.weight.clone()
    assert isinstance(weight, torch.Tensor) and weight.requires_grad
    torch.testing.assert_close(values, layer.weight)
    assert thin.bias is thin[1].bias
    for setting in ("in_features", "out_features", "nf", "out_channels", "kernel_size", "groups"):
        assert getattr(thin, setting, None) == getattr(layer, setting, None)


@torch.no_grad()
def test_in_inference_the_product_waits_until_its_values_are_needed():
    layer = low_rank(nn.Linear(20, 12))
    thin = factorize(layer)
    with FlopCounterMode(display=False) as counter:
        weight = thin.weight
        assert (weight.dtype, weight.shape, weight.device.type) == (torch.float32, (12, 20), "cpu")
    assert counter.get_total_flops() == 0
    saved, copied = pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)
    for values in weight.tolist(), weight.numpy(), weight.T.T, weight[:], saved, copied:
        torch.testing.assert_close(torch.as_tensor(values), layer.weight)
    assert repr(weight) == repr(weight + 0) and f"{weight[0, 0]:.2f}" == f"{saved[0, 0]:.2f}"


WRITES = {
    "in place": lambda thin: thin.weight.mul_(2),
    "data": lambda thin: thin.weight.data.zero_(),
    "a row": lambda thin: thin.weight.data.__setitem__(0, 1.0),
    "a view": lambda thin: thin.weight.detach().T.chunk(2)[0].fill_(1),
    "init": lambda thin: nn.init.normal_(thin.weight),
    "out": lambda thin: torch.neg(torch.ones(12, 20), out=thin.weight.data),
    "new data": lambda thin: setattr(thin.weight, "data", torch.ones(12, 20)),
    "new weight": lambda thin: setattr(thin, "weight", nn.Parameter(torch.ones(12, 20))),
    "new tensor": lambda thin: setattr(thin, "weight", torch.ones(12, 20)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_raises(write, mode):
    thin = factorize(low_rank(nn.Linear(20, 12)))
    with mode(), pytest.raises(RuntimeError, match="product of its factors"):
        WRITES[write](thin)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_weight_can_be_copied_out_and_the_bias_replaced(mode):
    thin, x = factorize(low_rank(nn.Linear(20, 12))), torch.randn(3, 20)
    thin.bias = None
    dense = [nn.Linear(20, 12, bias=False) for _ in range(2)]
    with mode():
        dense[0].weight.data.copy_(thin.weight)
        dense[1].weight = nn.Parameter(thin.weight.detach().clone())
        weight = thin.weight
        for layer in dense:
            torch.testing.assert_close(layer(x), thin(x))
    torch.testing.assert_close(x @ weight.T, thin(x))


def test_gradients_flow_through_the_weight_and_it_follows_the_factors():
    thin, x = factorize(low_rank(nn.Linear(20, 12))), torch.randn(3, 20)
    earlier, factors = thin.weight, [thin[0].weight, thin[1].weight]
    thin[0].weight.data *= 2
    torch.testing.assert_close(thin.weight, 2 * earlier)
    outputs = thin(x), nn.functional.linear(x, thin.weight, thin.bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), factors) for y in outputs))


def test_a_transposed_convolution_takes_an_output_size():
    layer, x = low_rank(nn.ConvTranspose1d(4, 12, 3, 2), "conv_transpose"), torch.randn(2, 4, 5)
    thin = factorize(layer)
    for size in [11], [12], None:
        for same in thin, torch.jit.script(thin):
            torch.testing.assert_close(same(x, output_size=size), layer(x, size))


@pytest.mark.parametrize("widths", [(20, 12), (12, 20)])
@pytest.mark.parametrize("own", [0, 2])
def test_directions_beyond_the_weights_rank_can_train(widths, own):
    layer, x = low_rank(nn.Linear(*widths), rank=own), torch.randn(30, widths[0])
    thin = factorize(layer, rank=4)
    torch.testing.assert_close(thin(x), layer(x))
    (thin(x) * torch.randn(30, widths[1])).sum().backward()
    assert thin[1].weight.grad.norm(dim=0).min() > 0.1


@torch.no_grad()
def test_a_parent_that_reads_the_weight(device):
    parent = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().to(device)
    names, x = ("linear2", "self_attn.out_proj"), torch.randn(2, 5, 16, device=device)
    for name in names:
        low_rank(parent.get_submodule(name))
    before = parent(x)
    for name in names:
        parent.set_submodule(name, factorize(parent.get_submodule(name)))
    torch.testing.assert_close(parent(x), before)


def test_it_is_the_released_sequential():
    thin, x = factorize(low_rank(nn.Linear(20, 12))), torch.randn(3, 20)
    plain = nn.Sequential(nn.Linear(20, 2, bias=False), nn.Linear(2, 12))
    assert plain.load_state_dict(thin.state_dict(), strict=False) == ([], ["weight"])
    thin.load_state_dict(plain.state_dict())
    assert isinstance(thin, nn.Sequential) and [type(part) for part in thin] == [nn.Linear] * 2
    assert thin[:1](x).shape == (3, 2) and list(thin[:1].state_dict()) == ["0.weight"]
    for same in plain, copy.deepcopy(thin), torch.jit.script(thin), torch.fx.symbolic_trace(thin):
        torch.testing.assert_close(same(x), thin(x))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding(kind, device):
    layer = kind(30, 12, padding_idx=1, device=device)
    layer.weight.data = torch.randn(30, 2, device=device) @ torch.randn(2, 12, device=device)
    thin, tokens = factorize(layer), torch.tensor([[1, 5, 7], [29, 0, 1]], device=device)
    assert [p.shape for p in thin.parameters()] == [(30, 2), (2, 12)]
    assert (thin.num_embeddings, thin.embedding_dim, thin[0].padding_idx) == (30, 12, 1)
    torch.testing.assert_close(thin(tokens), layer(tokens))
    torch.testing.assert_close(thin.weight.clone(), layer.weight)


def test_bad_input():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    broken = nn.Linear(3, 3)
    broken.weight.data[0, 0] = torch.nan
    for layer, options, error, message in [
        (nn.Sequential(nn.Linear(3, 3)), {}, TypeError, "one at a time"),
        (Doubled(3, 3), {}, TypeError, "forward pass of its own"),
        (nn.Embedding(5, 3, max_norm=1), {}, TypeError, "not linear in its table"),
        (nn.LazyLinear(3), {}, ValueError, "lazy"),
        (broken, {}, ValueError, "finite"),
        (nn.Linear(3, 5), {"rank": 4}, ValueError, "at most 3"),
        (nn.Linear(3, 5), {"rank": 0}, ValueError, "at least 1"),
        (nn.Linear(3, 5), {"rank": 1, "tol": 0.1}, ValueError, "both"),
    ]:
        with pytest.raises(error, match=message):
            factorize(layer, **options)


def test_a_long_side_hides_no_singular_value():
    layer, sigma = nn.Linear(50_000, 8), torch.tensor([1, 2e-3, 2e-3, 0, 0, 0, 0, 0])
    U, V = (torch.linalg.qr(torch.randn(size, 8)).Q for size in (8, 50_000))
    layer.weight.data = U * sigma @ V.T
    assert torchortho.Regularizer(layer, torchortho.TraceNorm()).report()[0]["rank"] == 3
    assert (factorize(layer).weight - layer.weight).norm() < 1e-5

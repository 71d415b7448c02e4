"""A compressed state, put into a model of the original architecture."""

import copy

import pytest
import torch
from torch import nn

from tests.compression.models import Mixed, assert_same, size, tokens
from torchortho.compression import compress, restore
from torchortho.training import factorize


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    return compress(Mixed().eval(), keep=0.5)


def test_from_safetensors_with_one_name_for_each_tie(small, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(small, tmp_path / "small.safetensors")
    model, x = Mixed().eval().to(device), tokens()
    assert restore(model, safetensors.load_file(tmp_path / "small.safetensors")) is model
    assert size(model) == size(small) and model.state_dict().keys() == small.state_dict().keys()
    assert_same(model(x.to(device)).cpu(), small(x))


def test_into_a_meta_model_and_again_into_the_result(small):
    with torch.device("meta"):
        model = Mixed().eval()
    for _ in range(2):
        x = tokens()
        assert torch.equal(restore(model, small.state_dict())(x), small(x))
        assert size(model) == size(small)


def test_a_single_layer_takes_the_models_dtype():
    thin = compress(nn.Linear(20, 20), keep=0.5)
    restored = restore(nn.Linear(20, 20).double(), thin.state_dict())
    assert restored.weight.dtype == torch.float64
    assert_same(restored.weight, thin.weight)


class Indirect(nn.Module):
    """Reaches its layers, or their weights, other than through its attributes."""

    def __init__(self, hold):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
        self.held = {"order": [hold(self.first)]}

    def forward(self, x):
        (held,) = self.held["order"]
        return self.second(held(x) if callable(held) else x @ held)


@pytest.mark.parametrize(
    ("hold", "cut"),
    [
        (lambda layer: layer, True),
        (lambda layer: layer.forward, True),
        (lambda layer: layer.weight, False),
        (lambda layer: layer.weight.T, False),
    ],
    ids=["layer", "method", "weight", "view"],
)
def test_what_a_plain_container_holds_is_cut_too_or_stays_dense(hold, cut, capsys):
    model, x = Indirect(hold), torch.randn(4, 16)
    for layer in model.children():
        layer.weight.data.copy_(torch.randn(16, 2) @ torch.randn(2, 16) / 8)
    small = compress(model)
    assert size(small) == 16 + 64 + (64 if cut else 256)
    assert ("outside its layer" in capsys.readouterr().out) is not cut
    assert_same(restore(Indirect(hold), small.state_dict())(x), model(x), 1e-5)
    small(x).sum().backward()
    assert not cut or all(p.grad is not None for p in small.parameters())


def test_a_state_that_factorize_left():
    model, x = nn.Sequential(nn.Conv1d(6, 8, 3)), torch.randn(2, 6, 5)
    released = nn.Sequential(nn.Sequential(*factorize(model[0], rank=2)))
    assert torch.equal(restore(model, released.state_dict())(x), released(x))


def test_the_dense_model_refuses_the_state_even_when_lenient(small):
    with pytest.raises(RuntimeError, match="size mismatch"):
        Mixed().load_state_dict(small.state_dict(), strict=False)


def test_a_state_that_does_not_fit_leaves_the_model_as_it_was(small):
    model, state = Mixed(), small.state_dict()
    before = copy.deepcopy(model.state_dict())

    def without(name):
        return {key: value for key, value in state.items() if key != name}

    for given, message in [
        (without("encoder.linear1.1.weight"), "linear1.1.weight is missing"),
        (without("encoder.linear1.0.weight"), "linear1.1.weight is not in the model"),
        (without("encoder.norm1.bias"), "norm1.bias is missing"),
        ({**state, "extra": torch.ones(1)}, "extra is not in the model"),
        ({**state, "encoder.linear1.1.weight": torch.ones(7, 2)}, r"has shape \(7, 2\)"),
        ({**state, "encoder.linear1.0.weight": torch.ones(1).expand(10**10, 24)}, "cannot have"),
        ({**state, "head.1.weight": state["head.1.weight"] + 1}, "the model ties them"),
    ]:
        with pytest.raises(ValueError, match=message):
            restore(model, given)
    with pytest.raises(TypeError, match=r"torch\.load.*load_file"):
        restore(model, "small.safetensors")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_only_hidden_units_may_be_fewer():
    def network(*widths):
        return nn.Sequential(*map(nn.Linear, widths, widths[1:]))

    for widths in (6, 8, 2), (3, 8, 4), (6, 16, 4), (6, 2, 2):
        model = network(6, 8, 4)
        with pytest.raises(ValueError, match="has shape"):
            restore(model, network(*widths).state_dict())
        assert repr(model) == repr(network(6, 8, 4))
    small, x = compress(network(20, 12, 9, 20), keep=0.5), torch.randn(3, 20)
    with torch.device("meta"):
        model = network(20, 40, 40, 20)
    assert torch.equal(restore(model, small.state_dict())(x), small(x))

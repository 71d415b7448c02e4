"""Two layers without their dead units compute what they did."""

import copy

import pytest
import torch
from torch import nn

import torchortho
from tests.compression.models import assert_same
from torchortho.compression import prune, restore

DEAD = [0, 3, 4]


def conv1d(inputs, outputs):
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(outputs, inputs)
    return layer.apply(lambda layer: nn.init.normal_(layer.bias))


PAIRS = {
    "linear": (lambda: (nn.Linear(6, 8), nn.Linear(8, 3)), (5, 6)),
    "no bias": (lambda: (nn.Linear(6, 8, False), nn.Linear(8, 3, False)), (5, 6)),
    "one bias": (lambda: (nn.Linear(6, 8), nn.Linear(8, 3, False)), (5, 6)),
    "GPT-2": (lambda: (conv1d(6, 8), conv1d(8, 3)), (2, 5, 6)),
    "convolutions": (lambda: (nn.Conv2d(2, 8, 3, padding=1), nn.Conv2d(8, 3, 2)), (2, 2, 5, 5)),
    "reflected": (
        lambda: (nn.ConvTranspose1d(2, 8, 3), nn.Conv1d(8, 3, 3, 1, 1, padding_mode="reflect")),
        (2, 2, 5),
    ),
    "flattened": (lambda: (nn.Conv2d(2, 8, 3), nn.Linear(8 * 9, 3)), (2, 2, 5, 5)),
}


def killed(layer, units=DEAD):
    inputs_first = getattr(layer, "transposed", False) or hasattr(layer, "nf")
    layer.weight.data.movedim(int(inputs_first), 0)[units] = 0
    return layer


def through(first, second, activation, x):
    hidden = first(x) if activation is None else activation(first(x))
    return second(hidden.flatten(1) if first.weight.ndim > second.weight.ndim else hidden)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    "activation", [None, nn.ReLU(inplace=True), torch.sigmoid], ids=["none", "relu", "sigmoid"]
)
def test_the_outputs_stay(name, activation, device):
    make, shape = PAIRS[name]
    first, second = (layer.to(device) for layer in make())
    pair, x = nn.ModuleList([killed(first), second]), torch.randn(shape, device=device)
    before = copy.deepcopy(pair.state_dict())
    pruned = prune(first, second, activation=activation)
    assert [8 * layer.weight.numel() for layer in pruned] == [5 * m.weight.numel() for m in pair]
    assert_same(through(*pruned, activation, x), through(first, second, activation, x), 1e-5)
    torch.testing.assert_close(pair.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", PAIRS)
def test_unread_units_go_too_and_the_result_is_restored(name):
    make, shape = PAIRS[name]
    (first, second), x = make(), torch.randn(shape)
    reading = second.weight.data if hasattr(second, "nf") else second.weight.data.transpose(0, 1)
    reading.unflatten(0, (8, -1))[[0, 1, 7]] = 0
    pruned = nn.ModuleList(prune(killed(first), second, torch.sigmoid))
    assert 8 * pruned[0].weight.numel() == 3 * first.weight.numel()
    for pair in pruned, restore(nn.ModuleList(make()), pruned.state_dict()):
        assert repr(pair) == repr(pruned)
        assert_same(through(*pair, torch.sigmoid, x), through(first, second, torch.sigmoid, x))


def test_after_training_with_disjoint_supports():
    first, second, x = nn.Linear(4, 12), nn.Linear(12, 1), torch.randn(100, 4)
    model = nn.Sequential(first, nn.GELU(), second)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    reg = torchortho.Regularizer(model, torchortho.DisjointSupport(gamma=0), "0", alpha=3.0)
    reg.attach(optimizer, "prox")
    for _ in range(30):
        optimizer.zero_grad()
        (model(x) - x[:, :1].abs()).square().mean().backward()
        optimizer.step()
    before, dead = model(x), reg.report()[0]["dead_rows"]
    model[0], model[2] = prune(first, second, activation=model[1])
    assert model[0].out_features == model[2].in_features == 12 - dead < 12
    assert_same(model(x), before, 1e-5)


@pytest.mark.parametrize(
    "second", [nn.Conv1d(8, 3, 3, padding="same"), nn.ConvTranspose1d(8, 3, 3)]
)
def test_a_constant_that_no_bias_can_replace_stays(second):
    first, x = killed(nn.Conv1d(2, 8, 3)), torch.randn(2, 2, 7)
    first.bias.data[DEAD] = torch.tensor([-1.0, 1.0, -2.0])
    with pytest.warns(UserWarning, match="1 dead units stay"):
        pruned = prune(first, second, activation=torch.relu)
    assert pruned[0].out_channels == pruned[1].in_channels == 6
    assert_same(through(*pruned, torch.relu, x), through(first, second, torch.relu, x), 1e-5)


@pytest.mark.parametrize(("dead", "left"), [([], 8), (range(8), 1)])
def test_no_unit_or_every_unit_dead(dead, left):
    first, second, x = killed(nn.Linear(6, 8), list(dead)), nn.Linear(8, 3), torch.randn(4, 6)
    pruned = prune(first.requires_grad_(False), second, activation=torch.tanh)
    assert pruned[0].out_features == left and not pruned[0].weight.requires_grad
    assert_same(through(*pruned, torch.tanh, x), through(first, second, torch.tanh, x), 1e-5)


def test_bad_input():
    first, second, broken = killed(nn.Linear(6, 8)), nn.Linear(8, 3), nn.Linear(8, 3)
    broken.weight.data[0, 0] = torch.nan
    for layers, activation, error, message in [
        ((second, first), None, ValueError, "3 units, but following takes 6"),
        ((first, broken), None, ValueError, "finite"),
        ((first, nn.ReLU()), None, TypeError, "following must be a plain"),
        ((nn.Conv1d(4, 8, 1, groups=2), second), None, TypeError, "has groups"),
        ((first, second), nn.ReLU, TypeError, r"nn\.GELU\(\)"),
        ((first, second), nn.Softmax(1), ValueError, "each number alone"),
        ((first, second), nn.BatchNorm1d(8), ValueError, "Fold a batch norm"),
        ((first, second), nn.PReLU(8), ValueError, "each number alone"),
        ((nn.Conv2d(2, 8, 1), second), nn.AvgPool2d(3, 1, 1), ValueError, "each number alone"),
        ((nn.Conv1d(2, 8, 1), second), nn.Softmax(-1), ValueError, "each number alone"),
    ]:
        with pytest.raises(error, match=message):
            prune(*layers, activation=activation)

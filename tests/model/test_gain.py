"""``SpectralBound`` on a convolution, against the singular values of the layer's own matrix."""

import itertools
import math
import random

import pytest
import torch
from torch import nn

from torchortho import L1Norm, Regularizer, TraceNorm, as_matrix
from torchortho.constraints import SpectralBound


def gain(layer, sizes):
    shape = layer.in_channels, *sizes
    operator = layer(torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape))
    return torch.linalg.matrix_norm(operator.flatten(1), 2).item()


def smooth(layer):
    """Give every tap the same matrix, which is when the patches add up the most."""
    taps = layer.weight.shape[2:]
    layer.weight.data = (3 + torch.rand(*layer.weight.shape[:2], *[1] * len(taps))).repeat(
        1, 1, *taps
    )
    return layer.double()


def bounded(layer, penalty=None, **options):
    reg = Regularizer(layer, penalty or SpectralBound(1.0), **options)
    reg.finish()
    return reg


def layers():
    draw = random.Random(0)
    modes = ["zeros", "circular", "reflect", "replicate", "transposed"]
    for mode, stride, dilation in itertools.product(modes, (1, 2, 3), (1, 2)):
        size, groups = draw.randint(1, 4), draw.choice([1, 2])
        options = {"stride": stride, "dilation": dilation, "groups": groups, "bias": False}
        options["padding"] = draw.randint(0, 3)
        if mode == "transposed":
            yield nn.ConvTranspose1d(2, 4, size, **options)
        else:
            yield nn.Conv1d(2, 4, size, padding_mode=mode, **options)
    yield nn.Conv1d(2, 2, 4, padding="same", padding_mode="replicate", bias=False)


@pytest.mark.parametrize("layer", list(layers()), ids=str)
def test_the_bound_and_the_reported_gain_hold_at_every_length(layer):
    reported = bounded(smooth(layer)).report()[0]["gain"]
    gains = []
    for length in range(1, 20):
        try:
            gains.append(gain(layer, [length]))
        except RuntimeError:  # The input is too short for the layer.
            continue
    assert max(gains) <= reported + 1e-9 and reported == pytest.approx(1.0)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular", bias=False),
        nn.Conv2d(2, 3, (4, 2), stride=2, bias=False),
        nn.ConvTranspose2d(2, 3, 4, stride=2, bias=False),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [None, "wide"])
def test_smooth_filters_use_nearly_all_of_the_bound(layer, layout):
    reg = bounded(smooth(layer), layout=layout)
    assert 0.9 < gain(layer, [12, 12]) <= 1 + 1e-9
    assert reg() == 0 and reg.report()[0]["value"] < 1e-9


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_the_bound_holds_in_a_sum_while_the_layer_trains(kind):
    layer = smooth(kind(2, 2, 3, stride=2, bias=False))
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    reg = Regularizer(layer, SpectralBound(1.0) + L1Norm(), alpha=1e-3)
    reg.attach(optimizer, "prox")
    for _ in range(3):
        layer.weight.grad = -torch.ones_like(layer.weight)
        optimizer.step()
        assert 0.4 < gain(layer, [9, 9]) <= reg.report()[0]["gain"] <= 1 + 1e-9


def test_a_layout_keeps_the_bound_on_the_filters_and_the_report_on_the_layer():
    layer = smooth(nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular", bias=False))
    reg = bounded(layer, layout="conv")
    assert torch.linalg.matrix_norm(as_matrix(layer.weight, "conv"), 2).item() == pytest.approx(1)
    assert reg.report()[0]["gain"] == pytest.approx(gain(layer, [6, 6])) == pytest.approx(3)
    blocks = Regularizer(layer, TraceNorm(), layout="blocks:1").report()
    assert blocks[0]["gain"] >= 3


def test_a_linear_layers_gain_is_its_largest_singular_value():
    layer = nn.Linear(5, 3)
    expected = torch.linalg.matrix_norm(layer.weight, 2).item()
    assert Regularizer(layer, TraceNorm()).report()[0]["gain"] == pytest.approx(expected)

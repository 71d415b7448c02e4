import pytest
import torch
from torch import nn

from torchortho._core.layouts import Layout, as_matrix, from_matrix

CASES = [
    (None, (5,), (5,)),
    (None, (3, 5), (3, 5)),
    ("linear", (3, 5), (3, 5)),
    ("linear.T", (3, 5), (5, 3)),
    ("embedding", (7, 5), (7, 5)),
    ("inputs_first", (3, 5), (5, 3)),
    ("inputs_first.T", (3, 5), (3, 5)),
    ("conv", (6, 4, 3), (6, 12)),
    ("conv", (1, 4, 3, 2), (1, 24)),
    ("conv.T", (6, 4, 3, 2), (24, 6)),
    (("conv", 1), (6, 4, 3, 2), (6, 24)),
    (("conv", 2), (6, 4, 3, 2), (2, 3, 24)),
    (("conv", 6), (6, 1, 3, 2), (6, 1, 6)),
    ("conv_transpose", (6, 4, 3, 2), (4, 36)),
    (("conv_transpose", 2), (6, 4, 3, 2), (2, 4, 18)),
    (("conv_transpose.T", 2), (6, 4, 3, 2), (2, 18, 4)),
    ("batch", (2, 3, 5), (2, 3, 5)),
    ("batch_inputs_first", (2, 3, 5), (2, 5, 3)),
]


@pytest.mark.parametrize(("layout", "stored", "expected"), CASES)
def test_rows_go_back_where_they_came_from(layout, stored, expected, device):
    weight = torch.randn(stored, device=device)
    if weight.ndim == 4:
        weight = weight.contiguous(memory_format=torch.channels_last)
    weight.requires_grad_()
    rows = as_matrix(weight, layout)
    assert rows.shape == expected
    assert torch.equal(rows, as_matrix(weight.contiguous(), Layout.parse(layout).written))
    assert torch.equal(from_matrix(rows, stored, layout), weight)
    upstream = torch.randn_like(rows)
    rows.backward(upstream)
    assert torch.equal(weight.grad, from_matrix(upstream, stored, layout))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("kind", "name"), [(nn.Conv2d, "conv"), (nn.ConvTranspose2d, "conv_transpose")]
)
def test_each_row_makes_one_output_channel(kind, name, groups):
    layer = kind(4, 6, 3, groups=groups, bias=False)
    inputs = torch.randn(1, 4, 5, 5)
    rows = as_matrix(layer.weight.detach().clone(), (name, groups))
    for channel in range(6):
        mask = (torch.arange(6) == channel).reshape(*rows.shape[:-1], 1)
        layer.weight.data = from_matrix(rows * mask, layer.weight.shape, (name, groups))
        assert layer(inputs)[0].abs().sum((1, 2)).nonzero().tolist() == [[channel]]


@pytest.mark.parametrize(
    ("layout", "shape", "error", "message"),
    [
        (None, (2, 3, 4), ValueError, "needs a layout"),
        ("rows", (2, 3), ValueError, "one of 'linear'"),
        ("linear", (2, 3, 4), ValueError, r"\(out, in\)"),
        ("conv", (2, 3), ValueError, "kernel"),
        (("conv", 4), (6, 3, 2), ValueError, "divisible by 4"),
        (("conv", 0), (6, 3, 2), ValueError, "at least 1"),
        (("linear", 2), (6, 3), ValueError, "take groups"),
        (3, (6, 3), TypeError, "a name such as"),
    ],
)
def test_bad_layouts(layout, shape, error, message):
    with pytest.raises(error, match=message):
        as_matrix(torch.zeros(shape), layout)

"""What a step costs the host: the operations that it dispatches, other than views."""

import pytest
import torch
from torch import nn

from tests.stand_in import Recorder
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm, constraints


class Idle(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure=None):
        pass


def resnet_50():
    layers, inputs = [nn.Conv2d(3, 64, 7)], 64
    for width, depth in zip((64, 128, 256, 512), (3, 4, 6, 3), strict=True):
        layers.append(nn.Conv2d(inputs, 4 * width, 1))
        for _ in range(depth):
            layers += [nn.Conv2d(inputs, width, 1), nn.Conv2d(width, width, 3)]
            layers.append(nn.Conv2d(width, inputs := 4 * width, 1))
    return nn.ModuleList(layers)


def bert_base():
    sizes = ([(768, 768)] * 4 + [(768, 3072), (3072, 768)]) * 12 + [(768, 768)]
    return nn.ModuleList(nn.Linear(*size) for size in sizes)


def third_step(model, optimizer, penalty, mode):
    Regularizer(model, penalty, alpha=0.01, layout="wide").attach(optimizer, mode)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.step()
    with Recorder() as seen:
        optimizer.step()
    return seen


@pytest.mark.parametrize(
    ("make", "penalty", "mode", "most"),
    [
        (resnet_50, Orthogonality(gamma=0), "grad", 185),
        (resnet_50, TraceNorm(), "prox", 2200),
        (bert_base, TraceNorm(), "prox", 1100),
        (bert_base, DisjointSupport(), "prox", 1100),
    ],
    ids=["resnet-orthogonality", "resnet-trace", "bert-trace", "bert-disjoint"],
)
def test_the_count_for_a_whole_model(make, penalty, mode, most):
    with torch.device("meta"):
        model = make()
    assert len(third_step(model, Idle(model.parameters()), penalty, mode).names) <= most


@pytest.mark.parametrize("penalty", [Orthogonality(), constraints.Orthonormal()], ids=repr)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_warm_step_is_float32_products_and_no_factorisation(penalty, place):
    """A meta tensor has no values, so there the step also shows that it need read none."""
    model = nn.Sequential(nn.Linear(48, 32), nn.Linear(32, 48), nn.Conv1d(8, 8, 3, groups=2))
    optimizer = torch.optim.Adam(model.to(place).parameters(), foreach=True)
    seen = third_step(model, optimizer, penalty, "prox")
    assert {name for name in seen.names if "linalg" in name or "chol" in name} == {
        "linalg_vector_norm"
    }
    assert "bmm" in seen.names and torch.float64 not in seen.dtypes

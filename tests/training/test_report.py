import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from torchortho import Regularizer, TraceNorm
from torchortho.training import _report


def report(matrix, layout="batch", **options):
    model = nn.ParameterDict({"w": nn.Parameter(matrix)})
    return Regularizer(model, TraceNorm(), "w", alpha=9.0, layout=layout).report(**options)


def test_a_matrix_worked_by_hand(device):
    matrix = torch.tensor([[3.0, 0, 0], [-1, 1, 0], [0, 0, 0], [0, 2, 0]])
    (row,) = found = report(matrix.to(device))
    assert row == {
        "name": "w",
        "shape": (4, 3),
        "value": pytest.approx(np.linalg.norm(matrix.numpy(), "nuc")),
        "max_cosine": pytest.approx(0.5**0.5),
        "mean_cosine": pytest.approx(2**0.5 / 3),
        "rank": 2,
        "gain": pytest.approx(np.linalg.norm(matrix.numpy(), 2)),
        "sparsity": pytest.approx(2 / 3),
        "dead_rows": 1,
    }
    assert str(found).splitlines() == [
        "name  shape  value  max cosine  mean cosine  rank   gain  sparsity  dead rows",
        "w       4x3  5.385       0.707        0.471     2  3.193     66.7%          1",
    ]
    assert json.loads(json.dumps(found))[0]["rank"] == 2
    assert found.scalars("reg")["reg/w/rank"] == 2.0
    assert len(found.scalars()) == 7


def test_tiled_cosines_of_a_batch(monkeypatch):
    monkeypatch.setattr(_report, "_TILE_ENTRIES", 60)
    matrix = torch.randn(2, 11, 5)
    cosines = torch.cosine_similarity(matrix[:, :, None], matrix[:, None], dim=-1).abs()
    pairs = cosines[:, ~torch.eye(11, dtype=torch.bool)]
    (row,) = report(matrix)
    assert row["max_cosine"] == pytest.approx(pairs.max().item())
    assert row["mean_cosine"] == pytest.approx(pairs.mean().item())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(12, 9), (64, 300)])
def test_rank_sees_through_rounding(dtype, shape):
    left, right = torch.randn(shape[0], 5).double(), torch.randn(5, shape[1]).double()
    assert report((left @ right).to(dtype))[0]["rank"] == 5
    assert report(torch.randn(shape).to(dtype))[0]["rank"] == min(shape)


def test_rank_with_a_tolerance():
    matrix = torch.diag(torch.tensor([1.0, 0.1, 1e-3]))
    assert [report(matrix, tol=tol)[0]["rank"] for tol in (None, 0.01, 0.5)] == [3, 2, 1]
    with pytest.raises(ValueError, match="tol must be"):
        report(matrix, tol=-1)


def test_degenerate_weights():
    (zero,) = report(torch.zeros(3, 4))
    assert (zero["rank"], zero["dead_rows"], zero["max_cosine"], zero["sparsity"]) == (0, 3, 0, 1)
    assert report(torch.full((2, 2), 1e-200, dtype=torch.float64))[0]["max_cosine"] > 0.999
    broken = report(torch.diag(torch.tensor([math.nan, 1.0])))
    assert math.isnan(broken[0]["value"]) and math.isnan(broken[0]["rank"])
    assert "nan" in str(broken)

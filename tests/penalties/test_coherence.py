"""Coherence's search across tiles, and what it is for."""

import pytest
import torch
from torch import nn

from tests.penalties import reference as ref
from tests.penalties.cases import assert_near, value_and_gradient
from torchortho import Coherence, Orthogonality, Regularizer
from torchortho.penalties import _coherence


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("neighbors", "signed"), [(1, False), (3, False), (2, True), (20, False)])
def test_tiles_and_groups_find_the_true_neighbours(neighbors, signed, dtype, device, monkeypatch):
    for name, value in [("_CPU_SIDE", 32), ("_DEVICE_SIDE", 32), ("_GROUP", 4)]:
        monkeypatch.setattr(_coherence, name, value)
    W = (torch.randn(2, 83, 9) * torch.logspace(-1, 2, 83)[:, None]).to(device, dtype)
    value, gradient = value_and_gradient(Coherence(neighbors, signed=signed), W)
    expected, slope = value_and_gradient(
        lambda W: sum(ref.coherence(item, neighbors, signed=signed) for item in W), W.cpu().double()
    )
    assert_near(value, expected, 1e-12 if dtype == torch.float64 else 1e-6)
    assert_near(gradient, slope, max(1e-12, torch.finfo(dtype).eps))


@pytest.mark.parametrize("signed", [False, True])
def test_the_groups_hold_each_rows_best_entries(signed):
    tile = torch.randn(2, 128, 128)
    for view in (tile, tile.mT):
        scores, columns = _coherence._candidates(view, 2, signed)
        expected = (view if signed else view.abs()).topk(2)
        assert torch.equal(columns.gather(-1, scores.topk(2).indices), expected.indices)


def test_with_every_neighbour_it_is_the_sum_over_pairs_even_at_orthogonal_rows():
    W, every = torch.eye(3, 4, dtype=torch.float64), Orthogonality(power=2, normalize=True)
    found, expected = (torch.func.hessian(f)(W) for f in (Coherence(2), every))
    assert_near(found, 2 * expected, 1e-12)


def test_lone_opposite_and_orthogonal_rows():
    row = torch.randn(1, 5)
    assert Coherence(average=True)(row) == 0
    pair = torch.cat([row, -row])
    assert Coherence(signed=True)(pair) == 0 and Coherence()(pair) == pytest.approx(2)
    assert not value_and_gradient(Coherence(power=1), torch.linalg.qr(torch.randn(6, 6)).Q)[1].any()


@pytest.mark.parametrize(
    "options", [{"neighbors": 0}, {"neighbors": 1.5}, {"power": 0.5}, {"signed": 1}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Coherence(**options)


def test_it_parts_near_duplicates_that_a_sum_over_pairs_leaves():
    start = nn.functional.normalize(torch.randn(512, 64))
    start[8:16] = 0.95 * start[:8] + (1 - 0.95**2) ** 0.5 * start[8:16]

    def after(penalty):
        table = nn.Embedding.from_pretrained(start.clone(), freeze=False)
        optimizer = torch.optim.Adam(table.parameters(), lr=3e-3)
        Regularizer(table, penalty, nn.Embedding, alpha=1.0).attach(optimizer)
        for _ in range(60):
            optimizer.zero_grad()
            optimizer.step()
        return torch.cosine_similarity(table.weight[:8], table.weight[8:16])

    assert after(Coherence()).max() < 0.4
    assert after(Orthogonality(power=2, normalize=True)).min() > 0.85

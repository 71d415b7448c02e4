"""The solvers' quick operators against the penalties' own."""

import pytest
import torch

import torchortho as to
from torchortho.penalties._traits import traits_of
from torchortho.solvers._small_spectra import SmallSpectra

PENALTIES = [
    to.TraceNorm(),
    to.TraceNorm(squared=True),
    to.SpectralKSupportNorm(2, squared=True),
    to.Spectral(to.KSupportNorm(2.5, squared=True)),
    to.SpectralKSupportNorm(float("inf"), squared=True),
    to.SpectralBoxNorm(0.3, 2, 1.5, squared=True),
    to.ClusterNorm(0, 1, 2, squared=True),
    to.ClusterNorm(0.1, 1, 1, mean_weight=0.7, squared=True),
]


def matrices():
    full, thin = torch.randn(2, 5, 7, dtype=torch.float64)
    graded = torch.diag(torch.logspace(0, -40, 5, dtype=torch.float64))
    ties = torch.diag(torch.tensor([2.0, 2, 2, 1, 1, 0])).double()
    ordinary = [full, full.T, full[:1], thin[:, :2] @ thin[:2], graded, ties, 0 * full]
    return [*ordinary, 1e-120 * full, 1e80 * full, 1e120 * full]


@pytest.mark.parametrize("penalty", PENALTIES, ids=repr)
def test_they_agree(penalty, device):
    for W in matrices():
        W, size = W.to(device), W.abs().max().item()
        small = SmallSpectra.of(traits_of(penalty), W)
        assert small(W) == pytest.approx(penalty(W).item(), rel=1e-12, abs=0)
        free = isinstance(penalty, to.ClusterNorm) and not penalty.mean_weight
        G = W - W.mean(0) if free else W
        torch.testing.assert_close(small.dual(G), penalty.dual(G), rtol=1e-12, atol=0)
        for step in (0.0, 1e-12, 0.4, 5e3, 1e18):
            expected = penalty.prox(W, step)
            torch.testing.assert_close(small.prox(W, step), expected, rtol=0, atol=1e-12 * size)


def test_weights_that_are_not_finite_give_nan():
    W = torch.tensor([[1, torch.nan], [0, 1]], dtype=torch.float64)
    small = SmallSpectra.of(traits_of(PENALTIES[2]), W)
    assert small(W) != small(W) and small.dual(W).isnan() and small.prox(W, 1.0).isnan().all()


@pytest.mark.parametrize(
    "penalty",
    [
        to.SpectralKSupportNorm(2),
        to.SpectralKSupportNorm(2, 3, squared=True),
        to.ClusterNorm(0.1, 1, 1),
        to.KSupportNorm(1),
        to.TraceNorm(method="polar"),
    ],
    ids=repr,
)
def test_other_penalties_keep_their_own(penalty):
    assert SmallSpectra.of(traits_of(penalty), torch.zeros(3, 3, dtype=torch.float64)) is None

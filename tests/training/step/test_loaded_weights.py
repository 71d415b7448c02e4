"""`finish()` after the best weights of a run were loaded, without the regularizer's state."""

import copy

import pytest
import torch
from torch import nn

from torchortho import GroupLasso, L1Norm, LowRank, Orthogonality, Regularizer, TraceNorm
from torchortho.constraints import Orthonormal, Rank


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize(
    ("penalty", "alpha", "largest_move"),
    [
        (TraceNorm(), 0.01, 0.05),
        (L1Norm(), 0.002, 0.1),
        (GroupLasso(), 0.005, 0.05),
        (LowRank(2), 1.0, 0.1),
        (Orthogonality(gamma=0), 0.1, 1e-3),
        (Rank(3), 1.0, 1e-5),
        (Orthonormal(), 1.0, 1e-5),
    ],
    ids=str,
)
def test_they_keep_their_loss_and_their_structure(penalty, alpha, largest_move, every, device):
    model = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 4)).to(device)
    x, noise = torch.randn(256, 16).to(device), torch.randn(256, 4).to(device)
    y, W = (x[:, :4] + 0.3 * noise).tanh(), model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    layout = "wide" if isinstance(penalty, Orthogonality) else None
    reg = Regularizer(model, penalty, "0", alpha=alpha, layout=layout)
    reg.attach(optimizer, "prox", every=every)
    for step, batch in enumerate(torch.randint(256, (202, 64)), 1):  # It ends between two proxes.
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
        if step == 60:
            best = copy.deepcopy(model.state_dict())

    model.load_state_dict(best)
    loss, (before,) = nn.functional.mse_loss(model(x), y), reg.report()
    reg.finish()
    (after,) = reg.report()
    assert (W - best["0.weight"]).norm() <= largest_move * W.norm()
    assert nn.functional.mse_loss(model(x), y) < 1.05 * loss
    assert after["rank"] <= before["rank"] and after["sparsity"] >= before["sparsity"] - 0.02

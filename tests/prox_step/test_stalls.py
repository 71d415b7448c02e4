"""On small noisy networks, the prox stays finite, and keeps up with projecting by hand."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn

import torchortho as to
from torchortho.constraints import Ball, Orthonormal, Rank, SpectralBound

STEPS = 400
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.5),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "adamw": lambda p: torch.optim.AdamW(p, lr=5e-3),
    "muon": lambda p: torch.optim.Muon(p, lr=0.02, weight_decay=0.0),
}
#: Each with an alpha, or None for a constraint.
STRUCTURES = [
    (Rank(4), None),
    (Orthonormal(), None),
    (SpectralBound(0.7), None),
    (Ball(to.TraceNorm(), 4.0), None),
    (Ball(to.KSupportNorm(1), 1.5), None),
    (to.LowRank(4), 1.0),
    (to.KSparse(6), 1.0),
    (to.TraceNorm(), 1e-3),
    (to.Orthogonality(gamma=0), 0.1),
    (to.DisjointSupport(gamma=0.1), 1e-4),
]


def progress(structure, alpha, name, every, warm_up, zero, spikes, width, by_hand=False):
    """Return how far the held-out loss falls from that of predicting zeros."""
    torch.manual_seed(0)
    sizes = itertools.pairwise([width, width, width, 16])
    first, second, head = (nn.Linear(*size, bias=False) for size in sizes)
    model = nn.Sequential(first, nn.GELU(), second, nn.GELU(), head)
    head.weight.data *= not zero
    A, B = torch.randn(width, 4) / width**0.5, torch.randn(4, 16) / 2
    optimizer = OPTIMIZERS[name](model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min(t / 40 if warm_up else 1, 1 - t / STEPS)
    )
    reg = to.Regularizer(model, structure, ["0", "2"], alpha=alpha or 1.0)
    if not by_hand:
        reg.attach(optimizer, "prox", every=every)
    for step in range(1, STEPS + 1):
        x = torch.randn(32, width)
        loss = (model(x) - torch.tanh(x @ A) @ B - 0.3 * torch.randn(32, 16)).square().mean()
        optimizer.zero_grad()
        (loss * (10 if spikes and step % 97 == 0 else 1)).backward()
        optimizer.step()
        schedule.step()
        for layer in (first, second) if by_hand and step % every == 0 else ():
            layer.weight.data = structure.prox(layer.weight.data)
    reg.finish()
    x = torch.randn(2000, width)
    y = torch.tanh(x @ A) @ B
    return (y.square().mean() - (model(x) - y).square().mean()).item()


def sweep():
    """Take every structure with every optimizer and `every`, and draw the other settings."""
    draw = random.Random(0)
    for number, ((structure, alpha), name, every) in enumerate(
        itertools.product(STRUCTURES, OPTIMIZERS, (1, 10))
    ):
        flags = {key: draw.random() < 0.5 for key in ("warm-up", "zero", "spikes", "tracked")}
        *switches, tracked = flags.values()
        title = "-".join([str(structure), name, str(every), *[key for key in flags if flags[key]]])
        settings = name, every, *switches, 64 if tracked else 24
        marks = [] if number % 17 == 0 else [pytest.mark.slow]
        yield pytest.param(structure, alpha, settings, id=title, marks=marks)


@pytest.mark.parametrize(("structure", "alpha", "settings"), list(sweep()))
def test_a_run_makes_the_progress_that_projecting_by_hand_does(structure, alpha, settings):
    found = progress(structure, alpha, *settings)
    assert found > 0
    if alpha is None:
        assert found >= 0.95 * progress(structure, alpha, *settings, by_hand=True)


@pytest.mark.parametrize("name", ["adamw", "momentum"])
def test_a_penalty_that_is_zero_on_a_rank_matches_that_rank_at_a_large_alpha(name):
    settings = name, 10, True, False, False, 24
    assert progress(to.LowRank(4), 100.0, *settings) > 0.95 * progress(Rank(4), None, *settings)


def test_rare_rows_of_an_embedding_learn_within_a_ball():
    table, target = nn.Embedding(200, 8), 0.9 * nn.functional.normalize(torch.randn(200, 8))
    optimizer = torch.optim.Adam(table.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    ball = Ball(to.KSupportNorm(8), 1.0)
    to.Regularizer(table, ball, table).attach(optimizer, "prox", every=10)
    for rows in torch.randint(200, (600, 32)):
        optimizer.zero_grad()
        (table(rows) - target[rows]).square().mean().backward()
        optimizer.step()
        schedule.step()
    assert (table.weight - target).square().sum(1).mean() < 0.02


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("structure", [Rank(3), Orthonormal()], ids=repr)
@pytest.mark.parametrize("known", [False, True], ids=["foreign checkpoint", "own checkpoint"])
def test_rolling_back_after_a_nan_batch_gives_a_finite_run(known, structure, name):
    layer = nn.Linear(12, 12)
    optimizer = OPTIMIZERS[name](layer.parameters())
    reg = to.Regularizer(layer, structure)
    reg.attach(optimizer, "prox", every=10)

    def train(steps, scale=1.0):
        for x in torch.randn(steps, 16, 12):
            optimizer.zero_grad()
            (layer(scale * x) - x).square().mean().backward()
            optimizer.step()
        return copy.deepcopy([layer.state_dict(), optimizer.state_dict()])

    weights, moments = train(10)
    train(5, torch.nan)
    train(8)
    layer.load_state_dict({key: value * (1 if known else 1.01) for key, value in weights.items()})
    optimizer.load_state_dict(moments)
    train(25)
    assert reg.steps == (35 if known else 48)
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("resumes", [False, True])
def test_a_ramp_is_counted_from_its_own_first_step(resumes):
    def start(layer):
        optimizer, reg = torch.optim.SGD(layer.parameters(), 1e-3), to.Regularizer(layer, Rank(2))
        return optimizer, reg, reg.attach(optimizer, "prox", ramp=20)

    layer, distances = nn.Linear(12, 12), []
    optimizer, reg, handle = start(layer)
    reg.steps = 300
    for step in range(21):
        distances.append(reg.report()[0]["value"])
        if resumes and step == 10:
            handle.remove()
            saved, (optimizer, reg, handle) = reg.state_dict(), start(layer)
            reg.load_state_dict(saved)
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
    assert distances[1] > 0.8 * distances[0] > 4 * distances[11] > 0 and distances[20] < 1e-6

"""The spectral prox from a tracked basis, against ``solve`` and against the exact prox."""

import copy
import io

import pytest
import torch
from torch import nn

import torchortho as to
from tests.stand_in import Recorder
from torchortho import optim
from torchortho.constraints import Ball, Orthonormal, Rank, SpectralBound
from torchortho.losses import LeastSquares

T, D = 64, 80


class ElasticNet(to.Penalty):
    """A user's penalty on vectors."""

    def forward(self, w):
        return w.abs().sum() + w.square().sum() / 2

    def prox(self, w, step):
        return w.sign() * (w.abs() - step).relu() / (1 + step)

    def is_convex(self, T):
        return True


PENALTIES = [
    (Rank(6), 1.0),
    (to.LowRank(6), 1.0),
    (to.TraceNorm(), 0.3),
    (to.SpectralKSupportNorm(3, squared=True), 0.1),
    (to.SpectralKSupportNorm(3), 0.6),
    (to.SpectralKSupportNorm(3, 4.0), 0.8),
    (to.SpectralBoxNorm(0.02, 1, 3, squared=True), 0.1),
    (to.SpectralBoxNorm(0.02, 1, 3), 0.5),
    (to.ClusterNorm(0.02, 1, 3, mean_weight=0.5, squared=True), 0.1),
    (Ball(to.TraceNorm(), 6.0), 1.0),
    (Ball(to.SpectralKSupportNorm(3), 3.0), 1.0),
    (SpectralBound(0.8), 1.0),
    (to.Spectral(ElasticNet()), 0.3),
]
each_penalty = pytest.mark.parametrize(("penalty", "alpha"), PENALTIES, ids=str)


def with_spectrum(values, shape=(T, D)):
    U, V = (torch.linalg.qr(torch.randn(side, len(values))).Q for side in shape)
    return U * torch.as_tensor(values) @ V.T


def decaying(shape=(T, D)):
    return with_spectrum(3 * 0.75 ** torch.arange(min(shape)), shape)


def rank(W):
    return int(torch.linalg.matrix_rank(W.detach().cpu().double(), rtol=1e-5))


def decompositions(seen):
    return [name for name in seen.names if "eigh" in name or "svd" in name]


class Run:
    """Minimises ½‖W − target‖² + alpha·penalty(W), or a loss whose gradient is given."""

    def __init__(self, penalty, alpha, start, make=None, every=1, **options):
        self.layer = nn.Linear(*start.shape[::-1], bias=False).to(start)
        self.W = self.layer.weight.detach().copy_(start)
        self.optimizer = (make or (lambda p: torch.optim.SGD(p, 0.3)))(self.layer.parameters())
        self.reg = to.Regularizer(self.layer, penalty, alpha=alpha, **options)
        self.reg.attach(self.optimizer, "prox", every=every)
        self.penalty, self.alpha = penalty, alpha

    def approach(self, target, steps, noise=0.0):
        for _ in range(steps):
            self.layer.weight.grad = self.W - target + noise * torch.randn_like(self.W)
            self.optimizer.step()

    def assert_optimal(self, target):
        self.reg.finish()
        found, best = (
            (W - target).square().sum() / 2 + self.alpha * self.penalty(W)
            for W in (self.W, self.penalty.prox(target, self.alpha))
        )
        assert found <= 1.001 * best


@each_penalty
@pytest.mark.parametrize(
    ("start", "every"), [(0.0, 1), pytest.param(0.1, 5, marks=pytest.mark.slow)]
)
def test_adam_ends_at_the_objective_that_solve_reaches(penalty, alpha, start, every):
    X = torch.randn(300, D) * torch.logspace(0, -0.4, D)
    Y = X @ decaying().T + 0.1 * torch.randn(300, T)
    loss, curvature, pull = LeastSquares(X, Y), X.T @ X / 300, Y.T @ X / 300
    best = to.solve(loss, penalty, alpha, tol=1e-4, progress=False)
    run = Run(penalty, alpha, start * torch.randn(T, D), lambda p: torch.optim.Adam(p, 0.01), every)
    steps = 200 + 80 * every
    schedule = torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0.1, steps)
    for _ in range(steps):
        run.layer.weight.grad = run.W @ curvature - pull
        run.optimizer.step()
        schedule.step()
    run.reg.finish()
    assert loss(run.W) + alpha * penalty(run.W) <= 1.001 * best.objective


@each_penalty
def test_a_warm_step_decomposes_nothing_and_has_the_exact_prox_as_its_fixed_point(
    penalty, alpha, device
):
    target = decaying((D, T)).to(device)
    run = Run(penalty, alpha, 0.1 * torch.randn(D, T, device=device))
    run.approach(target, 70)
    with Recorder() as seen:
        run.approach(target, 5)
    assert not decompositions(seen)
    exact = penalty.prox(target, alpha)
    assert (run.W - exact).norm() < 3e-3 * exact.norm() and rank(run.W) == rank(exact)


@pytest.mark.parametrize("penalty", [Rank(6), to.TraceNorm(), SpectralBound(0.8)], ids=repr)
@pytest.mark.parametrize("values", [[2.0] * 12 + [0.1] * 20, [1.0] * T], ids=["some", "all"])
def test_ties(penalty, values):
    target, run = with_spectrum(values), Run(penalty, 0.3, torch.eye(T, D))
    run.approach(target, 100)
    run.assert_optimal(target)


@pytest.mark.parametrize("penalty", [Rank(40), to.TraceNorm(), Ball(to.TraceNorm(), 30)], ids=repr)
def test_the_answer_moves_to_a_far_higher_rank_and_back(penalty):
    run = Run(penalty, 0.3, torch.zeros(T, D))
    for count in (2, 55, 3):
        target = with_spectrum(torch.linspace(2, 0.8, count))
        run.approach(target, 120)
        assert rank(run.W) <= min(count + 2, getattr(penalty, "k", None) or T)
        if count == 55:
            copy.deepcopy(run).assert_optimal(target)


@pytest.mark.parametrize("penalty", [Rank(5), to.TraceNorm(), SpectralBound(2.0)], ids=repr)
def test_the_answer_moves_to_rows_and_columns_that_were_exactly_zero(penalty):
    first, run = torch.zeros(T, D), Run(penalty, 0.5, torch.zeros(T, D))
    first[:32, :40] = with_spectrum([1.5] * 3 + [0.2] * 25, (32, 40))
    run.approach(first, 80)
    second = first.clone()
    second[32:, 40:] = with_spectrum([3.0, 2.5], (32, 40))
    run.approach(second, 120)
    exact = penalty.prox(second, 0.5)
    assert (run.W - exact)[32:].norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("penalty", [Rank(20), to.TraceNorm()], ids=repr)
def test_weights_that_are_loaded_in_mid_run_are_not_cut_to_the_old_basis(penalty):
    run = Run(penalty, 0.01, torch.zeros(T, D), lambda p: torch.optim.SGD(p, 0.1))
    run.approach(with_spectrum([1.0, 1.0]), 40)
    loaded = with_spectrum(torch.linspace(3, 2, 20))
    run.W.copy_(loaded)
    run.approach(loaded, 1)
    assert (run.W - loaded).norm() < 0.03 * loaded.norm()


@pytest.mark.parametrize("penalty", [to.LowRank(4), to.TraceNorm()], ids=repr)
def test_a_first_step_at_a_rate_of_zero_leaves_a_basis_that_works(penalty):
    start = decaying()
    run = Run(penalty, 0.01, start, lambda p: torch.optim.SGD(p, 0.0))
    run.approach(2 * start, 1)
    run.optimizer.param_groups[0]["lr"] = 0.01
    run.approach(2 * start, 1)
    assert (run.W - start).norm() < 0.02 * start.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reference", [None, "initial"])
@pytest.mark.filterwarnings("ignore:.*half precision")
def test_the_rank_is_exactly_low_after_every_noisy_step(dtype, reference, device):
    start, target = (x.to(device, dtype) for x in (0.05 * torch.randn(T, D), decaying()))
    run = Run(Rank(5), 1.0, start, reference=reference)
    for _ in range(15):
        run.approach(target, 1, noise=0.05)
        assert run.reg.report()[0]["rank"] == 5


@pytest.mark.parametrize("lr", [1e-3, 0.03])
@pytest.mark.parametrize("every", [1, 4])
def test_the_bound_holds_within_a_hundredth_while_the_weights_grow(lr, every, device):
    start, target = (x.to(device) for x in (torch.randn(T, D) / 17, torch.randn(T, D)))
    run = Run(SpectralBound(1.0), 1.0, start, lambda p: torch.optim.Adam(p, lr), every)
    for _ in range(40):
        run.approach(target, every, noise=1.0)
        assert torch.linalg.matrix_norm(run.W.cpu(), 2) <= 1.01
    run.reg.finish()
    assert torch.linalg.matrix_norm(run.W.cpu().double(), 2) <= 1 + 1e-6


@pytest.mark.parametrize("penalty", [Rank(6), to.TraceNorm()], ids=repr)
def test_experts_are_tracked_apart_though_one_is_idle_and_one_is_not_finite(penalty, device):
    targets = torch.stack([decaying(), 0 * decaying(), decaying(), 0.3 * decaying()]).to(device)
    W = torch.zeros_like(targets)
    optimizer = optim.ProxSGD([W], 0.3, penalty=penalty, alpha=0.3, layout="batch")
    for step in range(80):
        W.grad = W - targets
        W.grad[2] *= torch.nan if step == 30 else 1
        optimizer.step()
    kept = [0, 1, 3]
    torch.testing.assert_close(W[kept], penalty.prox(targets[kept], 0.3), atol=2e-3, rtol=0)
    assert W[2].isnan().all()


@pytest.mark.parametrize("penalty", [Rank(6), to.TraceNorm(), SpectralBound(0.8)], ids=repr)
@pytest.mark.parametrize("way", ["attach", "ProxAdam"])
def test_a_resumed_run_equals_an_unbroken_one(penalty, way, device):
    def start():
        model = nn.Sequential(nn.Linear(D, T, False), nn.Linear(T, D, False)).to(device)
        if way == "ProxAdam":
            return model, optim.ProxAdam(model.parameters(), 0.01, penalty=penalty, alpha=0.01)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        reg = to.Regularizer(model, penalty, alpha=0.01, layout="wide")
        reg.attach(optimizer, "prox", every=2)
        return model, optimizer, reg

    def train(model, optimizer, *_):
        for x in batches:
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    batches, unbroken, resumed = torch.randn(9, 8, D, device=device), start(), start()
    train(*unbroken)
    torch.save([part.state_dict() for part in unbroken], file := io.BytesIO())
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    torch.testing.assert_close(train(*resumed), train(*unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("way", ["attach", "ProxAdam"])
@pytest.mark.parametrize(
    ("penalty", "most"),
    [
        (Rank(4), 1),
        (to.TraceNorm(), 1),
        (Orthonormal(), 4),
        (to.Orthogonality(gamma=0), 4),
        (SpectralBound(0.5), 4),
    ],
    ids=str,
)
def test_the_waits_of_a_warm_step_do_not_grow_with_the_shapes(penalty, most, way, stand_in):
    widths = [48, 40, 40, 40, 32, 24, 16, 10]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:], [False] * 7)).cuda()
    if way == "attach":
        optimizer = torch.optim.Adam(model.parameters())
        to.Regularizer(model, penalty, alpha=0.1).attach(optimizer, "prox")
    else:
        optimizer = optim.ProxAdam(model.parameters(), penalty=penalty, alpha=0.1)
    for step in range(34):
        if step == 26:
            stand_in.clear()
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    assert len(stand_in.waits) <= 8 * most, stand_in.waits


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpointing_fills_a_new_optimizer_whatever_the_basis(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    def start():
        layer = nn.Linear(D, T, bias=False)
        return layer, optim.ProxSGD(layer.parameters(), 0.3, penalty=to.TraceNorm(), alpha=0.3)

    def approach(layer, optimizer, steps):
        for _ in range(steps):
            layer.weight.grad = layer.weight.detach() - target
            optimizer.step()
        optimizer.zero_grad()

    target, first, second = decaying(), start(), start()
    approach(*first, 10)
    checkpoint.save(state_dict.get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    loaded = state_dict.get_optimizer_state_dict(*second)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    state_dict.set_optimizer_state_dict(*second, loaded)
    second[0].load_state_dict(first[0].state_dict())
    approach(*second, 60)
    torch.testing.assert_close(
        second[0].weight, to.TraceNorm().prox(target, 0.3), atol=1e-3, rtol=0
    )

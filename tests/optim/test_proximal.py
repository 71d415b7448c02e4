"""The carried-subgradient prox: its fixed points, its safeguards and the structure it reaches."""

import copy

import pytest
import torch
from torch import nn

from torchortho import DisjointSupport, KSupportNorm, Orthogonality, Penalty, TraceNorm, optim
from torchortho._core.lockstep import together
from torchortho._prox_step.state import ProxState
from torchortho._prox_step.step import ProxStep
from torchortho.penalties._traits import traits_of

both = pytest.mark.parametrize("kind", [optim.ProxSGD, optim.ProxAdam])


class Lasso(Penalty):
    """A user's penalty, whose prox knows nothing of batches of steps or of warm starts."""

    def forward(self, W):
        return W.abs().sum()

    def prox(self, W, step):
        return W.sign() * (W.abs() - step).relu()


def approach(optimizer, W, target, steps, noise=0.0):
    for _ in range(steps):
        W.grad = W.detach() - target + noise * torch.randn_like(W)
        optimizer.step()


@pytest.mark.parametrize("start", [0.0, 3.0, -2.0])
def test_adam_does_not_change_the_objective(start):
    # Adam followed by a plain prox ends at 0. At 3 the loss's own gradient vanishes.
    w = torch.tensor([start])
    approach(optim.ProxAdam([w], 0.1, penalty=KSupportNorm(1), alpha=2.0), w, 3.0, 500)
    assert w.item() == pytest.approx(1.0, abs=1e-3)


@both
def test_a_users_penalty_on_a_batch(kind):
    target = torch.tensor([[[3.0, 0.2], [-2.0, 0.0]], [[0.1, -30.0], [-0.5, 4.0]]]) / 10
    W = torch.zeros(2, 2, 2)
    approach(kind([W], 0.05, penalty=Lasso(), alpha=0.1, layout="batch"), W, target, 400)
    expected = Lasso().prox(target, 0.1)
    torch.testing.assert_close(W, expected, rtol=0, atol=2e-3)
    assert torch.equal(W == 0, expected == 0)


@both
@pytest.mark.parametrize("scale", [0.0, 1.0])
@pytest.mark.parametrize("noise", [pytest.param(0.0, marks=pytest.mark.slow), 0.3])
@pytest.mark.filterwarnings("ignore:The prox has set all")
def test_an_optimum_at_zero_is_reached_and_held(kind, scale, noise, device):
    target = torch.randn(4, 6, device=device)
    W = scale * torch.randn(4, 6, device=device)
    alpha = 1.2 * TraceNorm().dual(target).item()
    optimizer = kind([W], 0.05, penalty=TraceNorm(), alpha=alpha)
    approach(optimizer, W, target, 250, noise)
    for _ in range(20):
        approach(optimizer, W, target, 1, noise)
        assert not W.any()
    optimizer.param_groups[0]["alpha"] = alpha / 4
    approach(optimizer, W, target, 60, noise)
    assert W.norm() > 0.1


@both
def test_alpha_can_jump_and_pass_through_zero(kind):
    target = torch.tensor([3.0, -0.5, 2.0])
    w = torch.ones(3)
    optimizer = kind([w], 0.1, penalty=KSupportNorm(1), alpha=0.0)
    for alpha in (0.0, 1e-12, 1.0, 0.0, 1e-3, 1.0):
        optimizer.param_groups[0]["alpha"] = alpha
        for _ in range(20):
            approach(optimizer, w, target, 1)
            assert w[0] > 0.5
    approach(optimizer, w, target, 300)
    torch.testing.assert_close(w, torch.tensor([2.0, 0.0, 1.0]), rtol=0, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [optim.ProxSGD, optim.ProxAdam, optim.Subgradient])
def test_small_steps_survive_half_precision(kind, dtype, device):
    w = torch.ones(4, dtype=dtype, device=device)
    w.grad = torch.zeros_like(w)
    optimizer = kind([w], 2e-4, penalty=KSupportNorm(1), alpha=1.0)
    for _ in range(200):
        optimizer.step()
    steps = sum(t**-0.5 for t in range(1, 201)) if kind is optim.Subgradient else 200
    torch.testing.assert_close(w, torch.full_like(w, 1 - 2e-4 * steps), rtol=0, atol=0)
    w[0] = 5.0  # An edit from outside wins over the master copy.
    optimizer.step()
    assert w[0].item() == pytest.approx(5.0, abs=0.01)


def carried_step(penalty, W, gradient, state, rate=0.05):
    step = ProxStep(traits_of(penalty), W.shape)
    step.start(state, W, 0.3, rate)
    gradient = gradient + 0.3 * state.subgradient
    state.origin, state.gradient_length = W.clone(), step.length(gradient)
    return together([step.close(state, (W - rate * gradient).to(W.dtype), 0.3, rate)])[0]


@pytest.mark.parametrize("penalty", [TraceNorm(), Orthogonality(gamma=0), DisjointSupport()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_skipped_or_non_finite_step_keeps_the_state(penalty, dtype, device):
    W, state = torch.randn(3, 3, 5, device=device).to(dtype), ProxState()
    for _ in range(3):
        W = carried_step(penalty, W, torch.randn_like(W), state)
    kept = copy.deepcopy(state.entries())
    assert torch.equal(carried_step(penalty, W, torch.randn_like(W), state, rate=0.0), W)
    torch.testing.assert_close(state.entries(), kept, rtol=0, atol=0)

    gradient = torch.randn_like(W)
    gradient[0, 0, 0], gradient[1, 0, 0] = torch.nan, torch.inf
    result = carried_step(penalty, W, gradient, state)
    assert result.isfinite().flatten(1).all(1).tolist() == [False, False, True]
    for key in kept:
        assert torch.equal(state.entries()[key][:2], kept[key][:2]), key
    assert not torch.equal(state.subgradient[2], kept["subgradient"][2])


@both
@pytest.mark.parametrize("penalty", [Lasso(), TraceNorm(), DisjointSupport()])
def test_a_step_reads_nothing_on_the_host(kind, penalty):
    W = torch.empty(2, 3, 5, device="meta", dtype=torch.bfloat16)
    W.grad = torch.empty_like(W)
    optimizer = kind([W], penalty=penalty, alpha=0.1, layout="batch")
    optimizer.step()
    optimizer.step()
    assert optimizer.state[W]["prox.subgradient"].shape == W.shape


@both
def test_a_loss_scaler_changes_nothing(kind):
    start, results = torch.randn(3, 5), []
    for scaled in (False, True):
        W = nn.Parameter(start.clone())
        optimizer = kind([W], 0.05, penalty=TraceNorm(), alpha=0.5)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for factor in [1.0, torch.inf, 1.0, 1.0] if scaled else [1.0] * 3:
            optimizer.zero_grad()
            scaler.scale(factor * W.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(W)
    assert torch.equal(*results)


def test_too_many_rows_to_be_orthogonal():
    with pytest.raises(ValueError, match=r"5 rows of length 3.*columns"):
        optim.ProxAdam([torch.randn(5, 3)], penalty=Orthogonality(gamma=0), alpha=0.1)
    optim.ProxAdam([torch.randn(5, 3)], penalty=Orthogonality(), alpha=0.1, layout="linear.T")


@both
def test_a_zero_weight_leaves_at_once_when_its_gradient_outweighs_alpha(kind):
    W = torch.zeros(3, 4)
    approach(kind([W], 0.01, penalty=TraceNorm(), alpha=0.1), W, torch.eye(3, 4), 1)
    assert W.diagonal().min() > 0.005


def test_a_users_prox_keeps_a_warm_start_for_each_matrix():
    class Counting(Lasso):
        def prox(self, W, step, *, state=None):
            if state is not None:
                state["calls"] = state.get("calls", 0) + 1
                seen.append(state["calls"])
            return super().prox(W, step)

    seen, W = [], torch.randn(2, 3, 4)
    optimizer = optim.ProxSGD([W], penalty=Counting(), alpha=0.1, layout="batch")
    approach(optimizer, W, 0.0, 2)
    optimizer.load_state_dict(optimizer.state_dict())
    approach(optimizer, W, 0.0, 1)
    assert seen == [1, 1, 2, 2, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["rank", "orthogonality", "disjoint"])
def test_a_network_on_digits_reaches_exact_structure(structure, device):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    X = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
    y = torch.tensor(digits.target, device=device)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).to(device)
    W, penalty, alpha = {
        "rank": (model[0].weight, TraceNorm(), 0.01),
        "orthogonality": (model[2].weight, Orthogonality(gamma=0), 0.01),
        "disjoint": (model[2].weight, DisjointSupport(gamma=0.1), 0.1),
    }[structure]
    rest = [param for param in model.parameters() if param is not W]
    optimizer = optim.ProxAdam(
        [{"params": [W], "penalty": penalty, "alpha": alpha}, {"params": rest}], 0.01
    )
    for _ in range(700):
        batch = torch.randint(1400, (128,), device=device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[batch]), y[batch]).backward()
        optimizer.step()

    assert (model(X[1400:]).argmax(1) == y[1400:]).float().mean() > 0.85
    W = W.detach().double()
    if structure == "rank":
        assert 5 <= torch.linalg.matrix_rank(W, rtol=1e-6) <= 14
    elif structure == "orthogonality":
        unit = nn.functional.normalize(W, dim=1)
        assert (unit @ unit.T).fill_diagonal_(0).abs().max() < 1e-5
        assert W.norm(dim=1).min() > 0.1
    else:
        assert ((W != 0).sum(0) <= 1).all() and (W != 0).any(1).all()


@both
def test_a_constraint_needs_no_gradient(kind, device):
    class NonNegative(Penalty):
        def forward(self, W):
            return W.new_zeros(())

        def prox(self, W, step):
            return W.clamp_min(0)

    target = torch.tensor([[1.0, -1.0], [-2.0, 0.5]], device=device)
    W = torch.ones_like(target, requires_grad=True)
    optimizer = kind([W], lr=0.1, penalty=NonNegative(), alpha=1.0)
    for _ in range(300):
        W.grad = W.detach() - target
        optimizer.step()
    torch.testing.assert_close(W.detach(), target.clamp_min(0), rtol=0, atol=1e-3)


@pytest.mark.parametrize("change", [{"penalty": TraceNorm()}, {"layout": "linear.T"}])
@pytest.mark.parametrize("restore", ["no", "copy", "load"])
def test_a_new_penalty_or_layout_starts_afresh(change, restore, device):
    settings = {"lr": 0.1, "penalty": KSupportNorm(2), "alpha": 0.1}
    W = torch.randn(3, 5, device=device, requires_grad=True)
    optimizer = optim.ProxSGD([W], **settings)
    W.grad = torch.randn_like(W)
    optimizer.step()
    if restore == "copy":
        W, optimizer = copy.deepcopy((W, optimizer))
    if restore == "load":
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0].update(change)
    twin = W.detach().clone().requires_grad_()
    W.grad = twin.grad = torch.randn_like(W)
    optimizer.step()
    optim.ProxSGD([twin], **settings | change).step()
    assert torch.equal(W, twin)

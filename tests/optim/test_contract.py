"""What users expect of any torch optimizer, checked for each of ours."""

import copy
import functools
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from torchortho import DisjointSupport, KSupportNorm, Orthogonality, TraceNorm, as_matrix, optim

CASES = {
    "Subgradient": (optim.Subgradient, {"lr": 0.05, "penalty": TraceNorm(), "alpha": 0.1}),
    "Projected": (
        optim.ProjectedSubgradient,
        {"lr": 0.05, "penalty": DisjointSupport(), "alpha": 0.1},
    ),
    "RDA": (optim.RDA, {"penalty": Orthogonality(gamma=5), "alpha": 1.0}),
    "FrankWolfe": (optim.FrankWolfe, {"norm": TraceNorm(), "radius": 1.0}),
    "ProxSGD": (
        optim.ProxSGD,
        {"lr": 0.05, "momentum": 0.9, "penalty": KSupportNorm(2), "alpha": 0.1},
    ),
    "ProxAdam": (optim.ProxAdam, {"lr": 0.05, "penalty": Orthogonality(gamma=0), "alpha": 0.1}),
}
WITH_RATE = [name for name, (_, options) in CASES.items() if "lr" in options]
every = pytest.mark.parametrize("name", CASES)


def build(name, params, **changes):
    kind, options = CASES[name]
    return kind(params, **{**options, **changes})


def train(optimizer, steps, scheduler=None):
    """Pull every parameter towards a fixed target that changes with the step."""
    for step in steps:
        for group in optimizer.param_groups:
            for param in group["params"]:
                phase = torch.arange(param.numel(), device=param.device).square() + 0.3 * step
                param.grad = param.detach() - phase.sin().reshape(param.shape).to(param.dtype)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


@every
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_the_unbroken_one(name, dtype, device):
    def start(values):
        params = [nn.Parameter(value.detach().to(device, dtype, copy=True)) for value in values]
        groups = [{"params": params[:1]}, {"params": params[1:2], "layout": ("conv", 2)}]
        if name not in WITH_RATE:
            return params[:2], build(name, groups), None
        groups.append({"params": params[2:], "penalty": None, "lr": np.float64(0.1)})
        optimizer = build(name, groups, alpha=np.float32(0.1))
        return params, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    params, optimizer, scheduler = start([torch.randn(3, 5), torch.randn(4, 2, 3), torch.randn(3)])
    train(optimizer, range(5), scheduler)
    saved = saved_and_loaded([params, optimizer.state_dict(), scheduler and scheduler.state_dict()])
    train(optimizer, range(5, 10), scheduler)

    for _ in range(2):  # The second pass shows that the first left the loaded state alone.
        resumed, optimizer, scheduler = start(saved[0])
        optimizer.load_state_dict(saved[1])
        if scheduler is not None:
            scheduler.load_state_dict(saved[2])
        train(optimizer, range(5, 10), scheduler)
        assert all(map(torch.equal, params, resumed))


@every
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alike(name, clone):
    W = nn.Parameter(torch.randn(3, 5))
    optimizer = build(name, [W])
    train(optimizer, range(3))
    twin_W, twin = clone((W, optimizer))
    for each in (optimizer, twin):
        each.add_param_group({"params": [nn.Parameter(torch.eye(3))]})
        train(each, range(3, 6))
    assert torch.equal(W, twin_W)


@every
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_state_loads_into_another_dtype(name, dtype):
    W = nn.Parameter(torch.randn(3, 5))
    optimizer = build(name, [W])
    train(optimizer, range(3))
    other_W = nn.Parameter(W.detach().to(dtype))
    other = build(name, [other_W])
    other.load_state_dict(optimizer.state_dict())
    for each in (optimizer, other):
        train(each, range(3, 5))
    tolerance = 1e-5 if dtype == torch.float64 else 0.05
    torch.testing.assert_close(other_W.float(), W, rtol=0, atol=tolerance)


@every
def test_closures_hooks_and_parameters_with_no_gradient(name, device):
    W, idle = (nn.Parameter(0.05 * torch.randn(3, 5, device=device)) for _ in range(2))
    before = W.detach().clone(), idle.detach().clone()
    optimizer, calls = build(name, [("W", W), ("idle", idle)]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        optimizer.zero_grad()
        loss = W.sum()
        loss.backward()
        return loss

    assert optimizer.step() is None
    assert optimizer.step(closure) == before[0].sum()
    assert calls == ["hook", "closure", "hook"]
    assert not torch.equal(W, before[0]) and (W.grad == 1).all()
    assert torch.equal(idle, before[1]) and idle not in optimizer.state


@every
def test_a_layout_equals_working_on_the_rows(name, device):
    layout = ("conv_transpose", 2)
    stored = torch.randn(4, 3, 2, 2, dtype=torch.float64, device=device)
    weight = nn.Parameter(stored.contiguous(memory_format=torch.channels_last))
    items = [nn.Parameter(item.clone()) for item in as_matrix(stored, layout)]
    whole, apart = build(name, [weight], layout=layout), build(name, items)
    for _ in range(4):
        weight.grad = torch.randn_like(weight)
        for item, gradient in zip(items, as_matrix(weight.grad, layout), strict=True):
            item.grad = gradient.clone()
        whole.step()
        apart.step()
    torch.testing.assert_close(as_matrix(weight, layout), torch.stack(items))
    assert weight.is_contiguous(memory_format=torch.channels_last)


@every
def test_sparse_gradients(name):
    layers = [nn.Embedding(3, 5, sparse=True), nn.Embedding(3, 5)]
    layers[1].load_state_dict(layers[0].state_dict())
    for layer in layers:
        optimizer = build(name, layer.parameters(), layout="embedding")
        layer(torch.tensor([0, 2, 2])).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(layers[0].weight, layers[1].weight)


@every
@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"params": [torch.ones(2, 3, 4)]}, ValueError, "needs a layout"),
        ({"params": [torch.ones(3)], "layout": "linear"}, ValueError, "group of their own"),
        ({"maximize": True}, ValueError, "no maximize"),
        ({"layout": "rows"}, ValueError, "layout must be"),
        ({"alpha": -1.0, "radius": -1.0}, ValueError, "at least 0"),
        ({"alpha": float("nan"), "radius": float("inf")}, ValueError, "finite"),
        ({"penalty": TraceNorm, "norm": TraceNorm}, TypeError, "instance of"),
        (dict.fromkeys(["penalty", "norm"], TraceNorm(reduction="mean")), ValueError, "'sum'"),
        (
            {"params": [torch.ones(3)], **dict.fromkeys(["penalty", "norm"], TraceNorm())},
            ValueError,
            "group of their own",
        ),
    ],
)
def test_a_refused_group_leaves_no_trace(name, group, error, message):
    W = nn.Parameter(torch.full((3, 5), 9.0))
    group = {"params": [torch.ones(3, 5)], **group}
    with pytest.raises(error, match=message):
        build(name, [{"params": [W]}, group])
    assert (W == 9).all()
    optimizer = build(name, [W])
    with pytest.raises(error, match=message):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("Subgradient", {"lr": -1}, ValueError, "lr must be"),
        ("Subgradient", {"lr": torch.tensor(-1.0)}, ValueError, "lr must be"),
        ("Subgradient", {"alpha": None}, ValueError, "needs its strength"),
        ("Subgradient", {"penalty": Orthogonality(torch.eye(4))}, ValueError, "4"),
        ("Projected", {"penalty": TraceNorm()}, TypeError, "needs a DisjointSupport"),
        ("RDA", {"penalty": None}, ValueError, "every group needs"),
        ("RDA", {"alpha": 0}, ValueError, "above 0"),
        ("RDA", {"penalty": Orthogonality(gamma="convex")}, ValueError, "strictly convex"),
        (
            "RDA",
            {"penalty": Orthogonality(torch.ones(3, 3) + torch.eye(3))},
            ValueError,
            "strictly",
        ),
        ("RDA", {"penalty": DisjointSupport()}, ValueError, "strictly convex"),
        ("RDA", {"penalty": Orthogonality(gamma=9, power=2)}, ValueError, "power=1"),
        ("RDA", {"penalty": TraceNorm()}, TypeError, "strictly convex"),
        ("FrankWolfe", {"norm": None}, ValueError, "every group needs"),
        ("FrankWolfe", {"radius": None}, TypeError, "radius must be"),
        ("FrankWolfe", {"norm": Orthogonality()}, NotImplementedError, "lmo"),
        ("ProxSGD", {"nesterov": True, "momentum": 0}, ValueError, "nesterov"),
        ("ProxAdam", {"betas": (0.9, 1.0)}, ValueError, "betas"),
        ("ProxAdam", {"penalty": Orthogonality(power=2)}, NotImplementedError, "prox"),
        ("ProxAdam", {"penalty": Orthogonality(torch.eye(4))}, ValueError, "4"),
    ],
)
def test_bad_settings(name, changes, error, message):
    with pytest.raises(error, match=message):
        build(name, [torch.ones(3, 5)], **changes)


def test_a_bad_schedule_or_a_foreign_state_changes_nothing():
    first, second = nn.Parameter(torch.ones(3, 5)), nn.Parameter(torch.ones(3, 5))
    optimizer = build("ProxSGD", [{"params": [first]}, {"params": [second]}])
    foreign = torch.optim.Adam([{"params": [first]}, {"params": [second]}]).state_dict()
    with pytest.raises(ValueError, match="not from a ProxSGD"):
        optimizer.load_state_dict(foreign)
    optimizer.param_groups[1]["alpha"] = -1
    with pytest.raises(ValueError, match="alpha"):
        train(optimizer, range(1))
    assert (first == 1).all()


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.ProxSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.ProxSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (optim.ProxAdam, torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.ProxAdam, torch.optim.Adam, {"decoupled_weight_decay": True, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("off", [{}, {"penalty": TraceNorm(), "alpha": 0.0}])
def test_with_no_penalty_it_is_torchs_optimizer(ours, theirs, options, off, device):
    start, results = torch.randn(3, 5, device=device), []
    for kind in (functools.partial(ours, **off), theirs):
        results.append(nn.Parameter(start.clone()))
        optimizer = kind(results[-1:], 0.1, **options)
        train(optimizer, range(8), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10))
    assert torch.equal(*results)


@pytest.mark.parametrize("kind", [optim.Subgradient, optim.ProjectedSubgradient])
def test_subgradient_steps_fall_with_the_root_of_t_and_follow_a_scheduler(kind):
    w = torch.zeros(1)
    optimizer = kind([w], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    w.grad = torch.ones(1)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert w.item() == pytest.approx(-(1 + 0.5 / 2**0.5 + 0.25 / 3**0.5))


def test_frank_wolfe_scales_only_what_is_outside():
    W = nn.Parameter(torch.tensor([[3.0, -1.0], [0.5, 0.25], [0.0, 0.0]]))
    optimizer = optim.FrankWolfe([W], norm=KSupportNorm(1), radius=2.0)
    assert W.tolist() == [[1.5, -0.5], [0.5, 0.25], [0.0, 0.0]]
    assert optimizer.gap() is None
    w = nn.Parameter(torch.tensor([4.0, 4.0]))
    optimizer.add_param_group({"params": w, "radius": 1.0})
    assert w.tolist() == [0.5, 0.5]
    w.grad = torch.ones(2)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        optimizer.step(line_search=lambda directions: 2.0)
    assert w.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("change", [{"radius": 0.1}, {"norm": KSupportNorm(1)}], ids=str)
def test_frank_wolfe_follows_a_ball_that_shrinks(change, dtype, device):
    W = nn.Parameter(torch.randn(3, 5).to(device, dtype))
    optimizer = optim.FrankWolfe([W], norm=KSupportNorm(5), radius=0.25)
    W.grad = torch.linspace(1, 2, 15).view(3, 5).to(W)
    for _ in range(5):
        optimizer.step()
    group, old = optimizer.param_groups[0], W.detach().double().clone()
    group.update(change)
    norm, radius = group["norm"], group["radius"]
    assert norm.norm(old).max() > 1.2 * radius
    optimizer.step()
    assert norm.norm(W).max() <= radius * (1 + 2 * torch.finfo(dtype).eps)
    gradient = W.grad.double()
    gap = (gradient * old).sum() + radius * norm.dual(gradient).sum()
    assert optimizer.gap() == pytest.approx(gap.item(), abs=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("spoil", ["no loss", "new alpha", "no gradient"])
def test_rda_withdraws_a_bound_that_it_cannot_prove(spoil):
    params = [torch.randn(3, 5), torch.randn(3, 5)]
    optimizer = build("RDA", params)
    assert optimizer.lower_bound() is None
    for param in params:
        param.grad = torch.ones(3, 5)
    optimizer.step(loss=sum(param.sum() for param in params))
    assert optimizer.lower_bound() < 0
    if spoil == "new alpha":
        optimizer.param_groups[0]["alpha"] = 2.0
    if spoil == "no gradient":
        params[1].grad = None
    optimizer.step(loss=None if spoil == "no loss" else sum(param.sum() for param in params))
    assert optimizer.lower_bound() is None


@every
def test_a_penalty_put_into_a_group_is_checked_before_any_weight_moves(name):
    W = torch.randn(3, 5, requires_grad=True)
    optimizer = build(name, [W])
    W.grad, before = torch.ones_like(W), W.detach().clone()
    key = "norm" if name == "FrankWolfe" else "penalty"
    optimizer.param_groups[0][key] = TraceNorm(reduction="mean")
    with pytest.raises(ValueError, match="reduction='sum'"):
        optimizer.step()
    assert torch.equal(W, before)


def test_rda_gives_no_bound_once_its_penalty_has_changed():
    W = torch.randn(3, 5, requires_grad=True)
    optimizer = optim.RDA([W], penalty=Orthogonality(gamma=3), alpha=1.0)
    W.grad = torch.ones_like(W)
    optimizer.step(loss=1.0)
    assert optimizer.lower_bound() is not None
    optimizer.param_groups[0]["penalty"] = DisjointSupport(gamma=2)  # The same convexity.
    optimizer.step(loss=1.0)
    assert optimizer.lower_bound() is None


@pytest.mark.parametrize("name", [name for name in CASES if name != "Subgradient"])
@pytest.mark.parametrize("fault", ["not finite", "a tensor of shape"])
def test_a_spoilt_state_is_refused_with_nothing_changed(name, fault):
    optimizer = build(name, [nn.Parameter(torch.randn(3, 5))])
    train(optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict())
    keys = [k for k, value in before["state"][0].items() if torch.is_tensor(value) and k != "step"]
    assert keys
    for key in keys:
        saved = copy.deepcopy(before)
        own = saved["state"][0]
        own[key] = own[key] * torch.nan if fault == "not finite" else own[key][None]
        with pytest.raises(ValueError, match=f"{key} of parameter 0 is.*{fault}"):
            optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], atol=0, rtol=0)


@pytest.mark.parametrize("kind", [optim.ProxAdam, optim.ProxSGD, optim.Subgradient])
def test_an_alpha_warns_if_no_group_has_a_penalty(kind):
    layer = nn.Linear(4, 3)
    with pytest.warns(UserWarning, match="no parameter group has a penalty"):
        kind([{"params": layer.weight, "penalties": TraceNorm(), "alpha": 0.1}], lr=0.1)
    groups = [{"params": layer.weight, "penalty": TraceNorm()}, {"params": layer.bias}]
    kind(groups, lr=0.1, alpha=0.1)

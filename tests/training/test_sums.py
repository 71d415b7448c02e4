"""Several structures on one weight, one structure across layers, and weights of one axis."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import torchortho as to
from tests.training.common import Ridge, adam, assert_same, network, task, train
from torchortho import GroupLasso, L1Norm, Regularizer, TraceNorm, couplings, optim
from torchortho.constraints import NonNegative, Orthonormal, Rank, Sparse, SpectralBound, UnitRows
from torchortho.losses import LeastSquares


def fit(way, parts, W, gradient, steps=500, lr=0.02, every=1):
    """Train W under Adam, with the parts as a sum or as regularizers, and return its finisher."""
    layer, penalty = nn.Linear(*W.shape[::-1], bias=False), sum(parts[1:], parts[0])
    layer.weight.data = W
    if way == "ProxAdam":
        finishers = [optimizer := optim.ProxAdam(layer.parameters(), lr, penalty=penalty, alpha=1)]
    else:
        optimizer = torch.optim.Adam(layer.parameters(), lr)
        finishers = [Regularizer(layer, one, alpha=1.0) for one in parts]
        finishers = finishers if way == "several" else [Regularizer(layer, penalty, alpha=1.0)]
        for reg in finishers:
            reg.attach(optimizer, "grad" if way == "grad" else "prox", every=every)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        layer.weight.grad = gradient(W)
        optimizer.step()
        schedule.step()
    return lambda: [one.finish() for one in finishers]


WAYS = ["prox", "several", "ProxAdam"]
CONVEX = {
    "low rank and sparse": [0.1 * TraceNorm(), 0.05 * L1Norm()],
    "groups in a bound": [SpectralBound(0.8), 0.2 * GroupLasso()],
    "three": [0.05 * L1Norm(), NonNegative(), 0.05 * to.SpectralKSupportNorm(2, squared=True)],
}


@pytest.mark.filterwarnings("ignore:The structures on")
@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[pytest.mark.slow] * bool(index % 4))
        for index, (name, way) in enumerate(
            [*itertools.product(CONVEX, WAYS), ("low rank and sparse", "grad")]
        )
    ],
)
def test_a_convex_sum_reaches_the_optimum_of_cvxpy(name, way):
    cp = pytest.importorskip("cvxpy")
    X = torch.randn(60, 8, dtype=torch.float64)
    Y = X @ torch.randn_like(X[:8, :5]) / 3
    V, W = cp.Variable((5, 8)), torch.zeros(5, 8, dtype=torch.float64)
    theta, Z = cp.Variable((5, 5), symmetric=True), cp.Variable((8, 8), symmetric=True)
    value, sets = {
        "low rank and sparse": (0.1 * cp.normNuc(V) + 0.05 * cp.sum(cp.abs(V)), []),
        "groups in a bound": (0.2 * cp.sum(cp.norm(V, axis=1)), [cp.sigma_max(V) <= 0.8]),
        "three": (
            0.05 * cp.sum(cp.abs(V)) + 0.025 * cp.trace(Z),
            [V >= 0, cp.bmat([[theta, V], [V.T, Z]]) >> 0, theta << torch.eye(5).numpy()],
        ),
    }[name]
    loss = cp.sum_squares(X.numpy() @ V.T - Y.numpy()) / 120
    best = cp.Problem(cp.Minimize(loss + value), [*sets, cp.trace(theta) <= 2]).solve("CLARABEL")
    fit(way, CONVEX[name], W, lambda W: (W @ X.T - Y.T) @ X / 60)()
    assert LeastSquares(X, Y)(W) + sum(part(W) for part in CONVEX[name]) <= 1.01 * best


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", [1, -1])
def test_sparse_components_end_orthonormal_with_their_zeros(way, order):
    factors = torch.randn(3, 24) * (torch.arange(24) // 8 == torch.arange(3)[:, None])
    S, W = factors.T @ factors + 0.05 * torch.eye(24), torch.randn(3, 24) / 5
    finish = fit(way, [Orthonormal(), 0.3 * L1Norm()][::order], W, lambda W: -W @ S, 250)
    finish()
    assert (W @ W.T - torch.eye(3)).abs().max() < 1e-5 and (W == 0).sum() >= 36
    once = W.clone()
    finish()
    assert torch.equal(W, once)


@pytest.mark.parametrize("way", WAYS)
def test_a_rank_holds_and_the_zeros_that_it_rules_out_are_named(way):
    target, W = torch.randn(12, 16) * (torch.rand(12, 16) < 0.3), torch.zeros(12, 16)
    finish = fit(way, [Rank(3), 0.03 * L1Norm()], W, lambda W: W - target, 200, 0.05)
    assert Rank(3)(W) == 0
    with pytest.warns(UserWarning, match=r"gave up some of the zeros of L1Norm\(\)"):
        finish()
    assert Rank(3)(W) == 0


@pytest.mark.parametrize("alpha", [0.003, 0.01])
def test_most_zeros_stay_where_the_constraint_rules_out_a_few(alpha):
    X, y = (torch.tensor(part[:600]) for part in load_digits(return_X_y=True))
    model = nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
    optimizer, W = torch.optim.Adam(model.parameters(), 0.02), model[0].weight
    reg = Regularizer(model, Orthonormal() + L1Norm(), "0", alpha=alpha)
    reg.attach(optimizer, mode="prox")
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X.float() / 16), y).backward()
        optimizer.step()
    before = W.detach().clone()
    with warnings.catch_warnings():  # Rounding decides whether all the zeros can stay.
        warnings.filterwarnings("ignore", ".*gave up some of the zeros of L1Norm")
        reg.finish()
        once = W.detach().clone()
        reg.finish()
    # The constraint alone leaves a fifth of the entries zero.
    assert (W @ W.T - torch.eye(24)).abs().max() < 1e-5 and (W == 0).float().mean() > 0.4
    assert (W - before).norm() < 0.03 * before.norm() and torch.equal(W, once)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", [1, -1])
def test_two_constraints_both_hold(way, order, device):
    target, W = torch.randn(2, 8, 8, device=device)
    parts = [Sparse(3), SpectralBound(0.8)][::order]
    fit(way, parts, W, lambda W: W - target, 13, 0.05, every=5)()
    assert all(part(W) == 0 for part in parts)


@pytest.mark.parametrize("way", WAYS)
def test_constraints_that_cannot_meet_raise_and_leave_the_weight(way):
    W = torch.randn(4, 6)
    finish = fit(way, [Orthonormal(), Rank(2)], W, torch.randn_like, 3)
    before = W.clone()
    with pytest.raises(ValueError, match="no point in common"):
        finish()
    assert torch.equal(W, before)


def test_structures_on_rows_and_on_columns_are_settled_together_after_the_run():
    model = network(torch.float32)
    optimizer, W = adam(model.parameters()), model[0].weight
    units = Regularizer(model, UnitRows(), "[02]")
    inputs = Regularizer(model, GroupLasso(), "0", alpha=0.3, layout="columns")
    with units.attach(optimizer, "prox"), inputs.attach(optimizer, "prox"):
        train(model, optimizer, 150)
    inputs.finish()
    assert UnitRows()(W.detach()) == 0 and 0 < (~W.any(0)).sum() < 7


def test_a_constraint_in_a_sum_holds_whatever_alpha_is_and_needs_the_prox():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, Rank(2) + L1Norm(), alpha=0.0)
    with pytest.raises(ValueError, match="Rank is a constraint"):
        reg.attach(optimizer, "grad")
    with pytest.raises(ValueError, match="Rank is a constraint"):
        optim.Subgradient([model[0].weight], 0.1, penalty=reg.penalty, alpha=0.1)
    alone = Regularizer(model, L1Norm())
    assert reg.calibrate(task(model)) == pytest.approx(alone.calibrate(task(model)))
    assert reg.report()[0]["value"] == pytest.approx(alone.report()[0]["value"])
    reg.alpha = 0.0
    reg.attach(optimizer, "prox")
    train(model, optimizer, 2)
    assert [row["rank"] for row in reg.report()] == [2, 2, 2]


@pytest.mark.parametrize("way", ["attach", "joined", "ProxAdam"])
def test_a_resumed_sum_equals_an_unbroken_one(way):
    def start():
        model, penalty = network(torch.float32), Rank(3) + 0.01 * L1Norm() + 0.1 * TraceNorm()
        if way == "ProxAdam":
            weights = [layer.weight for layer in model[::2]]
            return model, optim.ProxAdam(weights, 0.01, penalty=penalty, alpha=0.1)
        reg = Regularizer(model, penalty, alpha=0.1, joined=way == "joined")
        reg.attach(optimizer := adam(model.parameters()), "prox", every=2, ramp=8)
        return model, optimizer, reg

    unbroken, resumed = start(), start()
    train(*unbroken[:2], 5)
    torch.save([part.state_dict() for part in unbroken], file := io.BytesIO())
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert_same(train(*resumed[:2], 6), train(*unbroken[:2], 6), 0)


def heads():
    return nn.ModuleDict({"pose": nn.Linear(12, 3), "person": nn.Linear(12, 4)}).double()


APART = couplings.groups([0] * 3 + [1] * 4, within=0, between=1, gamma=0)


@pytest.mark.parametrize("kind", [to.Orthogonality, to.DisjointSupport])
def test_joined_heads_are_parted_exactly(kind, device):
    model, target = heads().to(device), torch.randn(7, 12, dtype=torch.float64, device=device)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    reg = Regularizer(model, kind(APART), alpha=3.0, joined=True)
    reg.attach(optimizer, "prox")
    A, B = model.pose.weight, model.person.weight
    for _ in range(120):
        optimizer.zero_grad()
        (torch.cat([A, B]) - target).square().sum().backward()
        optimizer.step()
    reg.finish()
    across = A @ B.T if kind is to.Orthogonality else A.abs() @ B.abs().T
    assert across.abs().max() < 1e-12 and (B @ B.T).triu(1).abs().max() > 0.1
    assert reg.names == ("pose.weight", "person.weight") and A.any() and B.any()
    assert [row["shape"] for row in reg.report()] == [(7, 12)]


@pytest.mark.parametrize("mode", ["loss", "grad", "decoupled"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_gradient_of_joined_rows(mode, frozen):
    model = heads()
    model.pose.requires_grad_(not frozen)
    expected, penalty = copy.deepcopy(model), to.Orthogonality(APART)
    (0.5 * penalty(torch.cat([expected.pose.weight, expected.person.weight]))).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    reg = Regularizer(model, penalty, alpha=0.5, joined=True)
    reg().backward() if mode == "loss" else reg.attach(optimizer, mode)
    optimizer.step()
    assert_same(model, expected)


def test_joined_rows_that_do_not_fit_are_refused_by_name():
    model = heads()
    model.person.requires_grad_(False)
    with pytest.raises(ValueError, match=r"pose\.weight \+ person\.weight.*frozen"):
        Regularizer(model, Rank(2), joined=True).attach(adam(model.parameters()), "prox")
    with pytest.raises(ValueError, match=r"pose\.weight has rows \(12, 3\) and person\.weight"):
        Regularizer(model, TraceNorm(), layout="columns", joined=True)


def normed():
    return nn.ModuleDict({"fc": nn.Linear(4, 6), "bn": nn.BatchNorm1d(6), "ln": nn.LayerNorm(6)})


@pytest.mark.parametrize(
    ("select", "names"),
    [
        ("bn.weight", ["bn.weight"]),
        ("?n", ["bn.weight", "ln.weight"]),
        (["ln", "fc"], ["fc.weight", "ln.weight"]),
        (nn.BatchNorm1d, ["bn.weight"]),
        ("fc.bias", ["fc.bias"]),
        ("*.weight", ["fc.weight"]),
        (None, ["fc.weight"]),
    ],
    ids=str,
)
def test_a_vector_penalty_takes_the_one_axis_weights_that_are_named(select, names):
    model = normed()
    reg = Regularizer(model, L1Norm(), select, alpha=1.0)
    assert list(reg.names) == names == [row["name"] for row in reg.report()]
    torch.testing.assert_close(reg(), sum(model.get_parameter(name).abs().sum() for name in names))


def test_a_batch_norms_scales_reach_exact_zeros_and_no_matrix_penalty():
    model, target = normed(), torch.tensor([2.0, 0.1, -1.0, 0.2, 0.0, 3.0])
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    Regularizer(model, L1Norm(), "?n", alpha=0.5).attach(optimizer, "prox")
    for _ in range(40):
        for layer in (model.bn, model.ln):
            layer.weight.grad = layer.weight.detach() - target
        optimizer.step()
    expected = L1Norm().prox(target, 0.5)
    torch.testing.assert_close(model.bn.weight, expected, atol=1e-4, rtol=0)
    assert torch.equal(model.ln.weight == 0, expected == 0)
    with pytest.raises(ValueError, match="matches no weight with two or more axes"):
        Regularizer(model, TraceNorm(), "bn")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", [1, -1])
def test_orthogonal_rows_and_zeros_are_both_kept(way, order):
    target, W = torch.randn(5, 30), 0.1 * torch.randn(5, 30)
    parts = [to.Orthogonality(gamma=0), 0.3 * L1Norm()][::order]
    fit(way, parts, W, lambda W: W - target, 300, 0.05)()
    units = nn.functional.normalize(W.double())
    assert (units @ units.T).triu(1).abs().max() < 1e-6
    assert (W == 0).float().mean() > 0.1


def test_finish_tells_two_references_apart():
    model = network()
    optimizer, ball = adam(model.parameters()), to.constraints.Ball(TraceNorm(), 0.1)
    for constraint in Rank(2), ball:
        start = model[0].weight.detach().clone()
        reg = Regularizer(model, constraint, "0", reference="initial")
        reg.attach(optimizer, "prox")
        train(model, optimizer, 20)
    reg.finish()
    assert torch.linalg.matrix_norm(model[0].weight - start, "nuc") < 0.1 + 1e-9


@pytest.mark.parametrize("order", [1, -1])
def test_finish_names_no_structure_that_was_never_there(order):
    model = network()
    optimizer = adam(model.parameters())
    ridge = Regularizer(model, Ridge(), "0", alpha=1e-4, reference="initial")
    for reg in [ridge, Regularizer(model, L1Norm(), "0", alpha=0.03)][::order]:
        reg.attach(optimizer, "prox")
    train(model, optimizer, 100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reg.finish()
    assert (model[0].weight == 0).any() != bool(caught)
    assert not any("Ridge" in str(one.message) for one in caught)

"""`mode="prox"` against `solve`, its hard inputs, `finish`, and what it refuses or warns of."""

import copy
import itertools

import pytest
import torch
from torch import nn

import torchortho as to
from tests.training.common import adam, assert_same, network, task, train
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm, optim
from torchortho.losses import LeastSquares
from torchortho.penalties._prox import multipliers

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.3),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, 0.9),
    "adam": lambda p: torch.optim.Adam(p, 0.01),
}
#: Each penalty with a weak and a strong alpha, so that lr·alpha spans 1e-4 to 10.
PENALTIES = [
    (Orthogonality(gamma=0), 0.02, 30.0),
    (Orthogonality(), 0.05, 1.0),
    (Orthogonality(gamma="convex"), 0.01, 10.0),
    (TraceNorm(), 0.05, 0.5),
    (to.SpectralKSupportNorm(2, squared=True), 0.05, 10.0),
    (to.ClusterNorm(0.2, 2, 1, squared=True), 0.05, 10.0),
    (to.KSupportNorm(1), 0.01, 0.2),
    (DisjointSupport(), 0.02, 10.0),
    (DisjointSupport(gamma=0), 0.02, 0.3),
    (to.LowRank(2), 0.05, 10.0),
    (to.KSparse(3), 0.02, 0.3),
]


def sweep():
    """Take every optimizer and `every` with each penalty, and the two alphas in turn."""
    settings = itertools.product(PENALTIES, OPTIMIZERS, (1, 7, 50))
    for number, ((penalty, *alphas), name, every) in enumerate(settings):
        alpha = alphas[number % 2]
        marks = [] if number % 13 == 0 else [pytest.mark.slow]
        title = f"{penalty}-{alpha}-{name}-{every}"
        yield pytest.param(penalty, alpha, name, every, id=title, marks=marks)


@pytest.mark.parametrize(("penalty", "alpha", "name", "every"), list(sweep()))
def test_every_penalty_ends_at_the_optimum(penalty, alpha, name, every):
    X = torch.randn(60, 8)
    Y = X @ torch.randn(8, 4) / 8**0.5 + 0.1 * torch.randn(60, 4)
    loss, layer = LeastSquares(X, Y), nn.Linear(8, 4, bias=False)
    best = to.solve(loss, penalty, alpha, tol=1e-4).objective
    optimizer, reg = OPTIMIZERS[name](layer.parameters()), Regularizer(layer, penalty, alpha=alpha)
    reg.attach(optimizer, "prox", every=every)
    W, curvature, pull = layer.weight.detach(), X.T @ X / 60, Y.T @ X / 60
    for _ in range(max(250 + 25 * every, 700 * (name == "adam"))):
        layer.weight.grad = W @ curvature - pull
        optimizer.step()
    reg.finish()
    assert loss(W) + alpha * penalty(W) <= 1.02 * best


@pytest.mark.parametrize("gamma", [0, 1, "convex"])
@pytest.mark.parametrize(("lr", "alpha"), [(0.1, 1.0), (1.0, 1e3), (1.9, 0.01), (1.9, 10.0)])
def test_sgd_is_stable_wherever_plain_proximal_gradient_is(gamma, lr, alpha, device):
    A, W = (torch.randn(12, 24, device=device) / 24**0.5 for _ in "AW")
    penalty = Orthogonality(gamma=gamma)
    optimizer = optim.ProxSGD([W], lr, penalty=penalty, alpha=alpha)
    for _ in range(100):
        W.grad = W - A
        optimizer.step()
    optimizer.finish()
    found, best = (
        (V - A).square().sum() / 2 + alpha * penalty(V) for V in (W, penalty.prox(A, alpha))
    )
    assert found <= 1.02 * best


def hard(kind):
    W = torch.randn(6, 10) / 3
    if kind == "zero rows":
        W[:2] = 0
    if kind == "equal rows":
        W[:] = W[0].clone()
    if kind == "nearly equal rows":
        W = W[:1] + 1e-3 * W
    return {"unequal rows": W * torch.logspace(1, -4, 6)[:, None], "zero": 0 * W}.get(kind, W)


@pytest.mark.filterwarnings("ignore:The prox has set")
@pytest.mark.parametrize(
    "kind", ["zero", "zero rows", "equal rows", "nearly equal rows", "unequal rows"]
)
@pytest.mark.parametrize("role", ["start", "target", "both"])
def test_hard_rows_end_as_low_as_the_exact_prox(kind, role):
    rows = hard(kind).contiguous()
    W = torch.randn_like(rows) / 3 if role == "target" else rows.clone()
    A = torch.randn_like(rows) / 3 if role == "start" else rows
    penalty = Orthogonality(gamma=0)
    optimizer = optim.ProxSGD([W], 0.3, penalty=penalty, alpha=2.0)
    for _ in range(250):
        W.grad = W - A
        optimizer.step()
    optimizer.finish()
    found, best = ((V - A).square().sum() / 2 + 2 * penalty(V) for V in (W, penalty.prox(A, 2.0)))
    assert found <= 1.02 * best + 1e-10


def test_more_rows_than_columns_end_at_a_local_minimum():
    A, W, penalty = torch.randn(10, 6) / 3, torch.randn(10, 6) / 3, Orthogonality(gamma=0)
    optimizer = optim.ProxSGD([W], 0.3, penalty=penalty, alpha=0.1, layout="linear")
    for _ in range(200):
        W.grad = W - A
        optimizer.step()
    torch.testing.assert_close(penalty.prox(W.lerp(A, 0.3), 0.03), W, atol=1e-3, rtol=0)


def test_any_coupling_takes_the_products(device):
    K = torch.rand(5, 5, device=device) * (torch.rand(5, 5, device=device) < 0.6)
    penalty, A = Orthogonality(K + K.T, average=True), torch.randn(5, 9, device=device)
    W = torch.zeros_like(A)
    optimizer = optim.ProxAdam([W], 0.05, penalty=penalty, alpha=2.0)
    for _ in range(300):
        W.grad = W - A
        optimizer.step()
    torch.testing.assert_close(W, penalty.prox(A, 2.0), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "penalty", [Orthogonality(gamma=0), to.constraints.Orthonormal()], ids=repr
)
def test_the_bfloat16_parts_that_a_gpu_multiplies_keep_the_cosines_small(penalty, monkeypatch):
    results = []
    for split in (False, True):
        monkeypatch.setattr(multipliers, "_splits", lambda W, split=split: split)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 256))
        optimizer, reg = (
            torch.optim.Adam(model.parameters()),
            Regularizer(model, penalty, layout="wide", alpha=1.0),
        )
        reg.attach(optimizer, "prox")
        for x in torch.randn(10, 32, 256):
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
        assert max(row["max_cosine"] for row in reg.report()) < 1e-5
        reg.finish()
        assert max(row["max_cosine"] for row in reg.report()) < 3e-7
        results.append(model)
    assert_same(*results, 2e-3)


def test_a_large_alpha_does_not_stall_adam():
    losses = []
    for alpha in (0.3, 3e3):
        model = network(torch.float32)
        optimizer = adam(model.parameters())
        Regularizer(model, Orthogonality(gamma=0), alpha=alpha).attach(optimizer, "prox")
        losses.append(task(train(model, optimizer, 60)).item())
    assert losses[1] < 1.05 * losses[0]


@pytest.mark.parametrize("steps", [61, 65, 70])
@pytest.mark.parametrize(
    ("penalty", "alpha", "exact"),
    [
        (Orthogonality(gamma=0), 1.0, lambda row: row["max_cosine"] < 3e-7),
        (TraceNorm(), 0.3, lambda row: 0 < row["rank"] < 3),
        (DisjointSupport(), 1.0, lambda row: row["sparsity"] > 0.3),
    ],
    ids=["orthogonal", "low rank", "disjoint"],
)
def test_finish_makes_the_structure_exact_at_any_step_and_once(
    penalty, alpha, exact, steps, device
):
    model = network(torch.float32).to(device)
    optimizer, reg = adam(model.parameters()), Regularizer(model, penalty, "4", alpha=alpha)
    reg.attach(optimizer, "prox", every=10)
    train(model, optimizer, steps)
    assert exact(reg.report()[0]) or steps % 10
    reg.finish()
    assert exact(reg.report()[0])
    once = copy.deepcopy(model)
    reg.finish()
    assert_same(model, once, 0)
    train(model, optimizer, 3)
    assert not exact(reg.report()[0])
    reg.finish()
    assert exact(reg.report()[0]) and reg.steps == steps + 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizers_second_finish_changes_nothing(dtype):
    W, bias = torch.randn(6, 9).to(dtype), torch.randn(6)
    groups = [{"params": [W], "penalty": Orthogonality(gamma=0), "alpha": 9.0}, {"params": [bias]}]
    optimizer = optim.ProxAdam(groups, 0.1)
    W.grad, bias.grad = torch.randn_like(W), torch.randn_like(bias)
    optimizer.step()
    optimizer.finish()
    once = copy.deepcopy([W, bias, optimizer.state_dict()["state"]])
    optimizer.finish()
    torch.testing.assert_close([W, bias, optimizer.state_dict()["state"]], once, atol=0, rtol=0)


@pytest.mark.parametrize("penalty", [Orthogonality(gamma=0), TraceNorm(), to.LowRank(2)], ids=repr)
def test_nor_does_one_after_a_resume(penalty):
    W = torch.randn(6, 9)
    first, second = (optim.ProxAdam([W], 0.01, penalty=penalty, alpha=0.3) for _ in "ab")
    for _ in range(4):
        W.grad = torch.randn_like(W)
        first.step()
    first.finish()
    once = W.clone()
    second.load_state_dict(first.state_dict())
    second.finish()
    torch.testing.assert_close(W, once, atol=1e-5, rtol=0)


def test_a_step_leaves_torchs_tf32_setting_as_it_was():
    W, matmul = torch.randn(3, 5), torch.backends.cuda.matmul
    W.grad, before = torch.randn_like(W), matmul.fp32_precision
    matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    try:
        optim.ProxSGD([W], penalty=Orthogonality(), alpha=1.0).step()
        assert matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision, matmul.fp32_precision = "none", before


@pytest.mark.parametrize("mode", ["grad", "decoupled"])
def test_finish_has_nothing_to_do_in_the_other_modes(mode):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=1.0)
    reg.attach(optimizer, mode, every=2)
    before = copy.deepcopy(train(model, optimizer, 3))
    reg.finish()
    assert_same(model, before, 0)


def test_an_enormous_dual_is_refused_with_advice():
    table, penalty = nn.Embedding(50_000, 16), Orthogonality(gamma=0)
    for use in (
        lambda: Regularizer(table, penalty, table).attach(adam(table.parameters()), "prox"),
        lambda: optim.ProxAdam(table.parameters(), penalty=penalty, alpha=1.0),
        lambda: penalty.prox(table.weight, 1.0),
    ):
        with pytest.raises(ValueError, match=r"20\.0 GB.*columns"):
            use()


def test_a_weight_that_is_wiped_out_is_named_once():
    model = network(torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    Regularizer(model, TraceNorm(), "2", alpha=50.0).attach(optimizer, "prox")
    with pytest.warns(UserWarning, match=r"all of 2\.weight to zero") as caught:
        train(model, optimizer, 10)
    assert len(caught) == 1


def test_unfreezing_one_weight_keeps_the_state_of_the_others():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.1)
    reg.attach(optimizer, "prox")
    model[0].requires_grad_(False)
    train(model, optimizer, 2).requires_grad_(True)
    train(model, optimizer, 1)
    windows = {name: own["window"].item() for name, own in reg.state_dict()["state"]}
    assert windows == {"0.weight": 1, "2.weight": 3, "4.weight": 3}


@pytest.mark.parametrize("penalty", [to.constraints.Rank(2), Orthogonality(gamma=0)])
def test_weights_of_one_shape_keep_their_own_learning_rates(penalty):
    def run(selections):
        model = network()
        groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[2].parameters()}]
        optimizer = torch.optim.SGD(groups, lr=0.002)
        regs = [Regularizer(model, penalty, select, alpha=1.0) for select in selections]
        for reg in regs:
            reg.attach(optimizer, "prox", every=3)
        train(model, optimizer, 10)
        for reg in regs:
            reg.finish()
        return model

    assert_same(run(["[02]"]), run(["0", "2"]))


def train_with_idle_inputs(penalty, alpha, every):
    """Train a layer by Adam on noisy batches whose last inputs are always 0."""
    torch.manual_seed(0)
    layer = nn.Linear(24, 16, bias=False, dtype=torch.float64)
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    reg = Regularizer(layer, penalty, alpha=alpha)
    reg.attach(optimizer, "prox", every=every)
    W = layer.weight.detach()
    for _ in range(200):
        X = torch.randn(32, 24, dtype=W.dtype) * (torch.arange(24) < 16)
        layer.weight.grad = (X @ W.T - X[:, :16]).T @ X / (32 * 16)
        optimizer.step()
    reg.finish()
    return W


@pytest.mark.parametrize("every", [1, 2, 5])
def test_inputs_with_no_gradient_end_with_one_unit_each(every):
    W = train_with_idle_inputs(DisjointSupport(gamma=0.1), 0.03, every)
    assert (W != 0).sum(0).max() == 1


@pytest.mark.parametrize("scale", [1 / 64, 64])
def test_only_the_product_of_alpha_and_k_matters(scale):
    K = to.couplings.groups([0] * 16, within=scale, gamma=scale / 8)
    torch.testing.assert_close(
        train_with_idle_inputs(DisjointSupport(K), 0.03 / scale, 2),
        train_with_idle_inputs(DisjointSupport(gamma=1 / 8), 0.03, 2),
    )

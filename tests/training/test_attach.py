import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torchortho
from tests.training.common import (
    MODES,
    Ridge,
    adam,
    assert_same,
    data,
    momentum,
    network,
    plain_run,
    task,
    train,
    warm_up,
)
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm


def by_hand(model):
    return sum(torch.linalg.svdvals(layer.weight).sum() for layer in model[::2])


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adafactor"])
@pytest.mark.parametrize("attached", [False, True])
def test_the_loss_term_and_grad_mode_equal_a_hand_written_loop(name, attached, device):
    model, expected = network().to(device), network()
    make = getattr(torch.optim, name)
    train(expected, make(expected.parameters()), 4, lambda: 0.02 * by_hand(expected))
    optimizer, reg = make(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.02)
    if attached:
        reg.attach(optimizer)
    assert_same(train(model, optimizer, 4, (lambda: 0.0) if attached else reg), expected, 1e-9)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.125)])
def test_decoupled_ridge_is_weight_decay_at_each_groups_rate(lr):
    def optimizer(model):
        groups = [{"params": model[:2].parameters(), "lr": lr}, {"params": model[2:].parameters()}]
        return adam(groups)

    model, expected = network(), network()
    ours, theirs = optimizer(model), optimizer(expected)
    Regularizer(model, Ridge(), alpha=0.25).attach(ours, "decoupled")
    for _ in range(3):
        train(expected, theirs, 1)
        for layer, rate in zip(expected[::2], [float(lr), 0.01, 0.01], strict=True):
            layer.weight.data *= 1 - rate * 0.25
    assert_same(train(model, ours, 3), expected)


def test_small_decoupled_steps_survive_bfloat16():
    layer = nn.Linear(4, 4).bfloat16()
    start = layer.weight.detach().float()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    reg = Regularizer(layer, Ridge(), alpha=0.5)
    with reg.attach(optimizer, "decoupled"):
        for _ in range(400):
            optimizer.step()
    torch.testing.assert_close(layer.weight.float(), start * (1 - 5e-4) ** 400, rtol=5e-3, atol=0)
    with pytest.warns(UserWarning, match="half precision") as caught:
        reg.attach(optimizer, "prox")
    assert caught[0].filename == __file__


def denoise(penalties, make, steps, every=1):
    """Minimise ½‖W − A‖² + Σ alpha·penalty(W)."""
    target = torch.randn(4, 6, dtype=torch.float64)
    layer = nn.Linear(6, 4, bias=False).double()
    optimizer = make(layer.parameters())
    for penalty, alpha, mode in penalties:
        Regularizer(layer, penalty, alpha=alpha).attach(optimizer, mode, every=every)

    def closure():
        optimizer.zero_grad()
        loss = (layer.weight - target).square().sum() / 2
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return layer.weight.detach(), target


def shrink(matrix, amount):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * (values - amount).clamp_min(0) @ right


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe")


@pytest.mark.parametrize(
    ("make", "steps", "every"),
    [(lambda p: torch.optim.Adam(p, lr=0.05), 500, 1), (momentum, 400, 1), (momentum, 640, 16)],
)
def test_prox_reaches_the_true_optimum_and_its_rank(make, steps, every):
    found, target = denoise([(TraceNorm(), 1.8, "prox")], make, steps, every)
    expected = shrink(target, 1.8)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert torch.linalg.matrix_rank(found) == torch.linalg.matrix_rank(expected) < 4


@pytest.mark.parametrize("modes", [("prox", "grad"), ("prox", "prox")])
def test_two_regularizers_share_a_weight_and_an_optimizer(modes):
    penalties = [(Ridge(), 0.5, modes[1]), (TraceNorm(), 1.8, modes[0])]
    found, target = denoise(penalties, momentum, 500)
    torch.testing.assert_close(found, shrink(target, 1.8) / 1.5, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_a_line_search_sees_the_penalty(mode):
    with pytest.warns(UserWarning, match="max_iter=1") if mode == "prox" else nullcontext():
        found, target = denoise([(Ridge(), 0.5, mode)], lbfgs, 3 if mode == "grad" else 300)
    torch.testing.assert_close(found, target / 1.5, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("penalty", "alpha", "exact"),
    [
        (Orthogonality(gamma=0), 0.05, lambda row: row["max_cosine"] < 1e-5),
        (DisjointSupport(gamma=0.1), 0.3, lambda row: row["sparsity"] >= 2 / 3),
        (TraceNorm(), 0.4, lambda row: 0 < row["rank"] < 3),
    ],
    ids=["orthogonal", "disjoint", "low rank"],
)
def test_prox_gives_a_network_exact_structure(penalty, alpha, exact, device):
    model = network(torch.float32).to(device)
    optimizer, reg = adam(model.parameters()), Regularizer(model, penalty, "4", alpha=alpha)
    reg.attach(optimizer, "prox")
    assert not exact(reg.report()[0])
    train(model, optimizer, 150)
    assert exact(reg.report()[0]), reg.report()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("keyword", [False, True])
def test_closures(mode, keyword):
    model = network()
    optimizer = momentum(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)

    def closure():
        optimizer.zero_grad()
        task(model).backward()

    for _ in range(4):
        assert (optimizer.step(closure=closure) if keyword else optimizer.step(closure)) is None
    assert_same(model, plain_run(mode, 4, make=momentum))


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_accumulation_with_a_schedule(mode):
    model = network()
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    unrelated = momentum(network().parameters())
    if mode != "loss":
        reg.attach(optimizer, mode)
    for _ in range(5):
        optimizer.zero_grad()
        for part in range(4):
            loss = task(model, slice(part, None, 4)) + (reg() if mode == "loss" else 0)
            (loss / 4).backward()
        optimizer.step()
        unrelated.step()
    assert reg.steps == 5
    assert_same(model, plain_run(mode.replace("loss", "grad"), 5, alpha=warm_up, make=momentum))


def test_the_schedule_and_every_set_each_steps_strength():
    layer = nn.Linear(2, 2).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    schedule = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    Regularizer(layer, Ridge(), alpha=schedule.__getitem__).attach(optimizer, every=3)
    strengths = []
    for _ in schedule:
        before = layer.weight[0, 0].item()
        optimizer.zero_grad()
        optimizer.step()
        strengths.append(1 - layer.weight[0, 0].item() / before)
    assert strengths == pytest.approx([0, 0, 0.09, 0, 0, 0.18])


@pytest.mark.parametrize("mode", [*MODES, "loss"])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [adam, momentum])
def test_grad_scaler_with_a_skipped_step(mode, unscale, fused, make, device):
    model = network(torch.float32).to(device)
    optimizer = make(model.parameters(), fused=fused)
    reg, scaler = Regularizer(model, TraceNorm(), alpha=warm_up), torch.amp.GradScaler(device.type)
    if mode != "loss":
        reg.attach(optimizer, mode)
    for step in range(6):
        before = copy.deepcopy(model)
        optimizer.zero_grad()
        scaler.scale(task(model) + (reg() if mode == "loss" else 0)).backward()
        if step == 3:
            model[4].bias.grad[0] = torch.inf
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if step == 3:
            assert_same(model, before, atol=0)
    assert reg.steps == 5
    expected = plain_run(
        mode.replace("loss", "grad"), 5, dtype=torch.float32, alpha=warm_up, make=make
    )
    assert_same(model, expected, 1e-5)


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_autocast_changes_nothing(mode, device):
    def run(enabled):
        model = network(torch.float32).to(device)
        optimizer, reg = (
            momentum(model.parameters()),
            Regularizer(model, Orthogonality(), alpha=0.1),
        )
        if mode != "loss":
            reg.attach(optimizer, mode)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled):
                if mode == "loss":
                    reg().backward()
                optimizer.step()
        return model

    assert_same(run(True), run(False), atol=0)


def test_clipping_before_the_step_leaves_the_penalty_whole():
    layer = nn.Linear(3, 3).double()
    start = layer.weight.detach().clone()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    Regularizer(layer, Ridge(), alpha=2.0).attach(optimizer)
    layer.weight.sum().backward()
    nn.utils.clip_grad_value_(layer.parameters(), 0.01)
    optimizer.step()
    torch.testing.assert_close(layer.weight, start - 0.1 * (0.01 + 2 * start))


@pytest.mark.parametrize("mode", MODES)
def test_a_subclass_that_calls_its_parents_step_is_penalised_once(mode):
    class Logged(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    expected = plain_run(mode, 3)
    assert_same(plain_run(mode, 3, make=lambda p: Logged(p, lr=0.01)), expected)


@pytest.mark.parametrize("mode", MODES)
def test_an_interrupted_step_leaves_no_trace(mode):
    model = network()
    optimizer = adam(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    train(model, optimizer, 1)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_same(train(model, optimizer, 2), plain_run(mode, 3))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_distributed_checkpointings_dummy_step_is_not_a_step(mode):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = network()
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.02)
    reg.attach(optimizer, mode)
    get_optimizer_state_dict(model, optimizer)
    assert reg.steps == 0
    assert_same(train(model, optimizer, 3), plain_run(mode, 3, make=momentum))


@pytest.mark.parametrize(("mode", "share"), [("grad", 0.5), ("prox", 0), ("decoupled", 0)])
def test_what_a_step_with_a_closure_returns(mode, share):
    model = network()
    optimizer = momentum(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.5).attach(optimizer, mode)
    expected = (task(model) + share * by_hand(model)).item()
    assert optimizer.step(lambda: task(model).item()) == pytest.approx(expected)


def test_sparse_gradients():
    table = nn.Embedding(5, 3, sparse=True)
    start = table.weight.detach().clone()
    optimizer = torch.optim.SGD(table.parameters(), lr=1.0)
    Regularizer(table, Ridge(), "*", alpha=0.5).attach(optimizer)
    table(torch.tensor([2])).sum().backward()
    optimizer.step()
    torch.testing.assert_close(table.weight, start / 2 - torch.eye(5)[:, 2:3])


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_frozen_during_training_stays_put(mode):
    model = network()
    optimizer = adam(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.1).attach(optimizer, mode)
    train(model, optimizer, 2)
    model[0].requires_grad_(False)
    before = copy.deepcopy(model)
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight, before[0].weight)
    assert not torch.equal(model[2].weight, before[2].weight)


def test_remove_and_double_counting():
    model = network()
    keys = list(model.state_dict())
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm())
    handle = reg.attach(optimizer, "prox")
    with pytest.warns(UserWarning, match="twice"):
        reg()
    with torch.no_grad():
        torch.testing.assert_close(reg(), by_hand(model))
    with pytest.raises(ValueError, match="already"):
        reg.attach(optimizer)
    handle.remove()
    handle.remove()
    assert reg().requires_grad
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert_same(train(model, optimizer, 2), plain_run("grad", 2, alpha=0.0))
    assert list(model.state_dict()) == keys
    assert not isinstance(reg, nn.Module)


def test_the_optimizer_keeps_the_regularizer_alive_and_not_the_reverse():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    reg.attach(optimizer)
    held = weakref.ref(reg)
    del reg
    gc.collect()
    reg = held()
    assert reg is not None
    del optimizer
    gc.collect()
    assert reg().requires_grad
    del reg
    gc.collect()
    assert held() is None


def test_bad_attachments_leave_the_optimizer_alone():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm())
    with pytest.raises(ValueError, match="mode must be one of"):
        reg.attach(optimizer, "proximal")
    with pytest.raises(ValueError, match="every must be at least 1"):
        reg.attach(optimizer, every=0)
    for wrong in (model, torch.optim.lr_scheduler.StepLR(optimizer, 1)):
        with pytest.raises(TypeError, match=r"must be a torch\.optim\.Optimizer"):
            reg.attach(wrong)
    with pytest.raises(ValueError, match=r"does not hold 2\.weight"):
        reg.attach(adam(model[0].parameters()))
    with pytest.raises((NotImplementedError, ValueError), match="power"):
        Regularizer(model, Orthogonality(power=2)).attach(optimizer, "prox")
    with pytest.raises(ValueError, match="7"):
        Regularizer(model, Orthogonality(torch.ones(7, 7))).attach(optimizer, "decoupled")
    with pytest.raises(ValueError, match="has none"):
        reg.attach(torch.optim.Optimizer(model.parameters(), {}), "decoupled")
    assert not optimizer._optimizer_step_pre_hooks
    assert_same(model, network(), atol=0)


def test_prox_warns_of_more_rows_than_can_be_orthogonal():
    layer = nn.Linear(2, 5)
    with pytest.warns(UserWarning, match="cannot all be orthogonal"):
        Regularizer(layer, Orthogonality()).attach(adam(layer.parameters()), "prox")
    Regularizer(layer, Orthogonality(), layout="wide").attach(adam(layer.parameters()), "prox")


@pytest.mark.parametrize(
    ("mode", "penalty", "dtype"),
    [
        ("loss", TraceNorm(), torch.float32),
        ("grad", TraceNorm(), torch.float32),
        ("prox", TraceNorm(), torch.float32),
        ("prox", Orthogonality(gamma=0), torch.float32),
        ("prox", torchortho.KSupportNorm(2), torch.float64),
        ("decoupled", TraceNorm(), torch.bfloat16),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(mode, penalty, dtype, device):
    def start(seed):
        model = network(dtype, seed).to(device)
        optimizer, reg = adam(model.parameters()), Regularizer(model, penalty, alpha=warm_up)
        if mode != "loss":
            reg.attach(optimizer, mode, every=2)
        return (model, optimizer, reg), reg if mode == "loss" else lambda: 0.0

    unbroken, extra = start(0)
    train(*unbroken[:2], 5, extra)
    snapshot, file = unbroken[2].state_dict(), io.BytesIO()
    torch.save([part.state_dict() for part in unbroken[:2]], file)
    train(*unbroken[:2], 5, extra)
    other = io.BytesIO()
    torch.save(snapshot, other)

    resumed, extra = start(1)
    saved = [torch.load(io.BytesIO(f.getvalue()), weights_only=True) for f in (file, other)]
    for part, state in zip(resumed, [*saved[0], saved[1]], strict=True):
        part.load_state_dict(state)
    assert_same(train(*resumed[:2], 5, extra), unbroken[0], atol=0)


def test_a_state_of_other_weights_is_refused():
    reg = Regularizer(network(), TraceNorm(), alpha=0.3)
    with pytest.raises(ValueError, match=r"2\.weight is absent in the saved state"):
        reg.load_state_dict(Regularizer(network(), TraceNorm(), "0").state_dict())
    with pytest.raises(ValueError, match="Expected version 1"):
        reg.load_state_dict(network().state_dict())
    assert reg.alpha == 0.3
    reg.load_state_dict(Regularizer(network(), TraceNorm(), alpha=0.7).state_dict())
    assert reg.alpha == 0.7


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_the_copied_model_and_starts_detached(clone):
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    reg.attach(optimizer, "prox")
    twin, twin_reg = clone((train(model, optimizer, 2), reg))
    train(twin, adam(twin.parameters()), 2, twin_reg)
    assert (reg.steps, twin_reg.steps) == (2, 4)
    torch.testing.assert_close(twin_reg(), 0.02 * by_hand(twin))


@pytest.mark.parametrize("after_backward", [False, True])
def test_calibrate_sets_the_ratio_of_gradient_lengths(after_backward, device):
    model = network().to(device)
    reg, loss = Regularizer(model, Orthogonality(), "[02]"), task(model)
    if after_backward:
        loss.backward()
    alpha = reg.calibrate(ratio=0.25) if after_backward else reg.calibrate(loss, ratio=0.25)
    if not after_backward:
        assert all(p.grad is None for p in model.parameters())
        loss.backward()
    weights = [model[0].weight, model[2].weight]
    ours = torch.stack(torch.autograd.grad(reg(), weights)).norm()
    assert reg.alpha == alpha
    assert (ours / torch.stack([w.grad for w in weights]).norm()).item() == pytest.approx(0.25)


def test_calibrate_refuses_what_fixes_no_alpha():
    model = network()
    reg = Regularizer(model, TraceNorm(), alpha=0.5)
    for loss, message in [
        (None, "has length 0.0"),
        (task(model) * torch.nan, "has length nan"),
        (task(network()), "has length 0.0"),
        (task(model).detach(), "with a graph"),
        (model(data()[0]), "must be a scalar"),
    ]:
        with pytest.raises(ValueError, match=message):
            reg.calibrate(loss)
    with pytest.raises(ValueError, match="replace the schedule"):
        Regularizer(model, TraceNorm(), alpha=warm_up).calibrate(task(model))
    for layer in model[::2]:
        nn.init.zeros_(layer.weight)
    with pytest.raises(ValueError, match="after a few steps"):
        reg.calibrate(task(model))
    assert reg.alpha == 0.5

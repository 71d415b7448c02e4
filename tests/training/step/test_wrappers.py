"""Optimizers that wrap another, never call ``step``, or save other weights than they train."""

import pytest
import torch
from torch import nn

from tests.training.common import (
    MODES,
    Ridge,
    assert_same,
    momentum,
    network,
    plain_run,
    task,
    warm_up,
)
from torchortho import Regularizer, TraceNorm, constraints

pytestmark = pytest.mark.slow


@pytest.fixture
def zoo():
    return pytest.importorskip("pytorch_optimizer")


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, **{"lr": 0.1} | options)


def first_step(make, drive, alpha):
    model = network(torch.float32)
    torch.manual_seed(0)
    optimizer = make(model)
    reg = Regularizer(model, Ridge(), alpha=alpha)
    reg.attach(optimizer)
    getattr(optimizer, "train", int)()

    def closure():
        optimizer.zero_grad()
        loss = task(model)
        loss.backward()
        return loss

    closure()
    drive(optimizer, closure)
    assert reg.steps == 1
    return model[0].weight.detach()


def halves(optimizer, closure):
    optimizer.first_step(zero_grad=True)
    closure()
    optimizer.second_step()


DRIVES = {"halves": halves, "closure": lambda o, c: o.step(c), "plain": lambda o, c: o.step()}


@pytest.mark.parametrize(
    ("name", "drive"),
    [
        *((name, way) for name in ("SAM", "WSAM", "FriendlySAM") for way in ("halves", "closure")),
        *((name, "plain") for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "nested")),
        ("Lookahead", "closure"),
        ("LookSAM", "halves"),
    ],
)
def test_the_penalty_reaches_the_inner_update_whole(zoo, name, drive):
    def make(model):
        if name == "nested":
            return zoo.Lookahead(zoo.OrthoGrad(sgd(model.parameters())))
        if "SAM" not in name:
            return getattr(zoo, name)(sgd(model.parameters()))
        return getattr(zoo, name)(*[model] * (name == "WSAM"), model.parameters(), sgd, lr=0.1)

    free, penalised = (first_step(make, DRIVES[drive], alpha) for alpha in (0.0, 2.0))
    torch.testing.assert_close(free - penalised, 0.1 * 2.0 * network(torch.float32)[0].weight)


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_sharpness_aware_steps_with_no_radius_are_plain_ones(zoo, mode):
    model = network()
    optimizer = zoo.SAM(model.parameters(), torch.optim.SGD, rho=0.0, lr=0.05, momentum=0.9)
    reg = Regularizer(model, TraceNorm(), alpha=warm_up)
    if mode != "loss":
        reg.attach(optimizer, mode)

    def closure():
        optimizer.zero_grad()
        (task(model) + (reg() if mode == "loss" else 0)).backward()

    for drive in ("halves", "closure") * 2:
        closure()
        DRIVES[drive](optimizer, closure)
    assert reg.steps == 4
    assert_same(model, plain_run(mode.replace("loss", "grad"), 4, alpha=warm_up, make=momentum))


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("mode", MODES)
def test_a_private_optimizer_with_virtual_batches(mode):
    opacus, model = pytest.importorskip("opacus"), network()
    private = opacus.GradSampleModule(model)
    optimizer = opacus.optimizers.DPOptimizer(
        momentum(model.parameters()), noise_multiplier=0, max_grad_norm=1e6, expected_batch_size=16
    )
    reg = Regularizer(private, TraceNorm(), alpha=warm_up)
    reg.attach(optimizer, mode)
    for part in [0, 1] * 4:
        optimizer.signal_skip_step(part == 0)
        task(private, slice(part, None, 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert reg.steps == 4
    assert_same(model, plain_run(mode, 4, alpha=warm_up, make=momentum), 1e-7)


def test_a_wrapper_that_skips_torchs_constructor():
    class Wrapper(torch.optim.Optimizer):
        """As timm's Lookahead and torch's PostLocalSGDOptimizer are."""

        def __init__(self, inner):
            self._optimizer_step_pre_hooks, self._inner = {}, inner
            self.param_groups, self.zero_grad = inner.param_groups, inner.zero_grad

        def step(self):
            self._inner.step()

    found = plain_run("prox", 3, make=lambda parameters: Wrapper(momentum(parameters)))
    assert_same(found, plain_run("prox", 3, make=momentum))


def step_in_backward(model):
    optimizers = {p: sgd([p]) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    return optimizers


def expected_sgd():
    return plain_run("grad", 4, dtype=torch.float32, alpha=warm_up, make=sgd)


def test_an_optimizer_that_never_steps_is_reported_and_the_remedies_work(zoo):
    def run(attach, count):
        model = network(torch.float32)
        optimizer, reg = zoo.LOMO(model, lr=0.1), Regularizer(model, TraceNorm(), alpha=warm_up)
        if attach:
            reg.attach(optimizer)
        for _ in range(4):
            optimizer.fused_backward(task(model) + (0 if attach else reg()), 0.1)
            if count:
                reg.steps += 1
        return model

    with pytest.warns(UserWarning, match=r"never acted.*add `reg\(\)` to the loss"):
        run(attach=True, count=False)
    with pytest.warns(UserWarning, match=r"schedule stands still.*reg\.steps"):
        run(attach=False, count=False)
    assert_same(run(attach=False, count=True), expected_sgd(), 1e-6)


@pytest.mark.parametrize("way", ["loss", "each"])
def test_an_optimizer_for_each_weight_in_the_backward_pass(way):
    model = network(torch.float32)
    optimizers, reg = step_in_backward(model), Regularizer(model, TraceNorm(), alpha=warm_up)
    with pytest.raises(ValueError, match="give each a Regularizer of its own"):
        reg.attach(optimizers[model[0].weight])
    for layer in model[::2] if way == "each" else []:
        Regularizer(layer, TraceNorm(), alpha=warm_up).attach(optimizers[layer.weight])
    for _ in range(4):
        (task(model) + (reg() if way == "loss" else 0)).backward()
    assert_same(model, expected_sgd(), 1e-6)


def test_the_hugging_face_trainers_layerwise_stand_in_is_refused():
    utilities, model = pytest.importorskip("transformers.trainer_pt_utils"), network()
    optimizer = utilities.LayerWiseDummyOptimizer(step_in_backward(model))
    with pytest.raises(ValueError, match=r"in the backward pass.*Add `reg\(\)` to the loss"):
        Regularizer(model, TraceNorm()).attach(optimizer)


def test_gradient_release_is_refused_and_the_remedy_works():
    optimi, model = pytest.importorskip("optimi"), network(torch.float32)
    optimizer = optimi.SGD(model.parameters(), lr=0.1, gradient_release=True)
    optimi.prepare_for_gradient_release(model, optimizer)
    reg = Regularizer(model, TraceNorm(), alpha=warm_up)
    with pytest.raises(ValueError, match=r"once for each weight.*Add `reg\(\)` to the loss"):
        reg.attach(optimizer)
    for _ in range(4):
        (task(model) + reg()).backward()
    assert reg.steps == 4
    assert_same(model, expected_sgd(), 1e-6)


def denoise(make, penalty=None, steps=400, each=lambda layer: None):
    """Minimise ½‖W − A‖² + the trace norm under noise. The answer is diag(2, 1, 0, 0)."""
    torch.manual_seed(0)
    layer, A = nn.Linear(4, 4, bias=False), torch.tensor([3, 2, 0.5, 0.2]).diag()
    optimizer, reg = make(layer.parameters()), Regularizer(layer, penalty or TraceNorm(), alpha=1.0)
    reg.attach(optimizer, "prox")
    getattr(optimizer, "train", int)()
    for step in range(steps):
        layer.weight.grad = layer.weight.detach() - A - 0.1 * torch.randn(4, 4)
        optimizer.step()
        if step >= steps // 2:
            each(layer)
    getattr(optimizer, "eval", int)()
    return layer, reg


def assert_finish_restores(layer, reg, values=(2.0, 1.0)):
    assert reg.report()[0]["rank"] > 2
    reg.finish()
    assert reg.report()[0]["rank"] == 2
    expected = torch.tensor([*values, 0, 0]).diag()
    torch.testing.assert_close(layer.weight, expected, atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "wrapper", "zoo"])
def test_finish_restores_a_schedule_free_average(zoo, name):
    package = pytest.importorskip("schedulefree")
    make = {
        "AdamW": lambda p: package.AdamWScheduleFree(p, lr=0.05),
        "SGD": lambda p: package.SGDScheduleFree(p, lr=0.5),
        "wrapper": lambda p: package.ScheduleFreeWrapper(sgd(p, lr=0.5)),
        "zoo": lambda p: zoo.ScheduleFreeAdamW(p, lr=0.05),
    }[name]
    with pytest.warns(UserWarning, match=r"Call reg\.finish\(\) after the last optimizer\.eval"):
        run = denoise(make, steps=800)
    assert_finish_restores(*run)


def test_finish_restores_the_slow_weights_of_a_look_ahead(zoo):
    assert_finish_restores(*denoise(lambda p: zoo.Lookahead(sgd(p), k=5)))


@pytest.mark.parametrize("kind", ["SWA", "EMA"])
@pytest.mark.parametrize(
    ("penalty", "values"), [(TraceNorm(), (2.0, 1.0)), (constraints.Rank(2), (3.0, 2.0))], ids=str
)
def test_finish_restores_an_average_that_is_copied_into_the_model(kind, penalty, values):
    package, held = pytest.importorskip("torch_ema"), []

    def update(layer):
        if kind == "SWA":
            held[:] = held or [torch.optim.swa_utils.AveragedModel(layer)]
            held[0].update_parameters(layer)
        else:
            held[:] = held or [package.ExponentialMovingAverage(layer.parameters(), 0.98)]
            held[0].update()

    layer, reg = denoise(lambda p: torch.optim.Adam(p, lr=0.03), penalty, each=update)
    if kind == "SWA":
        layer.load_state_dict(held[0].module.state_dict())
    else:
        held[0].copy_to()
    assert_finish_restores(layer, reg, values)

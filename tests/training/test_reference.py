"""reference=, against a twin whose parameter is the update itself."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from tests.training.common import MODES, adam, assert_same, momentum, network, task, train
from torchortho import Orthogonality, Regularizer, TraceNorm, constraints


class Shift(nn.Module):
    def __init__(self, origin):
        super().__init__()
        self.origin = origin.detach().clone()

    def forward(self, update):
        return self.origin + update

    def right_inverse(self, weight):
        return weight - self.origin


def twin(reference):
    """Return a network that trains W − W₀, and a module that holds just those updates."""
    model, updates = network(), nn.ModuleList()
    for layer, other in zip(model[::2], reference[::2], strict=True):
        parametrize.register_parametrization(layer, "weight", Shift(other.weight))
        updates.append(nn.Linear(1, 1, bias=False))
        updates[-1].weight = layer.parametrizations.weight.original
    return model, updates


@pytest.mark.parametrize(
    ("mode", "penalty", "every"),
    [
        *((mode, TraceNorm(), 1) for mode in [*MODES, "loss"]),
        ("prox", Orthogonality(gamma=0), 2),
        ("prox", constraints.Rank(2), 2),
    ],
)
@pytest.mark.parametrize("make", [momentum, lambda p: torch.optim.SGD(p, lr=0.05)])
def test_every_mode_trains_as_if_the_update_were_the_parameter(mode, penalty, every, make, device):
    model, reference = network().to(device), network(seed=1)
    other, updates = twin(reference)
    regs = (
        Regularizer(model, penalty, alpha=0.05, reference=reference),
        Regularizer(updates, penalty, alpha=0.05),
    )
    for each, reg in zip((model, other), regs, strict=True):
        optimizer = make(each.parameters())
        if mode != "loss":
            reg.attach(optimizer, mode, every=every)
        train(each, optimizer, 5, reg if mode == "loss" else lambda: 0.0)
        reg.finish()
    for layer, expected in zip(model[::2], other[::2], strict=True):
        torch.testing.assert_close(layer.weight.cpu(), expected.weight, atol=1e-8, rtol=0)
    found, expected = ([*reg.report().scalars().values()] for reg in regs)
    assert found[::6] == pytest.approx(expected[::6], abs=1e-7)
    if not isinstance(penalty, constraints.Rank):
        assert regs[0].calibrate(task(model)) == pytest.approx(regs[1].calibrate(task(other)))
    assert_same(reference, network(seed=1), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_update_keeps_its_rank_though_the_weight_is_rounded(dtype):
    layer = nn.Linear(48, 32, bias=False).to(dtype)
    reg, size = Regularizer(layer, constraints.Rank(3), reference="initial"), torch.finfo(dtype).eps
    assert reg.report()[0]["rank"] == 0 and reg.report()[0]["sparsity"] == 1
    layer.weight.data += (3 * size * torch.randn(32, 48)).to(dtype)
    with torch.no_grad():
        assert reg.report()[0]["rank"] > 25 and reg() == torch.inf
        reg.finish()
        assert reg.report()[0]["rank"] == 3 and reg() == 0
    finished = layer.weight.detach().clone()
    reg.finish()
    assert torch.equal(layer.weight, finished)
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    from torchortho import plot

    assert "rank 3 of 32" in plot.spectrum(reg, ax=Figure().subplots()).lines[0].get_label()


@pytest.mark.parametrize("penalty", [TraceNorm(), constraints.Rank(1)])
def test_fine_tuning_from_the_reference_finds_a_planted_update(penalty):
    layer, x = nn.Linear(24, 16, bias=False), torch.randn(200, 24)
    start, update = layer.weight.detach().clone(), torch.randn(16, 1) @ torch.randn(1, 24) / 50
    y = x @ (start + update).T + 0.01 * torch.randn(200, 16)
    optimizer = torch.optim.Adam(layer.parameters(), lr=2e-3)
    reg = Regularizer(layer, penalty, alpha=2e-3, reference="initial")
    reg.attach(optimizer, "prox")
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(x), y).backward()
        optimizer.step()
    assert reg.report()[0]["rank"] == 1
    assert (layer.weight - start - update).norm() < 0.1 * update.norm()


@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_gets_the_first_reference_back(mode):
    def start(model):
        optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), **options)
        reg.attach(optimizer, mode, every=2)
        return model, optimizer, reg

    options, file = {"alpha": 0.01, "reference": "initial"}, io.BytesIO()
    parts = start(network())
    train(*parts[:2], 3)
    torch.save([part.state_dict() for part in parts], file)
    resumed = start(copy.deepcopy(parts[0]))
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    assert_same(train(*resumed[:2], 3), train(*parts[:2], 3), 1e-12)
    plain = Regularizer(network(), TraceNorm())
    with pytest.raises(ValueError, match="reference='initial'"):
        plain.load_state_dict(saved[2])
    with pytest.raises(ValueError, match="lacks the reference weights"):
        resumed[2].load_state_dict(plain.state_dict())


def test_the_reference_is_a_copy_that_follows_the_model():
    model, other = network(), network(seed=1)
    pairs = list(zip(model[::2], other[::2], strict=True))
    expected = sum(torch.linalg.norm(a.weight - b.weight, "nuc") for a, b in pairs).item()
    wrapped = {f"module._orig_mod.{name}": value for name, value in other.state_dict().items()}
    regs = [
        Regularizer(model, TraceNorm(), reference=given)
        for given in (other, other.state_dict(), wrapped, nn.DataParallel(other, []))
    ]
    nn.init.zeros_(other[0].weight)
    model.float()
    for reg in regs:
        assert reg().dtype == torch.float32 and reg().item() == pytest.approx(expected)
    compiled = torch.compile(regs[0], backend="aot_eager", fullgraph=True)
    assert compiled().item() == pytest.approx(expected)


def test_a_parametrized_weight_is_measured_as_its_layer_sees_it():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    start, reg = layer.weight.detach(), Regularizer(layer, TraceNorm(), reference="initial")
    layer.parametrizations.weight.original0.data *= 3
    torch.testing.assert_close(reg(), 2 * torch.linalg.norm(start, "nuc"))


@pytest.mark.parametrize(
    ("reference", "error", "message"),
    [
        ("start", ValueError, "'initial'"),
        (torch.ones(7, 7), TypeError, "a model or a state dict"),
        ({}, ValueError, r"has no 0\.weight"),
        (nn.Sequential(nn.Tanh()), ValueError, r"has no 0\.weight"),
        (nn.Sequential(nn.Linear(7, 2)), ValueError, r"shape \(2, 7\)"),
        ({"0.weight": torch.ones(7, 7, dtype=torch.int8)}, TypeError, "int8"),
        (network().to("meta"), ValueError, "meta device"),
    ],
)
def test_a_bad_reference_is_refused(reference, error, message):
    with pytest.raises(error, match=message):
        Regularizer(network(), TraceNorm(), reference=reference)


@pytest.mark.parametrize("mode", MODES)
def test_weights_loaded_over_the_initial_ones_are_refused_before_they_move(mode):
    model, pretrained = network(), network(seed=1)
    optimizer = adam(model.parameters())
    Regularizer(model, TraceNorm(), reference="initial", alpha=1.0).attach(optimizer, mode)
    model.load_state_dict(pretrained.state_dict())
    with pytest.raises(ValueError, match=r"0\.weight is no longer anything like"):
        train(model, optimizer, 1)
    assert_same(model, pretrained, atol=0)


def test_fine_tuning_before_the_attachment_is_not_taken_for_other_weights():
    model = network()
    optimizer, reg = (
        adam(model.parameters()),
        Regularizer(model, TraceNorm(), reference="initial", alpha=1.0),
    )
    train(model, optimizer, 10)
    reg.attach(optimizer, "prox")
    train(model, optimizer, 1)
    assert reg.steps == 1

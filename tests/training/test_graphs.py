"""An attached step as a CUDA graph: on a GPU, and on a stand-in that replays its operations."""

import contextlib
import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.training.common import adam, assert_same, momentum, network, train
from tests.training.test_devices import LoraLayer
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm, constraints
from torchortho.training import LoRARegularizer, _graphs, _plan
from torchortho.training._terms import differentiate

WAITS = ("_local_scalar_dense", "_linalg_eigh", "_linalg_svd", "nonzero")


class Recording(TorchDispatchMode):
    """As a CUDA graph does, this repeats operations on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        names = [argument.name for argument in operation._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for argument in operation._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.undo += [(x, x.clone()) for x in tree_leaves(given[argument.name])]
        result = operation(*args, **kwargs)
        if not operation.is_view and "_unsafe_view" not in str(operation):
            self.calls.append((operation, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            fresh = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                old.data.copy_(new)


@contextlib.contextmanager
def capturing(graph, **_):
    with graph:
        yield
    for tensor, old in reversed(graph.undo):  # A capture executes nothing.
        tensor.data.copy_(old)


def rehearse(function, states):
    with Recording() as seen:
        results = function(states)
    return results, any(call[0].__name__.partition(".")[0] in WAITS for call in seen.calls)


@pytest.fixture
def replays(device, monkeypatch):
    """Make graphs available on ``device``, and return the list that counts their replays."""
    if device.type == "cpu":
        monkeypatch.setattr(_plan, "has_graphs", lambda _: True)
        monkeypatch.setattr(_graphs, "_rehearse", rehearse)
        monkeypatch.setattr("torchortho._prox_step.step.certainly_on_cpu", lambda _: False)
        monkeypatch.setattr("torchortho.penalties._builtin.certainly_on_cpu", lambda _: False)
        monkeypatch.setattr("torchortho.penalties._prox.sorted_threshold.is_plain", lambda _: False)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
        monkeypatch.setattr(torch.cuda, "graph", capturing)
        monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
        monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: counted.append(replay(g)))
    return counted


@contextlib.contextmanager
def eagerly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_plan, "has_graphs", lambda _: False)
        yield


def run(penalty, mode, device, every=1, midway=lambda model, reg: None, make=momentum):
    model = network(torch.float32).to(device)
    optimizer = make(model.parameters())
    # Eager steps take as many Newton rounds as each needs; here that number falls.
    strength = 100.0 if mode == "prox" and isinstance(penalty, Orthogonality) else 0.2
    reg = Regularizer(model, copy.deepcopy(penalty), alpha=lambda step: strength * (1 + step / 50))
    reg.attach(optimizer, mode, every=every)
    for leg in range(2):
        train(model, optimizer, 9 * every)
        optimizer.param_groups[0]["lr"] *= 0.8
        if not leg:
            midway(model, reg)
    reg.finish()
    return model


@pytest.mark.parametrize(
    ("penalty", "mode", "every"),
    [
        (Orthogonality(gamma=0), "grad", 1),
        (Orthogonality(power=2, target=1), "decoupled", 2),
        (Orthogonality(gamma=0), "prox", 1),
        (Orthogonality(gamma=0), "prox", 3),
        (constraints.Orthonormal(), "prox", 1),
        (DisjointSupport(), "prox", 1),
    ],
    ids=str,
)
def test_replays_follow_the_schedules_and_give_the_eager_weights(
    penalty, mode, every, device, replays
):
    found = run(penalty, mode, device, every)
    assert len(replays) >= 7
    with eagerly():
        assert_same(found, run(penalty, mode, device, every), 2e-5)


def move_storage(model, reg):
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


@pytest.mark.parametrize("mode", ["grad", "prox"])
@pytest.mark.parametrize(
    "midway",
    [
        move_storage,
        lambda model, reg: reg.load_state_dict(reg.state_dict()),
        lambda model, reg: reg.finish(),
        lambda model, reg: reg.penalty.set_params(gamma=1e-3),
        lambda model, reg: model[0].requires_grad_(False),
    ],
    ids=["storage", "state", "finish", "setting", "frozen"],
)
def test_a_change_is_captured_anew(mode, midway, device, replays):
    found = run(Orthogonality(gamma=0), mode, device, midway=midway)
    assert len(replays) >= 2
    with eagerly():
        assert_same(found, run(Orthogonality(gamma=0), mode, device, midway=midway), 2e-5)


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_a_step_that_waits_for_the_device_stays_eager_in_silence(mode, device, replays):
    found = run(TraceNorm(), mode, device, make=adam)
    assert replays == []
    with eagerly():
        assert_same(found, run(TraceNorm(), mode, device, make=adam), 1e-6)


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_a_wrong_replay_is_dropped_with_one_warning(mode, device, replays, monkeypatch):
    monkeypatch.setattr(_graphs, "_agree", lambda *_: False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run(Orthogonality(gamma=0), mode, device)
    assert ["CUDA graph" in str(warning.message) for warning in caught] == [True]
    with eagerly():
        assert_same(found, run(Orthogonality(gamma=0), mode, device), 2e-5)


def test_a_failed_capture_leaves_the_stream_and_the_generator_usable(gpu, monkeypatch):
    def spoil(*arguments):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return differentiate(*arguments)

    monkeypatch.setattr("torchortho.training._step.modes.differentiate", spoil)
    with pytest.warns(UserWarning, match="CUDA graph"):
        found = run(Orthogonality(gamma=0), "grad", gpu)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(3, device=gpu).isfinite().all()
    with eagerly():
        assert_same(found, run(Orthogonality(gamma=0), "grad", gpu), 2e-5)


def test_a_rewritten_earlier_adapter_is_read_again(device, replays):
    def adapt():
        torch.manual_seed(0)
        model = nn.ModuleList([LoraLayer(), LoraLayer()]).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        LoRARegularizer(model, Orthogonality(power=2)).attach(optimizer)
        for step in range(10):
            optimizer.zero_grad()
            optimizer.step()
            if step == 4:
                with torch.no_grad():
                    model[1].lora_A.old.weight.mul_(3)
        return model

    found = adapt()
    assert len(replays) == 6
    with eagerly():
        assert_same(found, adapt(), 1e-6)


@pytest.mark.parametrize("penalty", [Orthogonality(gamma=0), constraints.Orthonormal()], ids=repr)
@pytest.mark.parametrize("tf32", [False, True])
def test_large_weights_stay_orthogonal_on_tensor_cores(penalty, tf32, gpu, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    model = nn.Sequential(nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 1024)).to(gpu)
    optimizer, reg = (
        torch.optim.Adam(model.parameters()),
        Regularizer(model, penalty, layout="wide"),
    )
    reg.attach(optimizer, "prox")
    for _ in range(40):
        optimizer.zero_grad()
        x = torch.randn(128, 1024, device=gpu)
        (model(x) - x).square().mean().backward()
        optimizer.step()
    assert max(row["max_cosine"] for row in reg.report()) < 1e-5
    reg.finish()
    assert max(row["max_cosine"] for row in reg.report()) < 5e-7
    assert torch.backends.cuda.matmul.fp32_precision == ("tf32" if tf32 else "ieee")


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_cpu_offload(mode, gpu, tmp_path):
    import torch.distributed as dist
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        models = (
            fully_shard(network(torch.float32), offload_policy=CPUOffloadPolicy()),
            network(torch.float32).to(gpu),
        )
        x = torch.randn(4, 7, device=gpu)
        for model in models:
            optimizer, reg = (
                momentum(model.parameters()),
                Regularizer(model, TraceNorm(), alpha=0.1),
            )
            reg.attach(optimizer, mode)
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()
        for offloaded, plain in zip(*(model.parameters() for model in models), strict=True):
            assert offloaded.is_cpu
            torch.testing.assert_close(offloaded.to_local(), plain.cpu(), atol=1e-5, rtol=0)
    finally:
        dist.destroy_process_group()

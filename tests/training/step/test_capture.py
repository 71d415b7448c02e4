"""A user's own CUDA graph of ``optimizer.step()``, and other matters of a real device."""

import pytest
import torch
from torch import nn

from tests.training.common import assert_same, network, task, train, warm_up
from tests.training.step.test_devices import LoraLayer
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm, constraints, optim
from torchortho.training import LoRARegularizer


def warmed_up(gpu, penalty, mode, dtype=torch.float32, alpha=0.1, steps=3, **options):
    """Return a model whose gradients stay as they are, and its optimizer."""
    model = network(dtype).to(gpu)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    Regularizer(model, penalty, alpha=alpha).attach(optimizer, mode, **options)
    task(model).backward()
    for _ in range(steps):
        step(optimizer)
    return model, optimizer


def step(optimizer):
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()


def capture(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(optimizer)
    return graph


@pytest.mark.filterwarnings("ignore:.*half precision")
@pytest.mark.parametrize("mode", ["grad", "decoupled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("penalty", [Orthogonality(), DisjointSupport()], ids=repr)
def test_replays_equal_eager_steps(penalty, dtype, mode, gpu):
    (model, optimizer), (eager, other) = (warmed_up(gpu, penalty, mode, dtype) for _ in "ab")
    graph, before = capture(optimizer), model[0].weight.detach().clone()
    for _ in range(30):
        graph.replay()
        step(other)
    assert_same(model, eager, 1e-6)
    assert (dtype, mode) == (torch.bfloat16, "grad") or not torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("penalty", "mode", "options", "reason"),
    [
        (Orthogonality(), "grad", {"every": 5}, "every=5"),
        (Orthogonality(), "decoupled", {"alpha": warm_up}, "schedule"),
        (Orthogonality(), "grad", {"ramp": 10}, "ramp"),
        (Orthogonality(), "grad", {"steps": 0}, "ordinary step first"),
        (Orthogonality(), "prox", {}, "mode='prox'"),
        (TraceNorm(), "grad", {}, "waits for the result of linalg"),
    ],
)
def test_any_other_capture_is_refused_with_its_reason(penalty, mode, options, reason, gpu):
    model, optimizer = warmed_up(gpu, penalty, mode, **options)
    with pytest.raises(RuntimeError, match=f"CUDA graph.*{reason}"):
        capture(optimizer)
    assert task(train(model, optimizer, 2)).isfinite()


def test_a_proximal_optimizer_refuses_a_capture(gpu):
    W = torch.randn(3, 4, device=gpu)
    W.grad = torch.zeros_like(W)
    with pytest.raises(RuntimeError, match=r"CUDA graph.*ProxAdam"):
        capture(optim.ProxAdam([W], penalty=TraceNorm(), alpha=0.1))


def test_a_tied_adapter_gets_the_gradients_of_both_its_layers(gpu):
    model = nn.ModuleList([LoraLayer(), LoraLayer()]).to(gpu)
    shared = model[1].lora_A.new.weight = model[0].lora_A.new.weight
    reg = LoRARegularizer(model, TraceNorm(), alpha=0.1)
    expected = torch.autograd.grad(reg(), shared)[0]
    optimizer = torch.optim.SGD(model.parameters())
    reg.attach(optimizer)
    optimizer.step()
    torch.testing.assert_close(shared.grad, expected)


def test_rows_stay_orthonormal_through_a_spike_in_the_loss(gpu):
    model = network(torch.float32).to(gpu)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    reg = Regularizer(model, constraints.Orthonormal())
    reg.attach(optimizer, "prox")
    for factor in [1] * 12 + [30, 1, 1]:
        optimizer.zero_grad()
        (factor * task(model)).backward()
        optimizer.step()
        assert max(row["max_cosine"] for row in reg.report()) < 1e-4


@pytest.mark.parametrize("penalty", [Orthogonality(gamma=0), constraints.Orthonormal()], ids=repr)
def test_large_weights_stay_orthogonal_on_tensor_cores(penalty, gpu, tf32):
    model = nn.Sequential(nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 1024)).to(gpu)
    optimizer = torch.optim.Adam(model.parameters())
    reg = Regularizer(model, penalty, alpha=1.0, layout="wide")
    reg.attach(optimizer, "prox")
    for x in torch.randn(12, 32, 1024, device=gpu):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
    assert max(row["max_cosine"] for row in reg.report()) < 1e-5
    reg.finish()
    assert max(row["max_cosine"] for row in reg.report()) < 5e-7
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.hardware("NCCL")
@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_cpu_offload(mode, gpu, tmp_path, monkeypatch):
    import torch.distributed as dist
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        models = (
            fully_shard(network(torch.float32), offload_policy=CPUOffloadPolicy()),
            network(torch.float32).to(gpu),
        )
        x = torch.randn(4, 7, device=gpu)
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
            Regularizer(model, TraceNorm(), alpha=0.1).attach(optimizer, mode)
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()
        for offloaded, plain in zip(*(model.parameters() for model in models), strict=True):
            assert offloaded.is_cpu
            torch.testing.assert_close(offloaded.to_local(), plain.cpu(), atol=1e-5, rtol=0)
    finally:
        dist.destroy_process_group()

"""The stand-in's own rules. A rule that did not hold would let every other test pass wrongly."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tests.stand_in import Recorder, active

CUDA = torch.device("cuda", 0)


def test_a_device_follows_a_tensor(stand_in):
    x = torch.randn(3, 3, device="cuda")
    with torch.device("cuda"):
        made = [torch.ones(2), torch.tensor([1.0]), nn.Linear(2, 2).weight]
    made += [x.T, x @ x, x.new_zeros(2), x.new_tensor([1]), torch.eye(3).to(x), x.to_sparse()]
    made += [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.vmap(torch.diag)(x)]
    made.append(nn.Linear(2, 2).to(x).weight)
    assert {y.device for y in made} == {CUDA}
    assert type(x) is torch.Tensor and x.is_cuda and not x.is_cpu and x.to("mps").is_mps
    assert x.cpu().is_cpu and torch.zeros_like(x, device="cpu").is_cpu and x.is_cuda
    with torch.cuda.device(1):
        assert torch.ones(1).cuda().device == torch.device("cuda:1")
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cpu


def test_gradients_come_back_across_devices(stand_in):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = x.cuda()
    y.register_hook(lambda gradient: seen.append(gradient.device))
    seen = []
    y.to("cuda:1")[1].square().backward()
    assert seen == [CUDA] and x.grad.is_cpu and x.grad.tolist() == [0, 4]


def test_a_function_sees_its_device_under_a_transform(stand_in):
    class Probe(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * x.is_cuda)
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, gradient: gradient * gradient.is_cuda)

    results = torch.vmap(torch.func.grad_and_value(Probe.apply))(torch.ones(2, device="cuda"))
    assert [x.tolist() for x in results] == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x * x.to("cuda:1"),
        lambda x: x + x.sum().to("cuda:1"),
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.ones(())]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch._foreach_add_([x], [torch.ones(3)]),
        lambda x: setattr(x, "grad", torch.ones(3)),
        lambda x: torch.randn(3, device="cuda", generator=torch.Generator()),
    ],
)
def test_devices_do_not_mix(mix, stand_in):
    with pytest.raises(RuntimeError, match=r"device|gradient on"):
        mix(torch.ones(3, device="cuda"))


def test_numpy_cannot_read_a_device(stand_in):
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("waits", "work"),
    [
        (1, lambda x: x.sum().item()),
        (1, lambda x: bool(x.any())),
        (1, lambda x: x.tolist()),
        (1, lambda x: x.cpu()),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x[[0, 2]]),
        (1, lambda x: x.copy_(torch.ones(3, 3))),
        (1, lambda x: x.masked_fill(x > 0, x.sum())),
        (1, lambda x: torch.tensor([1.0], device="cuda")),
        (1, torch.linalg.eigh),
        (1, torch.linalg.svdvals),
        (1, torch.linalg.cholesky),
        (0, torch.linalg.cholesky_ex),
        (0, lambda x: x.__setitem__(x > 0, 2.0)),
        (0, lambda x: x.where(x > 0, 1.0) * torch.tensor(2.0)),
        (0, lambda x: x[x.argmax(1)].to("cuda:1")),
        (0, lambda x: torch.ones(3).to("cuda", non_blocking=True)),
        (0, lambda x: torch.ones(3).sum().item()),
    ],
)
def test_waits_are_counted(waits, work, stand_in):
    work(torch.eye(3, device="cuda"))
    assert len(stand_in.waits) == waits, stand_in.waits


def test_launches_are_counted(stand_in):
    x = torch.ones(3, 5, device="cuda")
    stand_in.clear()
    with Recorder() as seen:
        (x.T @ x).relu_(), torch.ones(2, dtype=torch.float64)
    assert stand_in.launches == {"mm": 1, "relu_": 1}
    assert seen.names == ["mm", "relu_", "ones"] and seen.largest == 25
    assert seen.dtypes == {torch.float32, torch.float64}


def test_a_capture_executes_nothing_and_a_replay_no_python(stand_in):
    x, number, graph = torch.ones(3, device="cuda"), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        total = x.mul_(number).sum()
        x[1:].add_(1)
    assert x.tolist() == [1, 1, 1] and total.isnan()
    number.fill_(100)
    graph.replay()
    graph.replay()
    assert x.tolist() == [4, 7, 7] and total == 16


def test_a_whole_training_step_replays(stand_in):
    x, models = torch.randn(5, 3).cuda(), [nn.Linear(3, 2).cuda()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.Adam(model.parameters(), capturable=True) for model in models]

    def step(i):
        optimizers[i].zero_grad()
        models[i](x).square().sum().backward()
        optimizers[i].step()

    for i in (0, 0, 0, 1):
        step(i)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(1)
    graph.replay()
    graph.replay()
    assert torch.equal(models[0].weight, models[1].weight)


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: torch.ones(2).to(x)])
def test_the_host_is_out_of_reach_in_a_capture_even_if_the_error_is_caught(read, stand_in):
    x = torch.ones(1, device="cuda")
    with (
        pytest.raises(RuntimeError, match="previous error"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="not permitted"),
    ):
        read(x)
    assert not torch.cuda.is_current_stream_capturing()


def test_a_graph_keeps_no_outside_memory_alive(stand_in):
    x, y = torch.ones(3, device="cuda"), torch.ones(3, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(y)
    del y
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@pytest.mark.parametrize(("capability", "rounds"), [((8, 0), True), ((7, 5), False)])
def test_tf32_rounds_float32_factors_on_the_cards_that_have_it(capability, rounds, stand_in, tf32):
    stand_in.capability = capability
    x = torch.tensor([[1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12]])
    rounded = torch.tensor([[1 + 2**-10, 1, -1 - 2**-10]])
    assert torch.equal((x.cuda() @ torch.eye(3).cuda()).cpu(), rounded if rounds else x)
    assert torch.equal((x.cuda().double() @ torch.eye(3).cuda().double()).cpu(), x.double())
    assert torch.equal(x @ torch.eye(3), x)


def test_half_factors_give_a_float32_product_where_the_card_can(stand_in):
    x = torch.full((1, 1, 1), 1 + 2**-7, dtype=torch.bfloat16, device="cuda")
    assert torch.bmm(x, x, out_dtype=torch.float32).item() == (1 + 2**-7) ** 2
    stand_in.capability = (7, 5)
    with pytest.raises(RuntimeError, match="capability"):
        torch.bmm(x, x, out_dtype=torch.float32)


def test_new_memory_is_dirty(stand_in):
    x = torch.empty(4, device="cuda")
    assert x.isnan().all() and torch.empty_like(x, dtype=torch.bfloat16).isnan().all()
    assert x.new_empty(4, dtype=torch.long).all()


def test_one_launch_writes_no_tensor_twice(stand_in):
    x, y = torch.ones(2, 3, device="cuda")
    torch._foreach_add_([x, y], [y.clone()] * 2)
    with pytest.raises(RuntimeError, match="race"):
        torch._foreach_add_([x, x.view(3)], [y, y])


def test_eigh_refuses_a_very_large_batch(stand_in):
    with pytest.raises(torch.linalg.LinAlgError, match="cusolver"):
        torch.linalg.eigh(torch.ones(200, 200, 1, 1, device="cuda"))


def test_what_mps_lacks(stand_in):
    x = torch.eye(2, device="mps")
    for widen in x.double, lambda: x.sum(dtype=torch.float64), lambda: x.cpu().double().to("mps"):
        with pytest.raises(TypeError, match="float64"):
            widen()
    for missing in torch.frexp, torch.linalg.eigh:
        with pytest.raises(NotImplementedError, match="MPS"):
            missing(x)


def test_no_patch_outlasts_it():
    def state():
        owners = torch, torch._C, torch.cuda, torch.autograd, torch.serialization, torch.Tensor
        owners += torch.autocast, torch.amp.GradScaler, torch.backends.cudnn.m
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return [{name: id(value) for name, value in vars(x).items()} for x in owners], modes

    with active():  # The first use imports modules.
        torch.ones(1, device="cuda")
    before = state()
    with pytest.raises(ZeroDivisionError), active():
        x = torch.ones(1, device="cuda")
        raise ZeroDivisionError
    assert state() == before and x.is_cpu

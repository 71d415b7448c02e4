"""Each optimizer on an accelerator, against the same run on the CPU."""

import pytest
import torch
from torch import nn

import torchortho
from tests.optim.test_contract import build, every, saved_and_loaded, train
from torchortho import DisjointSupport, Orthogonality, couplings

CPU = torch.device("cpu")


def weights(*devices, dtype=torch.float64):
    values = torch.randn(len(devices), 3, 5, generator=torch.Generator().manual_seed(0))
    return [nn.Parameter(v.to(d, dtype, copy=True)) for v, d in zip(values, devices, strict=True)]


def assert_same(found, expected, atol=1e-6):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0, check_device=False)


@every
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_run_moves_to_the_device_and_back(name, dtype, gpu):
    expected = weights(CPU, dtype=dtype)
    train(build(name, expected), range(6))

    params, state = weights(CPU, dtype=dtype), None
    for leg, place in enumerate([CPU, gpu, CPU]):
        params = [nn.Parameter(param.detach().to(place)) for param in params]
        optimizer = build(name, params)
        if state is not None:
            optimizer.load_state_dict(state)
        train(optimizer, range(2 * leg, 2 * leg + 2))
        state = optimizer.state_dict() if leg else saved_and_loaded(optimizer.state_dict())
    assert_same(params, expected, 1e-6 if dtype == torch.float64 else 0.04)


@every
def test_one_group_spans_two_devices(name, gpu):
    found, expected = weights(gpu, CPU), weights(CPU, CPU)
    runs = [build(name, params) for params in (found, expected)]
    for optimizer in runs:
        train(optimizer, range(3))
    assert_same(found, expected)
    if name == "FrankWolfe":
        assert float(runs[0].gap()) == pytest.approx(float(runs[1].gap()))


@pytest.mark.parametrize(
    "penalty",
    [
        Orthogonality(torch.ones(3, 3) + torch.eye(3)),
        Orthogonality(couplings.groups([0, 0, 1])),
        DisjointSupport(gamma=0.1),
        DisjointSupport(torch.ones(3, 3) + torch.diag(torch.tensor([1.0, 2, 3]))),
        torchortho.KSupportNorm(2, p=3),
        torchortho.BoxNorm(0.1, 1, 2),
        torchortho.SpectralKSupportNorm(2, squared=True),
        torchortho.ClusterNorm(0.1, 1, 1),
    ],
    ids=lambda penalty: type(penalty).__name__,
)
def test_each_prox_follows_the_weights(penalty, gpu):
    found, expected = weights(gpu), weights(CPU)
    for params in (found, expected):
        train(build("ProxAdam", params, penalty=penalty), range(2))
    assert_same(found, expected, 1e-5)


@every
def test_autocast_and_a_grad_scaler_with_a_skipped_step(name, device):
    def run(mixed):
        (W,) = weights(device, dtype=torch.float32)
        target, optimizer = W.detach().flip(0).cos(), build(name, [W])
        scaler = torch.amp.GradScaler(device.type, enabled=mixed)
        for spoiled in [False, True, False] if mixed else [False, False]:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, mixed):
                scaler.scale((W - target).square().sum()).backward()
                if spoiled:
                    W.grad[0, 0] = torch.inf
                scaler.step(optimizer)
            scaler.update()
        return W

    assert_same(run(True), run(False))


@pytest.mark.parametrize("name", ["Subgradient", "Projected", "RDA", "FrankWolfe"])
def test_a_step_reads_nothing_on_the_host(name):
    """A meta tensor has no values, so reading one raises."""
    (W,) = weights("meta")
    optimizer = build(name, [W], **({"penalty": Orthogonality()} if name == "Subgradient" else {}))
    train(optimizer, range(2))
    assert optimizer.state[W]["step"] == 2

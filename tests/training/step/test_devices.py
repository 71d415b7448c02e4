"""The regularizer on an accelerator, against the same run on the CPU."""

import copy
import io
import types

import pytest
import torch
from torch import nn

from tests.training.common import MODES, adam, assert_same, momentum, network, plain_run, train
from torchortho import DisjointSupport, Orthogonality, Regularizer, TraceNorm
from torchortho.training import LoRARegularizer

CPU = torch.device("cpu")
PENALTIES = [Orthogonality(gamma=0), DisjointSupport(gamma=0.1), TraceNorm()]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("penalty", PENALTIES, ids=repr)
def test_a_checkpoint_moves_to_the_device_and_back(mode, penalty, gpu):
    file = None
    for place in [CPU, gpu, CPU]:
        model = network().to(place)
        optimizer, reg = adam(model.parameters()), Regularizer(model, penalty, alpha=0.02)
        reg.attach(optimizer, mode)
        parts = [model, optimizer, reg]
        if file is not None:
            for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                part.load_state_dict(state)
        train(model, optimizer, 1)
        file = io.BytesIO()
        torch.save([part.state_dict() for part in parts], file)
    assert_same(model, plain_run(mode, 3, penalty=penalty), 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_the_model_moves_while_attached(mode, gpu):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    for place in [CPU, gpu, CPU]:
        train(model.to(place), optimizer, 2)
    assert_same(model, plain_run(mode, 6, make=lambda p: torch.optim.SGD(p, lr=0.05)), 1e-8)


@pytest.mark.filterwarnings("ignore:.*half precision")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(mode, dtype, device):
    model = network(dtype).to(device)
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.5)
    reg.attach(optimizer, mode)
    train(model, optimizer, 3)
    assert all(p.dtype == p.grad.dtype == dtype for p in model.parameters())
    assert [row["dead_rows"] for row in reg.report()] == [0, 0, 0]
    assert_same(model.double(), plain_run(mode, 3, alpha=0.5, make=momentum), 0.01)


@pytest.mark.parametrize("mode", MODES)
def test_a_fused_optimizer_whose_rate_is_a_tensor(mode, device):
    model = network(torch.float32).to(device)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01, device=device), fused=True)
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    assert_same(train(model, optimizer, 3), plain_run(mode, 3, dtype=torch.float32), 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_every_kind_of_layer_and_a_model_split_over_devices(mode, gpu):
    expected = nn.ModuleList(
        [
            nn.Linear(6, 4),
            nn.Linear(6, 4),
            nn.Conv2d(4, 4, 2, groups=2).to(memory_format=torch.channels_last),
            nn.ConvTranspose1d(4, 2, 2),
            nn.MultiheadAttention(4, 2),
            nn.Embedding(3, 5),
        ]
    ).double()
    model, results = copy.deepcopy(expected), []
    model[1:].to(gpu)
    for each in (model, expected):
        optimizer, reg = momentum(each.parameters()), Regularizer(each, TraceNorm(), "*")
        loss = sum(p.sin().sum().cpu() for p in each.parameters())
        alpha, value = reg.calibrate(loss), reg().item()
        loss.backward()
        with reg.attach(optimizer, mode):
            optimizer.step()
        results.append({"alpha": alpha, "value": value, **reg.report().scalars()})
    assert results[0] == pytest.approx(results[1])
    assert_same(model, expected, 1e-8)


class LoraLayer(nn.Module):
    """What is read of PEFT's layer, for a machine that has a GPU but not PEFT."""

    __module__ = "peft"

    def __init__(self):
        super().__init__()
        self.scaling, self.lora_embedding_A = {"old": 1.0, "new": 0.5}, {}
        self.peft_config = {"new": types.SimpleNamespace(init_lora_weights=False)}
        self.lora_A = nn.ModuleDict({name: nn.Linear(16, 2, False) for name in self.scaling})
        self.lora_B = nn.ModuleDict({name: nn.Linear(2, 8, False) for name in self.scaling})
        for factor in (self.lora_A, self.lora_B):
            factor.old.requires_grad_(False)


@pytest.mark.filterwarnings("ignore:.*half precision")
@pytest.mark.parametrize("penalty", [Orthogonality(), TraceNorm()], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_adapters(penalty, dtype, device):
    model = nn.ModuleList([LoraLayer(), LoraLayer()]).to(dtype)
    exact, value = copy.deepcopy(model).double(), 0
    for layer in exact:
        A, B, V = layer.lora_A.new.weight, layer.lora_B.new.weight, layer.lora_A.old.weight
        crossed, spectrum = (A @ V.T).abs(), torch.linalg.svdvals(0.5 * B @ A)[:2]
        value = value + (spectrum if isinstance(penalty, TraceNorm) else crossed).sum()
    value.backward()
    torch.optim.SGD(exact.parameters(), lr=0.1).step()

    reg = LoRARegularizer(model.to(device), penalty, alpha=1.0)
    assert reg().item() == pytest.approx(value.item(), rel=1e-5)
    assert [row["rank"] for row in reg.report()] == [2, 2]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with reg.attach(optimizer), torch.autocast(device.type, torch.bfloat16):
        optimizer.step()
    assert_same(model.double(), exact, 4 * torch.finfo(dtype).eps)

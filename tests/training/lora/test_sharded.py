"""Under FSDP2 on two gloo ranks, the adapters end as they do in one process."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchortho
from torchortho.training import LoRARegularizer

peft = pytest.importorskip("peft")


def train(mesh=None):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["0", "1"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), config, "old")
    model.add_adapter("new", config)
    model.set_adapter("new")
    crossed = LoRARegularizer(model, torchortho.Orthogonality(), alpha=0.1)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.05)
    LoRARegularizer(model, torchortho.TraceNorm(), alpha=0.1).attach(optimizer)
    for x in torch.randn(3, 4, 8):
        optimizer.zero_grad()
        loss = model(x if mesh is None else x.chunk(2)[dist.get_rank()]).square().mean()
        (loss + crossed()).backward()
        optimizer.step()
    return [p if mesh is None else p.full_tensor() for p in parameters]


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    expected = train()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    try:
        torch.testing.assert_close(train(dist.init_device_mesh("cpu", (2,))), expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_two_ranks_end_with_the_adapters_of_one_process(tmp_path):
    torch.multiprocessing.spawn(rank_main, ((tmp_path / "store").as_uri(),), nprocs=2)

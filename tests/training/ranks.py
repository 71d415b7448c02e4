"""The program of each of two gloo ranks: it runs every case and saves how each ended."""

import functools
import importlib.util
import io
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.training.common import (
    MODES,
    adam,
    assert_same,
    momentum,
    network,
    plain_run,
    task,
    train,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm


def fsdp(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh, **options)
    return model


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fsdp}


def share(model):
    """Return the loss on this rank's half of the data."""
    return task(model, slice(dist.get_rank(), None, 2))


def run(model, optimizer, steps, extra=lambda: 0.0):
    for _ in range(steps):
        optimizer.zero_grad()
        (share(model) + extra()).backward()
        optimizer.step()
    return model


def equals_one_process(wrapper, mode, early):
    penalty, make = (Orthogonality(gamma=0), adam) if early else (TraceNorm(), momentum)
    model = network()
    reg = Regularizer(model, penalty, alpha=warm_up) if early else None
    model = WRAPPERS[wrapper](model)
    reg = reg or Regularizer(model, penalty, "[024]", alpha=warm_up)
    optimizer = make(model.parameters())
    if mode != "loss":
        reg.attach(optimizer, mode)
    run(model, optimizer, 6, reg if mode == "loss" else lambda: 0.0)
    one = plain_run(mode.replace("loss", "grad"), 6, alpha=warm_up, make=make, penalty=penalty)
    assert_same(model, one, 1e-7)


def ddp_with_reentrant_checkpointing(mode):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[4](
                checkpoint(lambda h: self[3](self[2](h)), self[1](self[0](x)), use_reentrant=True)
            )

    model = DistributedDataParallel(Checkpointed(*network()))
    optimizer = momentum(model.parameters())
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    assert_same(run(model, optimizer, 4), plain_run(mode, 4, make=momentum))


def calibrates_and_reports(wrapper):
    model, one = WRAPPERS[wrapper](network()), network()
    reg, alone = Regularizer(model, TraceNorm()), Regularizer(one, TraceNorm())
    loss = share(model)
    assert reg.calibrate(loss) == pytest.approx(alone.calibrate(task(one)))
    loss.backward()
    task(one).backward()
    assert reg.calibrate() == pytest.approx(alone.alpha)
    optimizers = momentum(model.parameters()), momentum(one.parameters())
    for optimizer in optimizers:
        optimizer.step()
    assert_same(model, one)
    assert reg.report().scalars() == pytest.approx(alone.report().scalars())


def fsdp_with_a_loss_scaler(mode):
    model = fsdp(network(torch.float32))
    optimizer, scaler = adam(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
    Regularizer(model, TraceNorm(), alpha=0.02).attach(optimizer, mode)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(share(model)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(model, plain_run(mode, 3, dtype=torch.float32), 1e-5)


def fsdp_penalises_the_master_weights():
    model = network(torch.float32)
    expected = Regularizer(model, TraceNorm())().detach()
    fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(torch.ones(1, 7))
    assert model[4].weight.dtype == torch.bfloat16
    assert Regularizer(model, TraceNorm())() == expected


def fsdp_with_the_term_before_the_forward_pass():
    model = fsdp(network())
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.02)
    for _ in range(3):
        optimizer.zero_grad()
        (reg() + share(model)).backward()
        optimizer.step()
    assert_same(model, plain_run("grad", 3, make=momentum))


def fsdp_refuses_an_optimizer_made_before_sharding():
    model = network()
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm())
    reg.attach(optimizer)
    with pytest.raises(ValueError, match="after `fully_shard`"):
        run(fsdp(model), optimizer, 1)


def fsdp_resumes_on_any_number_of_ranks(mode, dtype):
    def start(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        reg = Regularizer(model, Orthogonality(), alpha=warm_up)
        reg.attach(optimizer, mode)
        return model, optimizer, reg

    model, optimizer, reg = start(fsdp(network(dtype)))
    train(model, optimizer, 4)
    held = [
        t for entries in reg._state.held.values() for t in entries.values() if t.shape[-1:] == (7,)
    ]
    assert held and all(t.to_local().numel() < t.numel() for t in held)
    weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    file = io.BytesIO()
    torch.save(reg.state_dict(), file)
    train(model, optimizer, 3)
    # In bfloat16, torch's own update of a shard rounds differently from that of the whole.
    for wrap in [fsdp] if dtype == torch.bfloat16 else [fsdp, lambda model: model]:
        resumed = network(dtype, seed=1)
        resumed.load_state_dict(weights)
        resumed, optimizer, reg = start(wrap(resumed))
        reg.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        train(resumed, optimizer, 3)
        if wrap is fsdp:
            resumed = nn.ParameterList(p.full_tensor() for p in resumed.parameters())
        assert_same(model, resumed, 1e-12)


def hugging_face_trainer(mode):
    import transformers

    from tests.training.test_frameworks import expected, hugging_face

    trainer = hugging_face(transformers, FOLDER / "run", mode, batch=2, ddp_backend="gloo")
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert_same(trainer.model.net, expected(mode), 1e-5)


def cases(function, *settings):
    return {
        "-".join([function.__name__, *map(str, setting)]): functools.partial(function, *setting)
        for setting in settings or [()]
    }


EVERY_MODE = [(mode,) for mode in MODES]
CASES = {
    **cases(
        equals_one_process,
        *((w, mode, early) for w in WRAPPERS for mode in [*MODES, "loss"] for early in (0, 1)),
    ),
    **cases(ddp_with_reentrant_checkpointing, *EVERY_MODE),
    **cases(calibrates_and_reports, ("ddp",), ("fsdp",)),
    **cases(fsdp_with_a_loss_scaler, *EVERY_MODE),
    **cases(fsdp_penalises_the_master_weights),
    **cases(fsdp_with_the_term_before_the_forward_pass),
    **cases(fsdp_refuses_an_optimizer_made_before_sharding),
    **cases(
        fsdp_resumes_on_any_number_of_ranks, ("prox", torch.float64), ("decoupled", torch.bfloat16)
    ),
}
if all(map(importlib.util.find_spec, ["transformers", "accelerate"])):
    CASES |= cases(hugging_face_trainer, *EVERY_MODE)

if __name__ == "__main__":
    FOLDER, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    store = dist.FileStore(str(FOLDER / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    for name, case in CASES.items():
        try:
            case()
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        (FOLDER / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()

"""The program of each gloo rank: it runs every case and saves how each ended."""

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
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.training.common import (
    MODES,
    Ridge,
    adam,
    assert_same,
    momentum,
    network,
    plain_run,
    task,
    train,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm, constraints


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


def tracks_a_basis(wrapper, name):
    """Layers that are wide enough for it, of which two form a batch."""

    def finished(wrap):
        torch.manual_seed(0)
        layers = [nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 70)]
        model, x = wrap(nn.Sequential(*layers).double()), torch.randn(32, 64).double()
        optimizer = momentum(model.parameters())
        penalty = {"rank": constraints.Rank(5), "trace": TraceNorm()}[name]
        reg = Regularizer(model, penalty, alpha=0.5)
        group = dist.group.WORLD if isinstance(model, DistributedDataParallel) else None
        reg.attach(optimizer, "prox", every=2, process_group=group)
        for _ in range(8):
            optimizer.zero_grad()
            (model(x)[:, :64] - x).square().mean().backward()
            optimizer.step()
        assert all("warm_start.basis" in own for _, own in reg.state_dict()["state"])
        reg.finish()
        return model

    assert_same(finished(WRAPPERS[wrapper]), finished(lambda model: model), 1e-6)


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
    optimizer, reg = adam(model.parameters()), Regularizer(model, TraceNorm(), alpha=0.1)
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
    states = reg._run.mode.saved().values()
    if mode == "prox":
        states = [batch.state.entries() for batch in reg._run.mode.parts[0][1]]
    held = [t for entries in states for t in entries.values() if t.shape[-1:] == (7,)]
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


def keeps_a_reference(wrapper, mode, early):
    """It is sharded as the weight is, and a new regularizer gets it back from the state."""

    def start(wrap):
        model = network()
        options = {"alpha": 0.05, "layout": {"[02]": "blocks:7"}}
        reg = Regularizer(model, TraceNorm(), reference=network(seed=1), **options)
        model = wrap(model)
        if not early:
            saved, reg = (
                reg.state_dict(),
                Regularizer(model, TraceNorm(), reference="initial", **options),
            )
            reg.load_state_dict(saved)
        optimizer = momentum(model.parameters())
        group = dist.group.WORLD if isinstance(model, DistributedDataParallel) else None
        if mode != "loss":
            reg.attach(optimizer, mode, every=2, process_group=group)
        return reg, (model, optimizer, 5, reg if mode == "loss" else lambda: 0.0)

    (reg, divided), (alone, whole) = start(WRAPPERS[wrapper]), start(lambda model: model)
    model, one = run(*divided), train(*whole)
    reg.finish(), alone.finish()
    assert_same(model, one, 1e-9)
    assert reg.report().scalars() == pytest.approx(alone.report().scalars(), abs=1e-7)
    saved = dict(reg.state_dict()["state"])["0.weight"]["reference"]
    assert torch.equal(saved, network(seed=1)[0].weight)
    if wrapper == "fsdp":
        for weight in (term.weights[0] for term in reg._run.selection.current()):
            assert weight.reference.to_local().shape == weight.tensor().to_local().shape


def arithmetic(optimizer):
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops()


def divides_the_work(wrapper, mode, name):
    """Each rank does about half the arithmetic, and all end with the weights of one process."""
    penalty = DIVIDED[name]

    def start(wrap, group):
        torch.manual_seed(0)
        sizes = [7, 7, 7, 7, 7, 7, 3]
        model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).double()
        model = wrap(model)
        optimizer, reg = momentum(model.parameters()), Regularizer(model, penalty, alpha=0.02)
        reg.attach(optimizer, mode, every=2, ramp=3, process_group=group)
        return model, optimizer, reg

    group = dist.group.WORLD if wrapper == "ddp" else None
    (model, optimizer, reg), (one, alone, whole) = (
        start(WRAPPERS[wrapper], group),
        start(lambda m: m, None),
    )
    run(model, optimizer, 5), train(one, alone, 5)
    assert 0 < arithmetic(optimizer) <= 0.6 * arithmetic(alone)
    run(model, optimizer, 1), train(one, alone, 1)
    reg.finish(), whole.finish()
    assert_same(model, one, 1e-9)
    assert reg.report().scalars() == pytest.approx(whole.report().scalars(), abs=1e-7)
    if wrapper == "ddp":
        mine = nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.all_gather(both := [torch.empty_like(mine) for _ in "ab"], mine)
        assert torch.equal(*both)


def a_users_error_reaches_every_rank():
    class Faulty(Ridge):
        def prox(self, W, step, *, state=None):
            if W.any() and len(W) == 3:
                raise ArithmeticError("only the owner saw this")
            return super().prox(W, step)

    model = DistributedDataParallel(network())
    optimizer = momentum(model.parameters())
    Regularizer(model, Faulty(), alpha=1.0).attach(
        optimizer, "prox", process_group=dist.group.WORLD
    )
    with pytest.raises(ArithmeticError, match="only the owner"):
        run(model, optimizer, 1)


def slices_are_refused():
    model = network(seed=dist.get_rank())
    optimizer = momentum(model.parameters())
    Regularizer(model, TraceNorm(), alpha=1.0).attach(optimizer, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match=r"different values of 0\.weight"):
        run(model, optimizer, 1)
    assert_same(model, network(seed=dist.get_rank()), 0)
    model[2]._hf_tp_plan, model[2]._hf_device_mesh = "colwise", init_device_mesh("cpu", (2,))
    with pytest.raises(ValueError, match=r"2\.weight is one rank's slice"):
        Regularizer(model, TraceNorm())


def on_a_mesh_of_two_axes(kind, mode):
    """Four ranks: replicas of shards, or shards of a tensor-parallel model."""
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner")), wide()
    if kind == "tensor":
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["outer"]
    results = []
    for each in (fully_shard(model, mesh=mesh), wide()):
        optimizer = momentum(each.parameters(), foreach=False)
        reg = Regularizer(each, Orthogonality(gamma=0), alpha=0.02, layout="wide")
        reg.attach(optimizer, mode)
        results.append(train(each, optimizer, 4))
        reg.finish()
    assert_same(*results, 1e-9)


def wide():
    torch.manual_seed(0)
    sizes = [(7, 8), (8, 7), (7, 7), (7, 7), (7, 3)]
    return nn.Sequential(*[m for size in sizes for m in (nn.Linear(*size), nn.Tanh())]).double()


def hugging_face_trainer(mode):
    import transformers

    from tests.training.callbacks.test_frameworks import expected, hugging_face

    trainer = hugging_face(transformers, FOLDER / "run", mode, batch=2, ddp_backend="gloo")
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert_same(trainer.model.net, expected(mode), 1e-5)


def cases(function, *settings):
    return {
        "-".join([function.__name__, *map(str, setting)]): functools.partial(function, *setting)
        for setting in settings or [()]
    }


DIVIDED = {
    "orthogonality": Orthogonality(gamma=0),
    "trace": TraceNorm(),
    "orthonormal": constraints.Orthonormal(),
    "bound": constraints.SpectralBound(0.5),
    "rank": constraints.Rank(2),
    "ball": constraints.Ball(TraceNorm(), 1.0),
}
EVERY_MODE = [(mode,) for mode in MODES]
CASES = {
    **cases(
        equals_one_process,
        *((w, mode, early) for w in WRAPPERS for mode in [*MODES, "loss"] for early in (0, 1)),
    ),
    **cases(
        divides_the_work,
        *((w, mode, "orthogonality") for w in WRAPPERS for mode in ("grad", "decoupled")),
        *((w, "prox", name) for w in WRAPPERS for name in DIVIDED),
    ),
    **cases(
        keeps_a_reference,
        ("ddp", "prox", 0),
        ("fsdp", "prox", 0),
        *(("fsdp", mode, 1) for mode in [*MODES, "loss"]),
    ),
    **cases(tracks_a_basis, ("ddp", "trace"), ("fsdp", "rank"), ("fsdp", "trace")),
    **cases(a_users_error_reaches_every_rank),
    **cases(slices_are_refused),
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
#: The cases for each number of ranks.
BY_SIZE = {
    2: CASES,
    4: cases(on_a_mesh_of_two_axes, *((k, m) for k in ("hybrid", "tensor") for m in MODES[:2])),
}

if __name__ == "__main__":
    FOLDER, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    store = dist.FileStore(str(FOLDER / "store"), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=2)
    )
    for name, case in BY_SIZE[size].items():
        try:
            case()
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        (FOLDER / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()

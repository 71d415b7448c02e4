"""Whole models through ``attach``: against a hand-written loop, and as a share of a step."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torchortho as to
from benchmarks import _handwritten as by_hand
from benchmarks._harness import Idle
from benchmarks.gpu import problems
from benchmarks.gpu.problems import Case, Machine, distance
from benchmarks.gpu.races import best, busiest_kernels

ALPHA = 1e-3
HALF_RANK = to.constraints.Rank(keep=0.5)
#: Each way to regularise GPT-2: the penalty, the mode, alpha and ``every``.
Ways = dict[str, tuple[to.Penalty, str, float, int]]
LOW_RANK: Ways = {
    "Rank": (HALF_RANK, "prox", 1.0, 1),
    "Rank, every=10": (HALF_RANK, "prox", 1.0, 10),
}
OTHERS: Ways = {
    "orthogonality by gradient": (to.Orthogonality(gamma=0), "grad", ALPHA, 1),
    "orthogonality by prox": (to.Orthogonality(gamma=0), "prox", 1.0, 1),
    "Orthonormal": (to.constraints.Orthonormal(), "prox", 1.0, 1),
    "trace norm by polar-fast": (to.TraceNorm(method="polar-fast"), "decoupled", ALPHA, 1),
}


def _against_loop(
    reg: to.Regularizer, weights: Sequence[Tensor], loop: Callable[[], Tensor], machine: Machine
) -> dict[str, Any]:
    """Race two ways to add the penalty's gradient to ``.grad``."""
    optimizer = Idle(weights)
    reg.attach(optimizer)
    runs = {"attach": optimizer.step, "by hand": lambda: (ALPHA * loop()).backward()}
    gradients = []
    for run in runs.values():
        optimizer.zero_grad()
        run()
        gradients.append(torch.cat([W.grad.flatten().float() for W in weights]))
    times = best(runs, machine)
    ratio = times["by hand"] / times["attach"]
    contestants = {name: {"ms": 1e3 * time} for name, time in times.items()}
    contestants["attach"]["vs eager"] = ratio
    return {
        "contestants": contestants,
        # Products rounded to bfloat16 give the loop some wrong signs.
        "right": distance(*gradients) < 0.1,
    }


def adapters(machine: Machine) -> dict[str, Any]:
    from benchmarks import lora

    model, layers = lora.adapted(*((4, 64) if machine.quick else (224, 4096)), machine.device)
    for layer in layers:
        layer.lora_A.bfloat16()
    weights = [layer.lora_A["new"].weight for layer in layers]
    earlier = [torch.cat([A.weight for A in [*layer.lora_A.values()][1:]]) for layer in layers]
    reg = to.training.LoRARegularizer(model, to.Orthogonality(), alpha=ALPHA)
    return _against_loop(reg, weights, lambda: sum(map(by_hand.cross, weights, earlier)), machine)


def routers(machine: Machine) -> dict[str, Any]:
    size = (32, 8) if machine.quick else (2560, 64)
    model = nn.ModuleList(nn.Linear(*size, bias=False) for _ in range(28))
    weights = list(model.to(machine.device, torch.bfloat16).parameters())
    reg = to.Regularizer(model, to.Orthogonality(power=2, normalize=True), alpha=ALPHA)
    formula = partial(by_hand.orthogonality, power=2, normalize=True)
    return _against_loop(reg, weights, lambda: sum(map(formula, weights)), machine)


def resnet(machine: Machine) -> dict[str, Any]:
    from benchmarks import training

    model = training.resnet(machine.quick)[0].to(machine.device)
    reg = to.Regularizer(model, to.Orthogonality(power=2, target=1), alpha=ALPHA, layout="wide")
    weights = [model.get_parameter(name) for name in reg.names]

    def formula(weight: Tensor) -> Tensor:
        return by_hand.orthogonality(by_hand.wide(weight), power=2, target=1.0)

    with problems.precision("tf32"):
        return _against_loop(reg, weights, lambda: sum(map(formula, weights)), machine)


def warm_rank(machine: Machine) -> dict[str, Any]:
    """Race a warm step of Adam under ``Rank`` against one exact projection."""
    side = 64 if machine.quick else 4096
    plain, held = (nn.Linear(side, side, False, machine.device) for _ in "ab")
    optimizers = [torch.optim.Adam(x.parameters(), 1e-4, fused=True) for x in (plain, held)]
    reg = to.Regularizer(held, HALF_RANK)
    reg.attach(optimizers[1], "prox")
    gradients = itertools.cycle(torch.randn(8, side, side, device=machine.device))

    def step(layer: nn.Linear, optimizer: torch.optim.Optimizer) -> None:
        layer.weight.grad = next(gradients).clone()
        optimizer.step()

    runs = {
        "Adam": partial(step, plain, optimizers[0]),
        "Adam under Rank": partial(step, held, optimizers[1]),
        "Rank.prox": lambda: HALF_RANK.prox(plain.weight.detach()),
    }
    for _ in range(20):
        runs["Adam under Rank"]()
    times = best(runs, machine)
    contestants = {name: {"ms": 1e3 * time} for name, time in times.items()}
    contestants["Adam under Rank"]["vs exact"] = times["Rank.prox"] / times["Adam under Rank"]
    return {
        "contestants": contestants,
        "busiest kernels, ms": {} if machine.quick else busiest_kernels(runs["Adam under Rank"]),
        "right": reg.report()[0]["rank"] == side // 4,
    }


def gpt2(ways: Ways, machine: Machine) -> dict[str, Any]:
    """Time whole steps: bfloat16 autocast, TF32 allowed, fused AdamW, and fresh random tokens."""
    import transformers

    small = {"n_embd": 24, "n_layer": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    # The vocabulary is padded to a multiple of 64, and dropout is off, as in a tuned training run.
    settings = {"vocab_size": 50304, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0}
    config = transformers.GPT2Config(**settings | (small if machine.quick else {}))
    with torch.device(machine.device):
        original = transformers.GPT2LMHeadModel(config)
    regularizers = {}

    def trainer(name: str) -> Callable[[], None]:
        model = copy.deepcopy(original)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
        if name in ways:
            penalty, mode, alpha, every = ways[name]
            regularizers[name] = to.Regularizer(model, penalty, alpha=alpha, layout="wide")
            regularizers[name].attach(optimizer, mode, every=every)

        def train() -> None:
            shape = (2, 16) if machine.quick else (16, 1024)
            tokens = torch.randint(config.vocab_size, shape, device=machine.device)
            optimizer.zero_grad()
            with torch.autocast(machine.device, torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()

        def cycle() -> None:
            for _ in range(steps):
                train()

        for _ in range(1 if machine.quick else 70 // steps):  # The first steps are not warm.
            cycle()
        return cycle

    steps = max(every for *_, every in ways.values())
    with problems.precision("tf32"):
        runs = {name: trainer(name) for name in ["no penalty", *ways]}
        times = best(runs, machine)
        proxes = [name for name, (_, mode, *_) in ways.items() if mode == "prox"]
        kernels = {} if machine.quick else busiest_kernels(runs[proxes[0]], 40)
    contestants = {name: {"ms": 1e3 * time / steps} for name, time in times.items()}
    for name in ways:
        contestants[name]["share of the step"] = 1 - times["no penalty"] / times[name]

    def has_structure(reg: to.Regularizer) -> bool:
        if reg.penalty is HALF_RANK:
            return bool(reg() == 0)
        # A quick run is too short to make the rows orthogonal.
        return machine.quick or max(row["max_cosine"] for row in reg.report()) < 1e-4

    with torch.no_grad():
        right = all(has_structure(regularizers[name]) for name in proxes)
    return {"contestants": contestants, "busiest kernels, ms": kernels, "right": right}


def _usable(found: dict[str, Callable[[Machine], Any]], machine: Machine) -> dict[str, Case]:
    """Return the cases, or none without the packages whose models they take."""
    if not all(map(importlib.util.find_spec, ["transformers", "peft"])):
        return {}
    return {name: partial(case, machine) for name, case in found.items()}


def spectral_steps(machine: Machine) -> dict[str, Case]:
    whole = {"GPT-2 124M under Rank(keep=0.5), 16,384 tokens": partial(gpt2, LOW_RANK)}
    one = {"a warm step of Rank(keep=0.5), 4096 × 4096": partial(warm_rank, machine)}
    return one | _usable(whole, machine)


def cases(machine: Machine) -> dict[str, Case]:
    found = {
        "attach, 224 adapters of 8 against 56 × 4096, bfloat16": adapters,
        "attach, 28 routers of 64 × 2560, bfloat16": routers,
        "attach, squared products on ResNet-50, tf32": resnet,
        "a step of GPT-2 124M on 16,384 tokens": partial(gpt2, OTHERS),
    }
    return _usable(found, machine)

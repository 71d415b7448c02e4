"""Whole models through ``attach``: against a hand-written loop, and as a share of a step."""

import copy
import importlib.util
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
#: Each way to regularise GPT-2: the penalty, the mode and alpha.
WAYS = {
    "orthogonality by gradient": (to.Orthogonality(gamma=0), "grad", ALPHA),
    "orthogonality by prox": (to.Orthogonality(gamma=0), "prox", 1.0),
    "Orthonormal": (to.constraints.Orthonormal(), "prox", 1.0),
    "trace norm by polar-fast": (to.TraceNorm(method="polar-fast"), "decoupled", ALPHA),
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


def gpt2(machine: Machine) -> dict[str, Any]:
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
        if name in WAYS:
            penalty, mode, alpha = WAYS[name]
            regularizers[name] = to.Regularizer(model, penalty, alpha=alpha, layout="wide")
            regularizers[name].attach(optimizer, mode)

        def train() -> None:
            shape = (2, 16) if machine.quick else (16, 1024)
            tokens = torch.randint(config.vocab_size, shape, device=machine.device)
            optimizer.zero_grad()
            with torch.autocast(machine.device, torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()

        for _ in range(2 if machine.quick else 70):  # The first steps orthogonalise a random start.
            train()
        return train

    with problems.precision("tf32"):
        runs = {name: trainer(name) for name in ["no penalty", *WAYS]}
        times = best(runs, machine)
        kernels = {} if machine.quick else busiest_kernels(runs["orthogonality by prox"], 40)
    contestants = {name: {"ms": 1e3 * time} for name, time in times.items()}
    for name in WAYS:
        contestants[name]["share of the step"] = 1 - times["no penalty"] / times[name]
    cosines = {
        name: max(row["max_cosine"] for row in regularizers[name].report())
        for name in ("orthogonality by prox", "Orthonormal")
    }
    return {
        "contestants": contestants,
        "largest cosine": cosines,
        "busiest kernels, ms": kernels,
        # A quick run is too short to reach the structure.
        "right": max(cosines.values()) < (1 if machine.quick else 1e-4),
    }


def cases(machine: Machine) -> dict[str, Case]:
    """Return the cases, or none without the packages whose models they take."""
    found = {
        "attach, 224 adapters of 8 against 56 × 4096, bfloat16": adapters,
        "attach, 28 routers of 64 × 2560, bfloat16": routers,
        "attach, squared products on ResNet-50, tf32": resnet,
        "a step of GPT-2 124M on 16,384 tokens": gpt2,
    }
    usable = all(map(importlib.util.find_spec, ["transformers", "peft"]))
    return {name: partial(case, machine) for name, case in found.items() if usable}

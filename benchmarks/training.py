"""The penalty's share of a training step, for ResNet-50 and distilgpt2.

    python -m benchmarks.training [--quick] [--device cuda] [--model resnet-50] [--mode prox]

Both models are built from their configurations with random weights, so nothing is downloaded. The
step (forward, backward and AdamW) and the penalty (its gradient, added to ``.grad``) are timed
apart, because the difference of two whole steps would be mostly noise.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import torchortho
from benchmarks import _handwritten
from benchmarks._harness import describe, race, table

ALPHA = 1e-3


def resnet(quick: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    small = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]} if quick else {}
    config = transformers.ResNetConfig(num_labels=10 if quick else 1000, **small)
    side = 32 if quick else 224
    batch = {"pixel_values": torch.randn(8, 3, side, side), "labels": torch.arange(8)}
    return transformers.ResNetForImageClassification(config), batch


def distilgpt2(quick: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    small = {"n_embd": 24, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0} if quick else {}
    config = transformers.GPT2Config(n_layer=6, **small)
    tokens = torch.randint(config.vocab_size, (4, 128))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def orthogonality_by_hand(rows: Tensor) -> Tensor:
    gram = rows @ rows.T
    return (gram.abs().sum() - gram.trace()) / 2


MODELS = {"resnet-50": resnet, "distilgpt2": distilgpt2}
PENALTIES = {
    "Orthogonality(gamma=0)": (torchortho.Orthogonality(gamma=0), orthogonality_by_hand),
    "TraceNorm()": (torchortho.TraceNorm(), partial(_handwritten.trace_norm, gram=True)),
}
#: The proxes, each with an alpha that reaches its structure.
PROXES = [
    (torchortho.Orthogonality(gamma=0), 1.0),
    (torchortho.constraints.Orthonormal(), 1.0),
    (torchortho.TraceNorm(), ALPHA),
]


class Idle(torch.optim.Optimizer):
    """Takes no step, so that timing it times only what is attached."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {})

    def step(self, closure: None = None) -> None:
        pass


def contestants(model: nn.Module, name: str) -> dict[str, Callable[[], object]]:
    """Return three ways to add one gradient, each taking the vectors along the shorter side."""
    penalty, by_hand = PENALTIES[name]
    term, hook = (torchortho.Regularizer(model, penalty, alpha=ALPHA, layout="wide") for _ in "12")
    weights = [model.get_parameter(weight) for weight in term.names]
    optimizer = Idle(weights)
    hook.attach(optimizer)
    inputs_first = isinstance(model, transformers.GPT2LMHeadModel)

    def loop() -> Tensor:
        total = torch.zeros((), device=weights[0].device)
        for weight in weights:
            rows = weight.T if inputs_first else weight.flatten(1)
            total = total + by_hand(rows if len(rows) <= rows.shape[1] else rows.T)
        return ALPHA * total

    with torch.no_grad():
        torch.testing.assert_close(term(), loop(), rtol=1e-3, atol=0, check_dtype=False)
    return {
        "by hand": lambda: loop().backward(),
        "reg()": lambda: term().backward(),
        "attach": optimizer.step,
    }


def update(model: nn.Module, gradients: list[list[Tensor]], prox: Any = None) -> Callable[[], None]:
    """Return AdamW's step on a copy of the model, with any prox, taking the gradients in turn."""
    model, turns = copy.deepcopy(model), itertools.cycle(gradients)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if prox is not None:
        reg = torchortho.Regularizer(model, prox[0], alpha=prox[1], layout="wide")
        reg.attach(optimizer, "prox")

    def step() -> None:
        for parameter, gradient in zip(model.parameters(), next(turns), strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()

    for _ in range(3):  # The first steps take a random start to the structure.
        step()
    return step


def measure(name: str, device: str, quick: bool, rounds: int, mode: str) -> list[dict[str, str]]:
    model, batch = MODELS[name](quick)
    model, batch = model.to(device), {key: value.to(device) for key, value in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def train() -> None:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()

    timing = {"device": device, "rounds": rounds, "min_seconds": 0.0 if quick else 1.0}
    step = race({"step": train}, **timing)["step"]
    rows = []
    if mode == "prox":
        gradients = []
        for _ in range(4):
            optimizer.zero_grad()
            model(**{k: v.to(device) for k, v in MODELS[name](quick)[1].items()}).loss.backward()
            gradients.append([parameter.grad for parameter in model.parameters()])
        alone = race({"update": update(model, gradients)}, **timing)["update"]
        for prox in PROXES:
            t = race({"update": update(model, gradients, prox)}, **timing)["update"] - alone
            row = {"model": name, "step": f"{step * 1e3:.0f} ms", "penalty": repr(prox[0])}
            rows.append(row | {'mode="prox"': f"{t * 1e3:.0f} ms ({t / (step + t):.0%})"})
        return rows
    for penalty in PENALTIES:
        times = race(contestants(model, penalty), **timing)
        shares = {way: f"{t * 1e3:.0f} ms ({t / (step + t):.0%})" for way, t in times.items()}
        speedup = f"{times['by hand'] / times['attach']:.1f}×"
        row = {"model": name, "step": f"{step * 1e3:.0f} ms", "penalty": penalty}
        rows.append(row | shares | {"by hand / attach": speedup})
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="tiny models of the same kinds")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", choices=MODELS, help="measure only this one")
    parser.add_argument("--mode", choices=["grad", "prox"], default="grad")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    names = [options.model] if options.model else MODELS
    rows = [
        r
        for name in names
        for r in measure(name, options.device, options.quick, options.rounds, options.mode)
    ]
    print(describe(options.device), table(rows), sep="\n\n")


if __name__ == "__main__":
    main()

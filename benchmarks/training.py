"""The penalty's share of a training step, for ResNet-50 and distilgpt2.

Both models are built from their configurations with random weights, so nothing is downloaded. The
step (forward, backward and AdamW) and the penalty (its gradient, added to ``.grad``) are timed
apart, because the difference of two whole steps would be mostly noise. A prox's time is what it
adds to AdamW's update, on the gradients of four batches in turn.

The hand-written loop takes the same weights along the same shorter side, and its value is first
checked against ours.
"""

import copy
import itertools
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor, nn

import torchortho
from benchmarks import _handwritten as by_hand
from benchmarks._command import Floors, command
from benchmarks._harness import Idle, describe, median_seconds, peak_bytes, race, table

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


MODELS = {"resnet-50": resnet, "distilgpt2": distilgpt2}
PENALTIES = {
    "Orthogonality(gamma=0)": (
        torchortho.Orthogonality(gamma=0),
        partial(by_hand.orthogonality, gamma=0),
    ),
    "TraceNorm()": (torchortho.TraceNorm(), partial(by_hand.trace_norm, gram=True)),
}
#: The proxes, each with an alpha that reaches its structure.
PROXES = [
    (torchortho.Orthogonality(gamma=0), 1.0),
    (torchortho.constraints.Orthonormal(), 1.0),
    (torchortho.TraceNorm(), ALPHA),
    (torchortho.constraints.Rank(32), 1.0),
    (torchortho.constraints.Rank(keep=0.5), 1.0),
]


def contestants(model: nn.Module, name: str) -> dict[str, Callable[[], object]]:
    """Return three ways to add one gradient, each taking the vectors along the shorter side."""
    penalty, formula = PENALTIES[name]
    regularizer = partial(torchortho.Regularizer, model, penalty, alpha=ALPHA, layout="wide")
    term, hook = regularizer(), regularizer()
    weights = [model.get_parameter(weight) for weight in term.names]
    optimizer = Idle(weights)
    hook.attach(optimizer)
    inputs_first = isinstance(model, transformers.GPT2LMHeadModel)

    def loop() -> Tensor:
        return ALPHA * sum(formula(by_hand.wide(W.T if inputs_first else W)) for W in weights)

    with torch.no_grad():
        torch.testing.assert_close(term(), loop(), rtol=1e-3, atol=0, check_dtype=False)
    return {
        "by hand": lambda: loop().backward(),
        "reg()": lambda: term().backward(),
        "attach": optimizer.step,
    }


def update(
    model: nn.Module,
    gradients: list[list[Tensor]],
    penalty: torchortho.Penalty | None = None,
    alpha: float = 0.0,
) -> tuple[Callable[[], None], int]:
    """Return AdamW's step on a copy of the model, which takes the gradients in turn.

    The second result is the number of bytes that any prox keeps between steps.
    """
    model, turns = copy.deepcopy(model), itertools.cycle(gradients)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if penalty is not None:
        reg = torchortho.Regularizer(model, penalty, alpha=alpha, layout="wide")
        reg.attach(optimizer, "prox")

    def step() -> None:
        for parameter, gradient in zip(model.parameters(), next(turns), strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()

    for _ in range(3):  # The first steps take a random start to the structure.
        step()
    kept = [] if penalty is None else [own.values() for _, own in reg.state_dict()["state"]]
    return step, sum(x.nbytes for own in kept for x in own)


def measure(
    name: str, device: str, quick: bool, rounds: int, mode: str, floors: Floors
) -> list[dict[str, str]]:
    model, batch = MODELS[name](quick)
    model, batch = model.to(device), {key: value.to(device) for key, value in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def train() -> None:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()

    timing = {"device": device, "rounds": rounds, "min_seconds": 0.0 if quick else 1.0}
    step, rows = median_seconds(train, **timing), []
    row = {"model": name, "step": f"{step * 1e3:.0f} ms"}

    def cost(seconds: float) -> str:
        return f"{seconds * 1e3:.0f} ms ({seconds / (step + seconds):.0%})"

    if mode == "prox":
        gradients = []
        for _ in range(4):
            optimizer.zero_grad()
            model(**{k: v.to(device) for k, v in MODELS[name](quick)[1].items()}).loss.backward()
            gradients.append([parameter.grad for parameter in model.parameters()])
        plain = update(model, gradients)[0]
        alone, peak = median_seconds(plain, **timing), peak_bytes(plain, device)
        for penalty, alpha in PROXES:
            run, kept = update(model, gradients, penalty, alpha)
            added = cost(median_seconds(run, **timing) - alone)
            extra = kept + peak_bytes(run, device) - peak
            sizes = {"state": f"{kept / 2**20:.0f} MiB", "at the peak": f"{extra / 2**20:.0f} MiB"}
            rows.append(row | {"penalty": repr(penalty), 'mode="prox"': added} | sizes)
        return rows
    for penalty in PENALTIES:
        times = race(contestants(model, penalty), **timing)
        costs = {way: cost(seconds) for way, seconds in times.items()}
        ratio = times["by hand"] / times["attach"]
        floors.at_least(1, f"{name}, {penalty}: by hand / attach", ratio)
        rows.append(row | {"penalty": penalty, **costs, "by hand / attach": f"{ratio:.1f}×"})
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = command(__doc__)
    parser.add_argument("--model", choices=MODELS, help="measure only this one")
    parser.add_argument("--mode", choices=["grad", "prox"], default="grad")
    parser.add_argument("--rounds", type=int, default=3)
    options, floors = parser.parse_args(arguments), Floors()
    torch.manual_seed(0)
    rows = []
    for name in [options.model] if options.model else MODELS:
        rows += measure(name, options.device, options.quick, options.rounds, options.mode, floors)
    print(describe(options.device), table(rows), sep="\n\n")
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

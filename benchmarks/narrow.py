"""Halve three models' feed-forward blocks: narrow against compress and the most active units.

    python -m benchmarks.narrow --data FOLDER

The text is the first 128 tokens of random 20 Newsgroups posts, without headers. Every cut is made
on training posts, and the loss is that of test posts. For MiniLM the loss is one minus the cosine
between its embedding of a post and the dense model's. Times are the process's CPU time on one
thread. A cut's time and its peak of torch's allocations are from one call, under the profiler.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks import _newsgroups
from benchmarks._command import Floors, command
from benchmarks._harness import describe, peak_bytes, table
from benchmarks.compression import loss, size
from torchortho.compression import compress, narrow

#: Each model's name, and globs for its feed-forward layers and for all its blocks' layers.
MODELS = {
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M", "*.mlp", "model.layers"),
    "distilgpt2": ("distilbert/distilgpt2", "*.mlp", "transformer.h"),
    "MiniLM": (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["*.intermediate", "*[0-9].output"],
        "encoder",
    ),
}
LENGTH, BATCH = 128, 2
#: The posts to cut by, the further ones on which the baselines are tuned, and the test posts.
POSTS = 48, 8, 32

Batches = Sequence[Tensor]


def load(name: str, options: argparse.Namespace) -> tuple[nn.Module, list[Batches]]:
    """Return the model, and batches to cut by, to tune on and to test on."""
    kind = transformers.AutoModel if name == "MiniLM" else transformers.AutoModelForCausalLM
    if options.quick:
        family = {"SmolLM2": "llama", "distilgpt2": "gpt2", "MiniLM": "bert"}[name]
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes, **tokens)
        return kind.from_config(config).eval(), [t.split(2) for t in torch.randint(64, (3, 8, 16))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][0])

    def sample(posts: _newsgroups.Posts, count: int) -> Tensor:
        texts = random.Random(0).sample(posts.texts, 4 * count)
        rows = tokenizer(texts, truncation=True, max_length=LENGTH).input_ids
        return torch.tensor([row for row in rows if len(row) == LENGTH][:count])

    train, test = _newsgroups.load(options.data)
    parts = *sample(train, sum(POSTS[:2])).split(POSTS[:2]), sample(test, POSTS[2])
    model = kind.from_pretrained(MODELS[name][0], dtype=torch.float32)
    return model, [part.split(BATCH) for part in parts]


@torch.no_grad()
def scorer(dense: nn.Module, batches: Batches) -> Callable[[nn.Module], float]:
    """Return the function that gives a model's mean loss on these batches."""
    if dense.can_generate():
        return torch.no_grad()(lambda m: statistics.mean(loss(m, b).item() for b in batches))

    def embed(model: nn.Module) -> Tensor:
        return torch.cat([model(batch).last_hidden_state.mean(1) for batch in batches])

    targets = embed(dense)
    return torch.no_grad()(lambda m: 1 - torch.cosine_similarity(embed(m), targets).mean().item())


def readers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that read the feed-forward blocks' units."""
    ends = "mlp.down_proj", "mlp.c_proj", "output.dense"
    return {n: m for n, m in model.named_modules() if n.endswith(ends) and "attention" not in n}


def matrix(layer: nn.Module) -> Tensor:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


@torch.no_grad()
def moments(model: nn.Module, batches: Batches) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the mean and the second moment of each block's units."""
    sums = dict.fromkeys(readers(model), (0, 0))
    positions = sum(batch.numel() for batch in batches)

    def record(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        x, (mean, second) = inputs[0].flatten(0, 1), sums[name]
        sums[name] = mean + x.sum(0) / positions, second + x.T @ x / positions

    hooks = [m.register_forward_pre_hook(partial(record, n)) for n, m in readers(model).items()]
    for batch in batches:
        model.base_model(batch)
    for hook in hooks:
        hook.remove()
    return sums


@torch.no_grad()
def most_active(model: nn.Module, sums: dict, weighted: bool, ridge: float | None) -> nn.Module:
    """Zero the less active half of the units, and refit the others if there is a ``ridge``.

    A unit's activity is its root mean square, which may be ``weighted`` by the length of the
    column that reads it. Where there is a bias, it takes over the mean, which then does not count.
    """
    model = copy.deepcopy(model)
    for name, layer in readers(model).items():
        W, (mean, C) = matrix(layer).double(), (x.double() for x in sums[name])
        C = C if layer.bias is None else C - mean.outer(mean)
        activity = C.diagonal() * (W.square().sum(0) if weighted else 1)
        kept, new = activity.topk(len(C) // 2).indices, torch.zeros_like(W)
        if ridge is None:
            new[:, kept] = W[:, kept]
        else:
            C = C + ridge * C.diagonal().diag()
            new[:, kept] = torch.linalg.solve(C[kept][:, kept], C[kept] @ W.T).T
        if layer.bias is not None:
            layer.bias += (W - new) @ mean
        matrix(layer).copy_(new)
    return model


def baselines(model: nn.Module, train: Batches, tuning: Batches) -> Iterator[tuple[str, nn.Module]]:
    """Yield the most active units, as they are and refitted, with the settings that tune best."""
    cut, score = partial(most_active, model, moments(model, train)), scorer(model, tuning)
    weighted = min((False, True), key=lambda weighted: score(cut(weighted, None)))
    yield "most active units", cut(weighted, None)
    ridge = min((0.01, 0.1, 1.0), key=lambda ridge: score(cut(weighted, ridge)))
    yield "most active units, refitted", cut(weighted, ridge)


def cpu_seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def measured(cut: Callable[[], nn.Module]) -> tuple[nn.Module, dict[str, str]]:
    """Return what a cut makes, and its cost."""
    made, seconds = [], []
    peak = peak_bytes(lambda: seconds.append(cpu_seconds(lambda: made.append(cut()))))
    return made[0], {"time to cut": f"{seconds[0]:.0f} s", "memory": f"{peak / 2**20:.0f} MiB"}


@torch.no_grad()
def speed_ups(dense: nn.Module, small: nn.Module, tokens: Tensor) -> dict[str, str]:
    """Return the ratios of median times, over five turns that follow one to warm up."""
    tasks = {"forward": lambda model: model(tokens)}
    if dense.can_generate():
        prompt = {"input_ids": tokens[:1, :8], "attention_mask": torch.ones_like(tokens[:1, :8])}
        new = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
        tasks["generating"] = lambda model: model.generate(**prompt, **new)
    ratios = {}
    for name, task in tasks.items():
        turns = [[cpu_seconds(partial(task, model)) for model in (dense, small)] for _ in range(6)]
        slow, fast = map(statistics.median, zip(*turns[1:], strict=True))
        ratios[name] = f"{slow / fast:.2f}×"
    return ratios


def compare(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Print one model's table, and return the loss that each method adds."""
    model, (train, tuning, test) = load(name, options)
    score, (_, feed_forward, blocks) = scorer(model, test), MODELS[name]
    dense, added, rows = score(model), {}, []

    def report(method: str, small: nn.Module, columns: dict[str, str]) -> None:
        added[method] = score(small) - dense
        blank = dict.fromkeys(("parameters", "time to cut", "memory", "forward", "generating"), "")
        rows.append({"method": method, "added loss": f"{added[method]:.4f}"} | blank | columns)

    def run(method: str, function: Callable, *select: object, **settings: object) -> int:
        cut = partial(function, model, *select, data=train, verbose=False, **settings)
        small, cost = measured(cut)
        speeds = speed_ups(model, small, test[0])
        report(method, small, {"parameters": f"{size(small):,}"} | cost | speeds)
        return size(small)

    width = matrix(next(iter(readers(model).values()))).shape[1] // 2
    keep = run("narrow", narrow, width=width) / size(model)
    for method, small in baselines(model, train, tuning):
        report(method, small, {})
    del small
    run("compress, feed-forward layers", compress, feed_forward, keep=keep)
    own_loss = loss if model.can_generate() else None
    run("compress, all the blocks' layers", compress, blocks, keep=keep, loss=own_loss)
    print(f"\n{name}: {size(model):,} parameters, test loss {abs(dense):.4f}\n")
    print(table(rows), flush=True)
    return added


def main(arguments: list[str] | None = None) -> None:
    parser = command(__doc__, device=False, data=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options, floors, threads = parser.parse_args(arguments), Floors(), torch.get_num_threads()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(describe("cpu"))
    for name in options.models:
        added = compare(name, options)
        if name == "SmolLM2":
            ratio = added["narrow"] / added["most active units"]
            floors.at_most(0.55, "loss added by narrow, over the most active units'", ratio)
    torch.set_num_threads(threads)
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()

"""The text, the small transformer and the training loop of the studies of size."""

import argparse
import math
import random
import tarfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn

ARCHIVE = "20news-bydate.tar.gz"
SOURCE = "http://qwone.com/~jason/20Newsgroups/"
#: Printable ASCII, and one symbol for all beyond it.
SYMBOLS = 96
HEADS = 4


class Protocol(NamedTuple):
    width: int = 96
    depth: int = 2
    context: int = 64
    batch: int = 16
    steps: int = 1000
    #: The batches that a loss is measured on.
    scored: int = 100
    #: The least fall in the validation loss for which tuning moves to another setting.
    margin: float = 0.003
    seeds: int = 3
    device: str = "cpu"
    bfloat16: bool = False


LARGE = Protocol(width=256, depth=4, context=128, batch=64, steps=3000)
QUICK = Protocol(depth=1, context=16, batch=8, steps=30, scored=4, margin=math.inf, seeds=2)


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Protocol]:
    """Add the options that the studies on this model share, and read the command line."""
    parser.add_argument("--data", type=Path, help=f"the folder of {ARCHIVE}")
    parser.add_argument("--device", default="cpu", help="any but cpu trains a larger model")
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument("--quick", action="store_true", help="a tiny model, few steps, no tuning")
    options = parser.parse_args()
    if not ((options.data / ARCHIVE).exists() if options.data else options.quick):
        parser.error(f"--data must name a folder with {ARCHIVE}, from {SOURCE}")
    protocol = QUICK if options.quick else Protocol() if options.device == "cpu" else LARGE
    return options, protocol._replace(device=options.device, bfloat16=options.bfloat16)


def load(folder: Path | None) -> dict[str, Tensor]:
    """Return the training, validation and test text, without headers or repeated blanks."""
    parts: dict[str, list[bytes]] = {"train": [], "test": []}
    if folder is None:
        pages = [topics[name].encode() for name in sorted(topics)]
        parts = {"train": pages[10:], "test": pages[:10]}
    else:
        with tarfile.open(folder / ARCHIVE) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                part = member.name.split("/")[-3].rpartition("-")[2]
                parts[part].append(archive.extractfile(member).read().partition(b"\n\n")[2])
    train = sorted(parts["train"])
    random.Random(0).shuffle(train)
    tenth = len(train) // 10
    parts = {"train": train[tenth:], "validation": train[:tenth], "test": sorted(parts["test"])}
    texts = {name: bytearray(b" ".join(b" ".join(posts).split())) for name, posts in parts.items()}
    return {n: torch.frombuffer(t, dtype=torch.uint8).clamp(32, 127) - 32 for n, t in texts.items()}


def batches(text: Tensor, count: int, seed: int, protocol: Protocol) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    windows = text.unfold(0, protocol.context + 1, 1)
    for starts in torch.randint(len(windows), (count, protocol.batch), generator=generator):
        yield windows[starts].to(protocol.device, torch.long)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.ReLU(), down)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = (q @ k.mT / math.sqrt(q.shape[-1]) + mask).softmax(-1) @ v
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """A causal transformer that holds nearly all its parameters in its blocks.

    The embedding is also the output layer. In place of learned positions, each head's attention
    fades with distance at a rate of its own (ALiBi).
    """

    def __init__(self, width: int, hidden: int, protocol: Protocol) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(protocol.depth))
        self.norm = nn.LayerNorm(width)
        distance = torch.arange(protocol.context)[:, None] - torch.arange(protocol.context)
        fading = 2 / 4 ** torch.arange(HEADS).view(1, HEADS, 1, 1)
        mask = (-fading * distance).masked_fill(distance < 0, -math.inf)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embedding(text)
        for block in self.blocks:
            x = block(x, self.mask)
        return self.norm(x) @ self.embedding.weight.T


def loss(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def score(model: nn.Module, texts: dict[str, Tensor], seed: int, protocol: Protocol) -> float:
    """Return the loss on validation text for seed 0, which tunes, and otherwise on test text."""
    held_out = batches(texts["test" if seed else "validation"], protocol.scored, 0, protocol)
    return torch.stack([loss(model, batch) for batch in held_out]).mean().item()


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def widest_within(budget: float, protocol: Protocol) -> LanguageModel:
    """Return the widest model within the budget, with what is left spent on its hidden units."""
    width = protocol.width
    while size(LanguageModel(width, 4 * width, protocol)) > budget:
        width -= HEADS
    spare = int(budget) - size(LanguageModel(width, 4 * width, protocol))
    return LanguageModel(width, 4 * width + spare // (2 * width * protocol.depth), protocol)


def adamw(model: nn.Module, lr: float, decay: float, protocol: Protocol) -> torch.optim.AdamW:
    """Return AdamW with no decay on the normalisations. Wider models get lower rates."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    lr *= math.sqrt(Protocol().width / protocol.width)
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: list[Tensor], protocol: Protocol
) -> None:
    """Take a step a batch, at a rate that rises for a twentieth of them and then falls to 0."""
    steps = len(data)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 0.05, (steps - step) / 0.95) / steps
    )
    for batch in data:
        optimizer.zero_grad()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=protocol.bfloat16):
            value = loss(model, batch)
        value.backward()
        optimizer.step()
        schedule.step()

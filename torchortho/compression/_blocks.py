"""A model's feed-forward blocks: finding them, removing units, and proving that this is sound."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchortho._core.numerics import fixed_noise, working
from torchortho._model.kinds import derives_from
from torchortho._model.thin import ThinLayer
from torchortho.compression._batches import Reader, positional
from torchortho.compression._prune import assign, by_output

#: The names under which a module holds a block: the layers that make the units, and then the one
#: that reads them. A layer with twice as many outputs as there are units is a fused gate and up.
_PATTERNS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("c_fc", "c_proj"),
    ("dense_h_to_4h", "dense_4h_to_h"),
    ("fc1", "fc2"),
    ("fc2", "fc3"),
    ("intermediate.dense", "output.dense"),
    ("lin1", "lin2"),
    ("linear1", "linear2"),
    ("w1", "w3", "w2"),
    ("wi_0", "wi_1", "wo"),
    ("wi", "wo"),
    ("Wi", "Wo"),
)
#: What a model may raise on an input, or with a layer, of a shape that it does not expect.
_MISMATCH = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError)


class Block(NamedTuple):
    """Hidden units, which the ``ups`` make and ``down`` reads. It is named after ``down``."""

    name: str
    #: A module that computes the block, and perhaps more.
    owner: nn.Module
    ups: tuple[Any, ...]
    down: Any

    @property
    def width(self) -> int:
        return by_output(self.down).shape[1]

    @property
    def layers(self) -> tuple[Any, ...]:
        return *self.ups, self.down

    def within(self, model: nn.Module, copy: nn.Module) -> "Block":
        """Return this block of ``model`` with the layers of its copy."""
        copies = dict(zip(model.modules(), copy.modules(), strict=True))
        return self._replace(ups=tuple(copies[up] for up in self.ups), down=copies[self.down])

    def zero_rows(self, with_bias: bool = False) -> Tensor:
        """Return ``(projections, units)``, True where a gate or up projection's row is zero."""
        zero = torch.cat([~by_output(up).any(1) for up in self.ups])
        if with_bias and all(up.bias is not None for up in self.ups):
            zero &= torch.cat([up.bias == 0 for up in self.ups])
        return zero.view(-1, self.width)

    def keep(self, kept: Tensor, weight: Tensor | None = None, means: Tensor | None = None) -> None:
        """Keep these units, which ``down`` then reads with ``weight`` if one is given.

        Given the units' ``means``, its bias changes so that its mean output stays the same.
        """
        old, bias = by_output(self.down), self.down.bias
        weight = old[:, kept] if weight is None else weight.to(old)
        if means is not None and bias is not None:
            bias = bias + (old.to(means) * means).sum(1) - (weight.to(means) * means[kept]).sum(1)
        for up in self.ups:
            rows = torch.arange(len(by_output(up))).view(-1, self.width)[:, kept.cpu()].flatten()
            assign(up, by_output(up)[rows], None if up.bias is None else up.bias[rows])
        assign(self.down, weight, bias)


def find_blocks(model: nn.Module) -> list[Block]:
    """Return what looks like a block by its layers' names, or by their order in a Sequential."""
    names = {module: name for name, module in model.named_modules()}
    found: dict[nn.Module, Block] = {}
    for module in names:
        for owner, (*ups, down) in _candidates(module):
            width = _features(down)[1]
            if all(_features(up)[0] in (width, 2 * width) for up in ups):
                found.setdefault(down, Block(names[down], owner, tuple(ups), down))
    return list(found.values())


def _candidates(module: nn.Module) -> Iterator[tuple[nn.Module, list[Any]]]:
    for pattern in _PATTERNS:
        with contextlib.suppress(AttributeError):
            if all(map(_features, layers := [module.get_submodule(name) for name in pattern])):
                yield module, layers
    sequential = isinstance(module, nn.Sequential) and not isinstance(module, ThinLayer)
    steps = _steps(module) if sequential else []
    weighted = [i for i, step in enumerate(steps) if any(p.ndim > 1 for p in step.parameters())]
    for first, last in itertools.pairwise(weighted):
        if _features(steps[first]) and _features(steps[last]):
            owner = nn.Sequential(*steps[first : last + 1]) if _is_chain(module) else module
            yield owner, [steps[first], steps[last]]


def _is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and not isinstance(module, ThinLayer)


def _steps(sequence: Any) -> list[nn.Module]:
    """Return a Sequential's modules in order, with those of the plain Sequentials within it."""
    return [step for child in sequence for step in (_steps(child) if _is_chain(child) else [child])]


def _features(layer: Any) -> tuple[int, ...]:
    """Return a linear layer's numbers of outputs and inputs, and () for any other module."""
    if isinstance(layer, (nn.Linear, ThinLayer)) or derives_from(layer, "Conv1D", "transformers"):
        for names in ("out_features", "in_features"), ("nf", "nx"):
            if hasattr(layer, names[0]):
                return tuple(getattr(layer, name) for name in names)
    return ()


def hidden_units(model: nn.Module, block: Block, batch: Any) -> Tensor:
    """Return the block's units as ``down`` reads them, with a row for each position."""
    reader, seen = Reader(model), []
    block.within(model, reader.model).down.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].reshape(-1, block.width))
    )
    reader.add(batch)
    return torch.cat(seen)


def made_up_batch(block: Block) -> tuple:
    """Return random inputs on which the block's owner runs."""
    features = next(filter(None, map(_features, block.owner.modules())))[1]
    for positions in (16,), (2, 8):
        x = fixed_noise((*positions, features), block.ups[0].weight)
        batch = tuple(None if "mask" in name else x for name in positional(block.owner)[0])
        with contextlib.suppress(*_MISMATCH):
            Reader(block.owner).add(batch)
            return batch
    raise ValueError(
        f"The block that ends in {block.name} cannot be checked, because the "
        f"{type(block.owner).__name__} that holds it fails on random vectors. Pass data=[batch]."
    )


def prove(model: nn.Module, blocks: Sequence[Block], batch: Any) -> None:
    """Raise unless removing units from these blocks does on the batch what zeroing them does."""
    if not _is_sound(model, blocks, batch):
        name = next((b for b in blocks if not _is_sound(model, [b], batch)), blocks[0]).name
        raise ValueError(
            f"Removing units from the block that ends in {name} does not do what zeroing them "
            "does. A norm or a softmax may mix the units, something else may read them, or the "
            f"batch may not reach them. Fold any batch norm first, or pass exclude={name!r}."
        )


def _is_sound(model: nn.Module, blocks: Sequence[Block], batch: Any) -> bool:
    """Compare a copy that lacks some units with one in which ``down`` reads zeros for them.

    Until ``down`` reads them those units are NaN, so that any other use shows, at any precision.
    """
    zeroed, narrowed = Reader(model), Reader(model)
    eps: dict[nn.Module, float] = {}

    def zero(block: Block, dropped: Tensor) -> None:
        def poison(_: nn.Module, inputs: tuple, y: Tensor) -> Tensor:
            mask = dropped.repeat(y.shape[-1] // len(dropped))
            return y.masked_fill(mask.to(y.device), torch.nan)

        def clear(down: nn.Module, inputs: tuple) -> Tensor:
            eps[down] = torch.finfo(inputs[0].dtype).eps
            return inputs[0].masked_fill(dropped.to(inputs[0].device), 0)

        for up in block.ups:
            up.register_forward_hook(poison, prepend=True)
        block.down.register_forward_pre_hook(clear)

    for block in blocks:
        kept = torch.arange(block.width // 2, block.width, 2)
        zero(block.within(model, zeroed.model), ~torch.isin(torch.arange(block.width), kept))
        block.within(model, narrowed.model).keep(kept)
    try:
        # A model that samples must draw the same numbers both times.
        with torch.random.fork_rng({p.device for p in model.parameters() if p.is_cuda}):
            expected = zeroed.add(batch)
        found = narrowed.add(batch)
    except torch.OutOfMemoryError:
        raise
    except _MISMATCH:
        return False

    def agree(a: Tensor, b: Tensor) -> bool:
        a, b = (working(t).nan_to_num(torch.nan, 0, 0) for t in (a, b))  # A logit may be −∞.
        return a.shape == b.shape and (a - b).norm() <= max(eps.values()) ** (1 / 3) * b.norm()

    return len(eps) == len(blocks) and bool(found) and all(map(agree, found, expected))

"""A copy of a model with fewer hidden units in its feed-forward blocks."""

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from torchortho._core import checks
from torchortho._core.numerics import working
from torchortho._model.names import Selector
from torchortho._model.select import select_ties
from torchortho._model.thin import slot_of
from torchortho.compression._batches import Reader, progress, started
from torchortho.compression._blocks import Block, find_blocks, hidden_units, made_up_batch, prove
from torchortho.compression._budget import MULTIPLE, SLACK, WIDE, check_limits
from torchortho.compression._elimination import Statistics
from torchortho.compression._huggingface import is_pretrained, stamp, write_widths
from torchortho.compression._layers import copy_sharing, copyable, count, find_matrices, summary
from torchortho.compression._prune import by_output, irregular

#: The factors on the refit's ridge that are tried. With no batch to compare them, the first serves.
RIDGES = (0.3, 0.03, 1.5)

Widths = dict[Block, int]


def narrow(
    model: nn.Module,
    select: Selector = None,
    *,
    width: int | None = None,
    keep: float | None = None,
    data: Iterable | None = None,
    exclude: Selector = None,
    verbose: bool = True,
) -> Any:
    """Return a copy of the model with fewer hidden units in its feed-forward blocks.

    With neither ``width`` nor ``keep``, it removes only dead units, as a group penalty leaves them,
    and the outputs stay the same. Otherwise it removes the units that cost least on ``data``. The
    model itself is left as it is.

    Args:
        model: Any module with plain, gated or fused blocks, or with a Sequential of linear layers.
        select: Which blocks, by any of their weights, as for a ``Regularizer``; by default all.
        width: The most units that each block keeps.
        keep: Or the most that the whole model's parameter count may be, as a share. A width of 128
            or more is rounded down to a multiple of 8, if that misses ``keep`` by at most 2%.
        data: Batches like those that the model will see, which ``width`` and ``keep`` need.
        exclude: Which blocks to leave whole, by any of their weights.
        verbose: False prints no summary, and shows no progress bar.

    >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 2))
    >>> small = narrow(model, width=24, data=torch.randn(512, 16).split(64))
    block  units  kept
    2         64    24
    1,218 parameters became 458 (37.6%).
    """
    check_limits(keep=keep)
    if width is not None and keep is not None:
        raise ValueError(f"Got both width={width} and keep={keep}; pass one of them, or neither.")
    lossless = width is None and keep is None
    if data is None and not lossless:
        raise ValueError("width and keep need data=, by which to choose the units and refit them.")
    model, verbose = copyable(model), checks.flag("verbose", verbose)
    blocks, reasons = _selected(model, select, exclude)
    first, data = (None, None) if data is None else started(data)

    # Tensors made in inference mode could not be fine-tuned later.
    with torch.inference_mode(False), torch.no_grad():
        if lossless:
            small = _without_dead_units(model, blocks, first)
        else:
            small = _refitted(model, _widths(model, blocks, width, keep), first, data, verbose)
        plain = [b for b in find_blocks(small) if not any(map(irregular, b.layers))]
        misfits = write_widths(small, {layer: b.width for b in plain for layer in b.layers})
        stamp(small, misfits)
    if verbose:
        rows = [(b.name, str(b.width), str(b.within(model, small).width)) for b in blocks]
        print(summary([("block", "units", "kept"), *rows], reasons, model, small))
        if misfits:
            print("No config can state these widths; open it with compression.from_pretrained.")
    return small


def _selected(
    model: nn.Module, select: Selector, exclude: Selector
) -> tuple[list[Block], dict[str, str]]:
    """Return the selected blocks that can be narrowed, and for what is left alone the reason."""
    chosen, allowed = (
        {slot[0] for slots in select_ties(model, *selectors) for slot in slots}
        for selectors in ((select, None), (None, exclude))
    )
    blocks, reasons = [], {}
    for name, module in model.named_modules():
        if name.endswith("experts"):
            reasons[name] = "experts are not narrowed"
        elif any(word in type(module).__name__ for word in ("Attention", "Attn")):
            reasons[name] = "attention heads are not narrowed"
    free = {slot_of(model, m.names[0])[0] for m in find_matrices(model)[0] if len(m.names) == 1}
    for block in find_blocks(model):
        if "expert" in block.name:
            reasons[block.name] = "experts are not narrowed"
        elif faults := [f"{type(m).__name__} {why}" for m in block.layers if (why := irregular(m))]:
            reasons[block.name] = faults[0]
        elif not free.issuperset(block.layers):
            reasons[block.name] = "a weight is also used elsewhere, or a forward pass was replaced"
        elif allowed.issuperset(block.layers) and chosen.intersection(block.layers):
            blocks.append(block)
    if not blocks:
        examples = {why: f" {name}: {why}." for name, why in reasons.items()}
        raise ValueError(
            "No selected feed-forward block can be narrowed; that takes linear layers in a "
            f"Sequential, or with names such as fc1 and fc2.{''.join(examples.values())}"
        )
    return blocks, reasons


def _without_dead_units(model: nn.Module, blocks: list[Block], first: Any) -> nn.Module:
    """Drop the units that nothing reads, and those that are constant whatever the input."""
    small = copy_sharing(model, ())
    # In a Sequential, removing one block's units can leave dead units in its neighbours.
    names, size = {block.name for block in blocks}, None
    while count(small) != size:
        size = count(small)
        for block in (b for b in find_blocks(small) if b.name in names):
            unread, zero = ~by_output(block.down).any(0), block.zero_rows()
            if not (unread.any() or zero.any()):
                continue
            runner, batch = (block.owner, made_up_batch(block)) if first is None else (small, first)
            prove(runner, [block], batch)
            hidden = hidden_units(runner, block, batch)
            spread, value = hidden.amax(0) - hidden.amin(0), hidden[0]
            constant = zero.all(0) & (spread <= 8 * torch.finfo(value.dtype).eps * value.abs())
            # One projection of a gated unit can silence it. Only a bias can take over a constant.
            silent = (constant | block.zero_rows(with_bias=True).any(0)) & ~hidden.any(0)
            dead = unread | silent | (constant & (block.down.bias is not None))
            dead[0] &= not dead.all()  # A block keeps at least one unit.
            block.keep((~dead).nonzero().flatten(), means=working(value) * dead)
    return small


def _widths(model: nn.Module, blocks: list[Block], width: int | None, keep: Any) -> Widths:
    """Return each block's new width. For ``keep``, all keep the same share of their units."""
    widest, total = max(block.width for block in blocks), count(model)
    if width is not None:
        if checks.integer("width", width) > widest:
            raise ValueError(f"width must be at most the widest block's {widest}; got {width}.")
        return {block: min(int(width), block.width) for block in blocks}

    def scaled(units: int) -> Widths:
        return {block: max(1, units * block.width // widest) for block in blocks}

    def share(widths: Widths) -> float:
        rows = {up: units / block.width for block, units in widths.items() for up in block.ups}
        columns = {block.down: units / block.width for block, units in widths.items()}
        saved = sum(
            p.numel() * (1 - rows.get(layer, 1) * (columns.get(layer, 1) if p.ndim > 1 else 1))
            for layer in rows | columns
            for p in layer.parameters()
        )
        return (total - round(saved)) / total

    units = bisect.bisect_right(range(1, widest + 1), keep, key=lambda n: share(scaled(n)))
    if not units:
        raise ValueError(
            f"keep={keep} is out of reach: with one unit in each selected block, the model still "
            f"has {np.ceil(1e4 * share(scaled(1))) / 1e4} of its parameters. Raise keep, which is "
            "a share of the whole model, or use compress."
        )
    rounded = scaled(units - units % MULTIPLE)
    return rounded if widest > units >= WIDE and share(rounded) >= keep - SLACK else scaled(units)


def _refitted(model: nn.Module, widths: Widths, first: Any, data: Any, verbose: bool) -> Any:
    """Narrow to these widths, with the ridge that does best on held-back batches."""
    widths = {block: width for block, width in widths.items() if width < block.width}
    if not widths:
        return copy_sharing(model, ())
    statistics = Statistics(model, widths)
    held, spared = statistics.feed(data, verbose)
    statistics.check()
    prove(model, list(widths), first)

    def cut(copy: nn.Module, ridge: float) -> nn.Module:
        for block, width in progress(widths.items(), "Choosing units", verbose):
            block.within(model, copy).keep(*statistics.fit(block, width, ridge))
        return copy

    best = 0
    if spared:
        trials = [cut(Reader(model).model, ridge) for ridge in RIDGES]
        logits = is_pretrained(model) and type(model).can_generate()  # type: ignore[attr-defined]
        errors = [statistics.add_and_compare(batch, trials, logits) for batch in held]
        best = np.sum(errors, axis=0).argmin()
        del trials
        statistics.check()
    replaced = [layer.weight for block in widths for layer in block.layers]
    return cut(copy_sharing(model, replaced), RIDGES[best])

"""A smaller copy of a whole model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchortho._core import checks
from torchortho._core.text import table
from torchortho._model.names import Selector
from torchortho._model.thin import check_values
from torchortho.compression._batches import Loss, started
from torchortho.compression._huggingface import stamp
from torchortho.compression._layers import Matrix, copyable, count, find_matrices
from torchortho.compression._planner import Planner


def compress(
    model: nn.Module,
    select: Selector = None,
    *,
    keep: float | None = None,
    tol: float | None = None,
    data: Iterable | None = None,
    loss: Loss | None = None,
    exclude: Selector = None,
    verbose: bool = True,
) -> Any:
    """Return a copy of the model in which weights are pairs of thin factors, and print a summary.

    With neither ``keep`` nor ``tol`` only rounding errors are dropped, which suits a model trained
    by a prox or under ``constraints.Rank``. The model itself is left as it is.

    Args:
        model: Any module. Wrappers of DDP and ``torch.compile`` are left out of the copy.
        select: Which weights, as for a ``Regularizer``; by default all, frozen ones too.
        keep: The most that the whole model's parameter count may be, as a share.
        tol: Or drop each weight's singular values up to ``tol`` times its largest; with ``data``,
            those of its outputs.
        data: For ``keep`` or ``tol``, batches like those that the model will see.
        loss: ``loss(model, batch)``, a scalar. The cut then keeps what matters to it.
        exclude: Which weights to leave dense.
        verbose: False prints nothing, and shows no progress bar.

    >>> model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> model[0].weight = nn.Parameter(torch.randn(32, 3) @ torch.randn(3, 64))
    >>> small = compress(model)
    weight    shape   rank  saved
    0.weight  32x64      3  1,760
    2.weight   2x32  dense      0
    2,146 parameters became 386 (18.0%).
    """
    check_limits(keep, tol)
    lossless = keep is None and tol is None
    _check_data(data, loss, lossless)
    data = None if data is None else started(data)[1]
    model, verbose = copyable(model), checks.flag("verbose", verbose)
    check_values(model)
    matrices, reasons = find_matrices(model, select, exclude)
    listed = "".join(f" {name}: {why}." for name, why in list(reasons.items())[:3])
    if not matrices:
        raise ValueError(
            "No selected weight can be factored; that takes a linear layer, a convolution, an "
            f"embedding, an attention projection or fused experts.{listed}"
        )
    others = count(model) - sum(matrix.size for matrix in matrices)
    least = others + sum(min(matrix.size_per_rank, matrix.size) for matrix in matrices)
    if keep is not None and math.floor(keep * count(model)) < least:
        raise ValueError(
            f"keep={keep} is out of reach: with every selected weight at rank 1, the model still "
            f"has {math.ceil(1e4 * least / count(model)) / 1e4} of its parameters, "
            f"{others / count(model):.1%} being in other weights. Raise keep, which is a share of "
            f"the whole model, or select more.{listed}"
        )

    # Tensors made in inference mode could neither be differentiated here nor fine-tuned later.
    with torch.inference_mode(False):
        planner = Planner(model, matrices, keep, tol, verbose)
        if data is None:
            cuts, ranks = planner.from_weights()
        else:
            cuts, ranks = planner.from_loss(data, loss) if loss else planner.from_outputs(data)
        small = stamp(planner.build(cuts, ranks))
    if verbose:
        rows = [("weight", "shape", "rank", "saved"), *map(_row, ranks, ranks.values())]
        print(summary(rows, reasons, model, small))
    if verbose and lossless and count(small) == count(model):
        print(
            "No weight has a low enough rank to shrink exactly. After training with mode='prox', "
            "call reg.finish() first; otherwise pass keep= or tol= to approximate."
        )
    return small


def check_limits(keep: float | None, tol: float | None) -> None:
    if keep is not None and tol is not None:
        raise ValueError(f"Got both keep={keep} and tol={tol}; pass one of them, or neither.")
    if keep is not None and checks.number("keep", keep, strict=True) > 1:
        raise ValueError(f"keep is a share of the parameters, so at most 1; got {keep}.")
    if tol is not None and checks.number("tol", tol) >= 1:
        raise ValueError(f"tol is relative to the largest singular value, so below 1; got {tol}.")


def _check_data(data: object, loss: object, lossless: bool) -> None:
    if data is not None and lossless:
        raise ValueError("Got data, which a lossless cut would ignore; pass keep= or tol= as well.")
    if loss is None:
        return
    if not callable(loss) or type(loss).__module__ == "torch.nn.modules.loss":
        raise TypeError(
            f"loss must be a function of (model, batch), but got a {type(loss).__name__}. For "
            "example: lambda model, batch: cross_entropy(model(batch[0]), batch[1])."
        )
    if data is None:
        raise ValueError("Got a loss but no data; pass the batches to evaluate it on as data=.")


def _row(matrix: Matrix, rank: int) -> tuple[str, ...]:
    saved = max(0, matrix.size - rank * matrix.size_per_rank)
    name = matrix.names[0] + (" (tied)" if len(matrix.names) > 1 else "")
    return name, "x".join(map(str, matrix.shape)), str(rank) if saved else "dense", f"{saved:,}"


def summary(rows: list, reasons: Mapping[str, str], model: nn.Module, small: nn.Module) -> str:
    """Return a table, then what was left alone and why, and then the two models' sizes."""
    lines, before, after = [table(rows)], count(model), count(small)
    for reason in dict.fromkeys(reasons.values()):
        first, *others = (name for name, own in reasons.items() if own == reason)
        more = f" and {len(others)} more" if others else ""
        lines.append(f"Left alone: {first}{more} ({reason}).")
    lines.append(f"{before:,} parameters became {after:,} ({after / before:.1%}).")
    return "\n".join(lines)

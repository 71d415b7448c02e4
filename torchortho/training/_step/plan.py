"""How the terms of an attached regularizer are batched, and which rank computes each batch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._core.stacks import batch_entries
from torchortho._model.shards import is_sharded
from torchortho.penalties._base import Penalty
from torchortho.training._step.ranks import Team, check_replicas
from torchortho.training._terms import Term, batches

_Inputs = TypeVar("_Inputs")
_Result = TypeVar("_Result")


class Plan:
    """Batches of trainable terms, and the turns in which the ranks compute them.

    Args:
        group: The process group whose ranks hold equal weights and divide the batches, or None.
        entries: The most entries in a batch on the CPU, in place of the default.
        kind: Gives a term something more that the others in its batch must share.
    """

    def __init__(
        self,
        penalty: Penalty,
        terms: Sequence[Term],
        group: Any = None,
        entries: int | None = None,
        kind: Callable[[Term], Hashable] = lambda term: None,
    ) -> None:
        self.batches: list[list[Term]] = []
        self._rounds: list[tuple[Team | None, list[tuple[int, int]]]] = []
        self._group, self._replicated = group, []
        by_mesh: dict[Hashable, list[Term]] = {}
        for term in terms:
            by_mesh.setdefault(term.weights[0].mesh(), []).append(term)
        for mesh, own in by_mesh.items():
            team = Team.of(mesh, group)
            found = batches(penalty, own, entries, kind, team.size if team else 1)
            self._divide(found, team)
            self._replicated += own if team and mesh is None else []
        self.is_divided = any(team for team, _ in self._rounds)

    def _divide(self, found: list[list[Term]], team: Team | None) -> None:
        """Give each batch, the costliest first, to the rank with the least work so far."""
        first = len(self.batches)
        self.batches += found
        if team is None:
            self._rounds += [(None, [(first + index, 0)]) for index in range(len(found))]
            return
        costs = [sum(term.entries() * min(term.shape[-2:]) for term in batch) for batch in found]
        loads, queues = [0] * team.size, [[] for _ in range(team.size)]  # type: ignore[var-annotated]
        for index in sorted(range(len(found)), key=costs.__getitem__, reverse=True):
            owner = loads.index(min(loads))
            loads[owner] += costs[index]
            queues[owner].append((first + index, owner))
        for turn in range(max(map(len, queues))):
            self._rounds.append((team, [queue[turn] for queue in queues if turn < len(queue)]))

    def map(
        self, read: Callable[[int], _Inputs], compute: Callable[[int, _Inputs], _Result]
    ) -> Iterator[tuple[int, _Result]]:
        """Yield each batch's index and result, on every rank.

        ``read`` may gather shards, so all ranks call it. One alone calls ``compute``, while the
        others are at batches of their own.
        """
        if self._replicated:
            # Not at attach: a model that is not yet wrapped by DDP may differ between ranks.
            terms, self._replicated = self._replicated, []
            check_replicas({w.name: w.tensor() for t in terms for w in t.weights}, self._group)
        for team, turns in self._rounds:
            if team is None:
                yield turns[0][0], compute(turns[0][0], read(turns[0][0]))
                continue
            own: Any = None
            for index, owner in turns:
                inputs = read(index)
                own = (index, inputs) if owner == team.rank else own
            try:
                own = None if own is None else compute(*own)
            except Exception as error:  # It is raised on every rank, or the others would hang.
                own = error
            for index, owner in turns:
                device = self.batches[index][0].weights[0].device()
                yield index, team.share(own, owner, device)


def accumulate(optimizer: Optimizer, pairs: Iterator[tuple[Tensor, Tensor]], factor: float) -> None:
    """Add ``factor`` times each gradient to its parameter's ``.grad``, many in one operation.

    A sparse ``.grad`` stays so, as the optimizer expects. One that it climbs gets the opposite.
    """
    climbed = {id(p) for g in optimizer.param_groups if g.get("maximize") for p in g["params"]}
    queued: dict[Tensor, Tensor] = {}
    waiting = 0
    for parameter, gradient in pairs:
        held, gradient = parameter.grad, -gradient if id(parameter) in climbed else gradient
        if isinstance(optimizer, torch.optim.SparseAdam) if held is None else held.is_sparse:
            dense = torch.zeros_like(parameter).add_(gradient, alpha=factor)
            parameter.grad = (dense if held is None else dense.add_(held)).to_sparse(1)
            continue
        if held is None:  # Fused optimizers need the parameter's own strides.
            held = parameter.grad = torch.zeros_like(parameter)
        if is_sharded(held):
            held.add_(gradient, alpha=factor)
            continue
        # One launch adds in parallel, so it must not list a tied parameter's gradient twice.
        if held in queued or waiting >= batch_entries(gradient.device):
            torch._foreach_add_([*queued], [*queued.values()], alpha=factor)
            queued, waiting = {}, 0
        queued[held] = gradient
        waiting += gradient.numel()
    if queued:
        torch._foreach_add_([*queued], [*queued.values()], alpha=factor)

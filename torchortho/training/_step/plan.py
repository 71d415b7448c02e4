"""How the terms of an attached regularizer are batched, and which rank computes each batch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._model.shards import is_sharded
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import settings_of, traits_of
from torchortho.training._graphs import has_graphs
from torchortho.training._step.ranks import Team, check_replicas
from torchortho.training._terms import Term, batch_entries, batches

_Inputs = TypeVar("_Inputs")
_Result = TypeVar("_Result")


def fingerprint(penalty: Penalty, terms: Sequence[Term], optimizer: Optimizer) -> list[Any]:
    """Return a list that stays equal for as long as a plan, and a graph of its step, is right."""
    groups = [
        (group.get("maximize"), *map(id, group["params"])) for group in optimizer.param_groups
    ]
    return [*map(id, settings_of(penalty)), *groups, *[term.fingerprint() for term in terms]]


class Plan:
    """Batches of trainable terms. Making one raises whatever would stop a step halfway.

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
        # While they are held, no other object can take the ids that are in a fingerprint.
        self._held = settings_of(penalty), [w.parameters() for t in terms for w in t.weights]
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
        leaves = [p for term in terms for p in term.parameters()]
        self.device = leaves[0].device if leaves else torch.device("cpu")
        #: Whether a step can be a CUDA graph. A graph keeps its memory, so the weights must fit a
        #: few batches; larger ones keep the device busy, and have no need of it.
        self.graphable = (
            len({p.device for p in leaves}) == 1
            and has_graphs(self.device)
            and sum(term.entries() for term in terms) <= 2 * batch_entries(self.device)
            and group is None
            and not any(map(is_sharded, leaves))
            and not any(weight.source for term in terms for weight in term.weights)
            and traits_of(penalty).is_builtin
            and not any(isinstance(setting, Tensor) for setting in settings_of(penalty))
            and not (penalty._forward_hooks or penalty._forward_pre_hooks)
        )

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
    targets: list[Tensor] = []
    sources: list[Tensor] = []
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
        targets.append(held)
        sources.append(gradient)
        waiting += gradient.numel()
        if waiting >= batch_entries(gradient.device):
            torch._foreach_add_(targets, sources, alpha=factor)
            targets, sources, waiting = [], [], 0
    if targets:
        torch._foreach_add_(targets, sources, alpha=factor)

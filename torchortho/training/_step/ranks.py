"""Ranks that divide a penalty's matrices between them, and exchange the results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import register_dataclass, tree_leaves, tree_map_only

from torchortho._prox_step.state import ProxState

register_dataclass(ProxState)  # So that its tensors are found and sent one by one.


class _Blank:
    """What a rank must know of a tensor in order to receive it."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        # The order in memory decides the rounding of later sums, so it must be the owner's.
        self.order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)


class Team(NamedTuple):
    """The ranks of a process group or of a device mesh, numbered from 0."""

    #: This rank's group along each axis of the mesh.
    groups: Sequence[Any]

    @classmethod
    def of(cls, mesh: Any, group: Any) -> "Team | None":
        """Return the team of a DTensor's mesh, or else of ``group``; None for a single rank."""
        team = cls(mesh.get_all_groups() if mesh is not None else [] if group is None else [group])
        return team if team.size > 1 else None

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    @property
    def rank(self) -> int:
        rank = 0
        for group in reversed(self.groups):
            rank = rank * group.size() + group.rank()
        return rank

    def share(self, value: Any, owner: int, device: torch.device) -> Any:
        """Return the owner's ``value``, which holds tensors and plain values, on every rank.

        It spreads along one axis after another. If it is an exception, every rank raises it.
        """
        outline = [tree_map_only(Tensor, _Blank, value)]
        sources = []
        for axis, group in enumerate(self.groups):
            stride = math.prod(earlier.size() for earlier in self.groups[:axis])
            reach = stride * group.size()
            if self.rank // reach == owner // reach:  # This line has a rank that holds the value.
                sources.append((group, owner // stride % group.size()))
        for group, source in sources:
            dist.broadcast_object_list(outline, group=group, group_src=source, device=device)
        if isinstance(outline[0], Exception):
            raise value if owner == self.rank else outline[0]
        result = tree_map_only(_Blank, lambda blank: blank.allocate(device), outline[0])
        blanks = tree_leaves(outline[0])
        given = tree_leaves(value if owner == self.rank else result)
        for blank, tensor, own in zip(blanks, tree_leaves(result), given, strict=True):
            if isinstance(blank, _Blank):
                tensor.copy_(own)  # On the other ranks the two are one, and this does nothing.
                for group, source in sources:
                    dist.broadcast(tensor.permute(blank.order), group=group, group_src=source)
        return result


def check_group(group: object) -> Any:
    """Return ``group`` if it is None, or a process group to which this rank belongs."""
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "process_group must be a torch.distributed group that includes this rank, such as "
            f"torch.distributed.group.WORLD, but got {group!r}."
        )
    return group


@torch.no_grad()
def check_replicas(weights: Mapping[str, Tensor], group: Any) -> None:
    """Raise on every rank unless those of ``group`` hold the same weights."""
    summaries = {
        name: torch.stack([w.sum(dtype=torch.float32), w.abs().sum(dtype=torch.float32)]).tolist()
        for name, w in weights.items()
    }
    everyone: list[Any] = [None] * group.size()
    # NCCL sends objects from the current device, which need not be this rank's own.
    with torch.cuda.device_of(next(iter(weights.values()))):
        dist.all_gather_object(everyone, summaries, group=group)
    for other in everyone[1:]:
        for name in {**everyone[0], **other}:
            first, second = everyone[0].get(name), other.get(name)
            if not first or not second or math.dist(first, second) > 1e-5 * first[1]:
                raise ValueError(
                    f"The ranks of process_group hold different values of {name}, so one could not "
                    "compute its penalty for the others. Give the group across which the model is "
                    "replicated, such as DDP's, and not one of tensor or pipeline parallelism."
                )

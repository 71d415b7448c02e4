"""The order in which `ProxStep` is applied around the steps of an optimizer.

    start, pull, observe    before the optimizer's update
    relax, close            after it

``attach`` and the proximal optimizers differ only in where the rows and the state are kept, which
each describes by a `Target`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchortho._core.lockstep import Task, together
from torchortho._core.numerics import full_precision, working
from torchortho._core.products import tf32_off
from torchortho._core.stacks import batch_entries
from torchortho._core.warn import warn_caller
from torchortho._prox_step.state import ProxState
from torchortho._prox_step.step import ProxStep

#: Looking for weights of zeros waits for a GPU, so there it is done once in this many proxes.
_LOOK_EVERY = 32

Inputs = tuple[ProxState, Tensor]
#: Given how to read each target by its index and what to compute from that, yields the indices
#: with their results. The ranks of a distributed run divide the computing between them.
Divide = Callable[
    [Callable[[int], Inputs], Callable[[int, Inputs], Any]], Iterable[tuple[int, Any]]
]


class Target:
    """Rows on which one `ProxStep` acts: a weight, or a stack of weights of one shape."""

    step: ProxStep
    device: torch.device
    #: The state as it is held, which under FSDP2 is in shards.
    state: ProxState
    #: Each weight's name for messages, by something that identifies the weight.
    names: dict[Hashable, str]
    #: The tensors that hold the rows, and what is equal for targets that read the same rows.
    parameters: list[Tensor]
    source: Hashable
    #: The strength and the learning rate of the step under way.
    alpha: float
    lr: float | Tensor = 0.0
    #: Whether the rows are W − W₀, and so carry the rounding errors of the larger W.
    is_update = False

    def rows(self) -> Tensor:
        raise NotImplementedError

    def gradient_length(self, scale: float) -> Tensor:
        """Return the length of each item's gradient as it now stands, divided by ``scale``."""
        raise NotImplementedError

    def write(self, rows: Tensor) -> None:
        raise NotImplementedError

    def whole_state(self) -> ProxState:
        return self.state

    def read(self) -> Inputs:
        return self.whole_state(), self.rows()

    def keep(self, state: ProxState) -> None:
        """Store a state. A sharded target first divides its whole tensors among the ranks."""
        self.state = state


class Driver:
    """Takes targets through their steps, and warns once of each weight that a prox wipes out."""

    def __init__(self) -> None:
        self._closes = 0
        self._alive: set[Hashable] = set()
        self._told: set[Hashable] = set()

    def start(self, targets: Sequence[Target], divide: Divide | None = None) -> None:
        """Give a subgradient to the targets that have none yet."""
        if all(target.step.is_started(target.state) for target in targets):
            return

        def start(index: int, inputs: Inputs) -> tuple[ProxState, Tensor]:
            target = targets[index]
            target.step.start(*inputs, target.alpha, target.lr)
            return inputs[0], target.step.length(inputs[1])

        divide = divide or (lambda read, do: ((i, do(i, read(i))) for i in range(len(targets))))
        looks = []
        for index, (state, size) in divide(lambda index: targets[index].read(), start):
            targets[index].keep(state)
            looks.append(self._look(targets[index], size))
        together(looks)

    def pull(self, target: Target, scale: float = 1.0, *, spring: bool = True) -> Tensor:
        """Return what joins the gradient, to be multiplied by alpha: U, and any spring's force.

        ``scale`` is the factor that the gradients carry, as under loss scaling.
        """
        state = target.whole_state()
        assert state.subgradient is not None
        if state.origin is None and target.step.shortens:
            target.step.shorten(state, target.gradient_length(scale), target.alpha)
            target.keep(state)
        if not spring or state.spring is None or state.origin is None:
            return state.subgradient
        return torch.addcmul(state.subgradient, state.spring, _away(target.rows(), state.origin))

    def observe(self, target: Target, scale: float = 1.0) -> None:
        """Begin a cycle unless one is open, and note the gradient with the pull added to it."""
        state, length = target.state, target.gradient_length(scale)
        if state.origin is None or state.gradient_length is None:
            rows = target.rows()  # The rows of several weights are a copy already.
            state.origin = rows if len(target.parameters) > 1 else rows.clone()
            state.gradient_length = length
            target.keep(state)
        else:  # A rare row of an embedding may have its only gradient late in the cycle.
            state.gradient_length = state.gradient_length.maximum(length)

    def relax(self, target: Target) -> None:
        """Apply the spring by an implicit step of plain SGD, which is stable at any stiffness."""
        if target.state.spring is not None:
            state = target.whole_state()
            assert state.spring is not None and state.origin is not None
            pull = state.spring * (target.lr * target.alpha)
            rows = working(target.rows())
            target.write(torch.addcmul(rows, _away(rows, state.origin), -pull / (1 + pull)))

    def close(
        self,
        targets: Sequence[Target],
        divide: Divide | None = None,
        *,
        slack: float = 0.0,
        final: bool = False,
    ) -> None:
        """End every target's cycle with a prox. The keywords are those of `ProxStep.close`."""
        self._closes += 1

        def close(target: Target, state: ProxState, rows: Tensor) -> Task[Any]:
            step, alpha, lr = target.step, target.alpha, target.lr
            if final and not step.is_pending(state, rows, coarse=target.is_update):
                return state, None
            step.start(state, rows, alpha, lr)
            return state, (yield from step.close(state, rows, alpha, lr, slack=slack, final=final))

        def store(target: Target, state: ProxState, rows: Tensor | None) -> None:
            if rows is not None:
                target.write(rows)
                if target.is_update:  # Adding W₀ has rounded the rows, which needs no further prox.
                    state.size = target.step.length(target.rows())
            target.keep(state)

        def close_and_store(target: Target) -> Task[None]:
            store(target, *(yield from close(target, *target.read())))

        with ExitStack() as precise:
            precise.enter_context(tf32_off())
            for device in {target.device for target in targets}:
                precise.enter_context(full_precision(device))
            if divide is not None:
                for index, result in divide(
                    lambda index: targets[index].read(),
                    lambda index, inputs: together([close(targets[index], *inputs)])[0],
                ):
                    store(targets[index], *result)
            # A GPU's last results are looked at now and then, during a wait that comes anyway.
            late = targets if self._closes % _LOOK_EVERY == 0 else []
            looks = [self._look(one, one.state.size) for one in late if one.device.type != "cpu"]
            for group in _groups([] if divide else targets):
                together([*looks, *map(close_and_store, group)])
                looks = []
        now = [one for one in targets if final or one.device.type == "cpu"]
        together([*looks, *[self._look(one, one.state.size, final) for one in now]])

    def _look(self, target: Target, sizes: Tensor | None, final: bool = False) -> Task[None]:
        """Warn of a weight that has become zero, or if ``final`` of one that has stayed zero."""
        # An update may well be zero, and a single number may be passing through it.
        if sizes is None or sizes.is_meta or target.is_update or max(target.step.shape) == 1:
            return
        alive = yield sizes.reshape(len(target.names), -1).any(1)
        for (key, name), is_alive in zip(target.names.items(), alive, strict=True):
            if is_alive:
                self._alive.add(key)
            elif (final or key in self._alive) and key not in self._told:
                self._told.add(key)
                warn_caller(
                    f"The prox has set all of {name} to zero, so its layer passes nothing on. "
                    "Lower alpha (Regularizer.calibrate suggests one), or name the rank that you "
                    "want with torchortho.constraints.Rank."
                )


def _groups(targets: Sequence[Target]) -> Iterator[list[Target]]:
    """Yield the targets that wait for a GPU together, as many as there is memory for.

    On a CPU there is no wait, and each goes alone so that it stays in the cache. No two of the
    targets may share a weight.
    """
    group: list[Target] = []
    entries = 0
    for target in targets:
        group.append(target)
        entries += math.prod(target.step.shape)
        if target.device.type == "cpu" or entries >= 2 * batch_entries(target.device):
            yield group
            group, entries = [], 0
    yield group


def _away(rows: Tensor, origin: Tensor) -> Tensor:
    """Return rows − origin. If a run was rolled back after a NaN, the origin may still hold it."""
    return (rows - origin).nan_to_num_(0.0, 0.0, 0.0)

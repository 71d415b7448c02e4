"""The order in which `ProxStep` is applied around the steps of an optimizer.

    start, pull and open    before the optimizer's update
    advance                 after it
    finish                  when training ends

``attach`` and the proximal optimizers differ only in where the rows and the state are kept, which
each describes by a `Target`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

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
    #: The state as it is held, which under FSDP2 is in shards.
    state: ProxState
    #: Each weight's name for messages, by something that identifies the weight.
    names: dict[Hashable, str]
    #: The strength and the learning rate of the step under way.
    alpha: float
    lr: float | Tensor = 0.0
    #: Whether the rows are W − W₀, and so carry the rounding errors of the larger W.
    is_update = False

    def rows(self) -> Tensor:
        raise NotImplementedError

    def gradient(self) -> Tensor:
        """Return the rows' gradient, once the pull has been added to it."""
        raise NotImplementedError

    def write(self, rows: Tensor) -> None:
        raise NotImplementedError

    def whole_state(self) -> ProxState:
        return self.state

    def keep(self, state: ProxState) -> None:
        """Hold a state, of which any part may be whole."""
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

        def start(target: Target, state: ProxState, rows: Tensor) -> tuple[ProxState, Tensor]:
            target.step.start(state, rows, target.alpha, target.lr)
            return state, target.step.length(rows)

        for target, (state, size) in _each(targets, start, divide):
            target.keep(state)
            self._see(target, size)

    def pull(self, target: Target, *, spring: bool = True) -> Tensor:
        """Return what joins the gradient, to be multiplied by alpha: U, and any spring's force."""
        state = target.whole_state()
        assert state.subgradient is not None
        if not spring or state.spring is None or state.origin is None:
            return state.subgradient
        return torch.addcmul(state.subgradient, state.spring, target.rows() - state.origin)

    def open(self, target: Target, scale: float = 1.0) -> None:
        """Begin a cycle unless one is open, given the factor that the gradients carry."""
        if target.state.origin is None:
            length, rows = target.step.length(target.gradient()), target.rows()
            # A stack of several weights is a copy already.
            target.state.origin = rows if len(target.names) > 1 else rows.clone()
            target.state.gradient_length = length if scale == 1 else length / scale
            target.keep(target.state)

    def relax(self, target: Target) -> None:
        """Apply the spring by an implicit step of plain SGD, which is stable at any stiffness."""
        if target.state.spring is not None:
            state = target.whole_state()
            assert state.spring is not None and state.origin is not None
            pull = state.spring * (target.lr * target.alpha)
            rows, origin = target.rows().to(pull.dtype), state.origin.to(pull.dtype)
            target.write(rows.lerp(origin, pull / (1 + pull)))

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

        def close(target: Target, state: ProxState, rows: Tensor) -> tuple[ProxState, Any]:
            step, alpha, lr = target.step, target.alpha, target.lr
            if final and not step.is_pending(state, rows, coarse=target.is_update):
                return state, None
            step.start(state, rows, alpha, lr)
            return state, step.close(state, rows, alpha, lr, slack=slack, final=final)

        for target, (state, rows) in _each(targets, close, divide):
            if rows is not None:
                target.write(rows)
                if target.is_update:  # Adding W₀ has rounded the rows, which needs no further prox.
                    state.size = target.step.length(target.rows())
            target.keep(state)
            size = state.size
            if size is not None and (final or size.is_cpu or self._closes % _LOOK_EVERY == 0):
                self._see(target, size, final)

    def _see(self, target: Target, sizes: Tensor, final: bool = False) -> None:
        """Warn of a weight that has become zero. One that began so has until training ends."""
        # An update may well be zero, and a single number may be passing through it.
        if sizes.is_meta or target.is_update or max(target.step.shape) == 1:
            return
        alive = sizes.reshape(len(target.names), -1).any(1).tolist()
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


def _each(
    targets: Sequence[Target],
    compute: Callable[[Target, ProxState, Tensor], Any],
    divide: Divide | None,
) -> Iterable[tuple[Target, Any]]:
    """Yield each target with what ``compute`` makes of its state and its rows."""

    def read(index: int) -> Inputs:
        return targets[index].whole_state(), targets[index].rows()

    if divide is None:
        return ((one, compute(one, *read(index))) for index, one in enumerate(targets))
    results = divide(read, lambda index, inputs: compute(targets[index], *inputs))
    return ((targets[index], result) for index, result in results)

"""A proximal step that minimises loss + alpha·penalty behind any optimizer.

A plain prox after Adam or momentum has the wrong fixed points. Here U, a subgradient of
alpha·penalty, joins the gradient in each of the optimizer's steps. After a cycle of one or more,

    Z = prox(W + sU, s·alpha),    U ← U + (W − Z)/max(s, h),    W ← Z.

At a fixed point ∇loss + U = 0, whatever the preconditioner. The rate h is the distance that a cycle
covers over the length of its longest gradient; s = h is plain proximal gradient.

- Across a kink of the penalty, U is a running mean of −∇loss over s/h cycles. So s is a window
  times h, which holds zeros and rank against gradient noise. The window grows from 1, as the mean
  of all gradients so far would, or it would hold a zero-initialised layer at zero.
- A long sU slows the movement along the structure, and for a non-convex penalty it makes another
  point the prox. So s is limited, and where that takes it below h, dividing by h keeps U stable.
- In a cycle of several steps, W can stray far from a non-convex structure where the loss is flat.
  The caller adds alpha·spring·(W − origin) to the gradient, which makes the method ADMM.

For orthogonal and orthonormal rows U is M W, and the state holds M; see ``_prox.multipliers``. A
spectral prox is taken from a tracked basis; see ``subspace``.

The methods take rows ``(..., T, d)`` and a `ProxState`, which belongs to the caller. Batch items
are independent. ``driver`` calls them in the right order.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchortho._core.autograd import value_and_gradient
from torchortho._core.lockstep import Task
from torchortho._core.numerics import accumulator, certainly_on_cpu, full_precision, select, working
from torchortho._prox_step.state import ProxState
from torchortho._prox_step.subspace import tracked_prox
from torchortho.penalties._prox.multipliers import curvature_of, times
from torchortho.penalties._traits import Traits

_WINDOW = 100.0  # The most cycles that U averages over; for cycles of n steps, this over √n.
_NEWEST = 0.1  # The newest cycle's weight in the two running means whose ratio is the rate.
_PEAK_DECAY = 0.99  # What is left, after one step, of the peak of the loss's gradient.
_REACH = 0.1  # sU is at most about this share of W's length.
_NON_CONVEX_REACH = 0.2  # The same if not convex. At 0.3, Rank can swap directions for ever.
#: The share of their length by which `finish` may move loaded weights, and its most tries.
_STRAY, _PASSES = 0.01, 10
#: From this smaller side, tracking is quicker than a decomposition: on a CPU, and on a GPU, where
#: each decomposition also makes the host wait.
_CPU_SIDE, _GPU_SIDE = 64, 9


class _Cycle(NamedTuple):
    """Numbers for each item, with the item's axes kept. Steps include the factor alpha."""

    moved: Tensor
    #: h, the step of plain proximal gradient, and that of one step of SGD at the learning rate.
    plain: Tensor
    nominal: float | Tensor
    window: Tensor
    finite: Tensor
    #: Whether the item is finite, and the rate at which the optimizer moves it is known.
    usable: Tensor
    #: The most that a prox can change W, if U was a subgradient at the cycle's origin.
    explained: Tensor | float

    @property
    def single(self) -> Tensor:
        """A step no longer than that of plain proximal gradient after one step of the optimizer."""
        return self.plain.clamp_max(self.nominal)


class ProxStep:
    """The step for one penalty, on rows of one shape, once in ``every`` steps of the optimizer."""

    def __init__(self, traits: Traits, shape: tuple[int, ...], every: int = 1) -> None:
        self.traits, self.shape, self.every = traits, shape, every
        self.item = tuple(shape[-self.traits.item_axes :])
        self.axes = tuple(range(-len(self.item), 0))
        self.constrains = self.traits.is_constraint
        self.multipliers = self.traits.multipliers and self.traits.multipliers(self.item)
        self.vector_prox = traits.vector_prox and traits.vector_prox(self.item)
        self.has_builtin_prox = "prox" in traits.builtin_operators
        has_set = bool(self.constrains or traits.critical_step)
        #: Whether U needs `shorten`: under a constraint, or a penalty that vanishes on a sparse or
        #: low-rank set. With a shorter U, the prox of any other could wipe W out on a flat loss.
        self.shortens = has_set and not (self.multipliers or traits.pairs)

    @functools.cached_property
    def _convex(self) -> bool:
        return self.traits.is_convex(self.item[0])

    @functools.cached_property
    def _safe_step(self) -> float:
        """A step at which the prox magnifies no move by much over a tenth; 0 if none is known."""
        return self.traits.critical_step(self.item[0]) / 10 if self.traits.critical_step else 0.0

    def length(self, rows: Tensor) -> Tensor:
        """Return the Euclidean length of each batch item, keeping the item's axes."""
        return vector_norm(rows, dim=self.axes, keepdim=True, dtype=accumulator(rows.dtype))

    def is_started(self, state: ProxState) -> bool:
        """Say whether `start` has nothing to do."""
        lacks_multipliers = self.multipliers and "multipliers" not in state.warm_start
        return state.subgradient is not None and not lacks_multipliers

    @torch.no_grad()
    def start(self, state: ProxState, rows: Tensor, alpha: float, lr: float | Tensor) -> None:
        """Give a new state its subgradient.

        It starts as the penalty's gradient, or else Adam's rate on a nearly flat loss would be so
        high that the first prox wiped W out. It is shortened if a cycle of SGD along it would go
        further than sU may. The multipliers of pairs of rows start at 0 instead: at a large
        alpha they would swell Adam's second moment, and stall W for thousands of steps.
        """
        if self.is_started(state):
            return
        rows = working(rows)
        gradient, M = torch.zeros_like(rows), None
        with full_precision(rows.device):
            if self.multipliers:
                M = self.multipliers.start(self._flat(rows))
                gradient.copy_(self._flat(times(M, self._flat(rows))).reshape(rows.shape))
            elif not self.constrains:
                # A user's penalty may have a prox and no gradient, and then starts at 0 too.
                found = value_and_gradient(self.traits.penalty, rows)[1]
                gradient = gradient if found is None else gradient.copy_(found)
        gradient.nan_to_num_(0.0, 0.0, 0.0)
        travel = self.length(gradient) * (self.every * lr * alpha)
        share = (_REACH * self.length(rows) / travel).nan_to_num_(1.0).clamp_max_(1)
        if state.subgradient is None:
            state.subgradient = gradient.mul_(share)
        if M is not None:
            state.warm_start["multipliers"] = M.reshape(rows.shape[:-2] + M.shape[1:])

    def shorten(self, state: ProxState, loss_gradient: Tensor, alpha: float) -> None:
        """Keep U within twice the recent `length` of the loss's gradient, as a cycle begins.

        At a fixed point the two are equally long. A far longer U tells only how far W began from
        the structure, and it would swell Adam's second moment for thousands of steps.
        """
        assert state.subgradient is not None
        decayed = _or(state.peak, 0.0) * _PEAK_DECAY**self.every
        state.peak = (loss_gradient / alpha).nan_to_num_(0.0, 0.0).clamp_min_(decayed)
        share = (2 * state.peak / self.length(state.subgradient)).nan_to_num_(1.0)
        if not certainly_on_cpu(share >= 1):
            state.subgradient.mul_(share.clamp_max_(1))

    def close(
        self,
        state: ProxState,
        rows: Tensor,
        alpha: float,
        lr: float | Tensor,
        *,
        slack: float = 0.0,
        final: bool = False,
    ) -> Task[Tensor]:
        """End the cycle, and return the rows that replace these, which are left as they were.

        An item that the optimizer made non-finite keeps its value and its state, and so does one
        that it left alone, unless the penalty is a constraint.

        Args:
            slack: For a constraint, the share of its first distance that an item may keep.
            final: Settle the structure to rounding. There need be no open cycle.
        """
        W = working(rows)
        # The origin's memory holds the move, and later each other temporary of the rows' size.
        move = W.clone() if state.origin is None else state.origin.to(W.dtype)
        move, state.origin = torch.sub(W, move, out=move), None
        if final:  # A move far longer than a cycle's is no step: other weights were loaded.
            move.mul_(~(self.length(move) > 3 * _usual_move(state)))
        if state.remainder is not None:
            W = W + state.remainder
        cycle = self._measure(state, move, alpha, lr, final)
        if final and not self.constrains:
            cycle = cycle._replace(explained=torch.inf)  # U then matches W, and W stays put.
        elif final:  # With no move, U may belong to other weights, so just project.
            cycle = cycle._replace(plain=cycle.plain * (cycle.moved != 0))
        if final and state.first_distance is not None:
            state.first_distance.zero_()
        if self.multipliers and not slack:
            result = yield from self._by_multipliers(state, W, move, cycle, final)
        else:
            result = yield from self._by_prox(state, W, move, cycle, slack, final)
            if final and not self.constrains:
                result = yield from self._rematched(state, W, result, cycle)
        applied = cycle.finite if self.constrains else cycle.usable
        rounded = result.to(rows.dtype)
        if rounded.dtype != result.dtype:
            state.remainder = select(applied, result - rounded, _or(state.remainder, 0.0))
        else:  # One from a half-precision run has now been added, and must not be added again.
            state.remainder = None
        rounded = select(applied, rounded, rows)
        state.size = self.length(rounded).where(applied, _or(state.size, -1.0))
        if final or not (slack or self.multipliers or self.tracks(rows)):
            state.unsettled = None
        elif state.unsettled is None:
            state.unsettled = torch.ones_like(cycle.moved)
        return rounded

    def tracks(self, rows: Tensor) -> bool:
        """Say whether a step takes the prox from a tracked basis."""
        small = _CPU_SIDE if rows.is_cpu or rows.dtype == torch.float64 else _GPU_SIDE
        return self.vector_prox is not None and min(rows.shape[-2:]) >= small

    def is_pending(self, state: ProxState, rows: Tensor, *, coarse: bool = False) -> bool:
        """Say whether the rows may have changed since a prox that left them exact.

        ``coarse`` rows carry the rounding of larger numbers, and so never lie in a set exactly.
        """
        if state.origin is not None or state.unsettled is not None:
            return True
        if self.constrains and not (coarse and state.size is not None):
            return bool(self.traits.penalty(rows) != 0)
        if state.size is None:
            return state.subgradient is not None
        allowed = 4 * torch.finfo(state.size.dtype).eps * state.size
        return bool(((self.length(rows) - state.size).abs() > allowed).any())

    def _measure(
        self, state: ProxState, move: Tensor, alpha: float, lr: float | Tensor, final: bool
    ) -> _Cycle:
        moved = self.length(move)
        if state.mean_step is None or state.mean_gradient is None or state.window is None:
            state.mean_step, state.mean_gradient, state.window = (
                torch.zeros_like(moved) for _ in range(3)
            )
        gradient_length, state.gradient_length = _or(state.gradient_length, moved), None
        # 1 if both lengths are positive and finite, and otherwise 0.
        seen = (moved / gradient_length).nan_to_num_(0.0, 0.0).sign_()
        newest, window = _NEWEST * seen, state.window.add_(seen)
        rate = state.mean_step.lerp_(moved.nan_to_num(0.0, 0.0), newest)
        rate = rate / state.mean_gradient.lerp_(gradient_length.nan_to_num(0.0, 0.0), newest)
        # Until there has been a gradient there is no rate, and the learning rate stands in.
        rate = rate.where(window > 0, lr) if isinstance(lr, Tensor) else rate.nan_to_num_(lr)
        window = window.clamp_max_(_WINDOW / math.sqrt(self.every)).clamp_min(1)
        finite = moved < torch.inf
        usable = finite if final else seen.logical_or(gradient_length == 0).logical_and_(finite)
        return _Cycle(moved, rate.mul_(alpha), lr * alpha, window, finite, usable, 2 * moved)

    def _by_prox(
        self, state: ProxState, W: Tensor, move: Tensor, cycle: _Cycle, slack: float, final: bool
    ) -> Task[Tensor]:
        assert state.subgradient is not None
        size, force = self.length(W), self.length(state.subgradient)
        step = self._step_for(state, size, force, cycle)
        shifted = torch.addcmul(W, step, state.subgradient, out=move)
        if self.vector_prox and self.tracks(W) and not final:
            applied, warm = cycle.finite if self.constrains else cycle.usable, state.warm_start
            result = yield from tracked_prox(self.vector_prox, shifted, step, applied, warm)
        else:
            result = self._exact_prox(state, shifted, step, cycle.usable)
        if slack:
            result = self._loosened(state, shifted, result, slack)
        # A user's prox may have returned its input, whose memory is then in use.
        change = torch.sub(W, result, out=move if self.has_builtin_prox else None)
        changed = self.length(change)
        # At a minute alpha the change is rounding noise, which a later, larger alpha would magnify.
        resolved = torch.addcmul(changed, step, force) > 8 * torch.finfo(W.dtype).eps * size
        gain = _gain(cycle, changed, step.maximum(cycle.plain)).mul_(resolved)
        if self.constrains and self.every > 1:
            # Over several steps, gradient noise makes the rate look lower than it is. U would then
            # overshoot, and hold back the directions that the loss is about to favour.
            gain.div_(2)
        if not certainly_on_cpu(changed < torch.inf):
            change.nan_to_num_(0.0, 0.0, 0.0)
        state.subgradient.addcmul_(change, gain)
        return result

    def _rematched(
        self, state: ProxState, W: Tensor, result: Tensor, cycle: _Cycle
    ) -> Task[Tensor]:
        """Repeat the last prox where it moved loaded weights far, because U belonged to others.

        Each pass brings U closer to a subgradient at W, so that the next one moves W less.
        """
        allowed = (_STRAY * self.length(W)).clamp_min(_usual_move(state) / 4)
        for _ in range(_PASSES):
            again = (cycle.moved == 0) & (self.length(W - result) > allowed) & cycle.usable
            if not (yield again.any().reshape(1))[0]:
                break
            cycle = cycle._replace(usable=again)
            renewed = yield from self._by_prox(state, W, torch.empty_like(W), cycle, 0.0, True)
            result = select(again, renewed, result)
        return result

    def _step_for(self, state: ProxState, size: Tensor, force: Tensor, cycle: _Cycle) -> Tensor:
        """Return s·alpha, given the lengths of W and of U/alpha, and set the spring."""
        if self._convex:
            # At an optimum of 0, a share of W's length vanishes and would leave W hovering. The
            # distance covered in a window lets it land, after which there is nothing to slow.
            reach = torch.addcmul(size, cycle.moved, cycle.window)
            reach = reach if state.size is None else reach.div_(state.size != 0)
            reach, least = reach.mul_(_REACH), cycle.plain
        else:
            reach, least = _NON_CONVEX_REACH * size, cycle.single
        longest = reach / force
        if self.every > 1 and not self._convex:
            stretch = longest.clamp_min(self._safe_step).maximum(least)
            state.spring = stretch.reciprocal_().nan_to_num_(0.0, 0.0)
        if safe := self._safe_step:
            # A longer step than is safe snaps W to the structure. Only a large alpha may do that:
            # one that makes the plain step long, or that outweighs the loss's gradient by far.
            outweighs = (reach / (10 * safe * _or(state.peak, torch.inf))).square_()
            longest = longest.fmin(cycle.plain.fmax(safe * outweighs))
            # Adam shrinks entries that compete for one place alike, and a short prox never picks
            # a winner. So the step grows as far as the rate exceeds SGD's, up to five times.
            faster = (cycle.plain / (self.every * cycle.single)).nan_to_num_(1.0).clamp_(1, 5)
            longest = longest.maximum(safe * faster)
        return (cycle.plain * cycle.window).fmin(longest).maximum(least)

    def _exact_prox(self, state: ProxState, rows: Tensor, step: Tensor, usable: Tensor) -> Tensor:
        """Return the prox, and keep its warm start for the items that are ``usable``."""
        batch = rows.shape[: -len(self.item)]
        warm = {k: x.clone() if isinstance(x, Tensor) else x for k, x in state.warm_start.items()}
        if not self.has_builtin_prox:  # A user's prox may refuse NaN, or a step of 0.
            rows, step = select(usable, rows, 0.0), step.where(usable, 1.0)
        result = self.traits.prox(rows, step.reshape(batch), warm)
        for key, new in warm.items():
            old: Any = state.warm_start.get(key)
            alike = isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
            if alike and new.shape[: len(batch)] == batch:
                new = new.where(usable.reshape(batch + (1,) * (new.ndim - len(batch))), old)
            state.warm_start[key] = new
        return result

    def _loosened(self, state: ProxState, rows: Tensor, projected: Tensor, slack: float) -> Tensor:
        """Project onto the points within a distance of the set, relative to the projection."""
        distance = (self.length(rows - projected) / self.length(projected)).nan_to_num_(0.0, 0.0)
        first = state.first_distance = _or(state.first_distance, distance)
        return projected.lerp(rows, (slack * first / distance).nan_to_num_(0.0).clamp_max_(1))

    def _flat(self, rows: Tensor) -> Tensor:
        """Return the rows with one batch axis, and with the multipliers' side first."""
        rows = rows.reshape(-1, *rows.shape[-2:])
        return rows.mT if self.multipliers and self.multipliers.transposed else rows

    def _by_multipliers(
        self, state: ProxState, W: Tensor, move: Tensor, cycle: _Cycle, final: bool
    ) -> Task[Tensor]:
        assert self.multipliers and state.subgradient is not None
        warm = state.warm_start
        M = warm["multipliers"] = warm["multipliers"].to(W.dtype).contiguous()
        M = M.view(-1, *M.shape[-2:])
        curvature = curvature_of(M).view_as(cycle.plain)
        step = (cycle.plain * cycle.window).fmin(curvature.reciprocal()).maximum(cycle.plain)
        # The optimizer stepped along M W as it was at the cycle's origin, which overshoots if h·M
        # is large. An implicit step would be shorter by (I + h·M)⁻¹, so the move is cut to the
        # share 1/(1 + h‖M‖), counting only the part of ‖M‖ that the spring has not yet damped.
        unopposed = curvature if state.spring is None else (curvature - state.spring).clamp_min_(0)
        share = 1 / (1 + unopposed * (cycle.plain if self.every > 1 else cycle.single))
        if self.every > 1:
            state.spring = curvature.minimum(cycle.single.reciprocal())
        flat, step = self._flat(torch.addcmul(W, move, share - 1, out=move)), step * share
        flat, correction, changed = yield from self.multipliers.restore(
            flat, M, step.reshape(-1, 1, 1), final
        )
        gain = _gain(cycle, changed.view_as(step), step)
        M.addcmul_(correction.nan_to_num_(0.0, 0.0, 0.0), gain.reshape(-1, 1, 1))
        result, renewed = (self._flat(x).reshape(W.shape) for x in (flat, times(M, flat)))
        state.subgradient = select(cycle.usable, renewed, state.subgradient)
        return result


def _gain(cycle: _Cycle, changed: Tensor, step: Tensor) -> Tensor:
    """Return the factor with which a prox's change of W goes into the subgradient.

    From a point and a subgradient that match, a convex prox undoes no more than the optimizer did.
    The excess, as in a first projection, tells how far off W was and not how the loss pulls.
    """
    share = (cycle.explained / changed).clamp_max_(1)
    return share.mul_(cycle.usable).div_(step).nan_to_num_(0.0, 0.0)


def _usual_move(state: ProxState) -> Tensor | float:
    """Return the mean length of the recent cycles' moves; NaN before the first."""
    if state.mean_step is None or state.window is None:
        return math.nan
    return state.mean_step / (1 - (1 - _NEWEST) ** state.window)


def _or(field: Tensor | None, default: Any) -> Any:
    return default if field is None else field

"""The bookkeeping that every method shares: counting, the best point, the gap, and stopping."""

import math
import sys
import time
import warnings
from collections.abc import Iterator

from torch import Tensor
from tqdm import tqdm

from torchortho.solvers._lower_bounds import Correction, by_newton, lower_bound
from torchortho.solvers._problem import Problem, Tangent, length
from torchortho.solvers._solution import Record

_PROGRESS_DELAY = 2.0
_REFUTED = (
    "The lower bound {:.9g} is above the objective, {:.9g}, so there is no gap. Is a "
    "Custom(convex=True) loss not convex, or a penalty's dual wrong? If neither is yours, this is "
    "a fault in torchortho."
)


def progress_bar(total: int, wanted: bool) -> tqdm:
    """Return a bar that appears after a delay, and only where a line can be redrawn."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    # With None, tqdm draws on a terminal alone.
    disable = (False if in_notebook else None) if wanted else True
    return tqdm(desc="solve", total=total, leave=False, delay=_PROGRESS_DELAY, disable=disable)


class Run:
    """The progress of one solve. A method iterates over it, and calls `check` when `due`."""

    def __init__(self, problem: Problem, tol: float, max_iter: int, bar: tqdm) -> None:
        self.problem, self.tol, self.max_iter, self.bar = problem, tol, max_iter, bar
        self.weight: Tensor | None = None
        self.objective, self.lower, self.converged = math.inf, -math.inf, False
        self.n_iter, self.history, self.started = 0, list[Record](), time.perf_counter()
        self._scaled_at, self._refuted = math.inf, False
        self.restart()

    def restart(self) -> None:
        """Begin a new start, with a full budget. The best point and bound so far are kept."""
        self.age, self.finished, self._next, self._least = 0, False, 1, math.inf

    def __iter__(self) -> Iterator[int]:
        while not self.finished and self.age < self.max_iter:
            self.age += 1
            self.n_iter += 1
            yield self.age

    @property
    def due(self) -> bool:
        """Whether to report now. A check costs an iteration, so the intervals grow."""
        return self.age >= min(self._next, self.max_iter)

    def allowance(self, objective: float) -> float:
        """Return the excess that counts as converged; it is at least the rounding error."""
        return self.tol * abs(objective) + 64 * self.problem.eps * self.problem.scale

    @property
    def proved(self) -> bool:
        """Whether the best point is known to be a global minimum, to the tolerance."""
        return self.objective - self.lower <= self.allowance(self.objective) < math.inf

    def check(
        self,
        W: Tensor,
        at: Tangent,
        slope: Tensor | None = None,
        objective: float | None = None,
        *,
        proximal: bool = True,
        correct: Correction = by_newton,
        excess: float = 0.0,
    ) -> None:
        """Report W, with the bound from a tangent near it.

        ``slope`` is a subgradient of the objective at W, up to an error of ``excess``. A method
        that is not ``proximal`` has left no multipliers for the bound.
        """
        problem, lower, residual = self.problem, -math.inf, math.inf
        objective = problem.objective(W) if objective is None else objective
        if math.isfinite(objective + at.value) and problem.conjugate is not None:
            if not proximal and problem.alpha and (problem.K is not None or problem.splitting):
                problem.find_multipliers(at)
            slack = self.allowance(objective)
            wanted = -math.inf if self.age >= self.max_iter else objective - slack
            # A slack of 0 skips the bound's search for huge columns, which a short run need not do.
            slack = slack if self.age > 12 or problem.preconditioned else 0.0
            lower = lower_bound(problem, W, at, wanted, slack, correct)
        if slope is not None and not problem.provable:
            residual = problem.unsettled(W, slope, self.tol) + excess
            residual += problem.splitting.disagreement if problem.splitting and proximal else 0.0
        self.report(W, objective, lower, residual)

    def report(self, W: Tensor, objective: float, lower: float, residual: float = math.inf) -> None:
        """Record an iterate. ``residual`` is its lack of stationarity, in the objective's units."""
        problem = self.problem
        if problem.drifting and abs(objective) < self._scaled_at / 4:
            # The rounding errors of a distant start must not pass for those of the answer.
            self.lower -= 16 * problem.eps * problem.scale
            problem.rescale(W)
            self._scaled_at = abs(objective)
        if problem.provable or lower > -math.inf:  # The penalty is ≥ 0, so loss.least bounds too.
            self.lower = max(self.lower, lower, problem.loss.least)
        noise = 8 * problem.eps * problem.scale
        if objective <= self.objective + noise and math.isfinite(objective):
            self.weight, self.objective, self.converged = W.clone(), objective, False
        self._least = min(self._least, objective)
        size = max(problem.scale, abs(self.objective))
        if self._refuted or self.lower > self.objective + problem.eps ** (2 / 3) * size:
            if not self._refuted:  # The bound exceeds the objective by more than rounding.
                message = _REFUTED.format(self.lower, self.objective)
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                self.history = [record._replace(gap=None) for record in self.history]
            self._refuted, self.lower, problem.provable = True, -math.inf, False
        stationary = not problem.provable and residual <= self.allowance(objective) < math.inf
        if self.proved or stationary:
            self.finished = True
            # A start that ends above an earlier one says nothing about the point that is kept.
            as_low = self._least <= self.objective + self.allowance(objective)
            self.converged |= as_low or self.proved
        self.finished |= not math.isfinite(objective)
        gap = abs(self.objective - self.lower) if self.lower > -math.inf else None
        seconds = time.perf_counter() - self.started
        self.history.append(Record(self.n_iter, seconds, self.objective, gap))
        self._next = self.age + min(1 + int(math.sqrt(self.age) / 1.5), 50)
        if not self.bar.disable:
            evidence = "" if gap is None else f", gap {gap:.1e}"
            self.bar.set_postfix_str(f"objective {self.objective:.6g}{evidence}", refresh=False)
            self.bar.update(self.age - self.bar.n)

    def verdict(
        self, W: Tensor, objective: float, doubt: float, tol: float
    ) -> tuple[float | None, bool]:
        """Return the gap and the convergence of W, the best point as the user will get it.

        ``doubt`` is the rounding error of its objective. To that come the effects of rounding each
        column, which are large where big terms cancel, and of any spread that rounding hid.
        """
        problem, loss = self.problem, self.problem.loss
        if loss.scales is not None:
            hidden = loss.blur * problem.far(W) if loss.blur else 0.0
            cancelled = 4 * problem.eps * length(loss.scales * W)
            doubt += math.sqrt(2 * abs(objective)) * (cancelled + hidden)
        rounding = 16 * problem.eps * max(problem.scale, abs(objective))
        gap = abs(objective - self.lower) + rounding + doubt
        # An optimum near 0 can only be met to rounding. The allowance for that is capped, or
        # targets with a large mean, and so a large loss at W = 0, would let a poor fit pass.
        allowed = tol * abs(objective) + min(8 * rounding, 1e-8 * loss.variation)
        excess = gap if self.proved else objective + doubt - self.objective
        return (gap if self.lower > -math.inf else None), bool(self.converged and excess <= allowed)

"""The bookkeeping that every method shares: counting, the best point, the gap, and stopping."""

import math
import sys
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchortho.solvers._problem import Problem, Tangent
from torchortho.solvers._solution import Record

_PROGRESS_DELAY = 2.0


def _is_watched() -> bool:
    """Say whether stderr can redraw a line. A log would keep every redrawing of a bar."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class Run:
    """A method loops over this, and reports whenever a check is `due`."""

    def __init__(self, problem: Problem, tol: float, max_iter: int, progress: bool) -> None:
        self.problem, self.tol, self.max_iter, self.progress = problem, tol, max_iter, progress
        self.weight: Tensor | None = None
        self.objective, self.lower, self.converged = math.inf, -math.inf, False
        self.n_iter, self.history, self.started = 0, list[Record](), time.perf_counter()
        self._bar: Any = None
        self._scaled_at = math.inf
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
        """Whether to report now. A check costs about an iteration, so they thin out."""
        return self.age >= min(self._next, self.max_iter)

    def allowance(self, objective: float) -> float:
        """Return the excess that counts as converged; no less than rounding lets us see."""
        return self.tol * abs(objective) + 64 * self.problem.eps * self.problem.scale

    @property
    def proved(self) -> bool:
        """Whether the best point is known to be a global minimum, to the tolerance."""
        return self.objective - self.lower <= self.allowance(self.objective) < math.inf

    def check(
        self,
        W: Tensor,
        at: Tangent,
        residual: float = math.inf,
        objective: float | None = None,
        *,
        proximal: bool = True,
    ) -> None:
        """Report W, with the bound from a tangent near it."""
        objective = self.problem.objective(W) if objective is None else objective
        lower = -math.inf
        if math.isfinite(objective + at.value):
            wanted = objective - self.allowance(objective)
            wanted = -math.inf if self.age >= self.max_iter else wanted
            lower = self.problem.lower(W, at, wanted, proximal=proximal)
        self.report(W, objective, lower, residual)

    def report(self, W: Tensor, objective: float, lower: float, residual: float = math.inf) -> None:
        """Record an iterate. ``residual`` is its lack of stationarity, in the objective's units."""
        problem = self.problem
        if problem.drifting and abs(objective) < self._scaled_at / 4:
            # The rounding errors of a distant start must not pass for those of the answer.
            self.lower -= 16 * problem.eps * problem.scale
            problem.rescale(W)
            self._scaled_at = abs(objective)
        if problem.provable or lower > -math.inf:  # Then the penalty is ours, and not negative.
            self.lower = max(self.lower, lower, problem.loss._least)
        noise = 8 * problem.eps * problem.scale
        if objective <= self.objective + noise and math.isfinite(objective):
            self.weight, self.objective, self.converged = W.clone(), objective, False
        self._least = min(self._least, objective)
        stationary = not problem.provable and residual <= self.allowance(objective) < math.inf
        if self.proved or stationary:
            self.finished = True
            # A start that ends above an earlier one says nothing about the point that is kept.
            self.converged |= (
                self._least <= self.objective + self.allowance(objective) or self.proved
            )
        self.finished |= not math.isfinite(objective)
        gap = max(self.objective - self.lower, 0.0) if self.lower > -math.inf else None
        seconds = time.perf_counter() - self.started
        self.history.append(Record(self.n_iter, seconds, self.objective, gap))
        self._next = self.age + min(1 + int(math.sqrt(self.age) / 1.5), 50)
        # From the first record, since a first use of torch.optim spends seconds on imports.
        if self.progress and seconds - self.history[0].seconds > _PROGRESS_DELAY and _is_watched():
            self._show(gap)

    def _show(self, gap: float | None) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="solve", total=self.max_iter, initial=self.age, leave=False)
        evidence = "" if gap is None else f", gap {gap:.1e}"
        self._bar.set_postfix_str(f"objective {self.objective:.6g}{evidence}", refresh=False)
        self._bar.update(self.age - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

"""The entry point: checking a problem, choosing its method, and assembling the solution."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho import optim
from torchortho._core import checks
from torchortho._core.numerics import full_precision
from torchortho.losses._base import Custom, Datafit, Loss, as_weight, datafit_of
from torchortho.penalties._base import Penalty, check_penalty
from torchortho.penalties._traits import traits_of
from torchortho.solvers import _gradient
from torchortho.solvers._admm import admm
from torchortho.solvers._gram import gram
from torchortho.solvers._lower_bounds import check_pairwise, pairwise_bound
from torchortho.solvers._problem import Problem, length
from torchortho.solvers._proximal import fista, primal_dual
from torchortho.solvers._solution import ConvergenceWarning, Solution, copied, warm_start
from torchortho.solvers._stopping import Run, progress_bar
from torchortho.solvers._sums import simplified

Method = Callable[..., None]
Start = Tensor | np.ndarray | Solution | None

# In order of preference: "auto" takes the first that applies.
_METHODS: dict[str, Method] = {
    "gram": gram,
    "admm": admm,
    "fista": fista,
    "primal-dual": primal_dual,
    "lbfgs": _gradient.lbfgs,
    "frank-wolfe": _gradient.frank_wolfe,
    "subgradient": functools.partial(_gradient.subgradient, optim.Subgradient),
    "projected-subgradient": functools.partial(_gradient.subgradient, optim.ProjectedSubgradient),
    "rda": _gradient.rda,
}


def _obstacle(solver: str, problem: Problem) -> str | None:
    """Say what a method needs that the problem lacks. The optimizers check the rest themselves."""
    loss, traits, constrained = problem.loss, problem.traits, problem.radius is not None
    if solver == "frank-wolfe":
        return None if constrained else "radius= in place of alpha"
    if solver not in ("admm", "fista", "primal-dual"):
        if constrained:
            return "alpha in place of radius="
        if problem.constraints:
            return "a penalty with a gradient, which a constraint lacks"
    elif constrained and not traits.has("project"):
        return "a norm with a projection"
    elif not (constrained or problem.unpenalised or problem.has_prox):
        return "a penalty with a prox"
    if solver in ("gram", "admm") and not loss.quadratic:
        return "the LeastSquares loss"
    if solver == "gram" and not problem.unpenalised:
        if not loss.shared:
            return "one design for all tasks and no missing targets"
        if problem.K is None:
            return "Orthogonality with power=1, no target and no normalize"
    if solver == "admm" and not problem.convex:
        return "a convex penalty"
    if solver in ("fista", "lbfgs") and not loss.smooth:
        return "a differentiable loss"
    if solver == "primal-dual" and not loss.piecewise:
        return "the HierarchicalHinge loss"
    return None


def _choose(solver: str, problem: Problem) -> str:
    usable = [name for name in _METHODS if _obstacle(name, problem) is None]
    if not problem.loss.factored or (problem.one_sided and problem.preconditioned):
        usable = [name for name in usable if name not in ("gram", "admm")]
    if not usable:
        raise ValueError(f"No solver takes this loss with {problem.penalty!r}; leave out a part.")
    if solver == "auto":
        return usable[0]
    if obstacle := _obstacle(solver, problem):
        raise ValueError(
            f'solver="{solver}" needs {obstacle}. For this loss with {problem.penalty!r}, '
            f'use "auto", which takes "{usable[0]}".'
        )
    return solver


def _weight_of(init: Tensor | np.ndarray | Solution) -> Tensor:
    return as_weight("init", init.weight if isinstance(init, Solution) else init)


def check_terms(loss: Any, penalty: Any, init: Start) -> Datafit:
    """Return what the loss offers, once it and the penalty are known to be usable."""
    if not callable(loss) or isinstance(loss, (type, Penalty)):
        found = f"the class {loss.__name__}" if isinstance(loss, type) else type(loss).__name__
        raise TypeError(
            "loss must come from torchortho.losses or be a function of W, as in "
            f"solve(losses.LeastSquares(X, Y), penalty, alpha), but got {found}."
        )
    check_penalty(penalty)
    if isinstance(loss, (Loss, Datafit)):  # The estimators pass a Datafit of their own.
        return datafit_of(loss) if isinstance(loss, Loss) else loss
    if init is None:
        raise ValueError(
            "A loss that is a bare function needs init=, such as torch.zeros(T, d), to give the "
            "weight's shape. Or wrap it in torchortho.losses.Custom."
        )
    W = _weight_of(init)
    return datafit_of(Custom(loss, W.shape, dtype=W.dtype, device=W.device))


def starting_weight(loss: Datafit, penalty: Penalty, init: Start) -> Tensor:
    """Return a copy of ``init``, or zeros, after checking that loss and penalty accept it."""
    if init is None:
        W = torch.zeros(loss.shape, dtype=loss.working_dtype, device=loss.device)
    else:
        W = loss.checked("init", _weight_of(init))
        if not W.isfinite().all():
            raise ValueError("init holds NaN or infinity; give finite weights, or leave it out.")
        W = W.detach().clone(memory_format=torch.contiguous_format)
    # Let the penalty refuse W's shape now. Orthogonality does that when `Problem` reads its K.
    if not (traits_of(penalty).pairs == "products" and W.ndim == 2):
        checks.scalar(f"{type(penalty).__name__}.forward", penalty(W), ValueError)
    return W


def _with_restarts(method: Method, run: Run, W: Tensor, restarts: int, seed: int) -> None:
    """Run from W, then from random points for as long as no global minimum is proved."""
    problem, generator = run.problem, torch.Generator().manual_seed(seed)
    method(problem, run, W)
    best = problem.warm
    for _ in range(0 if problem.provable else restarts):
        if run.proved or run.weight is None:
            break
        noise = torch.randn(W.shape, dtype=W.dtype, generator=generator, device="cpu").to(W.device)
        start = problem.feasible(noise * ((length(run.weight) or 1.0) / length(noise)))
        before, problem.warm = run.weight, {"prox": {}}
        run.restart()
        method(problem, run, start)
        best = best if run.weight is before else problem.warm
    problem.warm = best


def solve(
    loss: Loss | Callable[[Tensor], Tensor],
    penalty: Penalty,
    alpha: float | None = None,
    *,
    radius: float | None = None,
    solver: str = "auto",
    tol: float = 1e-6,
    max_iter: int = 10_000,
    init: Start = None,
    restarts: int = 0,
    seed: int = 0,
    lr: float | None = None,
    pairwise: str | None = None,
    progress: bool = True,
) -> Solution:
    """Minimise ``loss(W) + alpha·penalty(W)``, or the loss with ``penalty.norm(W) ≤ radius``.

    Args:
        loss: From ``torchortho.losses``, or a differentiable function of W together with ``init``.
        penalty: Any ``Penalty`` with ``reduction="sum"``.
        alpha: The penalty's strength. One of ``torchortho.constraints`` needs none.
        radius: In place of ``alpha``: the bound on a norm, or on each row's for a vector norm.
        solver: ``"auto"``; ``"gram"``, ``"admm"``, ``"fista"``, ``"primal-dual"`` or ``"lbfgs"``;
            or the papers' ``"frank-wolfe"``, ``"subgradient"``, ``"projected-subgradient"`` and
            ``"rda"``.
        tol: The gap at which to stop, relative to the objective. A gap at rounding level is enough.
        max_iter: The most iterations for each start. Stopping short of ``tol`` gives a warning.
        init: A weight to start from, or an earlier ``Solution``, which also warms the solver up.
        restarts: Further runs from random points, unless the minimum is known to be global.
        seed: For those random points. The global generator is not used.
        lr: The first step of the two subgradient methods; by default, estimated from curvature.
        pairwise: ``"closed"`` or ``"sdp"``, to report Vervier et al.'s lower bound (17), by
            ``AtomicNorm.dual`` or by ``AtomicDualSDP``. It needs ``Orthogonality`` with a K whose
            diagonal is the sum of the rest of each row, as with ``gamma="convex"``.
        progress: Show a progress bar once the run has taken two seconds, in a terminal or notebook.

    >>> from torchortho import TraceNorm, losses
    >>> loss = losses.LeastSquares(torch.eye(2), torch.tensor([[3.0, 0.0], [0.0, 0.5]]))
    >>> fit = solve(loss, TraceNorm(), alpha=0.5)
    >>> fit.converged, round(fit.objective, 4), int(torch.linalg.matrix_rank(fit.weight))
    (True, 1.3125, 1)
    """
    datafit = check_terms(loss, penalty, init)
    if radius is not None and traits_of(penalty).parts:
        raise ValueError("A sum takes no radius; add constraints.Ball(norm, radius) to it instead.")
    if traits_of(penalty).is_constraint:
        if radius is not None:
            raise ValueError(f"{penalty!r} is a constraint already, so it takes no radius.")
        alpha = alpha or 1.0  # Every strength gives the same problem.
    if (alpha is None) == (radius is None):
        found = "neither" if alpha is None else "both"
        raise ValueError(f"Give alpha to penalise or radius to constrain, but got {found}.")
    if isinstance(alpha, (str, list, tuple)):
        raise TypeError(
            f"alpha must be one number, but got {alpha!r}. solvers.path takes several, and the "
            'estimators take "auto".'
        )
    alpha = None if alpha is None else checks.number("alpha", alpha)
    radius = None if radius is None else checks.number("radius", radius)
    checks.choice("solver", solver, ("auto", *_METHODS))
    tol, max_iter = checks.number("tol", tol), checks.integer("max_iter", max_iter)
    restarts, seed = checks.integer("restarts", restarts, 0), checks.integer("seed", seed, 0)
    progress = checks.flag("progress", progress)
    if lr is not None and solver not in ("subgradient", "projected-subgradient"):
        raise ValueError(f'lr is for "subgradient" or "projected-subgradient", not {solver=}.')
    options = {} if lr is None else {"lr": checks.number("lr", lr, strict=True)}

    with torch.inference_mode(False), torch.no_grad(), full_precision(datafit.device):
        W = starting_weight(datafit, penalty, init)
        datafit, penalty, strength = simplified(datafit, penalty, alpha or 0.0)
        problem = Problem(datafit, penalty, strength, radius, W)
        if not math.isfinite(problem.origin.value + length(problem.origin.gradient)):
            raise ValueError(
                f"The loss is {problem.origin.value} at the start, or its gradient is not finite. "
                "Rescale the data, or give an init at which both are finite."
            )
        solver = _choose(solver, problem)
        if pairwise is not None:
            checks.choice("pairwise", pairwise, ("closed", "sdp"))
            check_pairwise(problem)
        if isinstance(init, Solution) and init.solver == solver:
            problem.resume(warm_start(init, W.device))
        with progress_bar(max_iter, progress) as bar:
            # Rounding will use up some of the tolerance, above all that of float32 weights.
            run = Run(problem, tol * (0.99 if datafit.dtype == W.dtype else 0.5), max_iter, bar)
            method = functools.partial(_METHODS[solver], **options)
            _with_restarts(method, run, problem.feasible(W), restarts, seed)

        weight = problem.feasible(W) if run.weight is None else run.weight
        if problem.splitting and run.weight is not None:
            exact = problem.splitting.with_structure(weight)
            limit = run.lower if run.proved else run.objective
            if problem.objective(exact) <= limit + run.allowance(run.objective):
                weight = exact
        weight = weight.to(datafit.dtype, copy=True)
        W = weight.to(W.dtype)
        value, intercept, doubt = datafit.as_returned(W)
        objective = value + problem.penalise(W)
        gap, converged = run.verdict(W, objective, doubt, tol)
        solution = Solution(
            weight=weight,
            intercept=intercept,
            objective=objective,
            gap=gap,
            converged=converged,
            n_iter=run.n_iter,
            history=tuple(run.history),
            solver=solver,
            alpha=alpha,
            radius=radius,
            _warm=copied(problem.warm | {"unit": problem.unit}, W.device),
            pairwise_bound=None if pairwise is None else pairwise_bound(problem, W, pairwise),
        )
        kinked = not converged and solver in ("fista", "lbfgs") and problem.at_kink(W)
    if not converged:
        warnings.warn(_complaint(solution, run, tol, kinked), ConvergenceWarning, stacklevel=2)
    return solution


def _complaint(solution: Solution, run: Run, tol: float, kinked: bool) -> str:
    evidence = "no gap" if solution.gap is None else f"a gap of {solution.gap:.3g}"
    if kinked:
        remedy = (
            "The loss is not smooth there: its gradient jumps, and the steps shrink to nothing at "
            'the kink. Smooth it, as huber_loss does abs, or use solver="subgradient".'
        )
    elif run.converged:
        remedy = (
            "The rest is rounding error. Raise tol, use float64, or subtract the means of columns "
            "and targets that lie far from 0."
        )
    elif run.age >= run.max_iter:
        slow = solution.solver.endswith(("gradient", "rda"))
        remedy = "Raise max_iter or tol, or go on from here with init="
        remedy += ", or try solver='auto'." if slow else "."
    elif run.finished:
        remedy = "The objective became non-finite; lower lr, or rescale the data."
    else:
        remedy = "It can make no more progress, as happens at a kink of a penalty with no prox."
    return (
        f"The {solution.solver} solver stopped after {solution.n_iter} iterations at an objective "
        f"of {solution.objective:.6g} with {evidence}, short of tol={tol:g}. {remedy}"
    )

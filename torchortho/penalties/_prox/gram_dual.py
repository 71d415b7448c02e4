"""The T × T dual of a quadratic plus the orthogonality penalty.

With G = W Wᵀ and w_k the columns of W, the problem is

    min_W  Σ_k (a_k ‖w_k‖²/2 − b_k·w_k) + ½ Σ_ij C_ij |G_ij|.

The prox has every a_k equal, and least squares takes this form in the eigenbasis of XᵀX. The
penalty is the largest ½⟨S, G⟩ over symmetric S with S_ii = C_ii and |S_ij| ≤ C_ij. For a fixed S
that keeps every a_k I + S positive definite, w_k = (a_k I + S)⁻¹ b_k, and −½⟨B, W⟩ is a lower
bound that is concave in S, with gradient G/2. `Ascent` maximises it. If the bound meets the
objective then W is a global minimum, convex C or not.

Otherwise the best S lies on the edge of positive definiteness, where the ascent can take no step.
`descend` then uses the proximal-point method: each step adds enough curvature around the current W
to move the edge away, and is solved by the same ascent.

Everything here is float64 with one leading batch axis.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, fixed_noise

EPS = torch.finfo(torch.float64).eps
VANISHED = 1e-12  # A row that shrinks by this factor is zero.
_TINY = 1e-300  # Keeps a divisor above 0.
_MEMORY = 8  # A trial is accepted if it beats the worst of this many earlier bounds.
_JAMMED = 1e-5  # The ascent has jammed once positive definiteness allows no rate above this.
_DAMPING = 1e-4  # The share of `Ascent.ballast` that is added to the Hessian's diagonal.


def _dot(A: Tensor, B: Tensor) -> Tensor:
    """Return ⟨A, B⟩ for each item."""
    if len(A) == 1:
        return torch.dot(A.reshape(-1), B.reshape(-1))[None]
    return (A * B).sum((-2, -1))


def _host(*scalars: Tensor) -> np.ndarray:
    """Fetch per-item scalars, one row each, in a single transfer."""
    return torch.stack(scalars).cpu().numpy()


def _paired(u: Tensor, v: Tensor) -> Tensor:
    """Return u vᵀ + v uᵀ for columns u and v."""
    return (u * v.mT).addcmul_(v, u.mT)


class Quadratic(NamedTuple):
    """The data of the module's problem."""

    linear: Tensor  # B, (batch, T, m)
    curvature: Tensor  # a, (batch, 1, m), or (batch, 1, 1) if all are equal
    coupling: Tensor  # C, (batch, T, T)

    def select(self, index: np.ndarray | slice) -> "Quadratic":
        return Quadratic(*(field[index] for field in self))

    def diagonal(self) -> Tensor:
        """Return C_ii as (batch, T, 1)."""
        return self.coupling.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)

    def uncoupled(self) -> Tensor:
        """Return the minimiser when the pairs are ignored."""
        return self.linear / (self.curvature + self.diagonal()).clamp_min(_TINY)

    def penalty(self, W: Tensor) -> Tensor:
        """Return the penalty, counting products within rounding error of 0 as 0."""
        size = torch.bmm(W, W.mT).abs_()
        length = size.diagonal(dim1=-2, dim2=-1).sqrt().unsqueeze(-1)
        return 0.5 * _dot(self.coupling, size * (size > NOISE * EPS * length * length.mT))

    def objective(self, W: Tensor) -> Tensor:
        return _dot(W, 0.5 * self.curvature * W - self.linear) + self.penalty(W)

    def best(self, *candidates: Tensor) -> Tensor:
        """Return the first candidate of least objective, for a batch of one."""
        return min(candidates, key=lambda W: self.objective(W).nan_to_num(math.inf).item())


class Iterate(NamedTuple):
    """A dual variable and what follows from it."""

    S: Tensor
    W: Tensor
    G: Tensor
    hessian: Tensor  # its diagonal, one entry per pair
    squares: Tensor  # G_ii, (batch, T, 1)
    stretch: np.ndarray  # the largest diagonal entry of an inverse: it explodes near the edge
    bound: np.ndarray  # −inf where the inner system is not positive definite


def evaluate(problem: Quadratic, S: Tensor) -> Iterate:
    """Minimise over W at a fixed S."""
    B, a = problem.linear, problem.curvature
    if a.shape[-1] == 1:
        system = S.clone()
        system.diagonal(dim1=-2, dim2=-1).add_(a[..., 0])
        factor, info = torch.linalg.cholesky_ex(system.mT)
        failed = info.cpu().numpy() != 0
        if failed.any():
            factor[info != 0] = torch.eye(S.shape[-1], dtype=S.dtype, device=S.device)
        inverse = torch.cholesky_inverse(factor).mT
        W = torch.bmm(inverse, B)
        G = torch.bmm(W, W.mT)
        squares = G.diagonal(dim1=-2, dim2=-1).unsqueeze(-1).contiguous()
        softness = inverse.diagonal(dim1=-2, dim2=-1).unsqueeze(-1).contiguous()
        hessian = _paired(softness, squares)
    else:
        values, vectors = torch.linalg.eigh(S)
        shifted = values.unsqueeze(-1) + a
        failed = shifted.amin((-2, -1)).cpu().numpy() <= 0
        if failed.any():
            shifted.masked_fill_(shifted <= 0, 1.0)
        inverse = shifted.reciprocal_()
        W = torch.bmm(vectors, torch.bmm(vectors.mT, B).mul_(inverse))
        G = torch.bmm(W, W.mT)
        squares = G.diagonal(dim1=-2, dim2=-1).unsqueeze(-1).contiguous()
        softness = torch.bmm(vectors.square(), inverse)
        half = torch.bmm(softness, W.square().mT)
        hessian = half + half.mT
    stretch, product = _host(softness.amax((-2, -1)), _dot(B, W))
    return Iterate(S, W, G, hessian, squares, stretch, np.where(failed, -math.inf, -0.5 * product))


def _choose(mask: np.ndarray, first: Iterate, second: Iterate) -> Iterate:
    if mask.all():
        return first
    if not mask.any():
        return second
    there = torch.as_tensor(mask, device=first.S.device).view(-1, 1, 1)

    def pick(x: Any, y: Any) -> Any:
        return torch.where(there, x, y) if isinstance(x, Tensor) else np.where(mask, x, y)

    return Iterate(*map(pick, first, second))


class Ascent:
    """The spectral projected gradient method (Birgin, Martínez and Raydan, 2000) on the dual.

    The gradient is scaled by the Hessian's diagonal. The rate is Barzilai and Borwein's short one
    when that is under half their long one, and otherwise the long one. A rejection quarters it.
    Each `step` evaluates one trial, which every item accepts or rejects on its own. The few
    scalars that steer an item are kept on the host.
    """

    def __init__(self, problem: Quadratic, S: Tensor | None = None) -> None:
        lengths = problem.diagonal()
        diagonal = torch.diag_embed(lengths[..., 0])
        self.low = 2 * diagonal - problem.coupling
        stiffness = problem.curvature + lengths
        free = problem.linear / stiffness
        self.reach = torch.linalg.vector_norm(free, dim=-1, keepdim=True)
        # The Hessian's entry for two vanishing rows tends to 0, and a step divided by it would
        # leave the positive definite region. The ballast is that entry's size before they shrink.
        energy = (free * problem.linear).sum(-1, keepdim=True)
        energy = energy.div_(stiffness.amax(-1, keepdim=True).square_()).clamp_min_(_TINY)
        self.ballast = torch.minimum(energy, energy.mT)
        self.damping = _DAMPING
        self.stiffness = stiffness.amin((-2, -1)).cpu().numpy()
        self.rate = np.ones_like(self.stiffness)
        point = evaluate(problem, diagonal if S is None else S.clamp(self.low, problem.coupling))
        for factor in (0.9, 0.7, 0.5, 0.0):
            feasible = point.bound > -math.inf
            if feasible.all():
                break
            point = _choose(feasible, point, evaluate(problem, diagonal.lerp(point.S, factor)))
        self.restart(problem, point)

    def restart(self, problem: Quadratic, point: Iterate) -> None:
        """Go on from ``point``, in a problem with the same coupling and rows of similar length."""
        self.problem = problem
        self.recent = point.bound[:, None].repeat(_MEMORY, 1)
        self.limit = np.full_like(self.rate, math.inf)  # on the rate, once the edge has been met
        self._arrive(point)

    def _arrive(self, point: Iterate) -> None:
        self.point = point
        self.length = point.squares.sqrt()
        self.metric = torch.add(point.hessian, self.ballast, alpha=self.damping)
        # Products within rounding error count as 0, or long rows' noise would set the rate.
        noise = _paired(EPS * self.reach, self.length)
        self.gradient = point.G - point.G.clamp(-noise, noise)
        self.direction = self.gradient / self.metric

    @property
    def move(self) -> Tensor:
        """The change in S that a step at rate 1 would make."""
        S = self.point.S
        return (S + self.direction).clamp_(self.low, self.problem.coupling).sub_(S)

    def keep(self, mask: np.ndarray) -> None:
        """Drop the other items from the batch."""
        for name, value in vars(self).items():
            if isinstance(value, (Tensor, np.ndarray)):
                setattr(self, name, value[mask])
        self.problem = self.problem.select(mask)
        fields: list[Any] = [field[mask] for field in self.point]
        self.point = Iterate(*fields)

    def step(self) -> None:
        old = self.point
        rate = torch.as_tensor(self.rate[:, None, None], device=old.S.device)
        S = torch.addcmul(old.S, rate, self.direction).clamp_(self.low, self.problem.coupling)
        new = evaluate(self.problem, S)
        accepted = new.bound >= self.recent.min(1) * (1 + 1e-13)
        s = S - old.S
        y = (old.G - new.G).mul_(s.sign().abs_())
        ss, sy, yy = _host(_dot(s * self.metric, s), _dot(s, y), _dot(y / self.metric, y))
        with np.errstate(all="ignore"):
            long, short = ss / sy, sy / yy
            spectral = np.where(short < 0.5 * long, short, long)
            spectral = np.where(spectral > 0, spectral, 1.0).clip(1e-8, 1e6)
            self.limit = np.where(new.bound > -math.inf, 2 * self.limit, 0.25 * self.rate)
        self.rate = np.minimum(np.where(accepted, spectral, 0.25 * self.rate), self.limit)
        self.recent[accepted] = np.column_stack([self.recent[:, 1:], new.bound])[accepted]
        if accepted.any():
            self._arrive(_choose(accepted, new, old))

    def jammed(self, condition: float) -> np.ndarray:
        """Say which items have met the edge, or made the inner system ``condition`` times worse."""
        return (self.point.stretch * self.stiffness > condition) | (self.limit < _JAMMED)

    def residual(self, vanished: float) -> np.ndarray:
        """Return the largest cosine among the pairs whose S_ij is not held by its bound.

        Rows shorter than ``vanished`` times their uncoupled length count as zero.
        """
        scale = self.length.reciprocal().masked_fill_(self.length <= vanished * self.reach, 0.0)
        cosines = (self.move * self.metric).abs_().mul_(scale).mul_(scale.mT)
        return cosines.amax((-2, -1)).cpu().numpy()

    def primal(self, vanished: float) -> Tensor:
        """Return W, with exact zeros in the rows that `residual` counts as zero."""
        return self.point.W.masked_fill(self.length <= vanished * self.reach, 0.0)


def orthogonalised(W: Tensor) -> Tensor:
    """Return Gram–Schmidt's rows, longest remainder first, and zeros once the rank is spent."""
    rest, result = W[0].clone(), torch.zeros_like(W[0])
    floor = 1e-16 * rest.square().sum(-1)
    for _ in range(min(rest.shape)):
        squares = rest.square().sum(-1)
        squares = squares.masked_fill(squares <= floor, 0.0)
        i = int(squares.argmax())
        if squares[i] == 0:
            break
        result[i] = rest[i]
        for _ in range(2):
            rest -= torch.outer(rest @ result[i] / squares[i], result[i])
    return result[None]


def starting_point(problem: Quadratic, *candidates: Tensor) -> Tensor:
    """Return the best of a few cheap guesses for one item, nudged off any symmetry.

    Identical rows would stay identical for ever, at a saddle.
    """
    free = problem.uncoupled()
    best = problem.best(free, orthogonalised(free), *candidates)
    size = free.square().mean(-1, keepdim=True).sqrt()
    return best + 1e-3 * size * fixed_noise(free.shape, free)


def descend(problem: Quadratic, W: Tensor, S: Tensor) -> Iterator[tuple[Ascent, Tensor]]:
    """Take accelerated proximal-point steps on one item, from W and the multipliers S.

    The momentum is Nesterov's, restarted when it points uphill (O'Donoghue and Candès, 2015). Each
    step adds a quadratic around the current W, which raises every a_k to twice what S needs for
    positive definiteness; that level is renewed every 8 steps, and raised by half at the edge.

    After every evaluation this yields the ascent on that subproblem, and the Lagrangian's gradient
    W diag(a) − B + S W. A stationary point has that gradient and the ascent's residual both zero.
    """
    # The part of the diagonal that all rows share is curvature like any other.
    B, shared = problem.linear, problem.diagonal().min().item()
    a = problem.curvature + shared
    reach = torch.linalg.vector_norm(problem.uncoupled(), dim=-1, keepdim=True)
    scale = max(_dot(B, problem.uncoupled()).item(), _TINY)
    ascent, centre, momentum, blocked = None, W, 0, False
    level = 2 * a.mean().item()
    for age in itertools.count():
        if blocked or age % 8 == 0:
            needed = 2 * (shared - torch.linalg.eigvalsh(S[0])[0].item())
            level = max(needed, (1.5 if blocked else 0.5) * level, a.min().item())
        pull = (level - a).clamp_min(0.0)
        local = Quadratic(B + pull * centre, problem.curvature + pull, problem.coupling)
        if ascent is None:
            ascent = Ascent(local, S)
            ascent.reach = reach
        else:
            ascent.restart(local, evaluate(local, S))
        for _ in range(50):
            ascent.step()
            shift = centre - ascent.point.W
            gradient = pull * shift
            yield ascent, gradient
            blocked = bool(ascent.limit[0] < math.inf or ascent.point.stretch[0] * level > 10)
            # The subproblem is solved well enough once its error is small beside the step.
            error, progress = _host(_dot(ascent.move, ascent.gradient), _dot(gradient, shift))[:, 0]
            if blocked or error <= 0.3 * progress:
                break
        S = ascent.point.S
        if blocked:
            centre, momentum = W, 0
            continue
        # The damping falls with the steps' length, or it would slow rows that are short but alive.
        ascent.damping = min(_DAMPING, max(math.sqrt((abs(error) + progress) / scale), 1e-12))
        new = ascent.point.W
        momentum = 0 if _dot(gradient, new - W) > 0 else momentum + 1
        centre, W = new + max(momentum - 1, 0) / (momentum + 2) * (new - W), new

"""Sets for weights to stay in, under any optimizer.

A constraint is a penalty that is 0 on its set, to rounding, and infinite off it. Its ``prox`` is
the projection, so alpha has no effect. It works wherever a prox does: ``mode="prox"``,
``ProxAdam``, ``ProxSGD`` and ``solve``. It has no gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import not_differentiable
from torchortho._core.numerics import NOISE, full_precision, widest, working
from torchortho._linalg.decomposition import Decomposition, spectral_shrink
from torchortho._linalg.rows import lengths, rescaled
from torchortho.penalties._base import Penalty, WarmStart
from torchortho.penalties._builtin import Builtin
from torchortho.penalties._conjugates import Conjugate, OfNonNegative, OfNorm
from torchortho.penalties._prox.multipliers import OrthonormalRows
from torchortho.penalties._spectral import TraceNorm
from torchortho.penalties._traits import Traits, VectorProx, traits_of

__all__ = [
    "Ball",
    "Constraint",
    "NonNegative",
    "Orthonormal",
    "Rank",
    "Sparse",
    "SpectralBound",
    "UnitRows",
]


class Constraint(Builtin):
    """The base of the constraints. A subclass defines ``nearest``, and may define ``is_convex``."""

    def nearest(self, W: Tensor) -> Tensor:
        """Return the point of the set that is nearest to W.

        A subclass's own ``nearest`` receives a copy of one matrix, or vector, at a time.
        """
        with full_precision(self._checked("W", W).device):
            return self._project(W).to(W.dtype)

    def _project(self, W: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define nearest(W).")

    def _traits(self) -> Traits:
        return super()._traits()._replace(is_constraint=True, distance=self._distance)

    def _checked(self, name: str, W: Tensor) -> Tensor:
        return checks.penalised(name, W, traits_of(self).least_axes)

    def _lacks(self, operator: str, alternative: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} is a constraint, whose one operator is prox(W): the projection "
            "onto its set."
        )

    def _lengths(self, W: Tensor) -> Tensor:
        return lengths(W.detach().flatten(-min(W.ndim, traits_of(self).item_axes)))

    @torch.no_grad()
    def _distance(self, W: Tensor) -> Tensor:
        """Return each item's Euclidean distance from the set."""
        W = working(W.detach())
        return self._lengths(W - self._nearest_each(W))

    def _values(self, W: Tensor) -> Tensor:
        distance = self._distance(W)
        noise = max(NOISE * torch.finfo(distance.dtype).eps, torch.finfo(W.dtype).eps)
        value = torch.where(distance > noise * self._lengths(W), torch.inf, 0 * distance)
        return not_differentiable(value, traits_of(self).no_gradient(), W)

    def _nearest_each(self, W: Tensor) -> Tensor:
        if type(self).nearest is Constraint.nearest:
            return self.nearest(W)
        if W.ndim > 2:
            return torch.stack([self._nearest_each(item) for item in W]) if len(W) else W.clone()
        with full_precision(W.device):
            found = self.nearest(working(W).clone())
        if not isinstance(found, Tensor) or found.shape != W.shape:
            raise ValueError(
                f"{type(self).__name__}.nearest must return a tensor of shape {tuple(W.shape)}, "
                f"but gave {getattr(found, 'shape', found)}."
            )
        return found.to(W.dtype)

    def prox(
        self, W: Tensor, step: float | Tensor = 1.0, *, state: WarmStart | None = None
    ) -> Tensor:
        """Return the point of the set that is nearest to W. ``step`` and ``state`` are ignored."""
        if not isinstance(step, Tensor):
            checks.number("step", step)
        return self._nearest_each(self._checked("W", W))


class _Scaled(Constraint):
    """The base of the constraints whose rows all have the length ``scale``."""

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__(scale=scale)

    def _derive(self, **settings: Any) -> None:
        checks.number("scale", settings["scale"], strict=True)


class Orthonormal(_Scaled):
    """``W Wᵀ = scale²·I``: orthogonal rows of length ``scale`` > 0; columns instead if T > d.

    A training step costs a few matrix products. ``prox`` costs one SVD, and is not differentiable.

    >>> Orthonormal().prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([1., 1.])
    """

    def _traits(self) -> Traits:
        def multipliers(shape: tuple[int, ...]) -> OrthonormalRows:
            return OrthonormalRows(float(self.scale), self.prox, shape[0] > shape[1])

        soft = f"Orthogonality(power=2, target={self.scale**2:g})"
        return super()._traits()._replace(soft_penalty=soft, multipliers=multipliers)

    def _project(self, W: Tensor) -> Tensor:
        if W.shape[-2] > W.shape[-1]:
            return self._project(W.mT).mT
        # The SVD completes the rows of a matrix of deficient rank, which a Gram matrix could not.
        parts = Decomposition(W.detach().to(widest(W.device)), "svd")
        result = parts.compose(0 * parts.sigma + self.scale)
        return not_differentiable(result, "Orthonormal's projection is not differentiable.", W)


class SpectralBound(Constraint):
    """A positive ``bound`` on the largest singular value σ₁, which makes a linear layer Lipschitz.

    A ``Regularizer`` with no ``layout`` bounds a convolution itself, on inputs of any size. Given
    ``layout="conv"``, it bounds only the matrix of filters.

    >>> SpectralBound(1.0).prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([1.0000, 0.5000])
    """

    def __init__(self, bound: float = 1.0) -> None:
        super().__init__(bound=bound)

    def _derive(self, **settings: Any) -> None:
        checks.number("bound", settings["bound"], strict=True)

    def _traits(self) -> Traits:
        def conjugate(alpha: float, radius: float | None, W: Tensor) -> Conjugate:
            return OfNorm(TraceNorm().norm, False, alpha, self.bound)

        clip = VectorProx(lambda sigma, _: sigma.clamp_max(self.bound), bound=float(self.bound))
        stated = super()._traits()._replace(soft_penalty="OperatorNorm()")
        return stated._replace(conjugate=conjugate, vector_prox=lambda shape: clip)

    def _project(self, W: Tensor) -> Tensor:
        return spectral_shrink(W, "auto", lambda sigma: sigma.clamp_max(self.bound))[0]

    def is_convex(self, T: int) -> bool:
        return True


class _Counted(Constraint):
    """The base of the constraints that bound a count, given as ``k`` or as a share ``keep``."""

    def __init__(self, k: int | None = None, *, keep: float | None = None) -> None:
        super().__init__(k=k, keep=keep)

    def _derive(self, **settings: Any) -> None:
        k, keep, kind = settings["k"], settings["keep"], type(self).__name__
        if (k is None) == (keep is None):
            raise ValueError(
                f"Give k, or the share of entries to keep, as in {kind}(8) or {kind}(keep=0.5); "
                f"got {'neither' if k is None else 'both'}."
            )
        if isinstance(k, float) and 0 < k < 1:
            raise TypeError(f"k must be an integer; for a share of the entries, pass keep={k}.")
        if k is not None:
            checks.integer("k", k)
        elif checks.number("keep", keep, strict=True) > 1:
            raise ValueError(f"keep is a share, so it must be at most 1; got {keep}.")

    def _count(self, whole: float) -> int:
        """Return k, given the count that would keep every entry."""
        # The margin keeps a product such as 0.29 · 100 from rounding down to 28.
        return int(self.k or max(1, (self.keep or 0) * whole + 1e-9))


class Rank(_Counted):
    """A bound on the rank, given as ``k`` or as ``keep``.

    To lower the rank of a trained model, attach it with ``ramp=``.

    Args:
        k: The largest rank, a whole number from 1.
        keep: A share in (0, 1]. Each T × d matrix gets the rank whose two factors hold that share
            of its entries: ``⌊keep·T·d/(T + d)⌋``, but at least 1.

    >>> Rank(1).prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([3., 0.])
    """

    def _rank(self, T: int, d: int) -> int:
        return min(T, d, self._count(T * d / (T + d)))

    def _traits(self) -> Traits:
        def vector_prox(shape: tuple[int, ...]) -> VectorProx:
            k = self._rank(*shape)

            def keep_largest(sigma: Tensor, _: Tensor) -> Tensor:
                largest, index = sigma.topk(k, sorted=False)
                return torch.zeros_like(sigma).scatter_(-1, index, largest)

            return VectorProx(keep_largest, rank=k)

        soft = "TraceNorm()" if self.k is None else f"LowRank({self.k})"
        return super()._traits()._replace(soft_penalty=soft, vector_prox=vector_prox)

    def _project(self, W: Tensor) -> Tensor:
        k, side = self._rank(*W.shape[-2:]), min(W.shape[-2:])
        if k == side:
            return W.clone()
        kept = torch.arange(side, device=W.device) < k
        return spectral_shrink(W, "auto", lambda sigma: sigma * kept)[0]


class Sparse(_Counted):
    """At most ``k`` ≥ 1 non-zeros in each row.

    Given a share ``keep`` in (0, 1] instead, a row of d entries keeps ``⌊keep·d⌋``, but at least 1.

    >>> Sparse(2).prox(torch.tensor([3.0, 0.5, -2.0]))
    tensor([ 3.,  0., -2.])
    """

    _item_axes = 1

    def _traits(self) -> Traits:
        soft = "L1Norm()" if self.k is None else f"KSparse({self.k})"
        return super()._traits()._replace(soft_penalty=soft)

    def _project(self, W: Tensor) -> Tensor:
        index = W.abs().topk(min(W.shape[-1], self._count(W.shape[-1])), sorted=False).indices
        return torch.zeros_like(W).scatter(-1, index, W.gather(-1, index))


class UnitRows(_Scaled):
    """Rows of length ``scale`` > 0, as in a sparse autoencoder's decoder.

    A row of zeros gets that length in its first entry.

    >>> UnitRows().prox(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """

    _item_axes = 1

    def _project(self, W: Tensor) -> Tensor:
        old = lengths(W)
        rows = rescaled(W, old, torch.full_like(old, self.scale))
        rows[..., 0] += self.scale * (old == 0).to(old.dtype)
        return rows


class NonNegative(Constraint):
    """No negative entry, in a weight of any shape.

    >>> NonNegative().prox(torch.tensor([3.0, -2.0]))
    tensor([3., 0.])
    """

    _item_axes = 1

    def __init__(self) -> None:
        super().__init__()

    def _checked(self, name: str, W: Tensor) -> Tensor:
        return checks.weights(name, W, 1)

    def _traits(self) -> Traits:
        return super()._traits()._replace(conjugate=lambda *_: OfNonNegative())

    def _project(self, W: Tensor) -> Tensor:
        # Adding 0·W keeps −∞ from passing for a finite weight.
        return W.clamp_min(0).add(W, alpha=0)

    def is_convex(self, T: int) -> bool:
        return True


class Ball(Constraint):
    """``norm.norm(W) ≤ radius``: a bound on any norm that has a projection.

    The norm's ``squared`` is ignored, and a norm of vectors bounds each row. On this class,
    ``norm`` is the penalty that was passed in, and not the method that other penalties have.

    >>> Ball(TraceNorm(), 2.0).prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([2., 0.])
    """

    norm: Penalty

    def __init__(self, norm: Penalty, radius: float) -> None:
        super().__init__(norm=norm, radius=radius)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        norm = settings["norm"]
        if not isinstance(norm, Penalty) or not traits_of(norm).has("project"):
            raise TypeError(
                "norm must be a Penalty with a projection, such as TraceNorm(), KSupportNorm(3) "
                f"or AtomicNorm(), but got {norm!r}."
            )
        checks.number("radius", settings["radius"])
        return {"_item_axes": traits_of(norm).item_axes}

    def _traits(self) -> Traits:
        ball = traits_of(self.norm)
        stated = super()._traits()._replace(soft_penalty=repr(self.norm))
        # Training's approximate SVD underestimates the largest values, which dominate for p > 2.
        is_trackable = ball.family and ball.family.p <= 2
        if ball.vector_prox and is_trackable and "project" in ball.builtin_operators:
            stated = stated._replace(vector_prox=partial(ball.vector_prox, radius=self.radius))
        if (of_norm := ball.conjugate) is None:
            return stated
        return stated._replace(conjugate=lambda alpha, _, W: of_norm(alpha, self.radius, W))

    def _project(self, W: Tensor) -> Tensor:
        if "project" in traits_of(self.norm).builtin_operators or W.ndim <= 2:
            return self.norm.project(W, self.radius)
        return torch.stack([self._project(item) for item in W])

    def is_convex(self, T: int) -> bool:
        return True

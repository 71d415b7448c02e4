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
from torchortho._core.numerics import NOISE, accumulator, full_precision, widest
from torchortho._linalg import Decomposition, spectral_shrink
from torchortho.penalties._base import Penalty, WarmStart
from torchortho.penalties._builtin import Builtin
from torchortho.penalties._conjugates import Conjugate, OfNorm
from torchortho.penalties._k_support import lengths
from torchortho.penalties._prox.multipliers import OrthonormalRows
from torchortho.penalties._spectral import TraceNorm
from torchortho.penalties._traits import Traits, VectorProx, traits_of

__all__ = ["Ball", "Orthonormal", "Rank", "SpectralBound"]


class _Constraint(Builtin):
    """The indicator of a set, which a subclass describes by its projection."""

    def _project(self, W: Tensor) -> Tensor:
        raise NotImplementedError

    def _soft_penalty(self) -> str:
        """Name the penalty that draws weights towards the set by its gradient."""
        raise NotImplementedError

    def _traits(self) -> Traits:
        stated = super()._traits()
        return stated._replace(
            is_constraint=True, soft_penalty=self._soft_penalty(), distance=self._distance
        )

    def _lacks(self, operator: str, alternative: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} is a constraint, whose one operator is prox(W): the projection "
            "onto its set."
        )

    def _distance(self, W: Tensor) -> Tensor:
        """Return each item's Euclidean distance from the set."""
        W = W.detach().to(accumulator(W.dtype))
        with torch.no_grad(), full_precision(W.device):
            return lengths((W - self._project(W).to(W.dtype)).flatten(-self._item_axes))

    def _values(self, W: Tensor) -> Tensor:
        distance = self._distance(W)
        noise = max(NOISE * torch.finfo(distance.dtype).eps, torch.finfo(W.dtype).eps)
        outside = distance > noise * lengths(W.detach().flatten(-self._item_axes))
        value = torch.where(outside, torch.inf, 0 * distance)
        return not_differentiable(value, self._traits().no_gradient(), W)

    def prox(
        self, W: Tensor, step: float | Tensor = 1.0, *, state: WarmStart | None = None
    ) -> Tensor:
        """Return the point of the set that is nearest to W. ``step`` and ``state`` are ignored."""
        W = self._checked("W", W)
        if not isinstance(step, Tensor):
            checks.number("step", step)
        with full_precision(W.device):
            return self._project(W).to(W.dtype)


class Orthonormal(_Constraint):
    """``W Wᵀ = scale²·I``: orthogonal rows of one length, or such columns when T > d.

    A training step costs a few matrix products. ``prox`` costs one SVD, and is not differentiable.

    Args:
        scale: That length, above 0.

    >>> Orthonormal().prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([1., 1.])
    """

    scale: float

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__(scale=scale)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        checks.number("scale", settings["scale"], strict=True)
        return {}

    def _soft_penalty(self) -> str:
        return f"Orthogonality(power=2, target={self.scale**2:g})"

    def _traits(self) -> Traits:
        def multipliers(shape: tuple[int, ...]) -> OrthonormalRows:
            return OrthonormalRows(float(self.scale), self.prox, shape[0] > shape[1])

        return super()._traits()._replace(multipliers=multipliers)

    def _project(self, W: Tensor) -> Tensor:
        if W.shape[-2] > W.shape[-1]:
            return self._project(W.mT).mT
        # The SVD completes the rows of a matrix of deficient rank, which a Gram matrix could not.
        parts = Decomposition(W.detach().to(widest(W.device)), "svd")
        result = parts.compose(0 * parts.sigma + self.scale)
        return not_differentiable(result, "Orthonormal's projection is not differentiable.", W)


class SpectralBound(_Constraint):
    """``σ₁ ≤ bound`` for the largest singular value, which makes a linear layer Lipschitz.

    For a convolution this bounds the matrix of its filters, not the operator on images.

    Args:
        bound: A number above 0.

    >>> SpectralBound(1.0).prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([1.0000, 0.5000])
    """

    bound: float

    def __init__(self, bound: float = 1.0) -> None:
        super().__init__(bound=bound)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        checks.number("bound", settings["bound"], strict=True)
        return {}

    def _soft_penalty(self) -> str:
        return 'SpectralKSupportNorm(float("inf"), p=float("inf")), which is σ₁'

    def _traits(self) -> Traits:
        def conjugate(alpha: float, radius: float | None, W: Tensor) -> Conjugate:
            return OfNorm(TraceNorm().norm, False, alpha, self.bound)

        clip = VectorProx(lambda sigma, _: sigma.clamp_max(self.bound), bound=float(self.bound))
        return super()._traits()._replace(conjugate=conjugate, vector_prox=lambda shape: clip)

    def _project(self, W: Tensor) -> Tensor:
        return spectral_shrink(W, "auto", lambda sigma: sigma.clamp_max(self.bound))[0]

    def is_convex(self, T: int) -> bool:
        return True


class Rank(_Constraint):
    """A bound on the rank, given as ``k`` or as ``keep``.

    To lower the rank of a trained model, attach it with ``ramp=``.

    Args:
        k: The largest rank, a whole number from 1.
        keep: A share in (0, 1]. Each T × d matrix gets the rank whose two factors hold that share
            of its entries: ``⌊keep·T·d/(T + d)⌋``, but at least 1.

    >>> Rank(1).prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([3., 0.])
    """

    k: int | None
    keep: float | None

    def __init__(self, k: int | None = None, *, keep: float | None = None) -> None:
        super().__init__(k=k, keep=keep)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        k, keep = settings["k"], settings["keep"]
        if (k is None) == (keep is None):
            raise ValueError(
                f"Give the rank k, or the share of entries to keep, as in Rank(8) or "
                f"Rank(keep=0.5); got {'neither' if k is None else 'both'}."
            )
        if isinstance(k, float) and 0 < k < 1:
            raise TypeError(f"k must be an integer; for a share of the entries, pass keep={k}.")
        if k is not None:
            checks.integer("k", k)
        elif checks.number("keep", keep, strict=True) > 1:
            raise ValueError(f"keep is a share, so it must be at most 1; got {keep}.")
        return {}

    def _soft_penalty(self) -> str:
        return "TraceNorm()" if self.k is None else f"LowRank({self.k})"

    def _rank(self, T: int, d: int) -> int:
        # The margin keeps a quotient such as 0.29 · 100 from rounding down to 28.
        return min(T, d, int(self.k or max(1, (self.keep or 0) * T * d / (T + d) + 1e-9)))

    def _traits(self) -> Traits:
        def vector_prox(shape: tuple[int, ...]) -> VectorProx:
            k = self._rank(*shape)

            def keep_largest(sigma: Tensor, _: Tensor) -> Tensor:
                largest, index = sigma.topk(k, sorted=False)
                return torch.zeros_like(sigma).scatter_(-1, index, largest)

            return VectorProx(keep_largest, rank=k)

        return super()._traits()._replace(vector_prox=vector_prox)

    def _project(self, W: Tensor) -> Tensor:
        k, side = self._rank(*W.shape[-2:]), min(W.shape[-2:])
        if k == side:
            return W.clone()
        kept = torch.arange(side, device=W.device) < k
        return spectral_shrink(W, "auto", lambda sigma: sigma * kept)[0]


class Ball(_Constraint):
    """``norm.norm(W) ≤ radius``: a bound on any norm that has a projection.

    Args:
        norm: Such as ``TraceNorm()``. A norm of vectors bounds each row, and ``squared`` is
            ignored. It is kept as the attribute ``norm``, in place of the method that other
            penalties have.
        radius: A number from 0.

    >>> Ball(TraceNorm(), 2.0).prox(torch.tensor([[3.0, 0.0], [0.0, 0.5]])).diagonal()
    tensor([2., 0.])
    """

    radius: float
    _ball: Penalty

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
        return {"_item_axes": traits_of(norm).item_axes, "_ball": norm}

    def _soft_penalty(self) -> str:
        return repr(self._ball)

    def _traits(self) -> Traits:
        stated, ball = super()._traits(), traits_of(self._ball)
        if ball.vector_prox and "project" in ball.builtin_operators:
            stated = stated._replace(vector_prox=partial(ball.vector_prox, radius=self.radius))
        if (of_norm := ball.conjugate) is None:
            return stated
        return stated._replace(conjugate=lambda alpha, _, W: of_norm(alpha, self.radius, W))

    def _project(self, W: Tensor) -> Tensor:
        if "project" in traits_of(self._ball).builtin_operators or W.ndim <= 2:
            return self._ball.project(W, self.radius)
        return torch.stack([self._project(item) for item in W])

    def is_convex(self, T: int) -> bool:
        return True

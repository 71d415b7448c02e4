"""The orthogonality penalty ½Ω_K² of Vervier et al., and its relatives in deep learning."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchortho._core import checks, numerics
from torchortho._core.autograd import differentiate, entry_point, not_differentiable
from torchortho._core.numerics import accumulator
from torchortho._coupling import Form
from torchortho._kernels import BACKENDS, pair_penalty, plain
from torchortho._kernels.pairs import Pairs
from torchortho.penalties import _coupled
from torchortho.penalties._base import WarmStart, reduce
from torchortho.penalties._builtin import arguments, check_warm_start
from torchortho.penalties._conjugates import Conjugate, OfOrthogonality, OfSquaredProducts
from torchortho.penalties._coupled import Coupled, Given, check_coupling, root_of
from torchortho.penalties._prox.multipliers import OrthogonalRows
from torchortho.penalties._prox.orthogonality import orthogonality_prox
from torchortho.penalties._traits import Traits

#: The prox refuses many short rows once its T × T arrays would pass this many entries.
_MOST_DUAL_ENTRIES = 2**26


class _Options(NamedTuple):
    power: int = 1
    normalize: bool = False
    target: float = 0.0
    average: bool = False
    backend: str = "torch"


def _check_options(
    given: Given, power: int, target: float, normalize: bool, average: bool, backend: str
) -> _Options:
    if checks.number("power", power, 1) not in (1, 2):
        raise ValueError(f"power must be 1 or 2; got {power}.")
    target, normalize = checks.number("target", target), checks.flag("normalize", normalize)
    if target and normalize:
        raise ValueError("target has no effect with normalize=True, which drops the diagonal.")
    weighs_lengths = given.weighs_lengths() if isinstance(given, Form) else given
    if target and not isinstance(weighs_lengths, Tensor) and not weighs_lengths:
        raise ValueError("target has no effect when K's diagonal is 0; set gamma above 0.")
    if isinstance(given, str) and (power != 1 or target or normalize):
        raise ValueError('gamma="convex" needs power=1, no target and no normalize; give a number.')
    checks.choice("backend", backend, BACKENDS)
    return _Options(int(power), normalize, target, checks.flag("average", average), backend)


def _by_blocks(
    W: Tensor, blocks: tuple[Tensor, ...], pairs: Pairs, backend: str, needs: tuple[bool]
) -> tuple[Any, ...]:
    """Handle groups that are not coupled to each other, those of one size as a batch."""
    dtype = accumulator(W.dtype)
    value = W.new_zeros(W.shape[:-2], dtype=dtype)
    gradient = W.new_empty(W.shape, dtype=dtype) if needs[0] else None
    for rows in blocks:
        members = W.index_select(-2, rows.flatten()).unflatten(-2, rows.shape)
        values, slope = pair_penalty(members, None, pairs._replace(labels=None), backend, needs)
        value = value + values.sum(-1)
        if gradient is not None and slope is not None:
            gradient.index_copy_(-2, rows.flatten(), slope.flatten(-3, -2))
    return value, gradient


@entry_point
def _fixed_values(
    W: Tensor, terms: tuple[Any, ...], form: tuple[int, bool, float], backend: str
) -> Tensor:
    gamma, within, between, labels, matrix, blocks = terms

    def twin(W: Tensor, labels: Any, matrix: Any, *_: Tensor) -> list[Tensor]:
        return [plain.values([W], Pairs(*form, gamma, within, between, labels, matrix))]

    def rule(needs: tuple[bool], W: Tensor, labels: Any, matrix: Any, *blocks: Tensor) -> Any:
        pairs = Pairs(*form, gamma, within, between, labels, matrix)
        if blocks:
            return _by_blocks(W, blocks, pairs, backend, needs)
        return pair_penalty(W, None, pairs, backend, needs)

    return differentiate(rule, W, constants=(labels, matrix, *blocks), twin=twin)


@entry_point
def _cross_values(W: Tensor, V: Tensor, form: tuple[int, bool], backend: str) -> Tensor:
    return differentiate(
        lambda needs, W, V: pair_penalty(W, V, Pairs(*form), backend, needs),
        W,
        V,
        twin=lambda W, V, *_: [plain.values([W, V], Pairs(*form))],
    )


def _pair_count(T: int) -> int:
    return max(1, T * (T - 1) // 2)


def _own(W: Tensor, given: Given, options: _Options) -> Tensor:
    T, form = W.shape[-2], (options.power, options.normalize, options.target)
    fixed = functools.partial(_fixed_values, form=form, backend=options.backend)
    values = _coupled.under_coupling(
        W, given, T - 1.0, fixed, lambda W, K: plain.values([W], Pairs(*form, matrix=K))
    )
    return values / _pair_count(T) if options.average else values


def _cross(W: Tensor, other: Tensor, given: Given, options: _Options) -> Tensor:
    power, normalize, target, average, backend = options
    # The first of a sequence of tasks has no earlier rows. One row of zeros gives the same 0.
    empty = isinstance(other, Tensor) and other.ndim >= 2 and other.shape[-2] == 0
    V = checks.penalised(
        "other", torch.nn.functional.pad(other, (0, 0, 0, 1)) if empty else other, 2
    )
    if isinstance(given, Form) or target:
        raise ValueError("other= weighs all cross pairs alike, so it takes neither K nor target.")
    sizes = zip(reversed(W.shape[:-2]), reversed(V.shape[:-2]), strict=False)
    if V.shape[-1] != W.shape[-1] or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(
            f"W has shape {tuple(W.shape)} and other {tuple(other.shape)}; their rows must have "
            "one length, and their batch axes must broadcast."
        )
    if V.device != W.device:
        raise ValueError(f"W is on {W.device} and other on {V.device}; move one of them.")
    if W.shape[:-2] != V.shape[:-2] or W.dtype != V.dtype:
        batch = torch.broadcast_shapes(W.shape[:-2], V.shape[:-2])
        dtype = torch.promote_types(W.dtype, V.dtype)
        W, V = W.to(dtype).expand(*batch, -1, -1), V.to(dtype).expand(*batch, -1, -1)
    values = _cross_values(W, V, (power, normalize), backend)
    return values / (W.shape[-2] * V.shape[-2]) if average else values


def _values(
    W: Tensor, other: Tensor | None, given: Given, options: _Options, squared: bool
) -> Tensor:
    if other is not None:
        values = _cross(W, other, given, options)
        return values if squared else numerics.power(2 * values, 0.5)
    if squared:
        return _own(W, given, options)
    degree = 0 if options.normalize else options.power
    return root_of(lambda W: _own(W, given, options), W, degree, options.target)


def omega(W: Tensor) -> Tensor:
    """Return each item's Ω_K for the K of all ones."""
    return _values(W, None, 1.0, _Options(), squared=False)


def _prox_advice(shape: tuple[int, ...]) -> str | None:
    """Return a warning for more rows than columns, and raise if the dual would dwarf the weight."""
    T, d = shape[-2:]
    remedy = (
        "To penalise the columns instead, pass layout='wide' to a Regularizer, or add '.T' to the "
        "layout, as in layout='linear.T'."
    )
    entries = math.prod(shape[:-1]) * T
    if 4 * d < T and entries > _MOST_DUAL_ENTRIES:
        raise ValueError(
            f"The prox of Orthogonality on {T} rows of length {d} needs several {T} × {T} arrays "
            f"of {8 * entries / 1e9:.1f} GB each, and so many rows cannot all be orthogonal. "
            f"{remedy} To spread the rows out, use the penalty by its gradient."
        )
    if d >= T:
        return None
    return (
        f"{T} rows of length {d} cannot all be orthogonal, so the prox of Orthogonality is slow, "
        f"and may shrink some of them to zero. {remedy}"
    )


def orthogonality(
    W: Tensor,
    K: Any = None,
    *,
    other: Tensor | None = None,
    gamma: float | str | Tensor | None = None,
    power: int = 1,
    target: float = 0.0,
    normalize: bool = False,
    average: bool = False,
    squared: bool = True,
    backend: str = "auto",
    reduction: str = "sum",
) -> Tensor:
    """Return ``Orthogonality(K, ...)(W, other)`` for rows ``(..., T, d)``."""
    W, given = checks.penalised("W", W, 2), check_coupling(K, gamma, per_call=True)
    options = _check_options(given, power, target, normalize, average, backend)
    return reduce(_values(W, other, given, options, checks.flag("squared", squared)), reduction)


class Orthogonality(Coupled):
    """A penalty on the products of the rows of ``(..., T, d)``, which makes them orthogonal.

    With ``G = W Wᵀ`` it is ``½ Σ_ij K_ij |G_ij − target·δ_ij|^power``. The default ``gamma=1``
    includes weight decay; ``gamma=0`` leaves the rows' lengths alone.

    The defaults give ``½Ω_K²`` of Vervier et al. (2014), whose kinks make rows exactly orthogonal.
    ``norm``, ``prox`` and ``gamma="convex"`` need ``power=1``, no ``target`` and no ``normalize``.
    With ``power=1``, a cosine within 32 rounding errors of zero counts as zero, so that orthogonal
    rows get no gradient from noise.

    Args:
        K: A symmetric, non-negative T × T matrix, or a coupling from ``torchortho.couplings``.
        gamma: In place of ``K``: the diagonal of a coupling that is 1 elsewhere, by default 1.
            ``"convex"`` is T − 1, the smallest value that is convex. A tensor, given here or as
            ``K``, gets a gradient if it requires one.
        power: 1 or 2.
        target: The squared length that the diagonal pulls each row to.
        normalize: Use cosines, and drop the diagonal. A zero row has cosine 0 with every row.
        average: Divide by the number of pairs: T(T − 1)/2, or T·T′ with ``other``.
        squared: If False, give the root of twice the value, whose gradient is 0 where it is 0. With
            ``power=2, target=1`` that is ``‖W Wᵀ − I‖_F``. It has no prox.
        backend: ``"torch"``; ``"triton"``, for CUDA; or ``"auto"``, which picks by device and size.

    >>> W = torch.tensor([[1.0, 0.0], [-1.0, 0.0]])
    >>> Orthogonality(gamma=0)(W)
    tensor(1.)
    >>> Orthogonality()(W, other=torch.tensor([[2.0, 5.0]]))
    tensor(4.)
    """

    def __init__(
        self,
        K: Any = None,
        *,
        gamma: float | str | Tensor | None = None,
        power: int = 1,
        target: float = 0.0,
        normalize: bool = False,
        average: bool = False,
        squared: bool = True,
        backend: str = "auto",
        reduction: str = "sum",
    ) -> None:
        super().__init__(**arguments(locals()))

    @staticmethod
    def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
        names = tuple(dict.fromkeys([*state["_settings"], "squared"]))
        return {"squared": True, **state, "_settings": names}

    def extra_repr(self) -> str:
        # Checkpoints are keyed by the repr, so this newer default must not show in a subclass's.
        return super().extra_repr().replace(", squared=True", "")

    def _derive(self, **settings: Any) -> dict[str, Any]:
        del settings["squared"]
        given = check_coupling(settings.pop("K"), settings.pop("gamma"))
        return {"_checked_coupling": given, "_options": _check_options(given, **settings)}

    def _coupling(self, T: int) -> Form:
        return _coupled.resolve(self._given, T, T - 1.0)

    def _factor(self, T: int) -> float:
        return 1 / _pair_count(T) if self.average else 1.0

    def _values(self, W: Tensor) -> Tensor:
        return _values(W, None, self._given, self._options, self.squared)

    def _is_omega(self) -> bool:
        """Say whether the settings give the paper's ½Ω_K², the form that has a prox and a norm."""
        return self.power == 1 and not self.normalize and not self.target

    def _traits(self) -> Traits:
        stated = super()._traits()._replace(takes_other=True, conjugate=self._conjugate)
        if not self._is_omega():
            return stated._replace(missing=("prox", "norm"))
        if not self.squared:
            return stated._replace(missing=("prox",))
        return stated._replace(
            strong_convexity=lambda T: self._least_eigenvalue(T, comparison=True),
            pairs="products",
            coupling=self._matrix,
            multipliers=self._multipliers,
            prox_advice=_prox_advice,
        )

    def _multipliers(self, shape: tuple[int, ...]) -> OrthogonalRows | None:
        return OrthogonalRows(self._matrix, self.prox) if shape[0] <= shape[1] else None

    def _conjugate(self, alpha: float, radius: float | None, W: Tensor) -> Conjugate | None:
        if W.ndim != 2 or self.normalize or (self.power == 1 and self.target) or not self.squared:
            return None
        K = self._matrix(W.double())
        if self.power == 2:
            return OfSquaredProducts(K, alpha, float(self.target))
        return OfOrthogonality(K, alpha)

    def _require_omega(self, operator: str) -> None:
        if not self._is_omega():
            raise NotImplementedError(
                f"Orthogonality's {operator} needs power=1, no target and no normalize; use this "
                "penalty by its value and gradient instead, as a term in the loss."
            )

    def forward(self, W: Tensor, other: Tensor | None = None) -> Tensor:
        """Return the penalty of W, reduced over the batch.

        Given ``other``, with rows ``(..., T′, d)``, it is ``Σ |wᵢ·vⱼ|^power`` over the pairs of one
        row from each. This form ignores ``gamma``, and refuses ``K`` and ``target``. Both sides get
        a gradient, their batch axes broadcast, and an ``other`` with no rows gives 0.
        """
        values = _values(self._checked("W", W), other, self._given, self._options, self.squared)
        return reduce(values, self.reduction)

    def is_convex(self, T: int) -> bool:
        coupling = self._coupling(checks.integer("T", T))
        if self.normalize:
            return not coupling.weighs_pairs()
        return not self.target and coupling.least_eigenvalue(comparison=self.power == 1) >= 0

    def norm(self, W: Tensor) -> Tensor:
        """Return ``Ω_K`` of each batch item, of which the squared penalty is half the square."""
        self._require_omega("norm")
        return _values(self._checked("W", W), None, self._given, self._options, squared=False)

    def prox(self, W: Tensor, step: float | Tensor, *, state: WarmStart | None = None) -> Tensor:
        """Return the prox, found through a T × T dual. It is not differentiable.

        For non-convex K the result is a stationary point, and the global minimum whenever the
        duality gap closes. Pass the same ``state`` dict to nearby calls to start them warm.
        """
        self._require_omega("prox")
        if not self.squared:
            raise self._lacks("prox with squared=False", "use squared=True, or the gradient")
        check_warm_start(state)
        T = self._checked("W", W).shape[-2]
        coupling = self._coupling(T)
        _prox_advice(tuple(W.shape))

        def solve(Z: Tensor, step: Tensor) -> Tensor:
            message = "Orthogonality's prox is not differentiable; AtomicNorm's, for two rows, is."
            if torch.func.debug_unwrap(Z) is not Z:  # The iteration cannot read such a tensor.
                raise NotImplementedError(f"{message} Call it outside torch.func.")
            with torch.no_grad():
                K = coupling.dense_on(step.device, step.dtype) * self._factor(T)
                X = orthogonality_prox(Z.detach(), K, step.detach(), state)
            return not_differentiable(X, message, Z, step)

        return self._operate(W, "step", step, solve)

"""What a penalty offers. The solvers, optimizers and trainers ask this, and never its class.

A penalty of this library states its closed forms in ``_traits``. `traits_of` alone decides how far
those, and the penalty's operators, can be trusted: each holds for the ``forward`` of the class
that defined it, so a subclass that replaces ``forward`` loses all that it does not define again.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchortho.penalties import _base
from torchortho.penalties._base import Penalty, WarmStart, definer, matches_forward
from torchortho.penalties._conjugates import Conjugate, of_users_norm
from torchortho.penalties._prox.multipliers import Multipliers


class Family(NamedTuple):
    """A norm of singular values: the (k, p)-support norm, or if a > 0 or b ≠ 1 the box norm."""

    k: float
    p: float = 2.0
    a: float = 0.0
    b: float = 1.0
    squared: bool = False
    #: For the cluster norm, which centres the rows first, the ridge on their mean; otherwise None.
    mean_weight: float | None = None
    method: str = "auto"


class VectorProx(NamedTuple):
    """A prox that keeps a matrix's singular vectors, as a function of its singular values."""

    #: Given each item's singular values, in any order, and its step: the new values.
    shrink: Callable[[Tensor, Tensor], Tensor]
    #: Whether the values are those of the centred rows, followed by √T times the mean row's length.
    centred: bool = False
    #: The number of values that it keeps, if that is fixed.
    rank: int | None = None
    #: The limit on the largest value, if that is what it imposes.
    bound: float | None = None


class Traits(NamedTuple):
    """The defaults describe a penalty of which only ``forward`` is known."""

    penalty: Penalty
    #: How many trailing axes make one batch item, and the fewest axes that ``forward`` accepts.
    item_axes: int = 2
    least_axes: int = 1
    #: Whether ``forward`` takes ``other=``, a second matrix whose rows are paired with W's.
    takes_other: bool = False
    #: Whether ``forward`` is this library's own, and so treats leading axes as a batch.
    is_builtin: bool = False
    #: The operators that are this library's own, and so take a step or radius for each item.
    builtin_operators: tuple[str, ...] = ()
    #: The operators that cannot be used: undefined, ruled out by a setting, or no longer trusted.
    missing: tuple[str, ...] = ()
    #: Whether the penalty is ½‖·‖² (True) or ‖·‖ (False) of ``norm``; None if that is not known.
    squared: bool | None = None
    #: Given alpha, a radius or None, and a weight: the conjugate from which `solve` gets its gap.
    conjugate: Callable[[float, float | None, Tensor], Conjugate | None] | None = None
    #: Given T, the largest σ that leaves penalty − (σ/2)‖W‖² convex. Raises unless it is positive.
    strong_convexity: Callable[[int], float] | None = None
    #: ``"products"`` for ½ Σ K_ij |wᵢ·wⱼ|, and ``"magnitudes"`` for ½ Σ K_ij ⟨|wᵢ|, |wⱼ|⟩.
    pairs: Literal["products", "magnitudes"] | None = None
    #: Given a weight, that K on its device and in its dtype.
    coupling: Callable[[Tensor], Tensor] | None = None
    #: The penalty as a norm of singular values; for one on vectors, what ``Spectral`` makes of it.
    family: Family | None = None
    #: Given checked weights: each item's penalty, whatever the reduction.
    values: Callable[[Tensor], Tensor] | None = None
    #: Given each item's leading singular values and its smaller side, the items' penalties.
    of_spectrum: Callable[[Tensor, int], Tensor] | None = None

    #: For a sum, each weight and penalty, with inner sums flattened. A constraint's weight is 1.
    parts: tuple[tuple[float, Penalty], ...] = ()
    #: Whether the penalty is a constraint, or a sum of nothing else.
    is_constraint: bool = False
    #: For a constraint: the penalty to suggest for use by gradient, and each item's distance.
    soft_penalty: str | None = None
    distance: Callable[[Tensor], Tensor] | None = None
    #: Given T, the step from which the prox is not a convex problem, or infinity if there is none.
    #: Training sets its step to a fraction of this, however large the penalty's gradient is.
    critical_step: Callable[[int], float] | None = None
    #: Given an item's shape: an iteration of matrix products that training uses for the prox.
    multipliers: Callable[[tuple[int, ...]], Multipliers | None] | None = None
    #: Given an item's shape: what the prox does to singular values, if that is all that it does.
    #: Given a radius too, the same for the projection onto the norm's ball.
    vector_prox: Callable[..., VectorProx] | None = None
    #: Given the shape of a weight's rows: raises if the prox is too large, or returns any warning.
    prox_advice: Callable[[tuple[int, ...]], str | None] | None = None

    def no_gradient(self) -> str:
        """Return the message for a constraint that is used by its gradient."""
        otherwise = f"; or else use the penalty {self.soft_penalty}" if self.soft_penalty else ""
        return (
            f"{type(self.penalty).__name__} is a constraint, and has no gradient. Attach it with "
            f'mode="prox", or give it to ProxAdam{otherwise}.'
        )

    def has(self, operator: str) -> bool:
        """Say whether ``operator``, such as ``"prox"`` or ``"dual"``, can be used."""
        return operator not in self.missing

    def operator(self, name: str) -> Callable[..., Any]:
        """Return a method of the penalty, unless it was written for another ``forward``."""
        if not matches_forward(self.penalty, name):
            raise _base.inherited_error(self.penalty, name)
        return getattr(self.penalty, name)

    def is_convex(self, T: int) -> bool:
        """Say whether the penalty is known to be convex on T rows."""
        return self.has("is_convex") and self.penalty.is_convex(T)

    def prox(self, W: Tensor, step: float | Tensor, warm: WarmStart | None = None) -> Tensor:
        """Return the prox for one step, or a tensor with one for each item, keeping ``warm``."""
        prox = self.operator("prox")
        if "prox" in self.builtin_operators:
            return prox(W, step, state=warm)
        if not isinstance(step, Tensor):
            return _call_prox(prox, W, step, warm)
        # A user's prox is rarely written for a tensor of steps, and would broadcast one wrongly.
        result, warm = torch.empty_like(W), {} if warm is None else warm
        for index in itertools.product(*map(range, step.shape)):
            tag = f"{index}."
            own = {key[len(tag) :]: value for key, value in warm.items() if key.startswith(tag)}
            result[index] = _call_prox(prox, W[index].clone(), step[index], own)
            warm.update({tag + key: value for key, value in own.items()})
        return result


def traits_of(penalty: Penalty) -> Traits:
    """Return what ``penalty`` offers with its present settings.

    The same object comes back until an attribute of the penalty, or of one inside it, is set.
    """
    if torch.compiler.is_compiling():
        return _find_traits(penalty)
    known = getattr(penalty, "_known_traits", None)
    if known is None or any(traits_of(inner.penalty) is not inner for inner in known[1]):
        inners = [traits_of(inner) for inner in _inner(penalty)]
        known = _find_traits(penalty), inners
        object.__setattr__(penalty, "_known_traits", known)
    return known[0]


def _find_traits(penalty: Penalty) -> Traits:
    declare = getattr(type(penalty), "_traits", None)
    stated: Traits = Traits(penalty) if declare is None else declare(penalty)
    if declare is not None and not matches_forward(penalty, "_traits"):
        stated = Traits(penalty, stated.item_axes, 1, stated.takes_other)
    if stated.is_constraint and hasattr(penalty, "nearest") and not _is_ours(penalty, "nearest"):
        stated = Traits(
            penalty, missing=("is_convex",), is_constraint=True, distance=stated.distance
        )
    builtin, missing = [], []
    for name in _base.OPERATORS:
        ours = _is_ours(penalty, name)
        ruled_out = ours and name in stated.missing
        if definer(penalty, name) is Penalty or ruled_out or not matches_forward(penalty, name):
            missing.append(name)
        elif ours and name in stated.builtin_operators:
            builtin.append(name)
    if stated.squared is None and "dual" not in missing:
        stated = stated._replace(conjugate=functools.partial(of_users_norm, penalty))
    if "prox" not in builtin:  # A user's own prox must be called, not replaced.
        stated = stated._replace(multipliers=None, vector_prox=None)
    return stated._replace(builtin_operators=tuple(builtin), missing=tuple(missing))


def _is_ours(penalty: Penalty, name: str) -> bool:
    return definer(penalty, name).__module__.startswith("torchortho.")


def parts_of(penalty: Penalty) -> tuple[tuple[float, Penalty], ...]:
    """Return a sum's ``parts``, and any other penalty as the one part of weight 1."""
    return traits_of(penalty).parts or ((1.0, penalty),)


def settings_of(penalty: Penalty) -> list[Any]:
    """Return the attributes of a penalty and those inside it. A new setting changes this list."""
    own = [value for name, value in vars(penalty).items() if name != "_derived"]
    inside = [value for inner in _inner(penalty) for value in settings_of(inner)]
    return [*own, *penalty._parameters.values(), *inside]


def _inner(penalty: Penalty) -> list[Penalty]:
    return [module for module in penalty._modules.values() if isinstance(module, Penalty)]


def _call_prox(
    prox: Callable[..., Tensor], W: Tensor, step: float | Tensor, warm: WarmStart | None
) -> Tensor:
    """Call a user's prox, with the warm start only if it has a ``state`` argument."""
    parameters = inspect.signature(prox).parameters
    if "state" in parameters:
        return prox(W, step, state=warm)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        # A decorator without functools.wraps hides whether the function within takes it.
        try:
            return prox(W, step, state=warm)
        except TypeError as error:
            if "unexpected keyword argument 'state'" not in str(error):
                raise
    return prox(W, step)

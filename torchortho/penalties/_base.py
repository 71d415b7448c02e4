"""The public base class of penalties, and their reductions."""

import inspect
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.autograd import value_and_gradient

REDUCTIONS = ("sum", "mean", "none")
#: The methods that hold only for the ``forward`` of the class that defines them.
OPERATORS = ("prox", "norm", "dual", "lmo", "project", "is_convex")

#: A warm start for an iterative prox, which fills the dict and reads it on the next call.
WarmStart = dict[str, Any]


def reduce(values: Tensor, reduction: str) -> Tensor:
    """Reduce one value per batch item as ``reduction`` says."""
    if checks.choice("reduction", reduction, REDUCTIONS) == "none" or values.ndim == 0:
        return values
    return values.sum() if reduction == "sum" else values.mean()


class Penalty(nn.Module):
    """A function of weights, to be added to a loss as ``alpha * penalty(W)``.

    Matrices are ``(..., T, d)`` and their rows are the vectors; a penalty on vectors takes
    ``(..., d)``. Leading axes are a batch. Only ``forward`` reduces it, and every other method
    gives one result for each item. An operator that a penalty lacks raises ``NotImplementedError``.

    A subclass needs only ``forward``, and ``prox`` for the proximal optimizers and solvers. The
    manual's page "Your own penalty" gives the rules. ``P + Q`` and ``c * P`` make a ``Sum``.

    Args:
        reduction: How ``forward`` reduces the batch: ``"sum"``, ``"mean"`` or ``"none"``.
    """

    # `traits_of` keeps its result here. Unlike an attribute, a slot is neither pickled nor copied.
    __slots__ = ("_known_traits",)
    reduction: str = "sum"
    # ``_sum.py`` defines these operators, since it imports this module.
    __add__: Callable[[Any], "Penalty"]
    __mul__: Callable[[float], "Penalty"]
    __radd__: Callable[[Any], "Penalty"]
    __rmul__: Callable[[float], "Penalty"]

    def __init__(self, *, reduction: str = "sum") -> None:
        super().__init__()
        self.reduction = checks.choice("reduction", reduction, REDUCTIONS)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in OPERATORS:
            if not _suits(_defining_class(cls, name), cls.forward):
                setattr(cls, name, _guarded(cls, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        forget_traits(self)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        forget_traits(self)

    def forward(self, W: Tensor) -> Tensor:
        """Return the penalty of ``W``, reduced over the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(W).")

    def norm(self, W: Tensor) -> Tensor:
        """Return the unsquared value of each batch item."""
        raise self._lacks("norm", "use the penalty itself for its value")

    def prox(self, W: Tensor, step: float | Tensor, *, state: WarmStart | None = None) -> Tensor:
        """Return the X that minimises ``½‖X − W‖² + step·penalty(X)``, with W's shape and dtype.

        Args:
            W: The weights, which are left as they are.
            step: A non-negative number, or a tensor that broadcasts to the batch's shape. A tensor
                on a GPU is not checked, so a negative entry makes its item NaN instead of raising.
            state: A dict, empty at first, in which an iterative prox keeps its warm start. Pass the
                same one to each of a series of nearby calls.
        """
        raise self._lacks("prox", "add it to the loss, or attach it with mode='grad'")

    def dual(self, G: Tensor) -> Tensor:
        """Return the dual norm of each batch item: the largest ``⟨S, G⟩`` over the unit ball."""
        raise self._lacks("dual norm", "use a norm such as AtomicNorm or SpectralKSupportNorm")

    def lmo(self, G: Tensor, radius: float | Tensor = 1.0) -> Tensor:
        """Return a point S of the ball ``norm(S) ≤ radius`` that minimises ``⟨S, G⟩``.

        This is the linear minimisation oracle of Frank–Wolfe. S has G's shape, and is not
        differentiable. ``radius`` is a number, or a tensor that broadcasts to the batch's shape.
        """
        raise self._lacks("lmo", "penalise with alpha, or constrain a norm such as AtomicNorm")

    def project(self, W: Tensor, radius: float | Tensor = 1.0) -> Tensor:
        """Return the point X of the ball ``norm(X) ≤ radius`` that is nearest to W.

        ``radius`` is a number, or a tensor that broadcasts to the batch's shape.
        """
        raise self._lacks("projection", "use prox, or constrain a norm such as AtomicNorm")

    def is_convex(self, T: int) -> bool:
        """Say whether the penalty is known to be convex on matrices of T rows and any width."""
        return False

    def _lacks(self, operator: str, alternative: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {operator}; {alternative}.")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments; ``deep`` adds those of nested penalties."""
        parameters = inspect.signature(type(self).__init__).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        params = {name: getattr(self, name) for name in named if name != "self"}
        for prefix, inner in _by_prefix(params if deep else {}).items():
            params |= {prefix + key: value for key, value in inner.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, and return the penalty. ``base__k`` sets a base's k."""
        own = self.get_params(deep=False)
        direct = {name: value for name, value in params.items() if name in own}
        inners = _by_prefix(own | direct)
        for key in params:
            if key not in own and not key.startswith(tuple(inners)):
                known = ", ".join(self.get_params())
                raise ValueError(f"{type(self).__name__} has no parameter {key!r}; it has {known}.")
        self._configure(**direct)
        for prefix, inner in inners.items():
            if keys := [key for key in params if key.startswith(prefix)]:
                inner.set_params(**{key.removeprefix(prefix): params[key] for key in keys})
        return self

    def _configure(self, **settings: Any) -> None:
        for name, value in settings.items():
            setattr(self, name, value)


def _by_prefix(params: dict[str, Any]) -> dict[str, Penalty]:
    """Return the penalties among ``params``, by keys like ``base__`` or ``penalties__0__``."""
    found = {f"{name}__": value for name, value in params.items()}
    for name, value in params.items():
        if isinstance(value, (list, tuple)):
            found |= {f"{name}__{i}__": item for i, item in enumerate(value)}
    return {prefix: value for prefix, value in found.items() if isinstance(value, Penalty)}


def _defining_class(kind: type, name: str) -> type:
    methods = [(base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)]
    return next(base for base, method in methods if not hasattr(method, "is_guard"))


def _suits(kind: type, forward: object) -> bool:
    return getattr(kind, "forward", forward) in (forward, Penalty.forward)


def definer(penalty: Penalty, name: str) -> type:
    """Return the class that defines this method, or ``object`` if the instance itself holds it."""
    return object if name in vars(penalty) else _defining_class(type(penalty), name)


def matches_forward(penalty: Penalty, name: str) -> bool:
    """Say whether a method was written for the penalty's present ``forward``, or for any."""
    return _suits(definer(penalty, name), vars(penalty).get("forward", type(penalty).forward))


def inherited_error(penalty: Penalty, name: str) -> NotImplementedError:
    """Return the error for a method that does not match the penalty's ``forward``."""
    kind, parent = type(penalty).__name__, definer(penalty, name).__name__
    return NotImplementedError(
        f"{kind} overrides forward, so the {name} that it inherits from {parent} belongs to "
        f"another penalty. Define {name} in {kind} (it may call super().{name}), or use the "
        "penalty by its gradient."
    )


def _guarded(kind: Any, name: str) -> Callable[..., Any]:
    """Wrap an inherited operator so that it raises unless the penalty's own method calls it."""

    def guard(self: Penalty, *args: Any, **kwargs: Any) -> Any:
        if matches_forward(self, name) or sys._getframe(1).f_locals.get("self") is self:
            return getattr(super(kind, self), name)(*args, **kwargs)
        if name == "is_convex":
            return False
        raise inherited_error(self, name)

    guard.is_guard = True  # type: ignore[attr-defined]
    return guard


def forget_traits(penalty: Penalty) -> None:
    """Make the next `traits_of` look at the penalty afresh."""
    object.__setattr__(penalty, "_known_traits", None)


def value_and_subgradient(penalty: Penalty, W: Tensor) -> tuple[Tensor, Tensor]:
    """Return both, detached. A missing gradient is taken as 0 only where the penalty is 0."""
    value, gradient = value_and_gradient(penalty, W)
    if gradient is None and value != 0:
        raise ValueError(
            f"{type(penalty).__name__}.forward has no gradient with respect to W. Compute it by "
            "torch operations, without detach, item or NumPy; or define prox, and use that."
        )
    return value, torch.zeros_like(W) if gradient is None else gradient


def check_penalty(penalty: object, name: str = "penalty") -> None:
    """Raise unless this is a penalty that sums over its batch."""
    if not isinstance(penalty, Penalty):
        raise TypeError(
            f"{name} must be an instance of torchortho.Penalty, such as TraceNorm(), but "
            f"got {penalty!r}." + " For the strength, pass alpha=." * isinstance(penalty, Real)
        )
    if (reduction := getattr(penalty, "reduction", "sum")) != "sum":
        raise ValueError(f"{name} needs reduction='sum', but has {reduction!r}.")

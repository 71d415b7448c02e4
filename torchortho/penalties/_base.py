"""The base classes of penalties: their settings, reductions and the arguments of operators."""

import inspect
from collections.abc import Callable, MutableMapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchortho import _checks
from torchortho._numerics import certainly, full_precision, peak, widest
from torchortho._stored import Versioned

REDUCTIONS = ("sum", "mean", "none")

#: A warm start for an iterative prox, which fills the dict and reads it on the next call.
State = dict[str, Any]


def reduce(values: Tensor, reduction: str) -> Tensor:
    """Reduce one value per batch item as ``reduction`` says."""
    if _checks.choice("reduction", reduction, REDUCTIONS) == "none" or values.ndim == 0:
        return values
    return values.sum() if reduction == "sum" else values.mean()


class Penalty(nn.Module):
    """A function of weights, to be added to a loss as ``alpha * penalty(W)``.

    Matrices are ``(..., T, d)`` and their rows are the vectors; vector penalties use the last
    axis. Leading axes are a batch, which ``forward`` reduces by ``reduction``: ``"sum"``,
    ``"mean"`` or ``"none"``. Every other method gives one result per batch item.

    A subclass needs only ``forward`` to be used by its gradient, and ``prox`` for the proximal
    optimizers and solvers. Keep each constructor argument in an attribute of the same name, so
    that scikit-learn can clone it.
    """

    reduction: str = "sum"

    def __init__(self, *, reduction: str = "sum") -> None:
        super().__init__()
        self.reduction = _checks.choice("reduction", reduction, REDUCTIONS)

    def forward(self, W: Tensor) -> Tensor:
        """Return the penalty of ``W``, reduced over the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(W).")

    def norm(self, W: Tensor) -> Tensor:
        """Return the unsquared value of each batch item."""
        raise self._lacks("norm", "call the penalty itself for its value")

    def prox(self, W: Tensor, step: float | Tensor, *, state: State | None = None) -> Tensor:
        """Return the argmin over X of ½‖X − W‖² + step·penalty(X), for each batch item.

        ``step`` is a number, or a tensor with one entry per batch item. An iterative prox keeps
        its warm start in ``state``, a dict that starts empty and is passed to every call.
        """
        raise self._lacks("prox", "add it to the loss, or use torchortho.optim.Subgradient")

    def dual(self, G: Tensor) -> Tensor:
        """Return the dual norm, the largest ⟨S, G⟩ over the unit ball, of each batch item."""
        raise self._lacks("dual norm", "use a norm such as AtomicNorm or SpectralKSupportNorm")

    def lmo(self, G: Tensor, radius: float | Tensor = 1.0) -> Tensor:
        """Return an argmin of ⟨S, G⟩ over the ball of ``radius``. It is not differentiable."""
        raise self._lacks("lmo", "penalise with alpha, or constrain a norm such as AtomicNorm")

    def project(self, W: Tensor, radius: float | Tensor = 1.0) -> Tensor:
        """Return the point of the ball of ``radius`` that is nearest to ``W``."""
        raise self._lacks("projection", "use prox, or constrain a norm such as AtomicNorm")

    def is_convex(self, T: int) -> bool:
        """Say whether the penalty is known to be convex on matrices of T rows and any width."""
        return False

    def _lacks(self, operator: str, alternative: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {operator}; {alternative}.")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as scikit-learn expects."""
        params = {}
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            if name == "self" or parameter.kind in (
                parameter.VAR_POSITIONAL,
                parameter.VAR_KEYWORD,
            ):
                continue
            params[name] = value = getattr(self, name)
            if deep and isinstance(value, Penalty):
                params.update({f"{name}__{key}": item for key, item in value.get_params().items()})
        return params

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, as scikit-learn expects. ``base__k`` reaches inside."""
        own = self.get_params(deep=False)
        direct = {name: value for name, value in params.items() if "__" not in name}
        nested: dict[str, dict[str, Any]] = {}
        for key, value in params.items():
            name, _, inner = key.partition("__")
            if name not in own or (inner and not isinstance((own | direct)[name], Penalty)):
                known = ", ".join(self.get_params())
                raise ValueError(f"{type(self).__name__} has no parameter {key!r}; it has {known}.")
            if inner:
                nested.setdefault(name, {})[inner] = value
        self._configure(**direct)
        for name, values in nested.items():
            getattr(self, name).set_params(**values)
        return self

    def _configure(self, **settings: Any) -> None:
        for name, value in settings.items():
            setattr(self, name, value)


class Builtin(Versioned, Penalty):
    """A penalty of this library, whose settings are checked whenever one of them changes.

    The settings stay exactly as given, as scikit-learn's ``clone`` demands, and they alone are
    pickled. ``_derive`` checks them and returns the attributes that the computation uses.
    """

    #: 1 for a penalty on vectors, 2 for one on matrices.
    _item_axes = 2
    _settings: tuple[str, ...] = ()
    _derived: tuple[str, ...] = ()

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = tuple(settings)
        self._configure(**settings)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _values(self, W: Tensor) -> Tensor:
        """Return the penalty of each batch item of checked weights."""
        raise NotImplementedError

    def _configure(self, **changes: Any) -> None:
        settings = {name: changes.pop(name, self.__dict__.get(name)) for name in self._settings}
        _checks.choice("reduction", settings["reduction"], REDUCTIONS)
        derived = self._derive(**{k: v for k, v in settings.items() if k != "reduction"})
        self.__dict__.update(settings, **derived, _derived=tuple(derived))
        super()._configure(**changes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings:
            self._configure(**{name: value})
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in self._derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure()

    def _describe(self, name: str, value: object) -> str:
        return repr(value)

    def extra_repr(self) -> str:
        parameters = inspect.signature(type(self).__init__).parameters
        shown = []
        # A subclass's constructor may have other arguments, which it need not keep.
        for name in self._settings:
            text = self._describe(name, getattr(self, name))
            if name not in parameters or text != repr(parameters[name].default):
                shown.append(f"{name}={text}")
        return ", ".join(shown)

    def forward(self, W: Tensor) -> Tensor:
        """Return the penalty of ``W``, reduced over the batch."""
        return reduce(self._values(self._checked("W", W)), self.reduction)

    def _checked(self, name: str, W: Tensor) -> Tensor:
        return _checks.weights(name, W, self._item_axes)

    def _operate(
        self,
        W: Tensor,
        name: str,
        amount: float | Tensor,
        operator: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Run ``operator(W, amount)`` with a checked step or radius for each batch item."""
        batch, dtype = W.shape[: W.ndim - self._item_axes], widest(W.device)
        if isinstance(amount, Tensor):
            amount = _per_item(name, amount, batch).to(W.device, dtype)
            amount = torch.where((amount >= 0) & (amount < torch.inf), amount, torch.nan)
        else:
            amount = torch.full(batch, _checks.number(name, amount), dtype=dtype, device=W.device)
        with full_precision(W.device):
            return operator(W, amount).to(W.dtype)


def _per_item(name: str, amount: Tensor, batch: torch.Size) -> Tensor:
    if amount.is_complex() or amount.dtype == torch.bool:
        raise TypeError(f"{name} must be real, but has dtype {amount.dtype}.")
    sizes = zip(reversed(amount.shape), reversed(batch), strict=False)
    if amount.ndim > len(batch) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{name} has shape {tuple(amount.shape)}, but must be one number or broadcast to "
            f"the batch shape {tuple(batch)}."
        )
    # Reading another device would stall it; there a bad entry makes its item NaN.
    if amount.device.type == "cpu" and not torch.compiler.is_compiling():
        bad = (amount < 0) | amount.isinf()
        if certainly(bad.any()):
            raise ValueError(f"{name} must be finite and at least 0; got {amount[bad][0].item()}.")
    return amount.expand(batch)


def check_state(state: object) -> None:
    """Raise unless ``state`` is None or can hold a warm start."""
    if state is not None and not isinstance(state, MutableMapping):
        raise TypeError(f"state must be a dict, empty at first, but got {type(state).__name__}.")


def on_unit_scale(
    W: Tensor, amount: Tensor, degree: int, operator: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply a homogeneous operator to finite entries of at most 1, in the widest dtype.

    ``amount`` has the batch's shape, and scales as the weights to the power ``degree``, 0 or 1.
    An item whose weights or amount are not finite comes back as NaN.
    """
    scale = peak(W, W.ndim - amount.ndim).to(amount.dtype)
    each = amount.reshape(scale.shape)
    finite = scale.isfinite() & each.isfinite()
    unit = W.to(amount.dtype) / scale
    if not (W.device.type == "cpu" and not torch.compiler.is_compiling() and certainly(finite)):
        unit, each = torch.where(finite, unit, 0.0), torch.where(finite, each, 1.0)
    if degree:
        each = (each / torch.where(finite, scale, 1.0)).clamp_max(
            torch.finfo(each.dtype).max ** 0.5
        )
    return operator(unit, each.reshape(amount.shape)) * torch.where(finite, scale, torch.nan)

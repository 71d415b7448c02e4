"""What the library's own penalties share: checked settings, and the arguments of operators."""

import inspect
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.autograd import first_order, in_forward_mode, tracked
from torchortho._core.numerics import certainly_on_cpu, full_precision, peak, widest
from torchortho._core.storage import Versioned
from torchortho.penalties._base import REDUCTIONS, Penalty, forget_traits, reduce
from torchortho.penalties._traits import Traits

#: A prox or a projection, given the weights and a step or radius for each item.
Operator = Callable[[Tensor, Tensor], Tensor]


class Builtin(Versioned, Penalty):
    """A penalty of this library, whose settings are checked whenever one of them changes.

    The settings stay exactly as given, as scikit-learn's ``clone`` demands, and they alone are
    pickled. ``_derive`` checks them and returns the attributes that the computation uses. A
    ``Parameter`` or a penalty among them is registered, as any module's would be.
    """

    #: 1 for a penalty on vectors, 2 for one on matrices.
    _item_axes = 2
    _settings: tuple[str, ...] = ()
    _derived: tuple[str, ...] = ()

    if TYPE_CHECKING:  # The settings have the types of the constructor's arguments.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = tuple(settings)
        self._configure(**settings)

    def _derive(self, **settings: Any) -> dict[str, Any] | None:
        """Raise if a setting is bad. Return any attributes that follow from the settings."""

    def _values(self, W: Tensor) -> Tensor:
        """Return the penalty of each batch item of checked weights."""
        raise NotImplementedError

    def _traits(self) -> Traits:
        """State what the penalty offers. Others read this through ``traits_of``."""
        axes, operators = self._item_axes, ("prox", "norm", "dual", "lmo", "project")
        return Traits(
            self, axes, axes, is_builtin=True, builtin_operators=operators, values=self._values
        )

    def _configure(self, **changes: Any) -> None:
        settings = {n: changes.pop(n) if n in changes else getattr(self, n) for n in self._settings}
        checks.choice("reduction", settings.get("reduction", "sum"), REDUCTIONS)
        checks.flag("squared", settings.get("squared", False))
        derived = self._derive(**{k: v for k, v in settings.items() if k != "reduction"}) or {}
        # New registries, since a shallow copy of the penalty shares the old ones.
        parameters = {k: v for k, v in self._parameters.items() if k not in settings}
        parameters |= {k: v for k, v in settings.items() if isinstance(v, nn.Parameter)}
        inner = {k: v for k, v in (settings | derived).items() if isinstance(v, Penalty)}
        modules = self._other_modules() | inner
        vars(self).update(settings, **derived, _derived=tuple(derived))
        vars(self).update(_parameters=parameters, _modules=modules)
        for name in parameters:  # torch may replace a parameter, so it is kept in one place only.
            vars(self).pop(name, None)
        forget_traits(self)
        super()._configure(**changes)

    def _other_modules(self) -> dict[str, Any]:
        """Return the submodules that a subclass has added, and no setting accounts for."""
        return {k: v for k, v in self._modules.items() if k not in self._settings + self._derived}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings:
            self._configure(**{name: value})
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in self._derived}
        return state | {"_modules": self._other_modules()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure()

    def __repr__(self) -> str:
        # `extra_repr` shows the inner penalties, and torch would list them again as submodules.
        shown = object.__new__(type(self))
        vars(shown).update(vars(self), _modules=self._other_modules())
        return nn.Module.__repr__(shown)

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
        return checks.penalised(name, W, self._item_axes)

    def _operate(self, W: Tensor, name: str, amount: float | Tensor, operator: Operator) -> Tensor:
        """Run ``operator(W, amount)`` with a checked step or radius for each batch item."""
        batch, dtype = W.shape[: W.ndim - self._item_axes], widest(W.device)
        # `first_order` on each input would miss a mixed second derivative, so guard the result too.
        guard = isinstance(amount, Tensor) and in_forward_mode() and tracked(amount)
        if isinstance(amount, Tensor):
            amount = _per_item(name, amount, batch).to(W.device, dtype)
            amount = torch.where((amount >= 0) & (amount < torch.inf), amount, torch.nan)
        else:
            amount = torch.full(batch, checks.number(name, amount), dtype=dtype, device=W.device)
        with full_precision(W.device):
            result = operator(W, amount).to(W.dtype)
        return first_order(result) if guard else result


def arguments(variables: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments, given its ``locals()``."""
    return {name: value for name, value in variables.items() if name not in ("self", "__class__")}


def _per_item(name: str, amount: Tensor, batch: torch.Size) -> Tensor:
    if amount.is_complex() or amount.dtype == torch.bool:
        raise TypeError(f"{name} must be real, but has dtype {amount.dtype}.")
    sizes = zip(reversed(amount.shape), reversed(batch), strict=False)
    if amount.ndim > len(batch) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{name} has shape {tuple(amount.shape)}, but must be one number or broadcast to "
            f"the batch shape {tuple(batch)}."
        )
    # Checking on a GPU would wait for it, so there a bad entry makes its item NaN instead.
    if amount.is_cpu and certainly_on_cpu((bad := (amount < 0) | amount.isinf()).any()):
        raise ValueError(f"{name} must be finite and at least 0; got {amount[bad][0].item()}.")
    return amount.expand(batch)


def check_warm_start(state: object) -> None:
    """Raise unless ``state`` is None or can hold a warm start."""
    if state is not None and not isinstance(state, MutableMapping):
        raise TypeError(f"state must be a dict, empty at first, but got {type(state).__name__}.")


def on_unit_scale(W: Tensor, amount: Tensor, degree: int, operator: Operator) -> Tensor:
    """Apply a homogeneous operator to finite entries of at most 1, in the widest dtype.

    ``amount`` has the batch's shape, and scales as the weights to the power ``degree``, 0 or 1.
    An item whose weights or amount are not finite comes back as NaN.
    """
    scale = peak(W, W.ndim - amount.ndim).to(amount.dtype)
    each = amount.reshape(scale.shape)
    finite = scale.isfinite() & each.isfinite()
    unit = W.to(amount.dtype) / scale
    if not certainly_on_cpu(finite):
        unit, each = torch.where(finite, unit, 0.0), torch.where(finite, each, 1.0)
    if degree:
        limit = torch.finfo(each.dtype).max ** 0.5
        each = (each / torch.where(finite, scale, 1.0)).clamp_max(limit)
    return operator(unit, each.reshape(amount.shape)) * torch.where(finite, scale, torch.nan)

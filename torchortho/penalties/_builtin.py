"""What the library's own penalties share: checked settings, and the arguments of operators."""

import inspect
from collections.abc import Callable, MutableMapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.numerics import certainly_on_cpu, full_precision, peak, widest
from torchortho._core.storage import Versioned
from torchortho._core.warn import warn_caller
from torchortho.penalties._base import REDUCTIONS, Penalty, forget_traits, reduce
from torchortho.penalties._traits import Traits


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

    def _traits(self) -> Traits:
        """State what the penalty offers. Others read this through ``traits_of``."""
        axes = self._item_axes
        operators = "prox", "norm", "dual", "lmo", "project"
        return Traits(self, axes, axes, is_builtin=True, builtin_operators=operators)

    def _configure(self, **changes: Any) -> None:
        settings = {name: changes.pop(name, self.__dict__.get(name)) for name in self._settings}
        checks.choice("reduction", settings.get("reduction", "sum"), REDUCTIONS)
        derived = self._derive(**{k: v for k, v in settings.items() if k != "reduction"})
        self.__dict__.update(settings, **derived, _derived=tuple(derived))
        forget_traits(self)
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to()` ends here. An inner penalty is no submodule, so it adds no key to a state_dict.
        for name in self._settings:
            if isinstance(inner := getattr(self, name), Penalty):
                inner._apply(fn, recurse)
        return super()._apply(fn, recurse)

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
        W = checks.weights(name, W, self._item_axes)
        if self._item_axes == 2 and not torch.compiler.is_compiling() and _holds_kernels(W):
            warn_caller(
                f"This parameter of shape {tuple(W.shape)} looks like a convolution's, and "
                f"{type(self).__name__} would act on each {W.shape[-2]} × {W.shape[-1]} slice "
                "alone. For a row per filter, pass torchortho.as_matrix(weight, 'conv'); if the "
                "slices are what you mean, pass weight[:]."
            )
        return W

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
            amount = torch.full(batch, checks.number(name, amount), dtype=dtype, device=W.device)
        with full_precision(W.device):
            return operator(W, amount).to(W.dtype)


def _holds_kernels(W: Tensor) -> bool:
    """Say whether this is a bare parameter with the small square kernels of a Conv2d or Conv3d."""
    return W.ndim in (4, 5) and isinstance(W, nn.Parameter) and W.shape[-2] == W.shape[-1] <= 7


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
    if not certainly_on_cpu(finite):
        unit, each = torch.where(finite, unit, 0.0), torch.where(finite, each, 1.0)
    if degree:
        each = (each / torch.where(finite, scale, 1.0)).clamp_max(
            torch.finfo(each.dtype).max ** 0.5
        )
    return operator(unit, each.reshape(amount.shape)) * torch.where(finite, scale, torch.nan)

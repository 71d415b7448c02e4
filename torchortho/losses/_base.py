"""The public type of losses, what the solvers ask of one, and the loss of any function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho._core import checks, storage
from torchortho._core.autograd import value_and_gradient
from torchortho.losses._spectrum import Spectrum


def as_weight(name: str, W: Tensor | np.ndarray) -> Tensor:
    """Return W as a checked tensor. Data may come as arrays, and so may weights."""
    return checks.weights(name, torch.from_numpy(W.copy()) if isinstance(W, np.ndarray) else W, 1)


class Datafit:
    """What a loss offers. The solvers and estimators ask this, and never the loss's class."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    working_dtype = torch.float64
    convex = smooth = True
    #: A number that the loss never falls below.
    least = 0.0
    #: Whether it has a `spectrum`, whether that is cheap, and whether all tasks share its basis.
    quadratic = factored = shared = False
    spectrum: Spectrum
    #: Whether it is a mean of maxima of linear functions, with the methods of ``Hinge``.
    piecewise = False
    #: The size of each column of the design, if there is one.
    scales: Tensor | None = None
    #: The largest spread of a column that rounding hides, by which the gap must be widened.
    blur = 0.0
    #: The loss of the best constant predictions, if that can be far below the loss at W = 0.
    variation = torch.inf
    #: The arguments that make the public loss again. A pickle holds only these.
    arguments: dict[str, Any]

    def checked(self, name: str, W: Tensor) -> Tensor:
        """Return W in the working dtype, if it has this loss's shape."""
        if W.shape != self.shape:
            raise ValueError(
                f"{name} has shape {tuple(W.shape)}, but this loss takes {self.shape}: one row per "
                "task and one column per feature."
            )
        return W.to(self.device, self.working_dtype)

    def __call__(self, W: Tensor) -> Tensor:
        """Return the value at a checked W, from the definition, with the best intercepts."""
        raise NotImplementedError

    def value(self, W: Tensor) -> float:
        return self(W).item()

    def value_and_gradient(self, W: Tensor) -> tuple[float, Tensor]:
        """Return the value and a subgradient."""
        raise NotImplementedError

    def hessian(self, W: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Return the product with the Hessian at W, if it is known."""
        return None

    def strong_convexity(self) -> float:
        """Return a lower bound on the curvature in every direction."""
        return 0.0

    def minorant(self, value: float, offset: float, share: float) -> float:
        """Return c with loss ≥ c + share·⟨g, ·⟩, given a tangent offset + ⟨g, ·⟩ at ``value``."""
        return offset if share == 1 else share * offset + (1 - share) * self.least

    def as_returned(self, W: Tensor) -> tuple[float, Tensor | None, float]:
        """Return the value, any intercepts rounded to ``dtype``, and the value's rounding error."""
        return self(W).item(), None, 0.0


class Loss:
    """The type of every loss. Calling one gives its value at a weight, as a differentiable tensor.

    To bring a loss of your own, use ``Custom``: a loss cannot be subclassed.

    Attributes:
        shape: The weight's shape, (T, d).
        dtype: That of the weight that ``solve`` returns. It is float32 for float32 data.
        device: That of the data, and of the weight.
    """

    def __init_subclass__(cls) -> None:
        # The solvers use closed forms, and would silently ignore a method that was overridden.
        if not cls.__module__.startswith("torchortho."):
            raise TypeError(
                f"{cls.__name__} cannot subclass a loss; wrap your function of W in "
                "torchortho.losses.Custom instead."
            )

    def _adopt(self, datafit: Datafit) -> None:
        self._datafit = datafit
        self.shape, self.dtype, self.device = datafit.shape, datafit.dtype, datafit.device

    def __call__(self, W: Tensor | np.ndarray) -> Tensor:
        """Return the loss at W."""
        W = as_weight("W", W)
        value = self._datafit(self._datafit.checked("W", W))
        return value.to(torch.promote_types(W.dtype, torch.float32))

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped({"arguments": self._datafit.arguments, "dtype": self.dtype})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = storage.upgraded(type(self), state)
        type(self).__init__(self, **state["arguments"])
        self.dtype = self._datafit.dtype = state["dtype"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(weight of shape {self.shape})"


def datafit_of(loss: Loss) -> Datafit:
    return loss._datafit


class Custom(Loss):
    """Any differentiable function from a weight to a scalar tensor.

    Args:
        function: Takes a tensor of ``shape``. Its gradient comes from autograd.
        shape: The weight's shape.
        convex: Your promise that the function is convex, on which a gap can then rest.
        dtype: What the function expects, float32 or float64; by default, torch's default.
        device: Where the function expects its tensor.

    >>> Custom(lambda W: (W - 1).square().sum(), (2, 3))(torch.zeros(2, 3))
    tensor(6.)
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        shape: Sequence[int],
        *,
        convex: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, but got {type(function).__name__}.")
        if not isinstance(shape, Sequence) or not shape:
            raise TypeError(f"shape must be a tuple such as (T, d), but got {shape!r}.")
        shape = tuple(checks.integer("Each size in shape", size) for size in shape)
        example = torch.empty(0, dtype=dtype, device=device)
        if example.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"A solver needs float32 or float64 weights, but got {example.dtype}.")
        self._adopt(_Function(function, shape, checks.flag("convex", convex), example))


class _Function(Datafit):
    least = -torch.inf

    def __init__(self, function: Any, shape: tuple[int, ...], convex: bool, like: Tensor) -> None:
        self._function, self.shape, self.convex, self.device = function, shape, convex, like.device
        self.dtype = self.working_dtype = like.dtype
        settings = {"convex": convex, "dtype": self.dtype, "device": self.device}
        self.arguments = {"function": function, "shape": shape, **settings}

    def __call__(self, W: Tensor) -> Tensor:
        return checks.scalar("The loss", self._function(W))

    def value_and_gradient(self, W: Tensor) -> tuple[float, Tensor]:
        value, gradient = value_and_gradient(self, W)
        if gradient is None:
            raise ValueError(
                "The loss has no gradient with respect to W. Compute it from W by torch "
                "operations, without detach, item or NumPy."
            )
        return value.item(), gradient

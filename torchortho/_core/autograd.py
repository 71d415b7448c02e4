"""Hand-derived first derivatives that work under autograd, ``torch.func`` and ``torch.compile``.

A gradient kept from the forward pass is a constant to autograd, so a second derivative taken
through it would be wrong with no warning. Everything here raises instead.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchortho._core import ENTRY_POINTS
from torchortho._core.numerics import full_precision, is_plain, widen

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: ``rule(needs, *inputs, *constants)`` returns the result, then what its pullback needs.
#: ``needs`` says for each input whether its gradient will be wanted.
Rule = Callable[..., Sequence[Tensor | None]]
#: ``pullback(upstream, *kept)`` returns one gradient, or None, for each input.
#: It runs under the caller's autocast, so one that multiplies matrices must switch that off.
Pullback = Callable[..., Sequence[Tensor | None]]

_SECOND_ORDER = (
    "torchortho provides first derivatives only, and this gradient was differentiated again. "
    "Detach it, or keep the penalty out of the term whose second derivative you need."
)


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function of tensors and plain values that calls :func:`differentiate`."""
    ENTRY_POINTS.append(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_compiling():
            import torchortho._core.compile  # noqa: F401
        return function(*args, **kwargs)

    return call


def _scaled(gradient: Tensor | None, upstream: Tensor, x: Tensor) -> Tensor | None:
    """Return ``upstream`` times each item's gradient with respect to ``x``."""
    if gradient is None:
        return None
    factor = widen(upstream, gradient.ndim - upstream.ndim) if upstream.ndim else upstream
    if gradient.dtype != x.dtype and is_plain(gradient) and is_plain(factor):
        # Rounding as it is written spares a pass. A batched or tracked `upstream` refuses `out=`.
        with contextlib.suppress(RuntimeError):
            return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=x.dtype))
    return gradient * factor


def differentiate(
    rule: Rule,
    *inputs: Tensor,
    constants: Sequence[Tensor | None] = (),
    pullback: Pullback | None = None,
) -> Tensor:
    """Evaluate ``rule`` on inputs of one batch shape, and give the result its derivative.

    With no ``pullback`` the rule returns one value per item and then each input's gradient. It
    runs with autocast off and never sees a ``vmap`` wrapper, so it may work in place.
    """
    enabled = torch.is_grad_enabled()
    needs = tuple([enabled and x.requires_grad for x in inputs])
    if torch._C._are_functorch_transforms_active():
        return _Differentiated.apply(rule, pullback, needs, *inputs, *constants)[0]
    return _Direct.apply(rule, pullback, needs, *inputs, *constants)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> tuple[Tensor | None, ...]:
        rule, _, needs, *tensors = args
        with full_precision(tensors[0].device):
            result, *kept = rule(needs, *tensors)
        # Were it a view, autograd would forbid `loss += ...` on it.
        return result if result is None else result.clone(), *kept

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _, ctx.pullback, needs, *tensors = inputs
        ctx.count = len(needs)
        ctx.mark_non_differentiable(*[kept for kept in output[1:] if kept is not None])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[: ctx.count], *output[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        saved, unused = ctx.saved_tensors, (None,) * len(ctx.needs_input_grad)
        if upstream is None:
            return unused
        inputs, kept = saved[: ctx.count], saved[ctx.count :]
        if ctx.pullback is None:
            gradients = [_scaled(g, upstream, x) for g, x in zip(kept, inputs, strict=True)]
        else:
            gradients = ctx.pullback(upstream, *kept)
        if torch.is_grad_enabled():
            gradients = [
                g if g is None else not_differentiable(g, _SECOND_ORDER, *inputs) for g in gradients
            ]
        return (*unused[:3], *gradients, *unused[3 + ctx.count :])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        rule, pullback, needs, *tensors = args
        count = len(needs)
        if any(dim is not None for dim in in_dims[3 + count :]):
            raise NotImplementedError("vmap over K is not supported; loop over the couplings.")
        inputs = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(tensors[:count], in_dims[3:], strict=False)
        ]
        # A vmap wrapper hides that the tensor inside it requires a gradient.
        enabled = torch.is_grad_enabled()
        needs = tuple(
            n or (enabled and x.requires_grad) for n, x in zip(needs, inputs, strict=True)
        )
        return _Differentiated.apply(rule, pullback, needs, *inputs, *tensors[count:]), 0


class _Direct(torch.autograd.Function):
    """The same outside ``torch.func``, whose calling convention slows a small penalty down."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor | None:
        result, *kept = _Differentiated.forward(*args)
        ctx.pullback, ctx.count = args[1], len(args[2])
        ctx.save_for_backward(*args[3 : 3 + ctx.count], *kept)
        return result

    backward = staticmethod(_Differentiated.backward)


class _Refuse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, message: str, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(ctx.message)


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return not_differentiable(gradient, _SECOND_ORDER, *ctx.saved_tensors)


def tracked(*tensors: Tensor) -> bool:
    """Say whether a derivative with respect to any of ``tensors`` may be asked for."""
    if torch.compiler.is_dynamo_compiling():
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return any(
        (torch.is_grad_enabled() and (x.requires_grad or torch.func.debug_unwrap(x) is not x))
        or (is_plain(x) and forward_ad.unpack_dual(x).tangent is not None)
        for x in tensors
    )


def not_differentiable(result: Tensor, message: str, *inputs: Tensor) -> Tensor:
    """Return ``result``, such that differentiating it with respect to ``inputs`` raises."""
    return _Refuse.apply(result, message, *inputs) if tracked(result, *inputs) else result


def first_order(x: Tensor) -> Tensor:
    """Return ``x`` for a computation whose graph is right for first derivatives alone."""
    return _FirstOrder.apply(x) if tracked(x) else x


def constant_vjp(
    function: Callable[[Tensor], Tensor], x: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ``function(x)`` and ``upstream`` times its Jacobian, both as constants.

    ``torch.func`` refuses to run under the saved-tensor hooks of activation checkpointing and
    offloading, and plain autograd refuses to run under ``torch.func``, so each has its turn.
    """
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        value, pullback = torch.func.vjp(function, x)[:2]
        return value.detach(), pullback(upstream, create_graph=False)[0].detach()
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        leaf = x.detach().requires_grad_()
        value = function(leaf)
    if not value.requires_grad:
        return value, torch.zeros_like(x)
    return value.detach(), torch.autograd.grad(value, leaf, upstream, materialize_grads=True)[0]

"""Hand-derived first derivatives that work under autograd, ``torch.func`` and ``torch.compile``.

A gradient kept from the forward pass is a constant to autograd, so a second derivative taken
through it would be wrong with no warning. Each rule therefore has a *twin*: the same function in
plain operations, which runs only in forward mode or when the gradient is itself differentiated.
"""

import contextlib
import dataclasses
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

#: ``rule(needs, *inputs, *constants)`` returns the results, then what it keeps for later.
#: ``needs`` says for each input whether its gradient will be wanted.
Rule = Callable[..., Sequence[Tensor | None]]
#: ``pullback(upstream, *kept)`` returns one gradient, or None, for each input, given the gradient
#: of the first result. It runs under the caller's autocast, so a product must switch that off.
Pullback = Callable[..., Sequence[Tensor | None]]
#: ``twin(*inputs, *constants, *kept)`` returns the results, of which only the derivatives count.
Twin = Callable[..., Sequence[Tensor]]

_OPERATOR_ORDER = (
    "A prox or projection has first derivatives only, and one was differentiated again. "
    "Detach it, or keep the operator out of the term whose second derivative you need."
)


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function of tensors and plain values that calls `differentiate`."""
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
        # Writing straight into x's dtype saves a pass; `out=` fails under vmap and autograd.
        with contextlib.suppress(RuntimeError):
            return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=x.dtype))
    return gradient * factor


@dataclasses.dataclass(slots=True)
class _Recipe:
    rule: Rule
    pullback: Pullback | None
    twin: Twin | str
    needs: tuple[bool, ...]
    #: How many results the rule has, and how many constants follow its inputs.
    results: int
    constants: int

    def gradients(self, upstream: Tensor, saved: Sequence[Any]) -> Sequence[Tensor | None]:
        inputs, kept = saved[: len(self.needs)], saved[len(self.needs) + self.constants :]
        if self.pullback is not None:
            return self.pullback(upstream, *kept)
        return [_scaled(g, upstream, x) for g, x in zip(kept, inputs, strict=False)]

    def plain(self, *tensors: Any) -> Sequence[Tensor]:
        if isinstance(self.twin, str):
            raise NotImplementedError(self.twin)
        with full_precision(tensors[0].device):
            return self.twin(*tensors)

    def plain_gradients(self, upstreams: Sequence[Tensor], tensors: Sequence[Any]) -> list[Tensor]:
        inputs, rest = tensors[: len(self.needs)], tensors[len(self.needs) :]
        with full_precision(inputs[0].device):
            return vjp(lambda *inputs: self.plain(*inputs, *rest), inputs, upstreams)


def differentiate(
    rule: Rule,
    *inputs: Tensor,
    twin: Twin | str,
    constants: Sequence[Tensor | None] = (),
    pullback: Pullback | None = None,
    results: int = 1,
) -> Any:
    """Evaluate ``rule`` on inputs of one batch shape, and give the result its derivatives.

    With no ``pullback`` the rule returns one value per item, each input's gradient, and anything
    else that the twin needs. It runs with autocast off and never sees a ``vmap`` wrapper, so it may
    work in place. ``twin`` may be a message that says why there is none. With several ``results`` a
    tuple is returned, and all but the first must have a gradient of zero.
    """
    if in_forward_mode() and not isinstance(twin, str):
        # torch would silently drop an outer tangent that passed through a custom `jvp`.
        recipe = _Recipe(rule, pullback, twin, (True,) * len(inputs), results, len(constants))
        found = _Differentiated.apply(recipe, *[x.detach() for x in inputs], *constants)
        plain = recipe.plain(*inputs, *constants, *found[results:])
        found = [x + (y - y.detach()).to(x.dtype) for x, y in zip(found, plain, strict=False)]
    else:
        enabled, transformed = torch.is_grad_enabled(), torch._C._are_functorch_transforms_active()
        needs = tuple([enabled and _requires_grad(x, transformed) for x in inputs])
        recipe = _Recipe(rule, pullback, twin, needs, results, len(constants))
        found = (_Differentiated if transformed else _Direct).apply(recipe, *inputs, *constants)
    return found[0] if results == 1 else tuple(found[:results])


def in_forward_mode() -> bool:
    """Say whether ``torch.func.jvp``, or a dual level of autograd, is open."""
    return forward_ad._current_level >= 0


def _requires_grad(x: Tensor, transformed: bool) -> bool:
    """Say whether ``x`` needs a gradient at any level of nested ``torch.func`` transforms."""
    while transformed and not x.requires_grad:
        x, outer = torch.func.debug_unwrap(x, recurse=False), x
        transformed = x is not outer
    return x.requires_grad


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(recipe: _Recipe, *tensors: Any) -> tuple[Tensor | None, ...]:
        with full_precision(tensors[0].device):
            result, *rest = recipe.rule(recipe.needs, *tensors)
        # Without detach the result may be a view, on which autograd forbids `loss += ...`.
        return result if result is None else result.detach(), *rest

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.recipe, kept = inputs[0], output[inputs[0].results :]
        ctx.mark_non_differentiable(*[x for x in kept if x is not None])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *kept)

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        recipe, saved = ctx.recipe, ctx.saved_tensors
        if upstreams[0] is None:
            gradients = [None] * len(recipe.needs)
        elif in_forward_mode() and not isinstance(recipe.twin, str):
            gradients = recipe.plain_gradients(upstreams[: recipe.results], saved)
        elif torch.is_grad_enabled():
            gradients = _Gradient.apply(recipe, *upstreams[: recipe.results], *saved)
        else:
            gradients = recipe.gradients(upstreams[0], saved)
        return None, *gradients, *[None] * recipe.constants

    @staticmethod
    def jvp(ctx: Any, *_: object) -> None:
        # A rule with a twin comes here only under the compiler, which hides that the mode is on.
        twin = ctx.recipe.twin
        message = "A penalty has no forward mode inside torch.compile; take the jvp outside it."
        raise NotImplementedError(twin if isinstance(twin, str) else message)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], recipe: _Recipe, *tensors: Any) -> Any:
        count = len(recipe.needs)
        if any(dim is not None for dim in in_dims[1 + count :]):
            raise NotImplementedError("vmap over K is not supported; loop over the couplings.")
        inputs = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(tensors[:count], in_dims[1:], strict=False)
        ]
        return _Differentiated.apply(recipe, *inputs, *tensors[count:]), 0


class _Direct(torch.autograd.Function):
    """`_Differentiated` for use outside ``torch.func``, with a cheaper calling convention."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *tensors: Any) -> tuple[Tensor | None, ...]:
        found = _Differentiated.forward(recipe, *tensors)
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *found[recipe.results :])
        return found[: recipe.results]

    backward = staticmethod(_Differentiated.backward)
    jvp = staticmethod(_Differentiated.jvp)


class _Gradient(torch.autograd.Function):
    """The hand-derived gradients, given the upstream ones and all that was saved.

    Grad mode is always on under ``torch.func.grad``, so the twin waits for this node's backward.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(recipe: _Recipe, *tensors: Any) -> tuple[Tensor | None, ...]:
        gradients = recipe.gradients(tensors[0], tensors[recipe.results :])
        return tuple([g if g is None else g.detach() for g in gradients])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.recipe = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *directions: Any) -> tuple[Tensor | None, ...]:
        recipe, saved = ctx.recipe, ctx.saved_tensors
        varied = recipe.results + len(recipe.needs)

        def gradients(*moving: Tensor) -> list[Tensor]:
            tensors = [*moving[recipe.results :], *saved[varied:]]
            return recipe.plain_gradients(moving[: recipe.results], tensors)

        with full_precision(saved[0].device):
            return None, *vjp(gradients, saved[:varied], directions), *[None] * len(saved[varied:])

    jvp = staticmethod(_Differentiated.jvp)


class _Truncated(torch.autograd.Function):
    """The zeros of `second_order_only`, of which ``taken`` derivatives have been taken."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, taken: int) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.taken = inputs[1]
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * second_order_only(ctx.saved_tensors[0], ctx.taken + 1), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        # torch hides the outer tangents here, and with them the derivative that must raise.
        with forward_ad._set_fwd_grad_enabled(True):
            primal = forward_ad.unpack_dual(ctx.saved_tensors[0]).primal
            return tangent * second_order_only(primal, ctx.taken + 1)


def second_order_only(x: Tensor, taken: int = 0) -> Tensor:
    """Return zeros to add to a quadratic model in ``x``, which make its third derivative raise."""
    if taken > 2:
        raise NotImplementedError(
            "A penalty on singular values has first and second derivatives, and a third was "
            "asked for. Detach the second, or keep the penalty out of this term."
        )
    return _Truncated.apply(x, taken)


class _Guard(torch.autograd.Function):
    """A copy of ``x`` whose derivative raises, or with ``once`` its second derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, once: bool, message: str, *inputs: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.once, ctx.message = inputs[:3]
        if ctx.once:
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.once:
            raise NotImplementedError(ctx.message)
        return not_differentiable(gradient, ctx.message, *ctx.saved_tensors), None, None


class _GuardEitherMode(_Guard):
    """`_Guard` in forward mode too. It is a separate class, as the compiler rejects any ``jvp``."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: object) -> Tensor:
        if not ctx.once:
            raise NotImplementedError(ctx.message)
        # torch hides the outer tangents here, and with them the derivative that must raise.
        with forward_ad._set_fwd_grad_enabled(True):
            primal = forward_ad.unpack_dual(ctx.saved_tensors[0]).primal
            return not_differentiable(tangent, ctx.message, primal)


def tracked(*tensors: Tensor) -> bool:
    """Say whether a derivative with respect to any of ``tensors`` may be asked for."""
    if torch.compiler.is_dynamo_compiling():
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return any(
        (torch.is_grad_enabled() and x.requires_grad)
        or ((torch.is_grad_enabled() or in_forward_mode()) and torch.func.debug_unwrap(x) is not x)
        or (is_plain(x) and forward_ad.unpack_dual(x).tangent is not None)
        for x in tensors
    )


def not_differentiable(result: Tensor, message: str, *inputs: Tensor) -> Tensor:
    """Return ``result``, such that differentiating it with respect to ``inputs`` raises."""
    guard = _GuardEitherMode if in_forward_mode() else _Guard
    return guard.apply(result, False, message, *inputs) if tracked(result, *inputs) else result


def first_order(x: Tensor) -> Tensor:
    """Return ``x`` for a computation whose graph is right for first derivatives alone."""
    guard = _GuardEitherMode if in_forward_mode() else _Guard
    return guard.apply(x, True, _OPERATOR_ORDER) if tracked(x) else x


def vjp(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], upstreams: Sequence[Any]
) -> list[Any]:
    """Return ``upstreams`` times the Jacobian of ``function``, differentiably. None stands for 0.

    ``torch.func`` refuses to run under the saved-tensor hooks of activation checkpointing and
    offloading, and plain autograd refuses to run under ``torch.func``, so this picks one.
    """
    given = [x for x in inputs if x is not None]
    weights = [u for u in upstreams if u is not None]

    def used(*given: Tensor) -> list[Tensor]:
        each = iter(given)
        outputs = function(*[x if x is None else next(each) for x in inputs])
        return [y.to(u.dtype) for y, u in zip(outputs, upstreams, strict=True) if u is not None]

    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        found = torch.func.vjp(used, *given)[1](weights)
    else:
        keep = torch.is_grad_enabled()
        no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with torch.enable_grad(), no_hooks:
            # An alias of its own keeps the gradient of one input from passing through another.
            given = [x.view_as(x) if x.requires_grad else x.clone().requires_grad_() for x in given]
            live = [(y, u) for y, u in zip(used(*given), weights, strict=True) if y.requires_grad]
            if not live:
                return [x if x is None else torch.zeros_like(x) for x in inputs]
            outputs, weights = [y for y, _ in live], [u for _, u in live]
            options = {"retain_graph": True, "create_graph": keep, "materialize_grads": True}
            found = torch.autograd.grad(outputs, given, weights, **options)
    gradients = iter(found)
    return [x if x is None else next(gradients) for x in inputs]


def constant_vjp(function: Callable[[Tensor], Tensor], x: Tensor, upstream: Tensor) -> Tensor:
    """Return ``upstream`` times the Jacobian of ``function`` at ``x``, as a constant."""
    if in_forward_mode() and forward_ad._is_fwd_grad_enabled():
        with forward_ad._set_fwd_grad_enabled(False):  # `function` may hold a tangent of its own.
            return constant_vjp(function, x, upstream)
    with torch.no_grad():
        return vjp(lambda x: [function(x)], [x.detach()], [upstream])[0].detach()


def value_and_gradient(
    function: Callable[[Tensor], Tensor], W: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return both, detached, in any grad mode. The gradient is None if autograd finds none."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = (W.clone() if W.is_inference() else W).detach().requires_grad_()
        value = torch.as_tensor(function(leaf))
        if not value.requires_grad:
            return value, None
        return value.detach(), torch.autograd.grad(value, leaf, allow_unused=True)[0]

"""Factors for the modules that hold a stack of matrices themselves: attention and experts.

Such a module has no child to replace. It keeps its class as a base, and holds ``left_<name>`` and
``right_<name>`` in place of the weight.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchortho._model.kinds import is_fused_experts
from torchortho._model.thin import Factored, Factoring, empty_factor
from torchortho._model.weight import Weight

#: Applies one expert's matrix: (the weight's name, the expert, its inputs, their token indices).
Multiply = Callable[[str, int, Tensor, Tensor], Tensor]


def holds_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or is_fused_experts(module)


def factor_in_place(weight: Weight, rank: int) -> Factored:
    """Replace a weight by two empty factors within its own module, and return the module."""
    module: Any = weight.module
    *batch, rows, columns = weight.shape
    names = f"left_{weight.attribute}", f"right_{weight.attribute}"
    factoring = Factoring(*names, ("batch", "batch"), weight.layout.written, weight.stored_shape)
    module.register_parameter(names[0], empty_factor(weight, (*batch, rows, rank)))
    module.register_parameter(names[1], empty_factor(weight, (*batch, rank, columns)))
    delattr(module, weight.attribute)
    if not isinstance(module, Factored):
        module.__class__ = _thin_class(module.__class__, is_fused_experts(module))
        module.factorings = {}
    module.factorings[weight.attribute] = factoring
    return module


class _ThinStack(Factored):
    """Its dense class computes as before, from the product of the factors."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle cannot find a class that is made at run time, so it gets the recipe instead.
        recipe = type(self).__bases__[1], isinstance(self, _ThinExperts)
        return _blank, recipe, self.__getstate__()


class _ThinExperts(_ThinStack):
    """Each token passes through the factors of its own experts, and no product is formed."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self, self._multiply, hidden_states, top_k_index, top_k_weights)

    def _multiply(self, name: str, expert: int, x: Tensor, tokens: Tensor) -> Tensor:
        if name not in self.factorings:
            return dense_multiply(self, name, expert, x)
        left, right = self.factors(name)
        return x @ right[expert].mT @ left[expert].mT


@functools.cache
def _thin_class(dense: type, experts: bool) -> type:
    return type(f"Thin{dense.__name__}", (_ThinExperts if experts else _ThinStack, dense), {})


def _blank(dense: type, experts: bool) -> object:
    return object.__new__(_thin_class(dense, experts))


def dense_multiply(experts: Any, name: str, expert: int, x: Tensor) -> Tensor:
    matrix = getattr(experts, name)[expert]
    return x @ (matrix if experts.is_transposed else matrix.mT)


def run_experts(
    experts: Any, multiply: Multiply, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Compute what transformers' experts interface does, leaving the products to ``multiply``."""
    count, top_k = experts.num_experts, top_k_index.shape[-1]
    chosen, order = top_k_index.flatten().sort(stable=True)
    tokens = order // top_k
    sizes = (chosen == torch.arange(count, device=chosen.device).unsqueeze(1)).sum(1).tolist()
    gated = getattr(experts, "has_gate", True)

    def affine(name: str, expert: int, x: Tensor, own: Tensor) -> Tensor:
        y = multiply(name, expert, x, own)
        return y + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else y

    outputs = []
    for expert, own in enumerate(tokens.split(sizes)):
        # A compiled graph must serve any routing, so it cannot skip an expert with no token.
        if torch.compiler.is_compiling() or sizes[expert]:
            inner = affine("gate_up_proj" if gated else "up_proj", expert, hidden[own], own)
            inner = experts._apply_gate(inner) if gated else experts.act_fn(inner)
            outputs.append(affine("down_proj", expert, inner, own))
    routed = torch.cat(outputs)
    if getattr(experts, "has_post_expert_norm", False):
        routed = experts._apply_post_expert_norm(routed, chosen)
    routed = routed[order.argsort()].unflatten(0, (-1, top_k))
    return (routed * top_k_weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

"""Copying and counting a model, finding the weights that can be factored, and factoring them."""

import copy
import math
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchortho._core.layouts import Layout
from torchortho._core.text import table
from torchortho._model.kinds import derives_from, known_layout
from torchortho._model.names import Selector, join, unwrapped
from torchortho._model.select import Slot, select_ties
from torchortho._model.shards import is_sharded
from torchortho._model.thin import Factored, check_values, obstacle, slot_of, thin_layer
from torchortho._model.weight import Weight, computed_weights
from torchortho.compression._huggingface import adapting
from torchortho.compression._stacks import factor_in_place, holds_stack


class Matrix(NamedTuple):
    """One weight, or one stack of them, known by its names, so that it fits any copy of a model."""

    #: Its keys in the model's state; a tied weight has several.
    names: tuple[str, ...]
    #: Its shape as rows, ``(..., T, d)``.
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_per_rank(self) -> int:
        """Return the number of parameters that each unit of rank adds to the factors."""
        return math.prod(self.shape[:-2]) * sum(self.shape[-2:])

    def weights(self, model: nn.Module) -> list[Weight]:
        """Return one ``Weight`` for each module of ``model`` that holds this matrix."""
        slots = {slot_of(model, name): name for name in self.names}
        return [Weight(name, *slot) for slot, name in slots.items()]


def count(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def summary(rows: list, reasons: Mapping[str, str], model: nn.Module, small: nn.Module) -> str:
    """Return a table, then what was left alone and why, and then the two models' sizes."""
    lines, before, after = [table(rows)], count(model), count(small)
    for reason in dict.fromkeys(reasons.values()):
        first, *others = (name for name, own in reasons.items() if own == reason)
        more = f" and {len(others)} more" if others else ""
        lines.append(f"Left alone: {first}{more} ({reason}).")
    lines.append(f"{before:,} parameters became {after:,} ({after / before:.1%}).")
    return "\n".join(lines)


def copyable(given: object, needs_values: bool = True) -> nn.Module:
    """Return the unwrapped model, or refuse one of which an altered copy would not work."""
    model = unwrapped(given)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has a lazy layer; run one forward pass first.")
    if any(map(is_sharded, model.parameters())):
        raise ValueError("The model is sharded; load its full state into an unsharded one first.")
    for module in model.modules():
        if derives_from(module, "BaseTunerLayer", "peft"):
            raise ValueError("The model has PEFT adapters; call `merge_and_unload()` first.")
        if "_hf_hook" in vars(module) and any(p.is_meta for p in module.parameters()):
            raise ValueError(
                "Accelerate has offloaded some of the model's weights. Load it without offloading, "
                "as with device_map='cpu'."
            )
    if needs_values:
        check_values(model)
    return model


def forward_name(module: nn.Module) -> str:
    """Return the attribute that holds a module's own forward pass, which Accelerate renames."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def find_matrices(
    model: nn.Module, select: Selector = None, exclude: Selector = None
) -> tuple[list[Matrix], dict[str, str]]:
    """Return the selected weights that factors can replace, and for each other one the reason."""
    paths: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(module, []).append(path)
    thin = [module for module in paths if isinstance(module, Factored)]
    factors = {
        slot_of(m, name) for m in thin for held in m.factorings.values() for name in held.names
    }

    loose = {id(t if t._base is None else t._base) for t in _loose_tensors(model)}
    matrices, reasons = [], {}
    for slots in select_ties(model, select, exclude):
        names = tuple(join(path, name) for module, name in slots for path in paths[module])
        if factors.intersection(slots):
            reasons[names[0]] = "it is a factor already"
        elif reason := _obstacle(slots, loose):
            reasons[names[0]] = reason
        else:
            matrices.append(Matrix(names, Weight(names[0], *slots[0]).shape))
    return matrices, reasons


def _loose_tensors(model: nn.Module) -> list[Tensor]:
    """Return the tensors that the modules hold other than as parameters, in lists and dicts too."""
    values = [v for m in model.modules() for key, v in vars(m).items() if key != "_parameters"]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _obstacle(slots: Sequence[Slot], loose: set[int]) -> str | None:
    for module, attribute in slots:
        kind, forward = type(module).__name__, getattr(module, forward_name(module))
        if holds_stack(module) and computed_weights(module):
            return f"{kind} computes its weights"
        if getattr(forward, "__func__", None) is not type(module).forward:
            return f"{kind} has had its forward pass replaced"
        if known_layout(module, attribute) is None:
            return f"{kind} uses it in an unknown way"
        if not holds_stack(module) and (reason := obstacle(module)):
            return f"{kind} {reason}"
    weight = Weight(slots[0][1], *slots[0])
    if sum(leaf.numel() for leaf in weight.parameters()) < math.prod(weight.shape):
        return "it is computed from fewer parameters already"
    if any(id(leaf) in loose for leaf in weight.parameters()):
        return "the model also holds it outside its layer"
    layouts = {known_layout(*slot) for slot in slots}
    if len(layouts) > 1 and layouts != {Layout("linear"), Layout("embedding")}:
        return "it is tied between layers that read it differently"
    return None


def copy_sharing(model: nn.Module, shared: Iterable[Tensor]) -> nn.Module:
    """Copy a model. The ``shared`` parameters are new objects on the same memory."""
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in shared}
    # weight_norm and pruning keep their last result, with a graph that deepcopy would refuse.
    memo |= {id(t): t.detach().clone() for t in _loose_tensors(model) if not t.is_leaf}
    result = copy.deepcopy(model, memo)
    for module in result.modules():
        if "_hf_hook" in vars(module):
            for name in "to", "cuda":  # Accelerate's wrappers of these would move the original.
                vars(module).pop(name, None)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one block, which the copy has split.
    return result


def install(model: nn.Module, ranks: Mapping[Matrix, int]) -> nn.Module:
    """Give these weights empty factors, in place, and return the model."""
    if not ranks:
        return model
    with adapting(model):
        for matrix, rank in ranks.items():
            shared: list[nn.Parameter] = []
            for weight in matrix.weights(model):
                thin = (factor_in_place if holds_stack(weight.module) else _make_thin)(weight, rank)
                if forward_name(thin) in vars(thin):
                    setattr(thin, forward_name(thin), types.MethodType(type(thin).forward, thin))
                names = thin.factorings[weight.attribute].names
                shared = shared or [thin.get_parameter(name) for name in names]
                for name, factor in zip(names, shared, strict=True):
                    setattr(*slot_of(thin, name), factor)
    return model


def _make_thin(weight: Weight, rank: int) -> Factored:
    """Turn a layer into a thin one. It keeps its forward hooks, except those that made the weight.

    The object stays the same, as the model may also call it from a plain list or dict.
    """
    layer: Any = weight.module
    thin, computing = thin_layer(weight, rank), list(computed_weights(layer).values())
    for kind in (name for name in vars(nn.Module()) if name.startswith("_forward_")):
        hooks = getattr(layer, kind).items()
        getattr(thin, kind).update({key: hook for key, hook in hooks if hook not in computing})
    if "_hf_hook" in vars(layer):
        for key in "forward", "_old_forward", "_hf_hook":
            vars(thin)[key] = vars(layer)[key]
    layer.__class__, layer.__dict__ = type(thin), vars(thin)
    return layer

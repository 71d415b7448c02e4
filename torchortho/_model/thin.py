"""Layers that hold a weight as two thin factors, and stand in for the dense layer.

Read as rows, a weight of shape ``(..., T, d)`` is ``left @ right``, with ``left`` of shape
``(..., T, rank)`` and ``right`` of shape ``(..., rank, d)``.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchortho._core import storage
from torchortho._core.layouts import LayoutName, as_matrix, from_matrix
from torchortho._core.numerics import is_plain
from torchortho._core.products import tf32_off
from torchortho._model.kinds import CONVOLUTIONS, EMBEDDINGS, TRANSPOSED, derives_from
from torchortho._model.shards import whole
from torchortho._model.weight import Weight, computed_weights

_READ_ONLY = (
    "A thin layer's weight is the product of its factors, so a write to it would be lost. Write to "
    "the factors, or to the dense model before compressing it; for a copy, call clone()."
)
#: The products that are still in use, by the address and dtype of their left factor.
_PRODUCTS: weakref.WeakValueDictionary[tuple, Tensor] = weakref.WeakValueDictionary()


def slot_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the module that holds the tensor of this dotted name, and its attribute there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


class Factoring(NamedTuple):
    """How a module holds one weight: its factors' names, and the dense layer's own storage."""

    left: str
    right: str
    factor_layouts: tuple[LayoutName, LayoutName]
    dense_layout: LayoutName
    dense_shape: tuple[int, ...]

    @property
    def names(self) -> tuple[str, str]:
        return self.left, self.right


class _ReadOnly(Tensor):
    """A tensor that raises when it, or a view of it, is written to."""

    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Tells transformers that there is nothing here to fill with random values.
    _is_hf_initialized = True
    # Makes it an instance of nn.Parameter, as the dense weight is.
    _is_param = True

    @classmethod
    def of(cls, values: Tensor) -> Tensor:
        self = values.as_subclass(cls)
        self.compute = values.detach
        return self

    @classmethod
    def deferred(cls, compute: Callable[[], Tensor], shape: tuple, like: Tensor) -> Tensor:
        """Return one that is computed only when an operation needs its values.

        T5, for one, asks a layer for ``weight.dtype`` at every token, and the product of the
        factors would cost far more than the layer does.
        """
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.compute = compute
        return self.requires_grad_(like.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = (args[0], (kwargs or {}).get("out")) if func._schema.is_mutable else ()
        if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(), (args, kwargs or {}))
        if func is torch.ops.aten._transformer_encoder_layer_fwd.default:
            # Autocast is off in here, and would otherwise match the input to the weights.
            args = args[0].to(args[3].dtype), *args[1:]
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls.of, result) if func.is_view else result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def tolist(self) -> list:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __format__(self, spec: str) -> str:
        return format(self.compute(), spec)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.compute().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)


class Factored(storage.Versioned, nn.Module):
    """A module in which each weight named in ``factorings`` reads as the product of its factors.

    Its state holds the format's number under each dense weight's name. The dense architecture then
    fails to load that state, where it might have kept a random weight.
    """

    #: False only while transformers loads a model, as it expects a parameter under every name.
    stamped = True

    @torch.jit.unused
    def factors(self, attribute: str) -> tuple[Tensor, Tensor]:
        """Return the left and right factor of a weight, as rows."""
        held = self.factorings[attribute]
        left, right = (getattr(*slot_of(self, name)) for name in held.names)
        return as_matrix(left, held.factor_layouts[0]), as_matrix(right, held.factor_layouts[1])

    def fill(self, attribute: str, left: Tensor, right: Tensor) -> None:
        """Write the factors of a weight, which are given as rows."""
        held = self.factorings[attribute]
        for name, layout, rows in zip(held.names, held.factor_layouts, (left, right), strict=True):
            parameter = self.get_parameter(name)
            parameter.detach().copy_(from_matrix(rows, parameter.shape, layout))

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("factorings", ()):
            return super().__getattr__(name)
        held = self.factorings[name]
        left, right = self.factors(name)
        if not is_plain(left) or torch.jit.is_tracing():
            return _product(left, right, held)
        if not torch.is_grad_enabled():
            compute = functools.partial(tf32_off()(_product), left.detach(), right.detach(), held)
            return _ReadOnly.deferred(compute, held.dense_shape, self.get_parameter(held.left))
        return _ReadOnly.of(_shared_if_tied(_product(left, right, held), left, self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("factorings", ()):
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for attribute in self.__dict__.get("factorings", ()) if self.stamped else ():
            destination[prefix + attribute] = torch.tensor(storage.current(), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for attribute in self.__dict__.get("factorings", ()):
            if is_stamp(state_dict.get(prefix + attribute)):
                check_stamp(state_dict.pop(prefix + attribute))
        super()._load_from_state_dict(state_dict, prefix, *others)


def _product(left: Tensor, right: Tensor, held: Factoring) -> Tensor:
    # Under autocast the product is a half tensor, but the weight keeps its parameters' dtype.
    rows = (left @ right).to(left.dtype)
    return from_matrix(rows, held.dense_shape, held.dense_layout).contiguous()


def _shared_if_tied(product: Tensor, left: Tensor, layer: nn.Module) -> Tensor:
    """Give tied layers' equal products one address, which is how PEFT tells that they are tied."""
    vars(product)["layer"] = id(layer)
    other = _PRODUCTS.setdefault((left.data_ptr(), left.dtype), product)
    if vars(other)["layer"] != id(layer) and not left.is_meta and other.equal(product):
        product.data = other.data
    return product


def is_stamp(value: Tensor | None) -> TypeGuard[Tensor]:
    """Say whether what a state holds under a weight's name is the format's number."""
    return value is not None and value.ndim == 0


def check_stamp(stamp: Tensor) -> None:
    """Refuse a layer that a later release has stored."""
    storage.upgraded(ThinLayer, {storage.KEY: int(stamp)})


class ThinLayer(Factored, nn.Sequential):
    """Two layers in place of one, with that one's ``weight``, ``bias`` and settings."""

    def __getattr__(self, name: str) -> Any:
        return self[-1].bias if name == "bias" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        (self[-1] if name == "bias" else super()).__setattr__(name, value)


class ThinTransposed(ThinLayer):
    """A transposed convolution, which takes an ``output_size``, and then a 1 × 1 convolution."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self[1](self[0](input, output_size))


class ThinEmbedding(Factored, nn.Sequential):
    """A narrow embedding, and then a projection to the full width."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self[1](self[0](*args, **kwargs))


class Projection(nn.Module):
    """x @ weight. It stores inputs first, so that a tied output layer can share the parameter."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight

    def extra_repr(self) -> str:
        return "in_features={}, out_features={}".format(*self.weight.shape)


def check_values(model: nn.Module) -> None:
    """Refuse a model or layer that has a parameter with no values, or with NaN or infinity."""
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} belongs to a lazy layer; run one forward pass first.")
        if parameter.is_meta or not whole(parameter).isfinite().all():
            raise ValueError(f"{name} must hold finite values; load or repair the model first.")


def obstacle(layer: Any) -> str | None:
    """Say why two thin layers cannot stand in for this one, or return None if they can."""
    if isinstance(layer, Factored):
        return "is a pair of factors already"
    kind = _kind(layer)
    if kind is None:
        return "is not a linear layer, a convolution or an embedding"
    if kind in EMBEDDINGS and (layer.max_norm is not None or getattr(layer, "mode", "") == "max"):
        return "is not linear in its table"
    if kind in EMBEDDINGS and computed_weights(layer):
        return "computes its table"
    # These embeddings of transformers only multiply the result by a constant.
    scaled = type(layer).__name__.endswith("ScaledWordEmbedding") and len(layer._parameters) == 1
    methods = ("forward", "_conv_forward")
    inherited = all(getattr(type(layer), m, None) is getattr(kind, m, None) for m in methods)
    return None if inherited or scaled else "has a forward pass of its own"


def _kind(layer: nn.Module) -> Any:
    """Return the class of plain layer from which this one derives, or None."""
    if derives_from(layer, "Conv1D", "transformers"):
        return next(kind for kind in type(layer).__mro__ if kind.__name__ == "Conv1D")
    kinds = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED, *EMBEDDINGS)
    return next((kind for kind in kinds if isinstance(layer, kind)), None)


def empty_factor(weight: Weight, shape: Any) -> nn.Parameter:
    """Return a parameter with no values yet, and the weight's dtype, device and freezing."""
    leaves = weight.parameters()
    values = torch.empty(shape, dtype=leaves[-1].dtype, device=leaves[-1].device)
    return nn.Parameter(values, any(leaf.requires_grad for leaf in leaves))


def thin_layer(weight: Weight, rank: int) -> Factored:
    """Return the stand-in for a weight's layer, which shares its bias and has empty factors."""
    layer: Any = weight.module
    thin: Any
    if isinstance(layer, EMBEDDINGS):
        rows, width = weight.shape
        narrow = _narrowed(layer, empty_factor(weight, (rows, rank)))
        thin = ThinEmbedding(narrow, Projection(empty_factor(weight, (rank, width))))
        factors = "0.weight", "1.weight", ("embedding", "linear")
    else:
        kind = ThinTransposed if isinstance(layer, TRANSPOSED) else ThinLayer
        thin = kind(*_pair(layer, weight.shape, rank))
        for part in thin:
            part.weight = empty_factor(weight, part.weight.shape)
        bias = layer.bias
        plain = bias is None or isinstance(bias, nn.Parameter)
        thin[1].bias = bias if plain else nn.Parameter(bias.detach(), bias.requires_grad)
        layouts = tuple(Weight("", part, "weight").layout.written for part in (thin[1], thin[0]))
        factors = "1.weight", "0.weight", layouts  # type: ignore[assignment]
    for name, setting in vars(layer).items():
        if not (name.startswith("_") or isinstance(setting, Tensor) or callable(setting)):
            setattr(thin, name, setting)
    thin.factorings = {"weight": Factoring(*factors, weight.layout.written, weight.stored_shape)}
    return thin.train(layer.training)


def _narrowed(embedding: Any, table: nn.Parameter) -> nn.Module:
    """Copy an embedding, without its hooks, around another table."""
    narrow = copy.copy(embedding)
    for name in "forward", "_old_forward", "_hf_hook":  # Accelerate binds these to the original.
        vars(narrow).pop(name, None)
    nn.Module.__init__(narrow)
    for name, buffer in embedding.named_buffers():
        narrow.register_buffer(name, buffer.clone(), persistent=name in embedding.state_dict())
    narrow.weight, narrow.embedding_dim = table, table.shape[1]
    return narrow


def _pair(layer: Any, shape: tuple[int, ...], rank: int) -> tuple[nn.Module, nn.Module]:
    """Build the two layers with no values, which leaves the random generator alone."""
    bare: dict[str, Any] = {"bias": False, "device": "meta"}
    kind = _kind(layer)
    if kind not in CONVOLUTIONS + TRANSPOSED:
        return nn.Linear(shape[1], rank, **bare), nn.Linear(rank, shape[0], **bare)
    names = ["kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"]
    names += ["output_padding"] if layer.transposed else []
    width, pointwise = rank * layer.groups, CONVOLUTIONS[len(layer.kernel_size) - 1]
    return (
        kind(layer.in_channels, width, **{name: getattr(layer, name) for name in names}, **bare),
        pointwise(width, layer.out_channels, 1, groups=layer.groups, **bare),
    )

"""What transformers must be told about a changed model, to save it, tie it and resize it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchortho._model.kinds import derives_from
from torchortho._model.names import join
from torchortho._model.thin import Factored, ThinEmbedding, ThinLayer

#: transformers applies the ``fusion_config`` of a saved model before it loads the weights, and
#: quotes a name that it does not know in a ValueError. Unlike the stamps' mismatched shapes, that
#: error holds under ``ignore_mismatched_sizes=True``.
GUARD = "thin layers; open this model with torchortho.compression.from_pretrained"
#: The endings of the settings that may state a feed-forward block's width.
_WIDTHS = ("intermediate_size", "n_inner", "d_ff", "ffn_dim", "ffn_hidden_size", "hidden_dim")
#: A width that no model has, by which to see what a setting governs.
_MARKER = 8 * 1021


def is_pretrained(module: nn.Module) -> bool:
    return derives_from(module, "PreTrainedModel", "transformers")


def outermost(model: nn.Module, wanted: Callable[[nn.Module], bool]) -> list[Any]:
    """Return the modules that are wanted, and are not part of another one that is."""
    return [model] if wanted(model) else [m for c in model.children() for m in outermost(c, wanted)]


@contextlib.contextmanager
def adapting(model: nn.Module) -> Iterator[None]:
    """Keep transformers' ties working as layers become thin."""
    owners: list[Any] = [module for module in model.modules() if is_pretrained(module)]
    declared = {owner: owner.get_expanded_tied_weights_keys() for owner in owners}
    yield
    for owner, ties in declared.items():
        owner._tied_weights_keys = _renamed_ties(owner, ties)
        owner.all_tied_weights_keys = _renamed_ties(owner, owner.all_tied_weights_keys)


def _renamed_ties(owner: Any, ties: dict[str, str]) -> dict[str, str]:
    """Restate the ties that were declared for dense layers in the names of their stand-ins."""
    renamed: dict[str, str] = {}
    for target, source in ties.items():
        targets, sources = _renamed(owner, target), _renamed(owner, source)
        # A checkpoint may untie what its class declares, and the two are then cut separately.
        if list(targets.values()) == list(sources.values()):
            renamed.update(zip(targets, sources, strict=True))
    return renamed


def _renamed(model: Any, name: str) -> dict[str, torch.Size]:
    """Return the names and shapes of what now holds the dense model's tensor ``name``."""
    path, _, attribute = name.rpartition(".")
    module, names = model.get_submodule(path), [name]
    if isinstance(module, Factored) and attribute in module.factorings:
        names = [join(path, factor) for factor in module.factorings[attribute].names]
    elif isinstance(module, ThinLayer) and attribute == "bias":
        names = [join(path, "1.bias")]
    return {name: model.get_parameter_or_buffer(name).shape for name in names}


def _resized(owner: Any, method: str, layer: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """Resize a layer or, of a thin one, the factor that has a row for each token."""
    resize = functools.partial(getattr(type(owner), method), owner)
    if not isinstance(layer, (ThinEmbedding, ThinLayer)):
        return resize(layer, *args, **kwargs)
    index, size = (1, "out_features") if isinstance(layer, ThinLayer) else (0, "num_embeddings")
    layer[index] = resize(layer[index], *args, **kwargs)
    tokens, held = len(layer[index].get_parameter("weight")), layer.factorings["weight"]
    layer.factorings["weight"] = held._replace(dense_shape=(tokens, held.dense_shape[1]))
    setattr(layer, size, tokens)
    return layer


def write_widths(model: nn.Module, widths: Mapping[nn.Module, int]) -> list[nn.Module]:
    """Put the blocks' widths in the configs, and return the layers that those do not describe.

    ``widths`` holds each layer of a block. A setting takes the widest block that it governs.
    """
    misfits = []
    for owner in outermost(model, is_pretrained):
        layers, before = dict(owner.named_modules()), _built_shapes(owner)
        for config, key, value in list(_width_settings(owner.config)):
            setattr(config, key, _MARKER)
            changed = _built_shapes(owner).items() - before.items()
            governed = [layers.get(name.rpartition(".")[0]) for name, _ in changed]
            if governed and all(layer in widths for layer in governed):
                value = max(widths[layer] for layer in governed)  # type: ignore[index]
            setattr(config, key, value)
            before = _built_shapes(owner) if governed else before
        for name, layer in layers.items():
            if layer in widths and before.get(f"{name}.weight") != layer.weight.shape:
                misfits.append(layer)
    return misfits


def _width_settings(config: Any) -> Iterator[tuple[Any, str, int | None]]:
    for key, value in vars(config).items():
        if key.endswith(_WIDTHS) and isinstance(value, int | None):
            yield config, key, value
        elif key in config.sub_configs and value is not None:
            yield from _width_settings(value)


def _built_shapes(owner: Any) -> dict[str, torch.Size]:
    """Return the shapes of the parameters that transformers builds from the model's config."""
    with torch.device("meta"):
        built = type(owner)(copy.deepcopy(owner.config))
    return {name: parameter.shape for name, parameter in built.named_parameters()}


def stamp(model: nn.Module, misfits: Collection[nn.Module] = ()) -> nn.Module:
    """Finish a model with thin layers or ``misfits``: mark it so that plain loading raises."""
    for module in model.modules():
        if isinstance(module, Factored):
            module.stamped = True
    owners: list[Any] = [module for module in model.modules() if is_pretrained(module)]
    for owner in owners:
        (getattr(owner.config, "fusion_config", None) or {}).pop(GUARD, None)
    for owner in owners:
        thin = any(isinstance(module, Factored) for module in owner.modules())
        # These keep `resize_token_embeddings` working. They make the model refer to itself, which
        # delays its freeing, so the trial models of `compress` must not have them.
        for method in ("_get_resized_embeddings", "_get_resized_lm_head") if thin else ():
            setattr(owner, method, functools.partial(_resized, owner, method))
        if thin or any(module in misfits for module in owner.modules()):
            fusions = getattr(owner.config, "fusion_config", None) or {}
            owner.config.fusion_config = {**fusions, GUARD: True}
            # On saving, these would split, join and rename dense weights into an older layout.
            owner._weight_conversions = []
    return model

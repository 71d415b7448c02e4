"""What transformers must be told about a model with thin layers, to save it and tie it again."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from torchortho._model.kinds import derives_from
from torchortho._model.thin import Factored, ThinLayer

#: transformers applies the ``fusion_config`` of a saved model before it loads the weights, and
#: quotes a name that it does not know in a ValueError. Unlike the stamps' mismatched shapes, that
#: error holds under ``ignore_mismatched_sizes=True``.
GUARD = "thin layers; open this model with torchortho.compression.from_pretrained"


def _pretrained_models(model: nn.Module) -> Iterator[Any]:
    return (m for m in model.modules() if derives_from(m, "PreTrainedModel", "transformers"))


def declared_ties(model: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """Return, for each model of transformers within, its map from tied names to their sources."""
    return {owner: owner.get_expanded_tied_weights_keys() for owner in _pretrained_models(model)}


def redeclare_ties(owner: Any, declared: dict[str, str]) -> None:
    """Restate the ties that were declared for dense layers in the names of their stand-ins."""
    owner._tied_weights_keys = _renamed_ties(owner, declared)
    owner.all_tied_weights_keys = _renamed_ties(owner, owner.all_tied_weights_keys)


def _renamed_ties(owner: nn.Module, ties: dict[str, str]) -> dict[str, str]:
    def shapes(names: list[str]) -> list[Any]:
        return [owner.get_parameter_or_buffer(name).shape for name in names]  # type: ignore[operator]

    renamed: dict[str, str] = {}
    for target, source in ties.items():
        targets, sources = _renamed(owner, target), _renamed(owner, source)
        # A checkpoint may untie what its class declares, and the two are then cut separately.
        if shapes(targets) == shapes(sources):
            renamed.update(zip(targets, sources, strict=True))
    return renamed


def _renamed(model: nn.Module, name: str) -> list[str]:
    """Return the names of the parameters that now hold what a dense model has under ``name``."""
    path, dot, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, Factored) and attribute in module.factorings:
        return [path + dot + factor for factor in module.factorings[attribute].names]
    if isinstance(module, ThinLayer) and attribute == "bias":
        return [f"{path}{dot}1.bias"]
    return [name]


def mark_configs(model: nn.Module) -> None:
    """Make ``save_pretrained`` write the state as it is, with a config that names the loader."""
    for owner in _pretrained_models(model):
        if any(isinstance(module, Factored) for module in owner.modules()):
            fusions = getattr(owner.config, "fusion_config", None) or {}
            owner.config.fusion_config = {**fusions, GUARD: True}
            # These would split, join and rename dense weights into an older layout of the model.
            owner._weight_conversions = []

"""Opening a stored model: its state's names and shapes say which layers are thin or narrow."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchortho._model.kinds import EMBEDDINGS, TRANSPOSED
from torchortho._model.names import join, some
from torchortho._model.thin import Factored, check_stamp, is_stamp, slot_of
from torchortho.compression._huggingface import GUARD, stamp
from torchortho.compression._layers import Matrix, copy_sharing, copyable, find_matrices, install
from torchortho.compression._prune import assign, by_output, inputs_first, irregular
from torchortho.compression._stacks import holds_stack

Lookup = Callable[[str], Tensor | None]
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def restore(model: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Give a model of the original architecture the layers and values of a smaller one.

    It returns the model, without any wrapper of DDP or ``torch.compile``. A state that does not fit
    raises ``ValueError``, and leaves the model as it was.

    Args:
        model: A model built like the one that was compressed, which is changed in place. It may be
            on the meta device, and then moves to the state's.
        state_dict: The state of a compressed, narrowed or pruned model, from this or an earlier
            release. One name of a tied weight is enough, as ``safetensors`` saves it.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must map names to tensors, but got {type(state_dict).__name__}. The call "
            "is restore(model, small.state_dict()); read a file with `torch.load` or "
            "`safetensors.torch.load_file`."
        )
    model = copyable(model, needs_values=False)

    def reshaped(target: nn.Module) -> nn.Module:
        _narrow_as_stored(target, state_dict.get)
        return install(target, _stored_ranks(target, find_matrices(target)[0], state_dict.get))

    # A rehearsal on a copy finds any fault before the model itself changes.
    state = _fitted(state_dict, reshaped(copy_sharing(model, model.parameters())))
    stamp(reshaped(model))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and name in state:
            real = torch.empty_like(tensor, device=state[name].device)
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)  # Unlike assignment, this keeps ties.
    model.load_state_dict(state)
    return model


def _narrow_as_stored(model: nn.Module, stored: Lookup) -> None:
    """Give empty parameters of the stored size to the layers that have lost hidden units.

    Such units go from one layer's outputs and, in the same proportion, from another's inputs. Any
    other difference in size is left for the loading to refuse.
    """
    shares: dict[Any, list[float]] = {}
    for path, layer in model.named_modules():
        if irregular(layer):
            continue
        dense, first, second = (stored(join(path, part, "weight")) for part in ("", "0", "1"))
        if dense is not None and dense.ndim > 1:
            sizes = tuple(dense.shape[1::-1] if inputs_first(layer) else dense.shape[:2])
        elif first is not None and second is not None and min(first.ndim, second.ndim) > 1:
            sizes = len(second), first.shape[0 if isinstance(layer, TRANSPOSED) else 1]
        else:
            continue
        shares[path, layer] = [a / b for a, b in zip(sizes, by_output(layer).shape, strict=False)]
    outputs, inputs = ({pair[axis] for pair in shares.values()} for axis in (0, 1))
    for (path, layer), pair in shares.items():
        pair = [share if 0 < share < 1 and share in outputs & inputs else 1 for share in pair]
        if pair != [1, 1]:
            old = by_output(layer)
            rows, columns = round(pair[0] * old.shape[0]), round(pair[1] * old.shape[1])
            # prune gives a layer a bias if it needs one.
            biases = layer.bias, stored(join(path, "bias")), stored(join(path, "1.bias"))
            bias = old.new_empty(rows) if any(b is not None for b in biases) else None
            assign(layer, old.new_empty(rows, columns, *old.shape[2:]), bias)


def _factor_names(model: nn.Module, name: str) -> tuple[str, str]:
    """Return the names under which a weight's left and right factors are stored."""
    module, attribute = slot_of(model, name)
    path = name.rpartition(".")[0]
    if holds_stack(module):
        return join(path, f"left_{attribute}"), join(path, f"right_{attribute}")
    first, second = join(path, "0.weight"), join(path, "1.weight")
    return (first, second) if isinstance(module, EMBEDDINGS) else (second, first)


def _stored_ranks(model: nn.Module, matrices: list[Matrix], stored: Lookup) -> dict[Matrix, int]:
    """Return the rank of each weight of which a factor was stored."""
    ranks: dict[Matrix, int] = {}
    for matrix in matrices:
        for name in matrix.names:
            if is_stamp(entry := stored(name)):
                check_stamp(entry)
            if (right := stored(_factor_names(model, name)[1])) is not None:
                rank = max(1, right.numel() // (math.prod(matrix.shape[:-2]) * matrix.shape[-1]))
                if rank > min(matrix.shape[-2:]):
                    raise ValueError(
                        f"The stored factors of {name} have rank {rank}, which a weight of shape "
                        f"{matrix.shape} cannot have. The state is damaged, or is another model's."
                    )
                ranks.setdefault(matrix, rank)
    return ranks


def _fitted(given: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any]:
    """Return the state with every name of each tied tensor, or raise if it does not fit."""
    wanted, state = model.state_dict(keep_vars=True), dict(given)
    held = {id(t) for t in (*model.parameters(), *model.buffers())}
    aliases: dict[int, list[str]] = {}
    for name, tensor in wanted.items():
        if id(tensor) in held:
            aliases.setdefault(id(tensor), []).append(name)

    faults = [f"{name} is not in the model" for name in given if name not in wanted]
    for names in aliases.values():
        present, shape = [name for name in names if name in given], wanted[names[0]].shape
        if not present:
            faults.append(f"{names[0]} is missing")
            continue
        value = given[present[0]]
        if value.shape != shape:
            faults.append(f"{present[0]} has shape {tuple(value.shape)}, not {tuple(shape)}")
        elif not all(torch.equal(given[name], value) for name in present[1:]):
            faults.append(f"{' and '.join(present)} differ, but the model ties them")
        state.update(dict.fromkeys(names, value))
    if faults:
        raise ValueError(
            f"The state does not fit this {type(model).__name__}: {some(faults)}. "
            "Pass a model built like the one that was compressed, and that one's whole state."
        )
    return state


def from_pretrained(cls: Any, folder: str | os.PathLike, **options: Any) -> Any:
    """Open what a compressed, narrowed or pruned model's ``save_pretrained`` wrote.

    The dense weights are never built, and only safetensors files are read.

    Args:
        cls: A model class of transformers, or an Auto class.
        folder: Where the model was saved. As in transformers, any other name is one on the Hub.
        **options: Those of ``cls.from_pretrained``, such as ``dtype`` and ``device_map``.
    """
    import transformers

    if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
        found = f"an instance of {type(cls).__name__}" if isinstance(cls, nn.Module) else repr(cls)
        raise TypeError(
            f"cls must be a class of transformers, such as AutoModelForCausalLM, but got {found}. "
            "For any other module, use `restore`."
        )
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    state = _mapped_state(folder, options.get("variant"), hub)
    if not issubclass(cls, transformers.PreTrainedModel):
        remote = {"trust_remote_code": options.pop("trust_remote_code", False)}
        config = transformers.AutoConfig.from_pretrained(folder, **hub, **remote)
        with torch.device("meta"):
            cls = type(cls.from_config(config, **remote))  # type: ignore[attr-defined]
    config = options.get("config") or cls.config_class.from_pretrained(folder, **hub)
    if fusions := getattr(config, "fusion_config", None):
        options.setdefault("fusion_config", {k: v for k, v in fusions.items() if k != GUARD})

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        cls.__init__(self, *args, **kwargs)
        _install_stored(self, state)

    # transformers builds the model on the meta device and then loads it. A subclass of the same
    # name and module puts the thin layers in between the two steps.
    loader: Any = type(cls.__name__, (cls,), {"__init__": build, "__module__": cls.__module__})
    forced = {"use_safetensors": True, "output_loading_info": True}
    model, info = loader.from_pretrained(folder, **options | forced)
    model.__class__ = cls
    missing = set(info["missing_keys"])
    if cls.__name__ not in (config.architectures or ()):
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = {name for name in missing if name.startswith(prefix) and "pooler." not in name}
    if missing:
        raise ValueError(f"The saved model lacks {some(sorted(missing))}; save it again.")
    stamp(model, set(model.modules()) if GUARD in (fusions or ()) else ())
    return (model, info) if options.get("output_loading_info") else model


def _mapped_state(folder: Any, variant: str | None, hub: dict[str, Any]) -> dict[str, Tensor]:
    """Map a saved model's files into memory, which reads no more than their headers."""
    from safetensors.torch import load_file
    from transformers.utils import cached_file

    def find(name: str, required: bool = True) -> Any:
        return cached_file(folder, name, _raise_exceptions_for_missing_entries=required, **hub)

    single = join("model", variant or "", "safetensors")
    index = find(join("model.safetensors.index", variant or "", "json"), required=False)
    shards = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else set()
    # Saving one file deletes an earlier save's shards but not their index, whereas saving shards
    # leaves the earlier file, which transformers would then prefer.
    if not shards or find(single, required=False):
        if any(find(shard, required=False) for shard in shards):
            raise ValueError(
                f"{folder} holds shards and also {single}, which is probably left from an earlier "
                "save. Delete that file, or save to an empty folder."
            )
        shards = {single}
    return {name: t for shard in shards for name, t in load_file(find(shard)).items()}


def _install_stored(model: Any, state: dict[str, Tensor]) -> None:
    """Give a model of transformers, which has no values or ties yet, a state's smaller layers."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    # transformers saves some tensors under older names than they have in the model.
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    state = {rename_source_key(name, rules, [])[0]: t for name, t in state.items()} | state
    prefix = f"{model.base_model_prefix}."

    def stored(name: str) -> Tensor | None:
        # As in transformers, a base model and one with a head open each other's files.
        spellings = name, prefix + name, name.removeprefix(prefix)
        return next((state[key] for key in spellings if key in state), None)

    _narrow_as_stored(model, stored)
    matrices = list(_tied_unless_stored(model, stored))
    ranks = _stored_ranks(model, matrices, stored)
    for matrix in matrices:
        sides = zip(*(_factor_names(model, name) for name in matrix.names), strict=True)
        found = [any(stored(factor) is not None for factor in side) for side in sides]
        if not all(found) and (any(found) or is_stamp(stored(matrix.names[0]))):
            raise ValueError(f"The saved model lacks a factor of {matrix.names[0]}; save it again.")
    for module in install(model, ranks).modules():
        if isinstance(module, Factored):
            module.stamped = False
    stamps = [re.escape(name) + "$" for name, value in state.items() if is_stamp(value)]
    # It is a set in later releases of transformers, and a list or None in earlier ones.
    ignored = model._keys_to_ignore_on_load_unexpected
    kind = set if isinstance(ignored, set) else list
    model._keys_to_ignore_on_load_unexpected = kind([*(ignored or ()), *stamps])


def _tied_unless_stored(model: Any, stored: Lookup) -> Iterator[Matrix]:
    """Yield the model's weights, with the declared ties that the state does not contradict."""

    def has_values(name: str) -> bool:
        dense = stored(name)
        factors = map(stored, _factor_names(model, name))
        return (dense is not None and not is_stamp(dense)) or all(f is not None for f in factors)

    groups: dict[str, list[Matrix]] = {}
    for matrix in find_matrices(model)[0]:
        name = matrix.names[0]
        groups.setdefault(model.all_tied_weights_keys.get(name, name), []).append(matrix)
    for group in groups.values():
        group.sort(key=lambda matrix: matrix.names[0] in model.all_tied_weights_keys)
        separate = [matrix for matrix in group if any(map(has_values, matrix.names))][1:]
        names = tuple(name for matrix in group if matrix not in separate for name in matrix.names)
        yield from (Matrix(names, group[0].shape), *separate)

"""Whole tensors from FSDP2's shards, and shards from whole tensors.

Every function leaves a plain tensor as it is, so callers need no second path for one device.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    """Say whether this is a DTensor, without paying for an import that nobody else needed."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def world_size() -> int:
    """Count the processes that train together."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def whole(tensor: Any) -> Tensor:
    """Gather a sharded tensor on every rank. Its gradient flows back to the shards."""
    if not is_sharded(tensor):
        return tensor
    # Under CPU offload the shards must first go to the mesh's device, as NCCL takes no others.
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def shard_like(tensor: Tensor, like: Any, placements: Any = None) -> Tensor:
    """Shard ``tensor``, which every rank holds whole, in the way that ``like`` is sharded."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    placements = placements or like.placements
    parts = distribute_tensor(tensor, like.device_mesh, placements, src_data_rank=None)
    return parts.to(like.device)


def spread(tensor: Tensor, like: Any) -> Tensor:
    """Divide the last axis of ``tensor``, which every rank holds, among the ranks of ``like``."""
    if not is_sharded(like) or is_sharded(tensor) or not isinstance(tensor, Tensor):
        return tensor
    if tensor.ndim < 2 or tensor.shape[-1] < like.device_mesh.size():
        return tensor
    from torch.distributed.tensor import Shard

    placements = [p if p.is_replicate() else Shard(tensor.ndim - 1) for p in like.placements]
    return shard_like(tensor, like, placements)


def fsdp_shards(model: nn.Module) -> dict[tuple[nn.Module, str], nn.Parameter]:
    """Map (module, attribute) to the sharded parameter that FSDP2 keeps for the optimizer.

    Between a forward pass and its backward, FSDP2 swaps in a gathered copy that may have a lower
    precision and that the optimizer does not know. It has no public way to the original.
    """
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None or not (dist.is_available() and dist.is_initialized()):
        return {}
    shards = {}
    for module in model.modules():
        if not isinstance(module, package.FSDPModule):
            continue
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for held in (held for group in groups if group for held in group.fsdp_params):
            swapped = held.sharded_state.name != "SHARDED"
            info = held._module_info
            owners = [info.module, *info.shared_modules]
            for slot in zip(owners, [info.param_name, *info.shared_param_names], strict=True):
                shards[slot] = held.sharded_param if swapped else getattr(*slot)
    return shards


def check_unsliced(name: str, module: nn.Module, parameter: Tensor) -> None:
    """Raise for one rank's slice of a weight that transformers or Megatron has split."""
    if is_sharded(parameter) or not (dist.is_available() and dist.is_initialized()):
        return
    plan, mesh = getattr(module, "_hf_tp_plan", None), getattr(module, "_hf_device_mesh", None)
    split = plan and "wise" in plan and mesh is not None and mesh.size() > 1
    if getattr(parameter, "tensor_model_parallel", False) and world_size() > 1:
        # Megatron marks a weight as parallel even where it has the layer's full size.
        full = getattr(module, "output_size", 0) * getattr(module, "input_size", 0)
        split = split or full != getattr(module, "weight", torch.empty(1)).numel()
    if split:
        raise ValueError(
            f"{name} is one rank's slice of a tensor-parallel weight, held as a plain parameter, "
            "and the penalty of a slice is not that of the weight. Hold it as a DTensor, as "
            "torch's parallelize_module and transformers 5.16 do, or leave it out with exclude=."
        )

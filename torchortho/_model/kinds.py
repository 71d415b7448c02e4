"""The kinds of layer that are known, and how each stores its weights."""

from torch import nn

from torchortho._core.layouts import Layout

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
RECURRENT = (nn.RNNBase, nn.RNNCellBase)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def derives_from(module: nn.Module, name: str, package: str) -> bool:
    """Test for a class of a package that may not be installed."""
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(module).__mro__
    )


def is_fused_experts(module: nn.Module) -> bool:
    """Say whether this is a stack of transformers' experts, which states how it is stored."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def is_router(module: nn.Module) -> bool:
    """Say whether this is a router of transformers that is not a linear layer, but acts as one."""
    name = type(module).__name__
    named = name.lower().endswith("topkrouter") and derives_from(module, name, "transformers")
    return named and not isinstance(module, nn.Linear)


def known_layout(module: nn.Module, attribute: str) -> Layout | None:
    """Return the layout of a weight, if the way in which its layer stores it is certain."""
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("_proj_weight"):
        # After `compress`, this also covers the factors, such as `left_in_proj_weight`.
        return Layout("batch" if attribute.endswith("in_proj_weight") else "linear")
    if attribute in ("gate_up_proj", "up_proj", "down_proj") and is_fused_experts(module):
        return Layout("batch_inputs_first" if module.is_transposed else "batch")
    if isinstance(module, RECURRENT) and attribute.startswith("weight_"):
        return Layout("linear")
    if attribute != "weight":
        return None
    if isinstance(module, nn.Linear) or is_router(module):
        return Layout("linear")
    if isinstance(module, EMBEDDINGS):
        return Layout("embedding")
    if isinstance(module, CONVOLUTIONS + TRANSPOSED):
        return Layout("conv_transpose" if module.transposed else "conv", module.groups)
    return Layout("inputs_first") if derives_from(module, "Conv1D", "transformers") else None


def is_new_in_format_3(module: nn.Module) -> bool:
    """Say whether the default selection left this kind of layer out before format 3."""
    return is_fused_experts(module) or is_router(module) or isinstance(module, RECURRENT)

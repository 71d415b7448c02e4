"""The difference between two models as a LoRA adapter of PEFT."""

import re
from typing import Any

import torch
from torch import nn

from torchortho._core.warn import warn_caller
from torchortho._model.factorize import Basis
from torchortho._model.kinds import CONVOLUTIONS, TRANSPOSED
from torchortho._model.thin import obstacle, slot_of
from torchortho._model.weight import Weight
from torchortho.compression._budget import check_limits
from torchortho.compression._layers import copy_sharing, copyable, find_matrices
from torchortho.compression._prune import inputs_first


def to_lora(model: nn.Module, base: nn.Module, *, tol: float | None = None) -> Any:
    """Return a PEFT model: a copy of ``base``, with a LoRA adapter that holds ``model`` − ``base``.

    A difference that LoRA cannot hold raises ``ValueError``. That covers biases, tied weights,
    grouped, dilated or transposed convolutions, and the weights that torch's attention reads.

    Args:
        model: The fine-tuned model, as ``constraints.Rank`` with ``reference=`` leaves it.
        base: The model from which it started. Both are left as they are.
        tol: Drop each update's singular values up to ``tol`` times its largest. By default only
            rounding errors are dropped.
    """
    import peft

    check_limits(tol=tol)
    model, base = copyable(model), copyable(base)
    factors = {}
    for name in _changed(model, base):
        weight = Weight(name, model.get_submodule(name), "weight")
        weight.refer(base.get_parameter(f"{name}.weight"))
        basis = Basis(weight.rows())
        factors[name] = basis.factors(min(basis.rank(tol), basis.rank(noise=weight.rounding())))
    ranks = {name: len(A) for name, (_, A) in factors.items()}
    if all(B.numel() + A.numel() >= len(B) * A.shape[1] for B, A in factors.values()):
        warn_caller(
            "No update has low rank, so the adapter is no smaller than the changed weights. "
            "After training with mode='prox', call reg.finish() first; otherwise pass tol=."
        )
    # PEFT also matches the end of a name, unless the pattern is anchored.
    patterns = {f"^{re.escape(name)}": rank for name, rank in ranks.items()}
    config = peft.LoraConfig(
        target_modules="|".join(patterns),
        r=max(ranks.values()),
        lora_alpha=max(ranks.values()),
        rank_pattern=patterns,
        alpha_pattern=patterns,
        fan_in_fan_out=any(inputs_first(base.get_submodule(name)) for name in ranks),
    )
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        adapted: Any = peft.get_peft_model(copy_sharing(base, ()), config)  # type: ignore[arg-type]
        for name, (B, A) in factors.items():
            layer = adapted.get_base_model().get_submodule(name)
            if isinstance(layer.base_layer, nn.Embedding):
                layer.lora_embedding_A["default"].copy_(B.mT)
                layer.lora_embedding_B["default"].copy_(A.mT)
            else:
                for part, values in (layer.lora_A["default"], A), (layer.lora_B["default"], B):
                    part.weight.copy_(values.reshape(part.weight.shape))
    return adapted.train(base.training)


def _changed(model: nn.Module, base: nn.Module) -> list[str]:
    """Return the layers whose weights differ, or raise if anything else does."""
    new, old = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (model, base))
    shapes = [{(name, t.shape) for name, t in tensors.items()} for tensors in (new, old)]
    kinds = [{(name, type(m).__name__) for name, m in x.named_modules()} for x in (model, base)]
    if unlike := [name for name, _ in (shapes[0] ^ shapes[1]) | (kinds[0] ^ kinds[1])]:
        raise ValueError(f"model and base must be built alike, but differ at {min(unlike)!r}.")
    changed = [name for name, t in new.items() if not torch.equal(t, old[name].to(t))]
    if not changed:
        raise ValueError("model and base are equal. Copy base before training, or load it again.")
    untied = {matrix.names[0] for matrix in find_matrices(base)[0] if len(matrix.names) == 1}
    if others := [name for name in changed if name not in untied or not _takes_lora(base, name)]:
        raise ValueError(
            "The models differ in tensors that a LoRA adapter cannot hold, such as "
            f"{', '.join(others[:3])}. It holds the untied weights of linear layers, embeddings "
            "and plain convolutions. Freeze all else while training, or copy it into base."
        )
    return [name.removesuffix(".weight") for name in changed]


def _takes_lora(model: nn.Module, name: str) -> bool:
    layer: Any = slot_of(model, name)[0]
    parent = slot_of(model, name.rpartition(".")[0])[0]
    if layer is model or obstacle(layer) or isinstance(layer, (nn.EmbeddingBag, *TRANSPOSED)):
        return False
    if isinstance(layer, CONVOLUTIONS):
        return layer.groups == max(layer.dilation) == 1 and layer.padding_mode == "zeros"
    # torch's attention, and its encoder layer in inference, read the weight and skip an adapter.
    fused = isinstance(parent, nn.TransformerEncoderLayer) and parent.self_attn.batch_first
    return not (fused or isinstance(parent, nn.MultiheadAttention))

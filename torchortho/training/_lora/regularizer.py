"""Penalties on the LoRA adapters of a PEFT model. PEFT itself is never imported."""

# This keeps the aliases' names in the signatures that help() prints.
from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn

from torchortho._core import checks
from torchortho._core.layouts import Layout
from torchortho._core.warn import warn_caller
from torchortho._model.kinds import CONVOLUTIONS, derives_from
from torchortho._model.names import Index, Selector, places, some
from torchortho._model.weight import Weight
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.training._clock import Alpha, Clock
from torchortho.training._lora.terms import Crossed, Product
from torchortho.training._reference import Reference, refer
from torchortho.training._regularizer import Regularizer, check_arguments
from torchortho.training._run import Run
from torchortho.training._selection import Chosen, Selection
from torchortho.training._terms import Term

# PEFT's variants in which B A is still the adapter's low-rank term.
_PRODUCT_VARIANTS = ("Dora", "ALora")
# PEFT's initialisations that move a part of the pretrained weight into B A.
_SPLITTING = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LoRARegularizer(Regularizer):
    """A penalty on the LoRA adapters of a PEFT model: alpha times a sum over its LoRA layers.

    - A spectral penalty gives ``penalty(scaling · B A)``, computed from the factors.
    - ``Orthogonality`` gives ``penalty(A, other=earlier adapters' A)``, which keeps a new adapter
      out of the others' subspace (O-LoRA). The earlier adapters get no gradient.

    ``alpha``, ``exclude``, the attributes and the methods are those of a ``Regularizer``, except
    that there is no ``mode="prox"``. In a report for ``Orthogonality``, only ``value`` concerns the
    earlier adapters: the cosines are those among the new factor's own rows.

    Args:
        model: A model with PEFT LoRA layers, bare or wrapped.
        penalty: ``Orthogonality``, or ``TraceNorm`` or another ``Spectral`` penalty.
        select: A selector of LoRA layers, such as ``"*.q_proj"``. The default is all of them.
        adapter: The name of the adapter to penalise. The default is the only trainable one.
        against: For ``Orthogonality``, the names of the earlier adapters; by default, all others.
        factor: For ``Orthogonality``, ``"A"`` (the default) to compare the directions that the
            adapters read, or ``"B"`` for those that they write.
        reference: For a spectral penalty, the factors B₀ and A₀ that the update B A − B₀ A₀ is
            measured from, given as for ``Regularizer``. The default is ``"initial"`` after PiSSA,
            OLoRA, CorDA, Astra, LoftQ and LoRA-GA, which start with pretrained weight in B A.
    """

    def __init__(
        self,
        model: nn.Module,
        penalty: Penalty,
        select: Selector = None,
        *,
        alpha: Alpha | None = None,
        exclude: Selector = None,
        adapter: str | None = None,
        against: str | Sequence[str] | None = None,
        factor: str | None = None,
        reference: Reference = None,
    ) -> None:
        check_arguments(model, penalty)
        _check_penalty(penalty, against, factor, reference)
        if traits_of(penalty).takes_other:
            factor = checks.choice("factor", "A" if factor is None else factor, ("A", "B"))
        choose = functools.partial(_choose, adapter=adapter, against=against, factor=factor)
        chosen = Selection(model, choose, select=select, exclude=exclude, reference=reference)
        self._run = Run(penalty, chosen, Clock(alpha))


def _choose(
    model: nn.Module,
    *,
    select: Selector,
    exclude: Selector,
    adapter: str | None,
    against: object,
    factor: str | None,
    reference: Reference,
) -> Chosen:
    """Return a term for each layer: its ``factor`` against earlier ones, or with none B A."""
    layers = _layers(model, select, exclude)
    known = list(dict.fromkeys(name for layer in layers.values() for name in _adapters(layer)))
    adapter = _only_trainable(layers) if adapter is None else adapter
    checks.choice("adapter", adapter, known)
    layers = {name: layer for name, layer in layers.items() if adapter in _adapters(layer)}
    if factor:
        terms = _crossed(layers, adapter, _earlier(against, adapter, known), factor)
    else:
        terms = [_product(name, layer, adapter) for name, layer in layers.items()]
        if reference is None and _splits_the_base(model, adapter):
            reference = "initial"
        refer([weight for term in terms for weight in term.weights], model, reference)
    trained = [term for term in terms if term.parameters()]
    if not trained:
        raise ValueError(
            f"The adapter {adapter!r} is frozen, so the penalty would do nothing. Call "
            f"model.set_adapter({adapter!r}) first, or load it with is_trainable=True."
        )
    return trained, []


def _splits_the_base(model: nn.Module, adapter: str) -> bool:
    """Say whether the adapter began with a part of the pretrained weight. Layers do not know."""
    configs = [vars(module).get("peft_config", {}).get(adapter) for module in model.modules()]
    if not any(configs):
        warn_caller(
            "This module has no peft_config to say how its adapters began, so B A is taken to be "
            "the update, which after PiSSA and the like it is not. Pass the whole PEFT model, with "
            "select= for a part of it."
        )
    return any(
        str(getattr(config, "init_lora_weights", "")).lower().startswith(_SPLITTING)
        for config in configs
    )


def _check_penalty(penalty: Penalty, against: object, factor: object, reference: object) -> None:
    traits = traits_of(penalty)
    if traits.takes_other:
        if reference is not None:
            raise ValueError(
                "reference= is for a spectral penalty on B A; Orthogonality compares the factors "
                "themselves with earlier adapters'."
            )
        if getattr(penalty, "K", None) is not None or getattr(penalty, "target", None):
            raise ValueError(
                "All pairs of a new and an earlier row weigh alike, so the penalty takes neither K "
                "nor target. For the pairs within a factor, add a Regularizer on '*.lora_A.*'."
            )
    elif traits.of_spectrum is None:
        raise TypeError(
            "penalty must be Orthogonality, or a Spectral penalty on singular values such as "
            f"TraceNorm, with no overridden forward, but got {penalty!r}. To penalise each "
            "factor alone, use a Regularizer on '*.lora_A.*'."
        )
    elif against is not None or factor is not None:
        raise ValueError(
            f"against= and factor= are for Orthogonality; {type(penalty).__name__} acts on B A."
        )


def _layers(model: nn.Module, select: Selector, exclude: Selector) -> dict[str, Any]:
    """Return the chosen LoRA layers by name, each once."""
    found = [place for place in places(model) if derives_from(place.module, "LoraLayer", "peft")]
    if not found:
        raise ValueError(
            "The model has no PEFT LoRA layer. Pass the result of peft.get_peft_model, or use "
            "product_penalty or Orthogonality()(A, other=earlier) on factors of your own."
        )
    index = Index((place.path, None) for place in found)
    wanted = index.require("select", "*" if select is None else select, "LoRA layer")
    unwanted = {found[i].module for i in index.require("exclude", exclude, "LoRA layer")}
    names = {found[i].module: found[i].name for i in reversed(wanted)}  # A shared layer's first.
    layers = {name: layer for layer, name in reversed(names.items()) if layer not in unwanted}
    if not layers:
        raise ValueError(
            f"select={select!r} and exclude={exclude!r} leave no LoRA layer; the layers include "
            f"{some([place.name for place in found])}."
        )
    return layers


def _adapters(layer: Any) -> list[str]:
    return [*layer.lora_A, *layer.lora_embedding_A]


def _only_trainable(layers: dict[str, Any]) -> str:
    names = {
        adapter: None
        for name, layer in layers.items()
        for adapter in _adapters(layer)
        for factor in "AB"
        if any(p.requires_grad for p in _factor(name, layer, adapter, factor).parameters())
    }
    if not names:
        raise ValueError(
            "Every adapter is frozen, so the penalty would do nothing. Call "
            "model.set_adapter(name) first, or load the adapter with is_trainable=True."
        )
    if len(names) > 1:
        raise ValueError(
            f"The adapters {list(names)} are all trainable. Freeze the earlier ones with "
            "model.set_requires_grad(names, False), or name the one to penalise with adapter=."
        )
    return next(iter(names))


def _earlier(against: object, adapter: str, known: Sequence[str]) -> list[str]:
    others = [name for name in known if name != adapter]
    if not others:
        raise ValueError(
            f"{adapter!r} is the only adapter, so there is nothing to keep it orthogonal to. The "
            "first task needs no penalty; keep its adapter in the model when you add the next."
        )
    if against is None:
        return others
    names = [against] if isinstance(against, str) else against
    if not isinstance(names, (list, tuple, set, frozenset)):
        raise TypeError(f"against must be a name or a list of names, but got {against!r}.")
    chosen = {checks.choice("Each name in against", name, others) for name in names}
    return [name for name in others if name in chosen]


def _factor(name: str, layer: Any, adapter: str, factor: str, columns: bool = False) -> Weight:
    """Return A as ``(..., r, in)`` or B as ``(..., out, r)``; a grouped convolution is a batch."""
    linear = Layout("linear", columns=columns)
    if adapter in layer.lora_embedding_A:
        held = f"lora_embedding_{factor}"
        return Weight(f"{name}.{held}.{adapter}", getattr(layer, held), adapter, linear)
    module = getattr(layer, f"lora_{factor}")[adapter]
    if isinstance(module, nn.Linear) and getattr(layer, "num_experts", 1) == 1:
        layout = linear
    elif isinstance(module, CONVOLUTIONS):
        layout = Layout("conv", layer.lora_B[adapter].groups, columns)
    else:
        raise ValueError(
            f"The adapter {adapter!r} of {name}, a {type(layer).__name__}, is not a plain pair of "
            "factors, as with AdaLoRA, block-diagonal LoRA and fused experts. Leave the layer out "
            "with exclude=, or pass its factors to product_penalty."
        )
    return Weight(f"{name}.lora_{factor}.{adapter}.weight", module, "weight", layout)


def _product(name: str, layer: Any, adapter: str) -> Product:
    variant = getattr(layer, "lora_variant", {}).get(adapter)
    if variant is not None and not type(variant).__name__.startswith(_PRODUCT_VARIANTS):
        raise ValueError(
            f"The adapter {adapter!r} of {name} uses {type(variant).__name__}, whose update may "
            "not be B A. Leave the layer out with exclude=, or pass its factors to product_penalty."
        )
    B, A = (_factor(name, layer, adapter, factor) for factor in "BA")
    return Product(name, B, A, layer, adapter)


def _crossed(layers: dict[str, Any], adapter: str, earlier: list[str], factor: str) -> list[Term]:
    terms: list[Term] = []
    for name, layer in layers.items():
        present = [adapter, *(other for other in earlier if other in _adapters(layer))]
        if len(present) > 1:
            weights = [_factor(name, layer, one, factor, factor == "B") for one in present]
            terms.append(Crossed(weights[0].name, weights))
    if not terms:
        raise ValueError(
            f"No selected layer has both {adapter!r} and one of the adapters {earlier}, so "
            "there is nothing to keep orthogonal. Give them the same target_modules."
        )
    return terms

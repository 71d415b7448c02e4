"""Penalties on the weights of a model, under any trainer and on many devices."""

import importlib
from typing import TYPE_CHECKING, Any

from torchortho.training._factorize import factorize
from torchortho.training._lora import LoRARegularizer
from torchortho.training._product import product_penalty
from torchortho.training._regularizer import Regularizer
from torchortho.training._report import Report

if TYPE_CHECKING:
    from torchortho.training._huggingface import HuggingFaceCallback as HuggingFaceCallback
    from torchortho.training._lightning import LightningCallback as LightningCallback

# The callbacks are left out, so that `import *` needs none of the frameworks.
__all__ = ["LoRARegularizer", "Regularizer", "Report", "factorize", "product_penalty"]

_CALLBACKS = {
    "HuggingFaceCallback": ("_huggingface", "transformers"),
    "LightningCallback": ("_lightning", "lightning"),
}


def __getattr__(name: str) -> Any:
    if name not in _CALLBACKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, package = _CALLBACKS[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs the package {package}: {error}.") from error

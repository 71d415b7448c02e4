"""Penalties on the weights of a model, under any trainer and on many devices.

``HuggingFaceCallback`` and ``LightningCallback`` import their framework when they are first used.
"""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

from torchortho._model.factorize import factorize
from torchortho.training._lora.product import product_penalty
from torchortho.training._lora.regularizer import LoRARegularizer
from torchortho.training._regularizer import Regularizer
from torchortho.training._report import Report
from torchortho.training._run import Handle

# The callbacks are left out, so that `import *` needs none of the frameworks.
__all__ = ["Handle", "LoRARegularizer", "Regularizer", "Report", "factorize", "product_penalty"]

# Each callback's module, and the packages of which it needs one.
_CALLBACKS = {
    "HuggingFaceCallback": ("_callbacks.huggingface", ["transformers"]),
    "LightningCallback": ("_callbacks.lightning", ["lightning", "pytorch_lightning"]),
}

if TYPE_CHECKING:
    from torchortho.training._callbacks.huggingface import (
        HuggingFaceCallback as HuggingFaceCallback,
    )
    from torchortho.training._callbacks.lightning import LightningCallback as LightningCallback
else:

    def __getattr__(name: str) -> object:
        if name not in _CALLBACKS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, packages = _CALLBACKS[name]
        try:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        except ModuleNotFoundError as error:
            if error.name not in packages:
                raise
            raise ImportError(
                f"{name} needs the package {packages[0]}: pip install {packages[0]}"
            ) from error


def __dir__() -> list[str]:
    # help() reads every listed name, so a callback is listed only where it can be imported.
    usable = [name for name, (_, needs) in _CALLBACKS.items() if any(map(find_spec, needs))]
    return sorted([*__all__, *usable])

"""From a trained model to a smaller one that can be shipped, and opened again."""

from torchortho.compression._compress import compress
from torchortho.compression._narrow import narrow
from torchortho.compression._prune import prune
from torchortho.compression._reload import from_pretrained, restore
from torchortho.compression._to_lora import to_lora

__all__ = ["compress", "from_pretrained", "narrow", "prune", "restore", "to_lora"]

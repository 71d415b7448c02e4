"""From a trained model to a smaller one that can be shipped.

``narrow`` removes hidden units from a model's feed-forward blocks, and ``prune`` from two layers.
``compress`` replaces weights by thin factors. ``restore`` or ``from_pretrained`` opens any of these
again. ``to_lora`` turns a low-rank update into a PEFT adapter.
"""

from torchortho.compression._compress import compress
from torchortho.compression._narrow import narrow
from torchortho.compression._prune import prune
from torchortho.compression._reload import from_pretrained, restore
from torchortho.compression._to_lora import to_lora

__all__ = ["compress", "from_pretrained", "narrow", "prune", "restore", "to_lora"]

"""From a model whose weights have low rank, or nearly, to a smaller one that reloads.

``compress`` makes the smaller copy, and ``restore`` or ``from_pretrained`` opens it again.
``prune`` removes the units that a penalty has set to zero.
"""

from torchortho.compression._compress import compress
from torchortho.compression._prune import prune
from torchortho.compression._reload import from_pretrained, restore

__all__ = ["compress", "from_pretrained", "prune", "restore"]

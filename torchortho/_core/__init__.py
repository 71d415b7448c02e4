"""Checks, numerics, autograd, storage and layouts: what every other package may import."""

from collections.abc import Callable

#: The functions that ``torch.compile`` must place in its graph whole; see ``compile.py``.
ENTRY_POINTS: list[Callable[..., object]] = []

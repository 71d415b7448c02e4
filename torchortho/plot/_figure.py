"""Matplotlib, loaded only when something is drawn."""

from typing import Any


def axes(ax: Any = None) -> Any:
    """Return ``ax``, or the axes of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("torchortho.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(layout="constrained")[1]

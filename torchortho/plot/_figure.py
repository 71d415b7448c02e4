"""Matplotlib, loaded only when something is drawn."""

import math
from typing import Any


def new_axes(count: int = 1) -> list[Any]:
    """Return the axes of a new figure, in a grid."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("torchortho.plot needs matplotlib: pip install matplotlib") from error
    columns = count if count <= 3 else math.ceil(count**0.5)
    lines = math.ceil(count / columns)
    size = (4.4 * columns, 3.6 * lines) if count > 1 else None
    figure = pyplot.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(lines, columns, index + 1) for index in range(count)]

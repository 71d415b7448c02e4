"""The rule by which the studies tune every method, and the way in which they print a result."""

import math
from collections.abc import Callable, Sequence

import numpy as np

Setting = dict[str, float]


def climb(
    score: Callable[[Setting], float], first: Setting, factors: Setting, margin: float
) -> Setting:
    """Return a setting whose score no neighbour beats by more than ``margin``.

    A neighbour has one value multiplied or divided by its factor. The search has no bounds, so the
    result never lies on the edge of what was tried. An infinite margin returns ``first`` at once.
    """
    if margin == math.inf:
        return first
    names = [name for name in factors if name in first]
    scores: dict[tuple[int, ...], float] = {}

    def setting(powers: np.ndarray) -> Setting:
        values = (first[n] * factors[n] ** int(p) for n, p in zip(names, powers, strict=True))
        # Rounding makes a setting the same number by whichever path it is reached.
        return {name: float(f"{value:.9g}") for name, value in zip(names, values, strict=True)}

    def known(powers: np.ndarray) -> float:
        if tuple(powers) not in scores:
            scores[tuple(powers)] = np.nan_to_num(score(setting(powers)), nan=-math.inf)
        return scores[tuple(powers)]

    moves = [sign * axis for axis in np.eye(len(names), dtype=int) for sign in (1, -1)]
    best, moved = np.zeros(len(names), dtype=int), True
    while moved:
        moved = False
        for move in moves:
            while known(best + move) > known(best) + margin:
                best, moved = best + move, True
    return setting(best)


def mean_and_error(values: Sequence[float] | np.ndarray, digits: int) -> str:
    error = np.std(values, ddof=1) / math.sqrt(len(values))
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def describe(setting: Setting) -> str:
    return ", ".join(f"{name} {value:.2g}" for name, value in setting.items())

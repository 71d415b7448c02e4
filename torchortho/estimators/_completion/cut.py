"""The singular triplets of a fit's whole W above a level, without forming W.

The box norm's W is L + share·R, where L = U diag(σ) Vᵀ and R is L's sparse residual. At the
optimum R = U diag(g) Vᵀ + R⊥, where R⊥ is orthogonal to U and V and has no singular value above
the least g. So W's leading triplets are (U, σ + share·g, V), and those of share·R⊥ follow.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import sparray
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from torchortho.estimators._completion.entries import with_values
from torchortho.estimators._completion.observations import Fit, Observations


class Triplets(NamedTuple):
    """left diag(spectrum) rightᵀ. The spectrum is in the user's units, and descends."""

    left: Tensor
    spectrum: np.ndarray
    right: Tensor


def cut(data: Observations, fit: Fit, level: float) -> Triplets:
    """W's triplets above ``level``, up to ``max_rank`` of them. A level of 0 gives L's."""
    factors = fit.factors
    left, right = factors.vectors
    share = fit.share if level else 0.0
    spectrum = data.scale * (factors.spectrum + share * factors.subgradient).numpy()
    rank = int((spectrum > level).sum())
    room = min(fit.setting.max_rank or len(left), len(left), len(right)) - factors.rank
    if not (room and 0 < level < remainder_bound(data, fit)):
        return Triplets(left[:, :rank], spectrum[:rank], right[:, :rank])

    unit = share * data.scale
    residual = with_values(data.entries, factors.residual(data.sides[0]).double().cpu().numpy())
    U, V = (vectors.double().cpu().numpy() for vectors in (left, right))
    U, values, V = _remainder(residual, U, V, level / unit, room)
    # Short of the optimum, the first of these can exceed the last of the leading values.
    spectrum = np.append(spectrum, unit * values)
    order = np.argsort(-spectrum, kind="stable")
    left = torch.cat([left, left.new_tensor(U)], dim=1)[:, order.tolist()]
    right = torch.cat([right, right.new_tensor(V)], dim=1)[:, order.tolist()]
    return Triplets(left, spectrum[order], right)


def remainder_bound(data: Observations, fit: Fit) -> float:
    """The level from which a cut keeps nothing of share·R⊥."""
    return data.scale * fit.share * float(fit.factors.subgradient[-1]) if fit.factors.rank else 0.0


def _remainder(
    R: sparray, U: np.ndarray, V: np.ndarray, level: float, room: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The triplets of (I − UUᵀ) R (I − VVᵀ) above ``level``, up to ``room`` of them."""
    if len(V) > len(U):
        return _remainder(R.T, V, U, level, room)[::-1]

    def outside(basis: np.ndarray, x: np.ndarray) -> np.ndarray:
        return x - basis @ (basis.T @ x)

    def times(x: np.ndarray) -> np.ndarray:
        return outside(U, R @ outside(V, x))

    length, count = len(V), min(16, room)
    gram = LinearOperator((length, length), lambda x: outside(V, R.T @ times(x)), dtype=float)
    while 2 * count < length:
        start = np.random.default_rng(0).standard_normal(length)
        squares, right = eigsh(gram, count, v0=start, tol=1e-8)
        if count == room or squares[0] <= max(level**2, 1e-12 * squares[-1]):
            break
        count = min(2 * count, room)
    else:
        squares, right = np.linalg.eigh(gram @ np.eye(length))
    kept = np.flatnonzero(squares > max(level**2, 1e-12 * squares[-1]))[::-1][:room]
    values, right = np.sqrt(squares[kept]), right[:, kept]
    return times(right) / values, values, right

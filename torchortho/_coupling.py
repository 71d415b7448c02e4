"""The forms in which a coupling matrix K is held: uniform, by groups, or dense."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchortho._core.numerics import is_plain
from torchortho._core.storage import Versioned


class DeviceCoupling(NamedTuple):
    """K on a device, as in ``Pairs``. If ``between`` is 0, ``blocks`` has each size's groups."""

    gamma: float = 1.0
    within: float = 1.0
    between: float = 0.0
    labels: Tensor | None = None
    matrix: Tensor | None = None
    blocks: tuple[Tensor, ...] = ()


class Coupling(Versioned):
    """A symmetric, non-negative T × T matrix K that weighs each pair of rows.

    ``groups`` and ``tree`` return one, to be passed to a penalty as ``K``. Its ``size`` is T.
    """

    size: int

    def dense(self) -> Tensor:
        """Return K as a new float64 tensor on the CPU."""
        raise NotImplementedError

    def least_eigenvalue(self, *, comparison: bool = False) -> float:
        """Return the least eigenvalue of K, or zero if it is within rounding error of that.

        ``comparison`` negates the entries off the diagonal first. ``Orthogonality`` with
        ``power=1`` is convex when that result is not negative.
        """
        raise NotImplementedError


class Form(Coupling):
    """The base of the forms below. It adds the methods that only the penalties call."""

    def __repr__(self) -> str:
        return f"Coupling({self.size} × {self.size})"

    def dense(self) -> Tensor:
        return self.dense_on(torch.device("cpu"), torch.float64)

    def dense_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return K as a new tensor, built on ``device`` rather than sent there on every call."""
        gamma, within, between, labels, matrix, _ = self.terms(device, dtype)
        if matrix is not None:
            return matrix.detach().clone()
        K = torch.full((self.size, self.size), within, dtype=dtype, device=device)
        if labels is not None:
            K.masked_fill_(labels[:, None] != labels, between)
        return K.fill_diagonal_(gamma)

    def weighs_lengths(self) -> bool:
        return True

    def weighs_pairs(self) -> bool:
        return self.size > 1

    def terms(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        raise NotImplementedError


class Uniform(Form):
    """``gamma`` on the diagonal and 1 elsewhere."""

    def __init__(self, size: int, gamma: float) -> None:
        self.size, self.gamma = size, gamma

    def least_eigenvalue(self, *, comparison: bool = False) -> float:
        return self.gamma - (self.size - 1 if comparison else min(1, self.size - 1))

    def terms(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        return DeviceCoupling(self.gamma)


class _Stored(Form):
    """A coupling held in NumPy arrays, which no ``.to()`` or ``.half()`` of a model can touch."""

    _copies: dict[tuple[torch.device, torch.dtype], DeviceCoupling]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_copies": {}}

    def _copy(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        raise NotImplementedError

    def terms(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        if torch.compiler.is_compiling():
            return self._copies.get((device, dtype)) or self._copy(device, dtype)
        if not is_plain(torch.empty(0)):
            return self._copy(device, dtype)
        if (device, dtype) not in self._copies:
            with torch.inference_mode(False):
                self._copies[device, dtype] = self._copy(device, dtype)
        return self._copies[device, dtype]


def _snap(eigenvalue: float, scale: float, eps: float = 2.0**-52) -> float:
    return 0.0 if abs(eigenvalue) <= eps * scale else float(eigenvalue)


class Groups(_Stored):
    """``within`` for rows of one group, ``between`` for other pairs, ``gamma`` on the diagonal."""

    def __init__(self, labels: np.ndarray, within: float, between: float, gamma: float) -> None:
        self.size, self.labels, self._copies = len(labels), labels, {}
        self.within, self.between, self.gamma = within, between, gamma
        sizes = np.bincount(labels)[labels]
        rows = np.lexsort((labels, sizes))
        self.blocks = [rows[sizes[rows] == size].reshape(-1, size) for size in np.unique(sizes)]

    def __repr__(self) -> str:
        weights = f"within={self.within:g}, between={self.between:g}, gamma={self.gamma:g}"
        return f"groups({self.size} rows in {self.labels.max() + 1} groups, {weights})"

    def least_eigenvalue(self, *, comparison: bool = False) -> float:
        # An eigenvector sums to zero within a group, or over the groups of one size, or is
        # constant on the groups of each size.
        sign = -1 if comparison else 1
        counts, sizes = np.array([block.shape for block in self.blocks]).T
        within_group = self.gamma - sign * self.within
        across_groups = within_group + sign * (self.within - self.between) * sizes
        root = np.sqrt(counts * sizes)
        reduced = np.diag(across_groups) + sign * self.between * np.outer(root, root)
        constant = np.linalg.eigvalsh(reduced)
        least = min([*constant, *across_groups[counts > 1], *[within_group] * int(sizes.max() > 1)])
        scale = self.gamma + self.within * sizes.max() + self.between * self.size
        return _snap(least, 16 * scale)

    def weighs_lengths(self) -> bool:
        return self.gamma > 0

    def weighs_pairs(self) -> bool:
        groups = int(self.labels.max()) + 1
        return (self.within > 0 and groups < self.size) or (self.between > 0 and groups > 1)

    def _copy(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        blocks = [] if self.between else [torch.from_numpy(b).to(device) for b in self.blocks]
        labels = torch.from_numpy(self.labels).to(device)
        return DeviceCoupling(self.gamma, self.within, self.between, labels, None, tuple(blocks))


class Dense(_Stored):
    """Any K, checked and copied from a tensor, an array or nested lists."""

    def __init__(self, K: Any) -> None:
        self.eps, self._copies = 2.0**-52, {}
        if isinstance(K, Tensor):
            self.eps = torch.finfo(K.dtype).eps if K.is_floating_point() else self.eps
            K = K.to_dense().cpu().to(torch.complex128 if K.is_complex() else torch.float64)
            K = K.numpy() if is_plain(K) else K.tolist()
        try:
            matrix = np.asarray(K.toarray() if hasattr(K, "toarray") else K)
        except ValueError as error:
            raise ValueError("K must be a square matrix, but its rows differ in length.") from error
        if matrix.dtype.kind not in "biuf":
            raise TypeError(
                "K must be a matrix of real numbers or come from torchortho.couplings, "
                f"but got {type(K).__name__} of dtype {matrix.dtype}."
            )
        if matrix.dtype.kind == "f":
            self.eps = max(self.eps, float(np.finfo(matrix.dtype).eps))
        self.eps = min(self.eps, 2.0**-23)
        _check_square(matrix.shape)
        matrix = matrix.astype(np.float64)
        if not np.isfinite(matrix).all() or matrix.min() < 0:
            bad = matrix[~(np.isfinite(matrix) & (matrix >= 0))][0]
            raise ValueError(f"K must be finite and non-negative, but holds {bad}.")
        skew = np.abs(matrix - matrix.T)
        if skew.max() > 8 * self.eps * matrix.max():
            i, j = np.unravel_index(skew.argmax(), skew.shape)
            found = f"K[{i}, {j}] is {matrix[i, j]:g} and K[{j}, {i}] is {matrix[j, i]:g}"
            raise ValueError(f"K must be symmetric, but {found}; pass (K + K.T) / 2.")
        self.size, self.matrix = len(matrix), (matrix + matrix.T) / 2
        self.has_diagonal = bool(matrix.diagonal().any())

    def least_eigenvalue(self, *, comparison: bool = False) -> float:
        K = 2 * np.diag(self.matrix.diagonal()) - self.matrix if comparison else self.matrix
        tolerance = self.eps + 8 * self.size * 2.0**-52
        return _snap(np.linalg.eigvalsh(K)[0], self.matrix.sum(1).max(), tolerance)

    def weighs_lengths(self) -> bool:
        return self.has_diagonal

    def weighs_pairs(self) -> bool:
        return bool(np.triu(self.matrix, 1).any())

    def _copy(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        return DeviceCoupling(matrix=torch.from_numpy(self.matrix).to(dtype).to(device))


class Unread(Form):
    """A tensor K that is used as it stands at each call, since it is being learned, or since
    checking its entries would stall a device or a compiler.

    If it is not symmetric and non-negative, the penalty is NaN.
    """

    def __init__(self, K: Tensor) -> None:
        _check_square(tuple(K.shape))
        self.size, self.matrix = K.shape[0], K

    def least_eigenvalue(self, *, comparison: bool = False) -> float:
        return Dense(self.matrix.detach()).least_eigenvalue(comparison=comparison)

    def terms(self, device: torch.device, dtype: torch.dtype) -> DeviceCoupling:
        K = self.matrix.to(device, dtype)
        valid = (K.amin() >= 0) & ((K - K.mT).abs().amax() <= 2.0**-20 * K.amax())
        return DeviceCoupling(matrix=torch.where(valid, (K + K.mT) / 2, torch.nan))


def _check_square(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        hint = (
            " To set the strength, write alpha * penalty(W), or give a Regularizer alpha=. For a "
            "number on K's diagonal and 1 elsewhere, pass gamma=."
        )
        raise ValueError(f"K must be a T × T matrix, but has shape {shape}.{'' if shape else hint}")

"""Checked data, and the linear map from weights to predictions."""

import functools
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho._core import arrays, checks
from torchortho.losses._columns import measure

#: Silences torch's notices that sparse layouts are in beta and unchecked.
quiet_sparse = functools.partial(warnings.catch_warnings, action="ignore", category=UserWarning)


def _coo(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    with quiet_sparse():
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()


def as_tensor(name: str, value: Any) -> Tensor:
    """Return real numbers as a dense or coalesced COO tensor, in their own dtype."""
    if not isinstance(value, Tensor):
        if hasattr(value, "tocoo") and value.ndim == 2:
            value = value.tocoo()
            indices = torch.from_numpy(np.array(value.coords, np.int64))
            return _coo(indices, as_tensor(name, value.data), value.shape)
        array = arrays.as_numbers(name, value)
        value = torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "u" else array.dtype))
    if value.is_complex():
        raise TypeError(f"{name} must hold real numbers, but has dtype {value.dtype}.")
    value = value.detach()
    return value if value.layout == torch.strided else value.to_sparse_coo().coalesce()


def design_matrix(X: Any, name: str = "X") -> Tensor:
    """Return X if it is a finite matrix with rows and columns."""
    X = as_tensor(name, X)
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(X.shape)}, but must be (n, d) with d ≥ 1.")
    values = X.values() if X.is_sparse else X
    if not (values.sum().isfinite() or values.isfinite().all()):
        found = "NaN" if values.isnan().any() else "infinity"
        raise ValueError(f"{name} holds {found}; impute those entries or drop their rows.")
    return X


def result_dtype(*data: Tensor) -> torch.dtype:
    """Return float32 if that is the widest floating dtype in the data, and otherwise float64."""
    floats = [item.dtype for item in data if item.is_floating_point()]
    return torch.float32 if floats and torch.float64 not in floats else torch.float64


class Matrix:
    """A dense or sparse float64 matrix, stored for fast products on either side.

    ``shift`` is a row to subtract from every row, without making a sparse matrix dense.
    """

    def __init__(self, X: Tensor, shift: Tensor | None = None) -> None:
        X, self.shift = X.double(), shift
        with quiet_sparse():
            self.rows = X.to_sparse_csr() if X.is_sparse else X
            self.columns = X.t().coalesce().to_sparse_csr() if X.is_sparse else X.T

    def predict(self, W: Tensor) -> Tensor:
        """Return X Wᵀ."""
        Z = self.rows @ (W.T.contiguous() if self.rows.is_sparse_csr else W.T)
        return Z if self.shift is None else Z - W @ self.shift

    def adjoint(self, Z: Tensor) -> Tensor:
        """Return Zᵀ X."""
        G = (self.columns @ Z).T.contiguous()
        return G if self.shift is None else G.addr_(Z.sum(0), self.shift, alpha=-1)


def _stack(X: Any, Y: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Turn one design and one target vector per task into long format."""
    if not hasattr(Y, "__len__") or len(Y) != len(X):
        raise ValueError(f"X has designs for {len(X)} tasks, so Y must be {len(X)} target vectors.")
    designs = [design_matrix(x, f"X[{t}]") for t, x in enumerate(X)]
    targets = [as_tensor(f"Y[{t}]", y) for t, y in enumerate(Y)]
    d = designs[0].shape[1]
    for t, (x, y) in enumerate(zip(designs, targets, strict=True)):
        if x.shape[1] != d:
            raise ValueError(f"X[{t}] has {x.shape[1]} features, but X[0] has {d}.")
        if y.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"Y[{t}] has shape {tuple(y.shape)}, but X[{t}] has {len(x)} rows.")
    dtype = result_dtype(*designs)
    sparse = any(x.is_sparse for x in designs)
    stacked = torch.cat([(x.to_sparse() if sparse else x).to(dtype) for x in designs])
    tasks = torch.repeat_interleave(torch.tensor([len(x) for x in designs], device="cpu"))
    return stacked, torch.cat([y.flatten() for y in targets]), tasks


def _task_ids(tasks: Any, n: int, d: int, n_tasks: int | None) -> tuple[Tensor, int]:
    try:
        ids = as_tensor("tasks", tasks)
        if ids.is_floating_point() and not (ids.isfinite() & (ids == ids.round())).all():
            raise ValueError
    except (TypeError, ValueError) as error:
        raise type(error)(
            "tasks must hold whole numbers, each the row of W that predicts its row. Number other "
            "ids with numpy.unique(ids, return_inverse=True)."
        ) from error
    if ids.shape != (n,):
        raise ValueError(f"tasks has shape {tuple(ids.shape)}, but X's {n} rows need one id each.")
    ids = ids.long()
    low, high = int(ids.min()), int(ids.max())
    T = high + 1 if n_tasks is None else checks.integer("n_tasks", n_tasks)
    if low < 0 or high >= T:
        raise ValueError(f"tasks must lie in 0 … {T - 1}, but holds {low if low < 0 else high}.")
    if n_tasks is None and T * d > 10**6 and 10 * (count := len(ids.unique())) < T:
        raise ValueError(
            f"tasks holds {count} ids up to {high}, but each is a row of W, which would have {T}. "
            f"Number them with numpy.unique(ids, return_inverse=True), or confirm by n_tasks={T}."
        )
    return ids, T


class Design:
    """Features and targets in either layout, with one prediction for each entry of ``targets``.

    With a shared design the targets are (n, T). In long format they are (n, 1), and ``tasks`` says
    which row of W predicts each. ``weights`` has the targets' shape, and is 0 at a missing one,
    which is stored as 0. With an intercept, X is the ``given`` one less ``centre``.
    """

    def __init__(
        self, X: Any, Y: Any, tasks: Any, n_tasks: Any, intercept: bool, weights: Tensor | None
    ) -> None:
        listed = isinstance(X, (list, tuple)) and len(X) > 0 and np.ndim(X[0]) == 2
        if listed or getattr(X, "ndim", None) == 3:
            if tasks is not None:
                raise ValueError("X already has one design per task, so leave out tasks=.")
            n_tasks = len(X) if n_tasks is None else n_tasks
            X, Y, tasks = _stack(X, Y)
        X, Y = design_matrix(X), as_tensor("Y", Y)
        n, d = X.shape
        if n == 0:
            raise ValueError("X has no rows.")
        if Y.ndim not in (1, 2) or len(Y) != n or Y.numel() == 0:
            shape = tuple(Y.shape)
            raise ValueError(f"Y has shape {shape}, but X has {n} rows; give ({n},) or ({n}, T).")
        self.feature_dtype, self.dtype = result_dtype(X), result_dtype(X, Y)
        X, Y = self.given = X.double(), Y.to_dense().to(X.device, torch.float64).reshape(n, -1)
        if Y.isinf().any():
            raise ValueError("Y holds infinity; mark a missing target with NaN.")
        if (missing := Y.isnan()).all():
            raise ValueError("Every target in Y is NaN, so there is nothing to fit.")
        weights = Y.new_ones(n, 1) if weights is None else weights
        #: The number of rows, each counted as often as its weight.
        self.n = weights.mean(1).sum().item()
        self.targets, self.weights = Y.nan_to_num(), weights * ~missing
        self.tasks, T = None, Y.shape[1]
        if tasks is not None:
            if T != 1:
                raise ValueError(f"With tasks=, Y has one target per row, but it has {T} columns.")
            ids, T = _task_ids(tasks, n, d, n_tasks)
            self.tasks = ids.to(X.device)
        elif n_tasks is not None and n_tasks != T:
            raise ValueError(f"n_tasks is {n_tasks}, but Y has {T} columns and tasks is None.")
        self.shape, self.intercept = (T, d), intercept
        #: Whether every task has the same rows, with the same weights.
        self.shared = T == 1 or (tasks is None and weights.shape[1] == 1 and not missing.any())
        #: Each task's total weight, and its number of targets that have any.
        self.counts, self.observed = self.total(self.weights), self.total(self.weights.sign())
        columns = measure(X, self.weights.sum(1), self.tasks, 1 if tasks is None else T, intercept)
        self.X, self.centre, self.blur = columns.X, columns.centre, columns.blur
        self.sizes = columns.squares.sqrt()
        self.scales = columns.variances.sqrt() if intercept else self.sizes

    @functools.cached_property
    def matrix(self) -> Matrix:
        """X itself; or in long format the sparse (n, T·d) matrix that acts on W's entries."""
        if self.tasks is None:
            return Matrix(self.X)
        X, (T, d) = self.X.to_sparse(), self.shape
        rows, columns = X.indices()
        indices = torch.stack([rows, columns + d * self.tasks[rows]])
        return Matrix(_coo(indices, X.values(), (len(X), T * d)))

    def predict(self, W: Tensor) -> Tensor:
        if self.tasks is None:
            return self.matrix.predict(W)
        if W.requires_grad and not self.X.is_sparse:
            return (self.X * W[self.tasks]).sum(1, keepdim=True)
        return self.matrix.predict(W.reshape(1, -1))

    def adjoint(self, Z: Tensor) -> Tensor:
        return self.matrix.adjoint(Z).view(self.shape)

    def total(self, Z: Tensor) -> Tensor:
        """Return each task's sum."""
        if self.tasks is None:
            return Z.sum(0)
        return Z.new_zeros(self.shape[0]).index_add_(0, self.tasks, Z[:, 0])

    def mean(self, Z: Tensor) -> Tensor:
        """Return each task's mean over its observed targets, or 0 if it has none."""
        return self.total(Z * self.weights) / self.counts.clamp_min(1e-300)

    def expand(self, b: Tensor) -> Tensor:
        """Give each prediction its task's entry of b."""
        return b if self.tasks is None else b.index_select(0, self.tasks).unsqueeze(1)

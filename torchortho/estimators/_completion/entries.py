"""The observed entries of a matrix, and the sparse products that the solver needs."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchortho.losses._data import quiet_sparse


def averaged(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple) -> csr_array:
    """A matrix that stores these entries, zeros too, with the mean of each repeated pair."""
    index = np.int32 if max(*shape, len(values)) < 2**31 else np.int64
    places = rows.astype(index), columns.astype(index)
    entries = csr_array((values, places), shape)
    if entries.nnz < len(values):  # SciPy has summed the repeated pairs.
        entries.data /= csr_array((np.ones(len(values), index), places), shape).data
    return entries


def with_values(entries: csr_array, values: np.ndarray) -> csr_array:
    """A matrix that has other values at the same places."""
    return csr_array((values, entries.indices, entries.indptr), entries.shape)


def where(entries: csr_array, mask: np.ndarray) -> csr_array:
    """A matrix that has only the entries at which ``mask`` is set."""
    rows, columns = entries.tocoo().coords
    return averaged(rows[mask], columns[mask], entries.data[mask], entries.shape)


def counts(entries: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The number of entries in each row, and in each column."""
    return np.diff(entries.indptr), np.bincount(entries.indices, minlength=entries.shape[1])


def sampled(
    left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """The entries of left @ rightᵀ at (rows, columns), gathering a few thousand at a time."""
    result = np.empty(len(rows))
    for start in range(0, len(rows), 2**13):
        part = slice(start, start + 2**13)
        result[part] = np.einsum("ij,ij->i", left[rows[part]], right[columns[part]])
    return result


class Side:
    """The entries listed row by row, on a device. The transposed matrix has a ``Side`` too."""

    def __init__(self, places: csr_array, values: Tensor, flip: np.ndarray) -> None:
        self.shape = places.shape
        self.values = values
        self.offsets = torch.as_tensor(places.indptr, device=values.device)
        self.columns = torch.as_tensor(places.indices, device=values.device)
        self.flip = torch.as_tensor(flip, device=values.device)
        self.rows = torch.repeat_interleave(self.offsets.diff())
        self.occupied = (self.offsets.diff() > 0).to(values.dtype)
        self.rounding = 4 * torch.finfo(values.dtype).eps * float(values.square().sum())
        with quiet_sparse():
            csr = self.offsets, self.columns, values, self.shape
            self._pattern = torch.sparse_csr_tensor(
                *csr, device=values.device, check_invariants=False
            )

    def times(self, values: Tensor | None, dense: Tensor) -> Tensor:
        """M @ dense, where M holds ``values`` (or 1) at the entries, and 0 elsewhere."""
        starts, dense = self.offsets[:-1], dense.contiguous()
        return embedding_bag(self.columns, dense, starts, mode="sum", per_sample_weights=values)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left @ rightᵀ."""
        return torch.sparse.sampled_addmm(self._pattern, left, right.mT, beta=0.0).values()

    def on_host(self, part: Tensor) -> np.ndarray:
        """``part`` as a float64 array, with zeros in the rows where this side has no entry."""
        return (part * self.occupied[:, None]).double().cpu().numpy()

    def row_sums(self, values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def transposed(self, values: Tensor) -> Tensor:
        """Reorder one value per entry for the other side."""
        return values.index_select(0, self.flip)


def sides(entries: csr_array, values: Tensor) -> tuple[Side, Side]:
    """List ``values``, one for each of ``entries``, by row and by column."""
    by_row = with_values(entries, np.arange(entries.nnz, dtype=entries.indices.dtype))
    by_column = by_row.T.tocsr()
    back = np.empty_like(by_row.data)
    back[by_column.data] = by_row.data
    first = Side(by_row, values, by_column.data)
    return first, Side(by_column, first.transposed(values), back)

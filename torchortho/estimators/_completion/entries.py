"""The observed entries of a matrix, and the sparse products that the solver needs."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchortho.losses._data import quiet_sparse


@dataclass(frozen=True)
class Entries:
    """Distinct entries of a matrix of ``shape``, sorted by row and then by column."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def averaged(
        cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "Entries":
        """Sort the entries, and replace each repeated pair by its mean."""
        cells = rows.astype(np.int64) * shape[1] + columns
        order = np.argsort(cells)
        cells, values = cells[order], values[order]
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        if len(starts) < len(cells):
            values = np.add.reduceat(values, starts) / np.diff(starts, append=len(cells))
            order = order[starts]
        index = np.int32 if max(*shape, len(values)) < 2**31 else np.int64
        return cls(rows.astype(index)[order], columns.astype(index)[order], values, shape)

    def __len__(self) -> int:
        return len(self.values)

    def where(self, mask: np.ndarray) -> "Entries":
        return Entries(self.rows[mask], self.columns[mask], self.values[mask], self.shape)

    def rows_at(self, mask: np.ndarray) -> "Entries":
        """The matrix made of the rows at which ``mask`` is set."""
        part, shape = self.where(mask[self.rows]), (int(mask.sum()), self.shape[1])
        return replace(part, rows=(mask.cumsum() - 1)[part.rows], shape=shape)

    def updated(self, new: "Entries") -> "Entries":
        """Add the entries of ``new``, which replace those at the same places."""
        cells = [part.rows.astype(np.int64) * self.shape[1] + part.columns for part in (self, new)]
        kept = ~np.isin(cells[0], cells[1], assume_unique=True)
        old, places = self.where(kept), np.searchsorted(cells[0][kept], cells[1])
        pairs = (old.rows, new.rows), (old.columns, new.columns), (old.values, new.values)
        rows, columns, values = (np.insert(before, places, added) for before, added in pairs)
        return Entries(rows, columns, values, self.shape)

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of entries in each row, and in each column."""
        height, width = self.shape
        return np.bincount(self.rows, minlength=height), np.bincount(self.columns, minlength=width)

    def compressed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values, columns and row offsets of the CSR format."""
        offsets = np.append(0, self.counts()[0].cumsum()).astype(self.columns.dtype)
        return self.values, np.ascontiguousarray(self.columns), offsets

    def csr(self, values: np.ndarray) -> scipy.sparse.csr_array:
        """A sparse matrix with ``values`` at these entries; zeros are stored too."""
        return scipy.sparse.csr_array((values, *self.compressed()[1:]), shape=self.shape)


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

    def __init__(self, places: scipy.sparse.csr_array, values: Tensor, flip: np.ndarray) -> None:
        self.shape = places.shape
        self.values = values
        self.offsets, self.columns, self.flip = (
            torch.as_tensor(array, device=values.device)
            for array in (places.indptr, places.indices, flip)
        )
        counts = self.offsets.diff()
        self.rows = torch.repeat_interleave(counts)
        self.occupied = (counts > 0).to(values.dtype)
        self.rounding = 4 * torch.finfo(values.dtype).eps * float(values.square().sum())
        with quiet_sparse():
            csr = self.offsets, self.columns, values, self.shape
            self._pattern = torch.sparse_csr_tensor(
                *csr, device=values.device, check_invariants=False
            )

    def times(self, values: Tensor | None, dense: Tensor) -> Tensor:
        """M @ dense, where M holds ``values`` (or 1) at the entries, and 0 elsewhere."""
        return torch.nn.functional.embedding_bag(
            self.columns,
            dense.contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )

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


def sides(entries: Entries, values: Tensor) -> tuple[Side, Side]:
    """List ``values``, one for each of ``entries``, by row and by column."""
    by_row = entries.csr(np.arange(len(entries), dtype=entries.columns.dtype))
    by_column = by_row.T.tocsr()
    back = np.empty_like(by_row.data)
    back[by_column.data] = by_row.data
    first = Side(by_row, values, by_column.data)
    return first, Side(by_column, first.transposed(values), back)

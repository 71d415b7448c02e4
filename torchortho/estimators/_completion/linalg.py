"""Dense steps on tall matrices, and a sparse one's singular values and row-wise regressions."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from torchortho.estimators._completion.entries import Side

_BUDGET = 2**22  # numbers in one batch of `regress_rows`


def inner(a: Tensor, b: Tensor) -> float:
    # Unlike a dot product, torch's sum is pairwise, and so stays accurate over millions of terms.
    return float((a * b).sum())


def gram(tall: Tensor) -> Tensor:
    """tallᵀ tall, in float64 on the CPU."""
    total = tall.new_zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
    # Converting a slice at a time keeps the copy in the CPU's cache.
    for part in map(Tensor.double, tall.split(2**11 if tall.is_cpu else 2**20)):
        total.addmm_(part.mT, part)
    return total.cpu()


def roots(square: Tensor) -> Tensor:
    """The singular values of a matrix whose Gram matrix is ``square``."""
    return torch.linalg.eigvalsh(square).flip(0).clamp_min(0).sqrt()


def thin_svd(tall: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V with tall = U diag(s) Vᵀ, less the values that are lost in rounding.

    s is float64, on the CPU.
    """
    if tall.dtype == torch.float64:
        left, values, right = torch.linalg.svd(tall, full_matrices=False)
        return left, values.cpu(), right.mT
    squares, right = torch.linalg.eigh(gram(tall))
    rank = int((squares > 1e-10 * squares[-1]).sum())
    values, right = squares.flip(0)[:rank].sqrt(), right.flip(1)[:, :rank]
    return tall @ (right / values).to(tall), values, right.to(tall)


def extension(basis: Tensor, candidates: Tensor) -> Tensor:
    """Orthonormal columns, orthogonal to ``basis``, that bring ``candidates`` into its span."""
    # The first pass turns a candidate within the span into noise, which the second drops or keeps
    # as a direction like any other.
    for least in (0.0, 0.5):
        if candidates.shape[1]:
            left, values, _ = thin_svd(candidates - basis @ (basis.mT @ candidates))
            candidates = left[:, : int((values > least).sum())]
    return candidates[:, : len(basis) - basis.shape[1]]


def lanczos(side: Side, other: Side, values: Tensor, start: Tensor) -> Iterator[Tensor]:
    """Yield rising estimates of the leading singular values of a sparse matrix.

    This is block Lanczos from the orthonormal columns of ``start``, which stand for right singular
    vectors. It ends when their span stops growing, and the values are exact.
    """
    flipped = side.transposed(values)
    basis = block = start
    images = start[:, :0]
    while block.shape[1]:
        image = other.times(flipped, side.times(values, block))
        images = torch.cat([images, image], dim=1)
        yield roots((basis.mT @ images).double().cpu())
        block = extension(basis, image)
        basis = torch.cat([basis, block], dim=1)


def regress_rows(
    entries: csr_array, design: np.ndarray, ridges: np.ndarray, device: torch.device
) -> np.ndarray:
    """For each row, the a that minimises Σ_j (y_j − a·design_j)² + Σ ridges·a² over its entries."""
    width = design.shape[1]
    result = np.zeros((entries.shape[0], width))
    if not width:
        return result
    counts, table = np.diff(entries.indptr), torch.tensor(design, device=device)
    # An inactive constraint leaves no ridge at all, and a short row would then be singular.
    penalty = torch.tensor(ridges, device=device).clamp_min(1e-12).diag()
    # Rows whose counts are within a factor of two share a batch, padded with zeros.
    classes = np.frexp(counts)[1]
    for size_class in np.unique(classes[counts > 0]):
        members = np.flatnonzero(classes == size_class)
        slots = np.arange(counts[members].max())
        batch = max(1, _BUDGET // (width * max(width, len(slots))))
        for rows in np.split(members, range(batch, len(members), batch)):
            used = slots < counts[rows, None]
            places = np.where(used, entries.indptr[rows, None] + slots, 0)
            columns = torch.as_tensor(entries.indices[places], device=device)
            values = torch.as_tensor(entries.data[places], device=device)
            designs = table[columns] * torch.as_tensor(used, device=device)[..., None]
            system, target = designs.mT @ designs + penalty, designs.mT @ values[..., None]
            solution = torch.cholesky_solve(target, torch.linalg.cholesky(system))
            result[rows] = solution[..., 0].cpu().numpy()
    return result

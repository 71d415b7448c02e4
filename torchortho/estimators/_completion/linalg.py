"""Dense steps on tall, thin matrices, and the leading singular values of a sparse one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchortho.estimators._completion.entries import Side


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

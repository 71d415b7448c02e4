"""Fit rows against fixed column factors, exactly and each by itself."""

import numpy as np
import torch

from torchortho.estimators._completion.entries import Entries

_BUDGET = 2**22  # numbers in one batch's designs or systems


def regress_rows(
    entries: Entries, design: np.ndarray, ridges: np.ndarray, device: torch.device
) -> np.ndarray:
    """For each row, the a that minimises Σ_j (y_j − a·design_j)² + Σ ridges·a² over its entries."""
    width = design.shape[1]
    result = np.zeros((entries.shape[0], width))
    if not width:
        return result
    counts = entries.counts()[0]
    starts = counts.cumsum() - counts
    table = torch.tensor(design, device=device)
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
            places = np.where(used, starts[rows, None] + slots, 0)
            columns, values, mask = (
                torch.as_tensor(array, device=device)
                for array in (entries.columns[places], entries.values[places], used)
            )
            designs = table[columns] * mask[..., None]
            system, target = designs.mT @ designs + penalty, designs.mT @ values[..., None]
            solution = torch.cholesky_solve(target, torch.linalg.cholesky(system))
            result[rows] = solution[..., 0].cpu().numpy()
    return result

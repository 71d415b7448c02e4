"""The settings that every estimator has: ``penalty``, ``alpha`` and ``device``."""

import copy
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator

from torchortho._core.storage import Versioned
from torchortho.penalties._base import Penalty, check_penalty
from torchortho.penalties._spectral import SpectralKSupportNorm


def own_penalty(penalty: Any) -> Penalty:
    """Return a copy of ``penalty``, or the default penalty for None."""
    if penalty is None:
        return SpectralKSupportNorm(2, squared=True)
    check_penalty(penalty)
    return copy.deepcopy(penalty)


def check_device(device: Any) -> torch.device:
    """Return ``device`` if it can compute in float64 here. None is the CPU."""
    try:
        result = torch.device("cpu" if device is None else device)
        torch.zeros(1, dtype=torch.float64, device=result).item()
    # Which of these torch raises depends on the device and on how torch was built.
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(
            f'device={device!r} cannot be used here; pass "cpu", or "cuda" if there is a GPU.'
        ) from error
    return result


class Penalised(Versioned, BaseEstimator):
    """An estimator with a ``penalty``, whose own parameters can be set as ``penalty__k``."""

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``penalty__k`` changes a copy of the penalty, or of the default one."""
        if any(name.startswith("penalty__") for name in params):
            params["penalty"] = own_penalty(params.get("penalty", self.penalty))
        return super().set_params(**params)

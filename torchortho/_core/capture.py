"""What may not happen while a user captures a step as a CUDA graph."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The operators after which the host reads from the device.
_WAITING = ("_local_scalar_dense", "nonzero", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, reason: str) -> None:
    """Raise if a graph is being captured on ``device``."""
    if is_capturing(device):
        raise RuntimeError(
            f"A CUDA graph cannot hold this step of torchortho, because {reason}. Capture only the "
            "forward and backward passes, and call optimizer.step() after each replay."
        )


class RefuseWaits(TorchDispatchMode):
    """Raises in place of a wait for ``device``, which would spoil the capture and the process."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0]
        # Reading a scalar that is already on the host waits for nothing.
        if name in _WAITING and (args[0].ndim or args[0].is_cuda):
            refuse_capture(self.device, f"the penalty waits for the result of {name.strip('_')}")
        return op(*args, **(kwargs or {}))

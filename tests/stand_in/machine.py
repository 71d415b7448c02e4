"""The state of a stand-in: its card, what it is doing, and what it has counted."""

import collections
import contextlib
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

import torchortho

_PACKAGE = str(Path(torchortho.__file__).parent)


class Wait(NamedTuple):
    #: The operator or method that made the host wait.
    cause: str
    #: The package's lines that led to it, innermost first, each as ``"file.py:12"``.
    lines: tuple[str, ...]


class Call(NamedTuple):
    """The call to torch that is running. The tensors that it makes from nothing go to `device`."""

    device: torch.device
    #: Whether the caller named the device, so that it holds for every result.
    named: bool


@dataclass
class Machine:
    #: The compute capability of every CUDA card. A test may change it at any time.
    capability: tuple[int, int] = (9, 0)
    memory: int = 80 * 2**30
    #: Every time that the host has waited for a device.
    waits: list[Wait] = field(default_factory=list)
    #: How often each operator has run on a device. Views and a graph's replays are left out.
    launches: collections.Counter = field(default_factory=collections.Counter)

    current_index: int = 0
    sync_debug_mode: int = 0
    #: The graph that is being captured.
    capture: object = None
    call: Call | None = None

    def clear(self):
        """Start both counts afresh."""
        self.waits.clear()
        self.launches.clear()

    def resolve(self, device):
        """Return the device that a caller means by a name or a number, with its index."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type in ("cuda", "mps") and device.index is None:
            return torch.device(device.type, self.current_index if device.type == "cuda" else 0)
        return device

    def wait(self, cause):
        wait = Wait(cause, _package_lines())
        if self.capture is not None:
            self.capture.fault = wait
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing: {wait}"
            )
        self.waits.append(wait)
        if self.sync_debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation: {wait}")
        if self.sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    @contextlib.contextmanager
    def calling(self, call):
        outer, self.call = self.call, call
        try:
            yield
        finally:
            self.call = outer


def _package_lines():
    frame, lines = sys._getframe(), []
    while frame is not None:
        if (name := frame.f_code.co_filename).startswith(_PACKAGE):
            lines.append(f"{name[len(_PACKAGE) + 1 :]}:{frame.f_lineno}")
        frame = frame.f_back
    return tuple(lines)

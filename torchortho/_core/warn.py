"""Warnings that point at the user's own line."""

import sys
import traceback
import warnings


def warn_caller(message: str) -> None:
    """Warn from the first frame outside this library and torch."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    inside = [f.f_globals.get("__name__", "").startswith(("torchortho.", "torch.")) for f in frames]
    warnings.warn(message, stacklevel=[*inside, False].index(False) + 1)

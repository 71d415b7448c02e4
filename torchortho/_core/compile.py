"""Registers the entry points with ``torch.compile``, which imports this module as it traces one.

Unregistered, an ``autograd.Function`` silently loses its backward under ``compile(grad(…))`` and
``compile(vmap(…))``. Registering loads the compiler, which takes seconds, so it waits until here.
"""

import torch

from torchortho._core import ENTRY_POINTS

torch.compiler.allow_in_graph(ENTRY_POINTS)

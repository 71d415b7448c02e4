"""A list of the operators that a block of code dispatches."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stand_in.memory import device_of, tensors_in


def is_launch(operator):
    """Say whether an operator does work, which views and the profiler's marks do not."""
    return not (
        operator.is_view
        or operator.namespace in ("profiler", "prim")
        or operator.overloadpacket is torch.ops.aten._unsafe_view
        or torch.Tag.inplace_view in operator.tags
    )


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Launch(NamedTuple):
    #: The operator, as in ``"baddbmm"``, and its overload, as in ``"default"``.
    name: str
    overload: str
    operands: list[Form]
    results: list[Form]


class Recorder(TorchDispatchMode):
    """Inside ``with Recorder() as seen``, every operator but the views joins ``seen.launches``."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, overload = operator.overloadpacket.__name__, operator._overloadname
        launch = Launch(name, overload, _describe(args), [])
        if is_launch(operator):  # It counts even if it raises, as a read of a meta tensor does.
            self.launches.append(launch)
        result = operator(*args, **(kwargs or {}))
        launch.results.extend(_describe([result]))
        return result

    @property
    def names(self):
        return [launch.name for launch in self.launches]

    @property
    def dtypes(self):
        """The dtypes of all results."""
        return {x.dtype for launch in self.launches for x in launch.results}

    @property
    def largest(self):
        """The entries of the largest result."""
        return max(x.shape.numel() for launch in self.launches for x in launch.results)


def _describe(values):
    with torch._C.DisableTorchFunction():
        return [Form(x.shape, x.dtype, device_of(x)) for x in tensors_in(values)]

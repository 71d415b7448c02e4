"""CUDA graphs: a replay repeats operators on the same addresses, and runs no other Python."""

import contextlib

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.stand_in.arithmetic import soil
from tests.stand_in.memory import label_of, tensors_in


class Address:
    """Where a tensor lay. Like a kernel's pointer, it does not keep the memory alive."""

    def __init__(self, x):
        self.storage, self.pointer = StorageWeakRef(x.untyped_storage()), x.data_ptr()
        self.dtype, self.geometry = x.dtype, (x.storage_offset(), x.shape, x.stride())

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is not None:
            x = torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)
            if x.data_ptr() == self.pointer:
                return x
        shape = tuple(self.geometry[1])
        raise RuntimeError(f"The graph uses a tensor of shape {shape} that has been freed.")


@contextlib.contextmanager
def _on_raw_memory():
    no_autocast = torch.autocast("cpu", enabled=False)
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad(), no_autocast:
        yield


class Graph:
    """``torch.cuda.CUDAGraph``. A capture runs the operators for their shapes, and undoes them."""

    def __init__(self, machine):
        self.machine = machine
        #: The wait that broke the capture.
        self.fault = None
        self._steps, self._pool, self._overwritten = [], [], []

    def __reduce__(self):
        raise TypeError("cannot pickle 'CUDAGraph' object")

    def capture_begin(self, *_, **__):
        if self.machine.capture is not None or self._steps:
            raise RuntimeError("A capture is under way, or this graph has been captured already.")
        self.machine.capture = self

    def remember(self, tensors):
        """Keep the values of tensors that an operator is about to overwrite."""
        self._overwritten += [(x.detach(), x.detach().clone()) for x in tensors]

    def record(self, compute, args, kwargs, result, new):
        # The graph owns what was allocated in the capture. A host tensor's number is baked in.
        self._pool += [x.detach() for x in new]
        step = args, kwargs, tensors_in([result])
        frozen = tree_map_only(Tensor, lambda x: Address(x) if label_of(x) else x.clone(), step)
        self._steps.append((compute, frozen))

    def capture_end(self):
        self.machine.capture = None
        with _on_raw_memory():
            for x, old in reversed(self._overwritten):
                if x.shape == old.shape:  # An `out=` tensor may have been resized.
                    x.data.copy_(old)
            for x in self._pool:
                soil(x)
        self._overwritten = []
        if self.fault is not None:
            raise RuntimeError(f"CUDA error: a previous error broke the capture: {self.fault}")

    def replay(self):
        if self.machine.capture is not None or self.fault is not None:
            raise RuntimeError("A graph replays only after a capture that has ended well.")
        with _on_raw_memory():
            for compute, frozen in self._steps:
                args, kwargs, results = tree_map_only(Address, Address.tensor, frozen)
                for x, value in zip(results, tensors_in([compute(*args, **kwargs)]), strict=True):
                    if x.data_ptr() != value.data_ptr():
                        x.copy_(value)


@contextlib.contextmanager
def capturing(graph, *_, **__):
    """``torch.cuda.graph``."""
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()

"""Switching the stand-in on and off, with the parts of ``torch.cuda`` that it replaces."""

import contextlib
import importlib
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack

from tests.stand_in import graphs
from tests.stand_in.functions import Functions
from tests.stand_in.machine import Machine
from tests.stand_in.operators import Operators


@contextlib.contextmanager
def active(**card):
    """Give a block the stand-in's devices, and yield its `Machine`. No patch outlasts the block."""
    machine = Machine(**card)
    # It lists torch's functions as it loads, and must not find the replacements among them.
    importlib.import_module("torch._dynamo")
    with pytest.MonkeyPatch.context() as patch:
        for name, replacement in _cuda_interface(machine).items():
            patch.setattr(torch.cuda, name, replacement)
        _borrow_autocast(patch)
        _keep_devices_in_files(patch, machine)
        _stay_on_in_callbacks(patch, machine)
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", _group)
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: False)
        # Tracing under the stand-in aborts the process.
        patch.setattr(torch.export, "export", lambda *_, **__: pytest.skip("export needs a GPU"))
        with torch.compiler.set_stance("force_eager"), Functions(machine), Operators(machine):
            yield machine


class _Stream:
    """All work is done by the time that it has been launched, so streams have nothing to order."""

    def wait_stream(self, other):
        pass


def _cuda_interface(machine):
    stream = _Stream()

    # What torch has as a class stays one, since libraries name it in their annotations.
    class Graph(graphs.Graph):
        def __init__(self):
            super().__init__(machine)

    class Current:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            self.outer = machine.current_index
            if self.device not in (None, -1):
                machine.current_index = machine.resolve(self.device).index

        def __exit__(self, *_):
            machine.current_index = self.outer

    def properties(device=None):
        major, minor = machine.capability
        # transformers picks the code for its experts by the bandwidth.
        bandwidth = {"memory_clock_rate": 2_000_000, "memory_bus_width": 4096}
        return SimpleNamespace(major=major, minor=minor, total_memory=machine.memory, **bandwidth)

    def set_sync_debug_mode(mode):
        machine.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    return {
        "CUDAGraph": Graph,
        "graph": graphs.capturing,
        "is_current_stream_capturing": lambda: machine.capture is not None,
        "Stream": _Stream,
        "stream": lambda stream: contextlib.nullcontext(),
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "synchronize": lambda device=None: machine.wait("synchronize"),
        "get_sync_debug_mode": lambda: machine.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "device": Current,
        "device_of": lambda x: Current(x.device if x.is_cuda else None),
        "current_device": lambda: machine.current_index,
        "get_device_properties": properties,
        "get_device_capability": lambda device=None: machine.capability,
        "get_device_name": lambda device=None: "stand-in",
    }


def _borrow_autocast(patch):
    """Let the CPU's autocast and gradient scaler serve for those of the devices."""
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    def start_autocast(self, device_type, dtype=None, *args, **kwargs):
        if device_type in ("cuda", "mps"):
            device_type, dtype = "cpu", dtype or torch.float16
        autocast(self, device_type, dtype, *args, **kwargs)

    def start_scaler(self, device="cuda", *args, **kwargs):
        scaler(self, "cpu", *args, **kwargs)

    def of_the_cpu(query):
        return lambda kind="cuda": query("cpu" if kind in ("cuda", "mps") else kind)

    patch.setattr(torch.autocast, "__init__", start_autocast)
    patch.setattr(torch.amp.GradScaler, "__init__", start_scaler)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patch.setattr(torch, name, of_the_cpu(getattr(torch, name)))


def _keep_devices_in_files(patch, machine):
    """Make a saved or pickled tensor name its device, and come back there."""

    def location(storage):
        label = getattr(storage, "stand_in", None)
        return str(label) if isinstance(label, torch.device) else None

    def restore(storage, location):
        if not location.startswith(("cuda", "mps")):
            return None
        storage.stand_in = machine.resolve(location)
        return storage

    registry = [(0, location, restore), *torch.serialization._package_registry]
    patch.setattr(torch.serialization, "_package_registry", registry)


def _stay_on_in_callbacks(patch, machine):
    """`Functions` is off while it handles a call, but the Python that autograd runs needs it."""

    def with_devices(function):
        def wrapped(*args, **kwargs):
            is_on = any(isinstance(mode, Functions) for mode in _get_current_function_mode_stack())
            with machine.calling(None), contextlib.nullcontext() if is_on else Functions(machine):
                return function(*args, **kwargs)

        return wrapped

    hooks = torch.autograd.graph.saved_tensors_hooks
    start, run_backward = hooks.__init__, torch.autograd._engine_run_backward
    patch.setattr(torch.autograd, "_engine_run_backward", with_devices(run_backward))

    def start_hooks(self, pack_hook, unpack_hook):
        start(self, with_devices(pack_hook), unpack_hook)

    patch.setattr(hooks, "__init__", start_hooks)


def _group(lists, with_indices=False):
    """Group lists of tensors for the optimizers. torch's C++ would see the CPU alone."""
    members = {}
    for index, x in enumerate(lists[0]):
        members.setdefault((x.device, x.dtype), []).append(index)
    return {
        key: (
            [[tensors[i] for i in indices] if tensors else [] for tensors in lists],
            indices if with_indices else [],
        )
        for key, indices in members.items()
    }

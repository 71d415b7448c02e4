"""The stand-in at torch's Python interface: ``device=``, ``.to()``, ``.device`` and NumPy.

torch switches a mode off while the mode handles a call, so below here all looks like the CPU.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._python_dispatch import _disable_current_modes

from tests.stand_in.machine import Call
from tests.stand_in.memory import ANYWHERE, HOST, device_of, label_of, place, tensors_in

_KINDS = ("cuda", "mps")
#: They fill a tensor on the host, and then copy it.
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Transfer(torch.autograd.Function):
    """A copy to another device, whose gradient comes back."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, machine, device, non_blocking):
        with machine.calling(Call(device, named=True)):
            return torch.ops.aten._to_copy.default(x, non_blocking=non_blocking)

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.machine, ctx.target, _ = inputs
        ctx.source = device_of(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            return Transfer.apply(gradient, ctx.machine, ctx.source, False), None, None, None

    @staticmethod
    def jvp(ctx, tangent, *_):
        return Transfer.apply(tangent, ctx.machine, ctx.target, False)


class Functions(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, *args)
        if name == "__set__" and function.__self__ is Tensor.grad:
            _check_gradient(*args)
        if name in ("__set__", "device") or isinstance(function, torch._ops.OpOverload):
            return function(*args, **kwargs)
        if isinstance(function, torch._ops.HigherOrderOperator):
            return self.enter(function, args, kwargs)
        if name == "_parse_to":
            return _parse_to(*args, **kwargs)
        if name in ("to", "type_as"):
            return self.to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            index = args[1] if len(args) > 1 else kwargs.pop("device", None)
            return self.to(args[0], name if index is None else index, **kwargs)

        labels = map(label_of, tensors_in((*args, *kwargs.values())))
        home = next((label for label in labels if isinstance(label, torch.device)), HOST)
        if home != HOST and (method := _DEVICE_METHODS.get(name)):
            return method(self.machine, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)

        named = kwargs.get("device")
        if named is None and function in default_device._device_constructors():
            named = default_device.CURRENT_DEVICE
        if named is None and name == "new_tensor":
            named = home
        if named is not None:
            home = self.machine.resolve(named)
            kwargs["device"] = HOST if home.type in _KINDS else home
            if name in _FROM_DATA:
                return self.from_data(function, args, kwargs, home)
        if home.type in _KINDS and kwargs.get("generator") is not None:
            raise RuntimeError(
                f"Expected a '{home.type}' device type for generator but found 'cpu'"
            )
        if named is None and home == HOST and any(x._is_zerotensor() for x in tensors_in(args)):
            home = ANYWHERE  # Autograd's zero tensors have no storage to carry a label.
        with self.machine.calling(Call(home, named is not None)):
            return function(*args, **kwargs)

    def attribute(self, getter, x, *owner):
        name = getattr(getter.__self__, "__name__", "")
        if name == "device":
            return device_of(x)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return device_of(x).type == name.removeprefix("is_")
        return getter(x, *owner)

    def enter(self, operator, args, kwargs):
        """Stay on inside an ``autograd.Function``, which ``torch.func`` calls as an operator."""
        keys = torch._ops._compute_keyset(args, kwargs, operator.non_fallthrough_keys)
        with self:
            return operator.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)

    def to(self, x, *args, copy=False, **kwargs):
        target, dtype, non_blocking, layout = _parse_to(*args, **kwargs)
        source = device_of(x)
        target = source if target is None else self.machine.resolve(target)
        options = {"dtype": dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
        if target.type == "meta" or x.is_meta:
            return x.to(HOST if target.type in _KINDS else target, **options)
        x = x.to(**options)
        return x if target == source else Transfer.apply(x, self.machine, target, non_blocking)

    def from_data(self, function, args, kwargs, device):
        requires_grad = kwargs.pop("requires_grad", False)
        with self.machine.calling(Call(HOST, named=False)):
            if function is Tensor.new_tensor:
                kwargs = {"dtype": args[0].dtype, **kwargs}
                function, args = torch.tensor, args[1:]
            x = self.to(function(*args, **kwargs), device)
        return x.requires_grad_() if requires_grad else x


def _parse_to(*args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = device_of(args[0]), args[0].dtype, *args[1:]
    return torch._C._nn._parse_to(*args, **kwargs)


def _check_gradient(x, gradient):
    if gradient is None or label_of(gradient) is ANYWHERE:
        return
    if device_of(x) != device_of(gradient):
        raise RuntimeError(
            f"Cannot assign a gradient on {device_of(gradient)} to a tensor on {device_of(x)}"
        )


def _on_host(machine, x):
    return Transfer.apply(x.detach(), machine, HOST, False)


def _numpy(machine, x, *_, force=False, **__):
    if not force:
        raise TypeError(f"can't convert {device_of(x)} device type tensor to numpy.")
    return _on_host(machine, x).numpy()


def _deepcopy(machine, x, memo):
    with _disable_current_modes():
        twin = place(x.__deepcopy__(memo), label_of(x))
    if x.grad is not None:
        place(twin.grad, label_of(x))
    return twin


#: The methods that reach a tensor's memory without dispatching an operator.
_DEVICE_METHODS = {
    "numpy": _numpy,
    "__array__": _numpy,
    "__deepcopy__": _deepcopy,
    "__repr__": lambda machine, x, **_: f"{_on_host(machine, x)!r} on {device_of(x)}",
    "tolist": lambda machine, x: _on_host(machine, x).tolist(),
    "get_device": lambda machine, x: device_of(x).index,
    "record_stream": lambda machine, x, stream: None,
}

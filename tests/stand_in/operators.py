"""The stand-in at torch's dispatcher: it checks, counts and runs each operator."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stand_in import arithmetic, rules
from tests.stand_in.memory import ANYWHERE, HOST, device_of, label_of, place, storage_of, tensors_in
from tests.stand_in.recorder import is_launch


class Operators(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # The subclass goes first, and its plain tensors come back here.
        with torch._C.DisableTorchFunction():
            return self.run(operator, args, kwargs or {})

    def run(self, operator, args, kwargs):
        machine, name = self.machine, operator.overloadpacket.__name__
        operands = tensors_in((*args, *kwargs.values()))
        labels = [label_of(x) for x in operands]
        source = next((label for label in labels if isinstance(label, torch.device)), None)
        target = self.destination(operator, name, operands, labels, source)
        device = source or target
        if device is ANYWHERE or device.type not in ("cuda", "mps"):
            result = operator(*args, **kwargs)
            if target is ANYWHERE:
                for x in _new(result, operands):
                    place(x, ANYWHERE)
            return result

        mixed = any(label != device for label in labels)
        written = rules.written(operator, args, kwargs)
        if mixed:
            rules.check_devices(operator, name, args, kwargs, written)
        rules.check_race(operator, name, written)
        rules.check_support(operator, name, args, device)
        if name == "copy_" and ANYWHERE not in labels:
            self.transfer(args[1], device_of(args[0]), len(args) > 2 and args[2])
        elif name == "_to_copy" and operands and ANYWHERE not in labels:
            self.transfer(args[0], target, kwargs.get("non_blocking"))
        elif rules.waits(operator, name, args, kwargs):
            machine.wait(name)
        if is_launch(operator):
            machine.launches[name] += 1

        compute = arithmetic.bind(operator, name, device, machine.capability)
        if machine.capture is not None:
            machine.capture.remember(written)
        result = compute(*args, **kwargs)
        new = _new(result, operands if mixed else [])
        adopted = [x for x in written if mixed and label_of(x) is ANYWHERE]
        for x in new + adopted:
            rules.check_dtype(operator, place(x, target), target)
        if rules.is_batched(name) and isinstance(result, list | tuple):
            for x, operand in zip(result, rules.lists_in(args)[0], strict=True):
                place(x, label_of(operand))
        if machine.capture is not None and is_launch(operator):
            machine.capture.record(compute, args, kwargs, result, new)
        return result

    def destination(self, operator, name, operands, labels, source):
        """Return where an operator's new tensors go, given the first device among its operands."""
        call = self.machine.call
        if not operands:
            return ANYWHERE if call is None else call.device
        # A wrapped list or array is on the host, whichever device the call is about.
        if call is not None and call.named and not operator.is_view and name != "lift_fresh":
            return call.device
        if source is not None:
            return source
        undecided = all(label or not x.ndim for x, label in zip(operands, labels, strict=True))
        return ANYWHERE if undecided and ANYWHERE in labels else HOST

    def transfer(self, x, target, non_blocking):
        source = device_of(x)
        if source == target or HOST not in (source, target) or not x.numel():
            return
        if not non_blocking or self.machine.capture is not None:
            self.machine.wait("copy to the host" if target == HOST else "copy from the host")


def _new(result, operands):
    """Return the tensors of a result that are on no device yet, and are no operand's views."""
    results = [x for x in tensors_in([result]) if not isinstance(label_of(x), torch.device)]
    old = [storage_of(x) for x in operands]
    return [x for x in results if not any(storage_of(x) is storage for storage in old)]

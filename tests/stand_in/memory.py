"""Where a tensor is said to lie: a label on its storage, which its views therefore share."""

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes

HOST = torch.device("cpu")
#: The label of what autograd's C++ code makes from nothing. It would have chosen the right device.
ANYWHERE = "anywhere"


def storage_of(x):
    """Return the storage that holds the values of x, or None if it has no ordinary one."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    level = 0
    while _functorch.is_legacy_batchedtensor(x):  # gradcheck still uses the first vmap.
        with _disable_current_modes():
            x = torch._remove_batch_dim(x, level := level + 1, 1, 0)
    if type(x) not in (Tensor, torch.nn.Parameter) and x._python_dispatch:
        return None
    if x.layout != torch.strided:
        with _disable_current_modes():
            x = x._values() if x.is_sparse else x.detach().values()
    return x.untyped_storage() if x.is_cpu and not x._is_zerotensor() else None


def label_of(x):
    """Return the device of x if that is a stand-in, or ANYWHERE, or else None."""
    return getattr(storage_of(x), "stand_in", None)


def device_of(x):
    """Return the device that x is said to be on."""
    label = label_of(x)
    return label if isinstance(label, torch.device) else x.device


def place(x, label):
    """Put x and its views on a device, or ANYWHERE, without a copy."""
    if (storage := storage_of(x)) is not None:
        storage.stand_in = None if label == HOST else label
    return x


def tensors_in(values):
    """Return the tensors among some arguments or results, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [x for x in value if isinstance(x, Tensor)]
    return found

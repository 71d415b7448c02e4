"""What a device refuses, and what makes the host wait for it."""

import torch

from tests.stand_in.memory import ANYWHERE, HOST, device_of, label_of, tensors_in

#: The host reads a value, a result's size, or the status that cuSOLVER returns.
_WAITING = {
    "_local_scalar_dense",
    "allclose",
    "equal",
    "is_nonzero",
    "bincount",
    "masked_select",
    "nonzero",
    "_unique2",
    "unique_consecutive",
    "unique_dim",
    "_coalesce",
    "_to_sparse",
    "_to_sparse_csr",
    "_linalg_check_errors",
    "_linalg_eigh",
    "_linalg_svd",
    "linalg_eig",
    "linalg_lstsq",
    "linalg_pinv",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: They look at no entries, or are how entries cross between devices.
_ANY_DEVICES = {"copy_", "set_", "is_same_size", "_has_same_storage_numel"}
#: Most operators take a host tensor with no axes as a number. These and their in-place forms don't.
_NO_HOST_NUMBERS = {
    *("cat", "stack", "mm", "bmm", "addmm", "baddbmm", "dot", "mv"),
    *("index_add", "scatter", "gather", "searchsorted", "clamp", "clamp_min", "clamp_max"),
}
#: From the table of kernels in torch 2.11, native_functions.yaml. The SVD falls back to the CPU.
_MISSING_ON_MPS = {
    *("frexp", "geqrf", "ormqr", "sparse_sampled_addmm", "_linalg_eigh", "linalg_eig"),
    *("linalg_lstsq", "linalg_lu_solve", "linalg_ldl_factor_ex", "linalg_matrix_exp"),
    *("linalg_qr", "_cholesky_solve_helper", "index_reduce", "take", "put_", "logspace"),
}
#: cuSOLVER is reported to refuse about this many matrices in one call of `eigh`.
_EIGH_BATCH = 32_000


def is_batched(name):
    """Say whether an operator takes lists of tensors, and works on their entries in parallel."""
    return name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_"))


def lists_in(args):
    return [x for x in args if isinstance(x, list | tuple)]


def written(operator, args, kwargs):
    """Return the tensors that an operator writes to."""
    if not operator._schema.is_mutable:
        return []
    return tensors_in(
        args[position] if position < len(args) else kwargs.get(parameter.name)
        for position, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    )


def check_devices(operator, name, args, kwargs, targets):
    """Raise unless the operands lie where the operator can use them together."""
    if is_batched(name):
        for entry in zip(*filter(None, lists_in(args)), strict=True):
            _check_together(operator, tensors_in(entry), targets)
    elif name in _INDEXING:
        on_devices = [index for index in tensors_in(args[1]) if label_of(index)]
        _check_together(operator, tensors_in([args[0], *on_devices, *args[2:]]), args[:1])
    elif name not in _ANY_DEVICES:
        operands = tensors_in((*args, *kwargs.values()))
        strict = name.removesuffix("_") in _NO_HOST_NUMBERS
        _check_together(operator, operands, operands if strict else targets)


def _check_together(operator, operands, never_numbers):
    devices = {
        device_of(x)
        for x in operands
        if (label := label_of(x)) is not ANYWHERE and not x._is_zerotensor()
        if label or x.ndim or any(x is y for y in never_numbers)
    }
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} found "
            f"{' and '.join(sorted(map(str, devices)))}."
        )


def check_race(operator, name, targets):
    if is_batched(name):
        addresses = [x.data_ptr() for x in targets if x.numel() and x.layout == torch.strided]
        if len(set(addresses)) < len(addresses):
            raise RuntimeError(f"{operator} writes one tensor twice in one launch: a race.")


def check_support(operator, name, args, device):
    """Raise if the device has no kernel for this call."""
    if device.type == "mps" and name in _MISSING_ON_MPS:
        raise NotImplementedError(f"{operator} is not currently implemented for the MPS device.")
    if name == "_linalg_eigh" and args[0].shape[:-2].numel() > _EIGH_BATCH:
        raise torch.linalg.LinAlgError("cusolver error: CUSOLVER_STATUS_INVALID_VALUE")


def check_dtype(operator, result, device):
    if device.type == "mps" and result.dtype == torch.float64:
        raise TypeError(f"MPS has no float64, which {operator} would return.")


def waits(operator, name, args, kwargs):
    """Say whether the host waits for this operator, other than for a copy between devices."""
    if name in _INDEXING:
        indices = tensors_in(args[1])
        masks = [index for index in indices if index.dtype == torch.bool]
        if len(args) > 2 and device_of(args[2]) == HOST and label_of(args[2]) is not ANYWHERE:
            # torch turns x[mask] = number into masked_fill_, and otherwise uploads the number.
            return not (len(masks) == len(indices) == 1 and label_of(masks[0]))
        return bool(masks) or not all(map(label_of, indices))
    if name.startswith(("masked_fill", "index_fill")):
        return isinstance(args[-1], torch.Tensor) and label_of(args[-1]) is not None
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "where":
        return not all(map(label_of, tensors_in(args)))
    return name in _WAITING

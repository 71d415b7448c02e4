"""Precision, scaling and iteration rules that every penalty shares."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

#: A product or a singular value within this many rounding errors of zero counts as zero.
NOISE = 32


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which inputs of ``dtype`` are summed and their value is returned."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def working(x: Tensor) -> Tensor:
    """Return ``x`` in float32 if it is in half precision, and otherwise itself."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def widest(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's GPUs, which have nothing wider."""
    return torch.float32 if device.type == "mps" else torch.float64


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Switch autocast off for ``device``, if it has autocast and it is on."""
    kind = device.type
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    if has_autocast and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def nonzero(x: Tensor) -> Tensor:
    """Replace zeros by ones, to make a divisor for a quantity that vanishes with ``x``."""
    return x.masked_fill(x == 0, 1)


def power(x: Tensor, exponent: float) -> Tensor:
    """Return a power of x ≥ 0 that is 0 at 0, as are all of its derivatives."""
    return (nonzero(x) ** exponent).masked_fill(x == 0, 0)


def peak(x: Tensor, axes: int) -> Tensor:
    """Return the largest magnitude over the last ``axes`` axes, which stay with length 1.

    It is a constant to autograd, 1 for an item of zeros, and not finite if any entry is not.
    Dividing by it keeps squares and powers within range whatever the item's scale.
    """
    x, dims = x.detach(), tuple(range(-axes, 0))
    if not x.is_cpu:
        return nonzero(torch.linalg.vector_norm(x, torch.inf, dims, keepdim=True))
    # A CPU takes these two reductions several times faster than that one.
    return nonzero(torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True)))


def power_of_two_below(x: Tensor, axes: int) -> Tensor:
    """Return `peak` rounded down to a power of two, so that dividing rounds nothing."""
    largest = peak(x, axes).to(accumulator(x.dtype))
    if x.is_mps:  # It has no frexp. The logarithm of the very largest numbers rounds up to 128.
        return (largest.log2().floor().clamp_max(127).exp2() + 0 * largest).to(x.dtype)
    return (largest / (2 * torch.frexp(largest).mantissa)).to(x.dtype)


def widen(per_item: Tensor, axes: int) -> Tensor:
    """Append ``axes`` axes of length 1, so that one number per item broadcasts over the item."""
    return per_item.reshape(per_item.shape + (1,) * axes)


def certainly(condition: Tensor) -> bool:
    """Say whether ``condition`` holds everywhere; False where values cannot be read."""
    try:
        return bool(condition.all())
    except RuntimeError:
        return False


def certainly_on_cpu(condition: Tensor) -> bool:
    """Return `certainly`, but False where reading would stall a GPU or break a compiled graph."""
    return condition.is_cpu and not torch.compiler.is_compiling() and certainly(condition)


def finished(done: Tensor) -> bool:
    """Say whether a loop may stop. Under ``vmap`` it cannot tell, so the loop runs to its limit."""
    return done.is_meta or certainly(done)


def is_plain(x: Tensor) -> bool:
    """Say whether ``x`` is an ordinary tensor, not a stand-in of a compiler or ``torch.func``."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(x) is x
    )


def fixed_noise(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return normal draws that are the same on every call, and leave the global generator alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator).to(like)


def dot(A: Tensor, B: Tensor) -> float:
    """Return ⟨A, B⟩."""
    return torch.dot(A.reshape(-1), B.reshape(-1)).item()


def irregular(count: int, like: Tensor) -> Tensor:
    """Return numbers in [−1, 1] with no pattern, made on the device and with no generator."""
    return torch.arange(1, count + 1, dtype=like.dtype, device=like.device).square_().sin_()


def select(mask: Tensor, new: Tensor, old: Tensor | float) -> Tensor:
    """Return ``new.where(mask, old)``, skipping the pass if a mask on the CPU is all true."""
    return new if certainly_on_cpu(mask) else new.where(mask, old)

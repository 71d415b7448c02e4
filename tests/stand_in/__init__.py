"""A stand-in for CUDA and MPS, which computes on the CPU and enforces a device's rules.

Inside ``with stand_in.active() as machine``, or a test that takes the ``stand_in`` fixture, the
devices ``"cuda"``, ``"cuda:1"`` and ``"mps"`` exist:

    W = torch.randn(8, 8, device="cuda")
    machine.clear()
    penalty(W)
    assert not machine.waits and machine.launches.total() <= 10

A tensor stays a plain tensor in the CPU's memory, and its device is a label on its storage. These
rules hold:

- Operands share a device, and NumPy reads only the host's memory.
- Whatever would make the host wait for the device is listed in ``machine.waits``.
- ``torch.cuda.graph`` captures operators and executes none, and a wait breaks the capture. A replay
  runs no Python, and fails if it touches memory that has been freed.
- Where TF32 is allowed, the factors of every float32 matrix product are rounded to it.
- ``empty`` hands out dirty memory.
- One ``_foreach`` call does not write a tensor twice, because CUDA runs its entries in parallel.
- cuBLAS's half-precision products and cuSOLVER's batches have their limits.
- MPS has no float64, and lacks some operators.

It has no streams, allocator, generators, NCCL or Triton. Its decompositions and autocast are the
CPU's, ``torch.compile`` runs eagerly, and ``torch.cuda.is_available()`` stays false. Its lists of
the operators that wait or are missing are fixed. So a run on it is not a run on a GPU.

`Recorder` lists the operators that a block dispatches, on any device and with or without the rest.
"""

from tests.stand_in.machine import Machine
from tests.stand_in.recorder import Recorder
from tests.stand_in.runtime import active

__all__ = ["Machine", "Recorder", "active"]

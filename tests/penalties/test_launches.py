"""The operations in one small call with its backward. On a GPU each costs the host a launch."""

import pytest
import torch

import torchortho as to
from tests.stand_in import Recorder


@pytest.mark.parametrize(
    ("penalty", "shape", "most"),
    [
        (to.Orthogonality(), (64, 256), 10),
        (to.Orthogonality(), (8, 64, 256), 11),
        (to.Orthogonality(gamma=0), (64, 256), 11),
        (to.TraceNorm(), (64, 256), 23),
        (to.TraceNorm(), (8, 64, 256), 24),
        (to.TraceNorm(method="svd"), (8, 16, 32), 21),
        (to.SpectralKSupportNorm(4), (8, 64, 256), 48),
        (to.SpectralKSupportNorm(4, squared=True), (64, 256), 50),
    ],
)
@pytest.mark.parametrize("transformed", [False, True])
def test_operations_in_a_call(penalty, shape, most, transformed):
    W = torch.empty(shape, device="meta", requires_grad=not transformed)
    with Recorder() as seen:
        torch.func.grad(penalty)(W) if transformed else penalty(W).backward()
    assert len(seen.names) <= most, seen.names

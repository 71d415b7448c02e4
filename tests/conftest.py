import pytest
import torch

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    """Run the test on the CPU, and again on CUDA when there is one."""
    return torch.device(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    """For a test that compares a GPU with the CPU, and so says nothing without one."""
    if request.param not in DEVICES:
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

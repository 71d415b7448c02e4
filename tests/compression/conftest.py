import pytest
import torch


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    """cuDNN rounds to TF32 by default, which is far above the errors that these tests allow."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def generator_of_the_stand_in(monkeypatch):
    """The stand-in for CUDA draws from the CPU's generator, and has no state of its own to save."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
        monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)

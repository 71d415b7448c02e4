import pytest
import torch


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    """cuDNN rounds to TF32 by default, which is far above the errors that these tests allow."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

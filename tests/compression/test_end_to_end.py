"""From training under a rank constraint to a smaller model that reloads."""

import pytest
import torch

import torchortho
from tests.compression.models import assert_same, auto_class, batch_for, own_loss, pretrained, size
from torchortho import constraints
from torchortho.compression import compress, from_pretrained


@pytest.mark.parametrize(
    ("family", "select", "dtype"),
    [
        ("gpt2", "*.mlp", torch.float32),
        pytest.param("llama", "*.mlp", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("mixtral", "*.experts", torch.float32, marks=pytest.mark.slow),
        pytest.param("bert", "*.word_embeddings", torch.float32, marks=pytest.mark.slow),
        pytest.param("resnet", "*.encoder", torch.float32, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:The weights are in half precision")
def test_the_constraints_share_is_what_ships(family, select, dtype, device, tmp_path):
    model, batch = pretrained(family).to(device, dtype), batch_for(family, device)
    optimizer, before = torch.optim.AdamW(model.parameters(), 3e-3), own_loss(model, batch).item()
    reg = torchortho.Regularizer(model, constraints.Rank(keep=0.5), select)
    reg.attach(optimizer, mode="prox", every=4, ramp=12)
    for _ in range(18):
        optimizer.zero_grad()
        own_loss(model, batch).backward()
        optimizer.step()
    reg.finish()

    compress(model).save_pretrained(tmp_path)
    small = from_pretrained(auto_class(family), tmp_path).to(device)
    constrained = sum(model.get_parameter(name).numel() for name in reg.names)
    assert 0.5 <= (size(model) - size(small)) / constrained < 0.6
    assert_same(small(**batch).logits, model(**batch).logits, 0.03 if dtype.itemsize == 2 else 1e-4)
    assert own_loss(small, batch) < before

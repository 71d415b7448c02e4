"""A low-rank update becomes an adapter that PEFT saves, opens and merges."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchortho
from tests.compression.models import Mixed, assert_same, batch_for, own_loss, pretrained
from torchortho.compression import to_lora

peft = pytest.importorskip("peft")


@torch.no_grad()
def updated(base, ranks, scale=0.1):
    model = copy.deepcopy(base)
    for name, rank in ranks.items():
        weight = model.get_submodule(name).weight
        update = torch.randn(len(weight), rank) @ torch.randn(rank, weight[0].numel())
        weight += (scale * update).view_as(weight).to(weight.device)
    return model


def ranks_of(adapted):
    modules = adapted.get_base_model().named_modules()
    return {name: layer.r["default"] for name, layer in modules if hasattr(layer, "lora_A")}


RANKS = {
    "llama": {
        "model.embed_tokens": 1,
        "model.layers.0.self_attn.k_proj": 5,
        "model.layers.0.mlp.up_proj": 2,
    },
    "gpt2": {"transformer.h.0.attn.c_proj": 2, "transformer.h.0.mlp.c_fc": 3},
    "resnet": {"resnet.embedder.embedder.convolution": 3, "classifier.1": 2},
}


@pytest.mark.parametrize("family", RANKS)
def test_each_layer_has_its_own_rank_and_the_outputs_stay(family, device, tmp_path):
    base, batch = pretrained(family).to(device), batch_for(family, device)
    model, before = updated(base, RANKS[family]), copy.deepcopy(base.state_dict())
    random = torch.get_rng_state()
    adapted = to_lora(model, base)
    assert torch.equal(random, torch.get_rng_state()) and not adapted.training
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    opened = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    for same in adapted, opened:
        assert ranks_of(same) == RANKS[family]
        assert_same(same(**batch).logits, model(**batch).logits)
        assert_same(same.merge_and_unload()(**batch).logits, model(**batch).logits)
    torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)


def test_after_training_under_a_rank_constraint():
    base, batch = pretrained("llama"), batch_for("llama")
    model = copy.deepcopy(base).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.model.layers[0].mlp.requires_grad_().parameters(), 0.01)
    reg = torchortho.Regularizer(model, torchortho.constraints.Rank(2), "*.mlp", reference=base)
    reg.attach(optimizer, mode="prox")
    for _ in range(5):
        optimizer.zero_grad()
        own_loss(model, batch).backward()
        optimizer.step()
    reg.finish()
    adapted = to_lora(model, base)
    assert list(ranks_of(adapted).values()) == [2, 2, 2]
    assert_same(adapted(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-6), (torch.bfloat16, 0.01)])
def test_the_rounding_of_the_weight_adds_no_rank(dtype, scale):
    base = nn.Sequential(nn.Linear(64, 48)).to(dtype)
    assert ranks_of(to_lora(updated(base, {"0": 3}, scale), base)) == {"0": 3}


def test_a_name_that_ends_another_is_told_apart():
    base = nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16)))
    for ranks in {"0": 2}, {"0": 2, "1.0": 3}:
        assert ranks_of(to_lora(updated(base, ranks), base)) == ranks


def test_tol_approximates_and_a_full_rank_warns():
    base, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(4, 16)
    model = updated(updated(base, {"0": 2}), {"0": 16}, 1e-4)
    assert ranks_of(to_lora(model, base, tol=0.05)) == {"0": 2}
    with pytest.warns(UserWarning, match="no smaller"):
        assert_same(to_lora(model, base)(x), model(x))


@pytest.mark.parametrize(
    "name",
    [
        "head.bias",
        "embedding.weight",
        "encoder.norm1.weight",
        "encoder.linear1.weight",
        "cross.q_proj_weight",
        "cross.out_proj.weight",
        "convolutions.0.weight",
        "convolutions.1.running_mean",
        "convolutions.4.weight",
    ],
)
def test_what_an_adapter_cannot_hold_is_refused(name):
    model = copy.deepcopy(base := Mixed())
    model.state_dict()[name].add_(0.1)
    with pytest.raises(ValueError, match=f"cannot hold, such as {name}"):
        to_lora(model, base)


def test_bad_input():
    base = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    for model, options, error, message in [
        (base, {}, ValueError, "are equal"),
        (base.state_dict(), {}, TypeError, "nn.Module"),
        (nn.Sequential(nn.Linear(8, 9), nn.ReLU()), {}, ValueError, "differ at '0.bias'"),
        (nn.Sequential(base[0], nn.GELU()), {}, ValueError, "differ at '1'"),
        (updated(base, {"0": 1}, torch.nan), {}, ValueError, "finite"),
        (updated(base, {"0": 1}), {"tol": 1}, ValueError, "below 1"),
    ]:
        with pytest.raises(error, match=message):
            to_lora(model, base, **options)


@pytest.mark.slow
def test_it_opens_where_torchortho_is_missing(tmp_path):
    base, batch = pretrained("gpt2"), batch_for("gpt2")
    model = updated(base, RANKS["gpt2"])
    base.save_pretrained(tmp_path / "base")
    to_lora(model, base).save_pretrained(tmp_path / "adapter")
    torch.save((batch, model(**batch).logits), tmp_path / "expected.pt")
    program = """
import sys
sys.modules["torchortho"] = None
import peft, torch, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("./base")
batch, logits = torch.load("expected.pt")
found = peft.PeftModel.from_pretrained(base, "./adapter")(**batch).logits
torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)

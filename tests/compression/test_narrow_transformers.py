"""Narrowed models of transformers and sentence-transformers: saved, and opened without us."""

import copy
import subprocess
import sys

import pytest
import torch

from tests.compression.models import OTHERS, assert_same, auto_class, batch_for, pretrained, size
from torchortho.compression import compress, from_pretrained, narrow, prune, restore
from torchortho.compression._batches import Reader
from torchortho.compression._blocks import find_blocks
from torchortho.compression._prune import by_output

transformers = pytest.importorskip("transformers")
FAMILIES = ["llama", "gpt2", "bert", "t5", "gemma2", *OTHERS]


def widths(model):
    return [block.width for block in find_blocks(model)]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_plain_transformers_opens_it(family, device, tmp_path):
    model, batch = pretrained(family).to(device), batch_for(family, device)
    config = model.config.to_dict()
    small = narrow(model, width=20, data=[batch_for(family)])
    assert set(widths(small)) == {20} and model.config.to_dict() == config
    small.save_pretrained(tmp_path)
    opened, info = auto_class(family).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and size(opened) == size(small) < size(model)
    assert_same(opened.to(device)(**batch).logits, small(**batch).logits, 1e-6)


def with_dead_units(family):
    model = pretrained(family, **{"num_hidden_layers": 2})
    for number, block in enumerate(find_blocks(model), 1):
        by_output(block.ups[-1])[:number].detach().zero_()
        by_output(block.down)[:, -3:].detach().zero_()
        if block.down.bias is not None:
            block.ups[-1].bias.data.normal_()
    return model


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_dead_units_go_and_uneven_widths_open_by_our_loaders(family, tmp_path, capsys):
    model, batch = with_dead_units(family), batch_for(family)
    small = narrow(model)
    assert widths(small) == [width - 3 - n for n, width in enumerate(widths(model), 1)]
    assert "open it with compression.from_pretrained" in capsys.readouterr().out
    small.save_pretrained(tmp_path)
    opened = from_pretrained(auto_class(family), tmp_path)
    for same in small, opened, restore(with_dead_units(family), small.state_dict()):
        assert_same(same(**batch).logits, model(**batch).logits, 1e-5)
    opened.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"torchortho\.compression\.from_pretrained"):
        auto_class(family).from_pretrained(tmp_path, ignore_mismatched_sizes=True)


def test_a_shift_of_all_the_logits_does_not_choose_the_damping(monkeypatch):
    model, batch = pretrained("llama"), batch_for("llama")
    shifted = copy.deepcopy(model)
    shifted.lm_head.weight.data += torch.randn(32)
    (plain,), (centred,) = (
        Reader(model).add_and_compare(batch, [shifted], c) for c in (False, True)
    )
    assert centred < 1e-6 * plain
    asked = []
    monkeypatch.setattr(Reader, "add_and_compare", lambda *args: asked.append(args[-1]) or [0.0])
    for part in model, model.model:
        narrow(part, width=8, data=[{"input_ids": batch["input_ids"]}] * 4)
    assert asked == [True, False]


def test_uneven_widths_can_be_evened_or_compressed(tmp_path):
    uneven, batch = narrow(with_dead_units("gpt2")), batch_for("gpt2")
    for small, load in [
        (narrow(uneven, width=16, data=[batch]), type(uneven).from_pretrained),
        (compress(uneven, keep=0.5), lambda folder: from_pretrained(type(uneven), folder)),
    ]:
        small.save_pretrained(tmp_path)
        assert_same(load(tmp_path)(**batch).logits, small(**batch).logits, 1e-6)


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_what_prune_leaves_opens(family, tmp_path):
    """transformers saves ViT's layers under other names than they have in the model."""
    model, batch = with_dead_units(family), batch_for(family)
    names = {module: name for name, module in model.named_modules()}
    for block in find_blocks(model):
        pair = prune(*block.layers, torch.nn.GELU())
        for old, new in zip(block.layers, pair, strict=True):
            model.set_submodule(names[old], new)
    model.save_pretrained(tmp_path)
    opened = from_pretrained(auto_class(family), tmp_path)
    assert widths(opened) == [44, 43]
    assert_same(opened(**batch).logits, model(**batch).logits, 1e-6)


def test_each_setting_of_a_nested_config_is_rewritten_alone(tmp_path):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = {**tower, "vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2}
    vision = {**tower, "image_size": 16, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    batch = {"input_ids": torch.randint(96, (4, 6)), "pixel_values": torch.randn(4, 3, 16, 16)}
    small = narrow(model.eval(), "vision_model", width=8, data=[batch])
    small.save_pretrained(tmp_path)
    opened = transformers.AutoModel.from_pretrained(tmp_path)
    assert sorted(widths(opened)) == [8, 8, 32, 32]
    assert_same(opened(**batch)[0], small(**batch)[0], 1e-6)


def test_experts_are_left_alone(tmp_path, capsys):
    with pytest.raises(ValueError, match="experts are not narrowed"):
        narrow(pretrained("mixtral"))
    config = transformers.Qwen2MoeConfig(
        vocab_size=96,
        hidden_size=16,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=2,
        mlp_only_layers=[0],
        num_experts=4,
        **dict.fromkeys(
            ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 24
        ),
    )
    small = narrow(transformers.Qwen2MoeForCausalLM(config), width=8, data=[batch_for("llama")])
    printed = capsys.readouterr().out
    assert "experts are not narrowed" in printed and "heads are not narrowed" in printed
    small.save_pretrained(tmp_path)
    assert widths(type(small).from_pretrained(tmp_path)) == [8, 24]


def sentence_model(folder):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
    transformers.BertModel(pretrained("bert").config).save_pretrained(folder)
    return library.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.slow
def test_every_family_and_a_sentence_model_open_where_torchortho_is_missing(tmp_path):
    texts = ["a b c d e f g", "h", "i j a a", "c c b"]
    model = sentence_model(tmp_path / "dense")
    small = narrow(model, width=16, data=[model.preprocess(texts)])
    small.save_pretrained(str(tmp_path / "sentences"))
    expected = {"sentences": small.encode(texts, convert_to_tensor=True)}
    for family in FAMILIES:
        batch = batch_for(family)
        small = narrow(pretrained(family), keep=0.93, data=[batch] * 4)
        small.save_pretrained(tmp_path / family)
        expected[family] = auto_class(family).__name__, batch, small(**batch).logits
    torch.save(expected, tmp_path / "expected.pt")
    program = f"""
import sys
sys.modules["torchortho"] = None
import torch, transformers
from sentence_transformers import SentenceTransformer
expected = torch.load("expected.pt")
model = SentenceTransformer("./sentences", device="cpu")
assert model[0].auto_model.encoder.layer[0].output.dense.in_features == 16
torch.testing.assert_close(model.encode({texts}, convert_to_tensor=True), expected.pop("sentences"))
for family, (kind, batch, logits) in expected.items():
    model = getattr(transformers, kind).from_pretrained("./" + family)
    torch.testing.assert_close(model(**batch).logits, logits)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)

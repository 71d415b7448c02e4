"""Each family of transformers' models: compressed, used, saved and opened again."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchortho
from tests.compression.models import (
    FAMILIES,
    assert_same,
    auto_class,
    batch_for,
    lowered,
    own_loss,
    pretrained,
    size,
)
from torchortho.compression import compress, from_pretrained, restore

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_lossless_and_then_reloaded(family, device, tmp_path):
    model, batch = lowered(pretrained(family)).to(device), batch_for(family, device)
    small = compress(model)
    logits = small(**batch).logits
    assert size(small) < size(model) / 4 and type(small) is type(model)
    assert_same(logits, model(**batch).logits)

    small.save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    opened, info = from_pretrained(auto_class(family), tmp_path, output_loading_info=True)
    assert not any(info.values())
    for twin in opened, restore(pretrained(family), state):
        assert type(twin) is type(model) and size(twin) == size(small)
        assert_same(twin.to(device)(**batch).logits, logits, 1e-6)

    with pytest.raises((RuntimeError, ValueError)):
        auto_class(family).from_pretrained(tmp_path)
    with pytest.raises(RuntimeError):
        type(model).from_pretrained(tmp_path, config=model.config)
    model.save_pretrained(tmp_path / "dense")
    assert size(auto_class(family).from_pretrained(tmp_path / "dense")) == size(model)


def test_ignoring_mismatched_sizes_gives_no_random_model(tmp_path):
    compress(pretrained("gpt2"), keep=0.5).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"torchortho\.compression\.from_pretrained"):
        transformers.AutoModel.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


def test_a_compressed_part_guards_the_whole(tmp_path):
    model, batch = pretrained("llama"), batch_for("llama")
    model.model.layers = compress(model.model.layers, keep=0.5)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError):
        type(model).from_pretrained(tmp_path)
    assert_same(from_pretrained(type(model), tmp_path)(**batch).logits, model(**batch).logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "t5", "mixtral"])
def test_data_meets_the_budget_and_padding_is_ignored(family, device):
    model, batch = pretrained(family).to(device), batch_for(family, device, size=24)
    batch["attention_mask"][::2, 7:] = 0
    padding = batch["attention_mask"] == 0
    batch["labels"] = batch["labels"].masked_fill(padding, -100)
    other = {**batch, "input_ids": batch["input_ids"].masked_fill(padding, 5)}
    for loss in None, own_loss:
        small, twin = (compress(model, keep=0.6, data=[b], loss=loss) for b in (batch, other))
        assert 0.58 <= size(small) / size(model) <= 0.6
        assert_same(small(**batch).logits, twin(**batch).logits, 1e-2)


def test_each_expert_is_cut_by_its_own_tokens(device):
    """Two tokens reach at most four of the experts, and those keep their outputs exactly."""
    model = pretrained("mixtral", num_local_experts=8).to(device)
    batch = {"input_ids": torch.tensor([[5, 9]], device=device)}
    small = compress(model, "*.experts", keep=0.5, data=[batch])
    assert_same(small(**batch).logits, model(**batch).logits, 1e-3)
    assert small.model.layers[0].mlp.experts.gate_up_proj.shape == (8, 96, 32)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_regularizer_reads_the_experts_as_compress_does(family):
    reg = torchortho.Regularizer(pretrained(family), torchortho.TraceNorm(), "*.mlp")
    assert [row["shape"] for row in reg.report()] == [(4, 32), (4, 96, 32), (4, 32, 48)]


@torch.no_grad()
def test_t5_reads_weights_without_paying_for_them():
    def operations(model):
        with FlopCounterMode(display=False) as counter:
            model(input_ids=torch.tensor([[5]]), decoder_input_ids=torch.tensor([[0]]))
        return counter.get_total_flops()

    model = pretrained("t5")
    assert operations(compress(model, keep=0.5)) < 0.6 * operations(model)


def test_options_shards_and_other_heads(tmp_path):
    small, batch = compress(pretrained("bert"), keep=0.5), batch_for("bert")
    small.save_pretrained(tmp_path / "lm", max_shard_size="8KB", variant="thin")
    small.bert.save_pretrained(tmp_path / "base")
    options = {"subfolder": "lm", "variant": "thin"}
    expected = small.bert(batch["input_ids"])[0]

    base = from_pretrained(transformers.AutoModel, tmp_path, dtype=torch.float64, **options)
    assert base.dtype == torch.float64
    assert_same(base(batch["input_ids"])[0], expected)
    kind = transformers.BertForSequenceClassification
    classifier = from_pretrained(kind, str(tmp_path / "base"), num_labels=5)
    assert classifier(batch["input_ids"]).logits.shape == (4, 5)
    assert_same(classifier.bert(batch["input_ids"])[0], expected)


def test_a_head_that_a_checkpoint_unties_stays_untied(tmp_path):
    model, batch = pretrained("t5"), batch_for("t5")
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    for number, options in enumerate([{}, {"exclude": "lm_head"}, {"select": "lm_head"}]):
        small = compress(model, keep=0.95 if "select" in options else 0.6, **options)
        small.save_pretrained(tmp_path / str(number))
        opened = from_pretrained(type(model), tmp_path / str(number))
        assert size(opened) == size(small)
        assert_same(opened(**batch).logits, small(**batch).logits, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "t5", "mixtral"])
def test_no_dense_weight_is_built_and_the_result_saves_again(family, tmp_path):
    small, batch = compress(lowered(pretrained(family))), batch_for(family)
    small.save_pretrained(tmp_path / "first")
    with FlopCounterMode(display=False) as counter:
        opened = from_pretrained(type(small), tmp_path / "first")
    assert counter.get_total_flops() == 0
    opened.tie_weights()
    opened.save_pretrained(tmp_path / "second")
    with pytest.raises((RuntimeError, ValueError)):
        type(small).from_pretrained(tmp_path / "second")
    again = from_pretrained(type(small), tmp_path / "second")
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(*(m.generate(batch["input_ids"], **options) for m in (again, small)))


@pytest.mark.parametrize("tied", [False, True])
def test_lora_adapts_the_factors_and_the_merged_model_reloads(tied, tmp_path):
    peft = pytest.importorskip("peft")
    small = compress(lowered(pretrained("llama", tie_word_embeddings=tied)))
    config = peft.LoraConfig(r=2, target_modules=["q_proj.0", "q_proj.1"], init_lora_weights=False)
    batch = batch_for(small)
    before = small(**batch).logits
    adapted = peft.get_peft_model(small, config).eval()
    wanted = adapted(**batch).logits
    assert not torch.allclose(wanted, before, atol=1e-5)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    opened = from_pretrained(type(small), tmp_path)
    assert opened.config.tie_word_embeddings == tied and size(opened) == size(small)
    assert_same(opened(**batch).logits, wanted, 1e-5)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5", "gemma2"])
@pytest.mark.parametrize("gradients", [True, False])
def test_tokens_can_be_added_and_removed(family, gradients, tmp_path):
    small, batch = copy.deepcopy(compress(pretrained(family), keep=0.5)), batch_for(family)
    before, start = small(**batch).logits, size(small)
    with torch.set_grad_enabled(gradients):
        small.resize_token_embeddings(100, pad_to_multiple_of=8, mean_resizing=gradients)
    assert small.config.vocab_size == small.get_input_embeddings().num_embeddings == 104
    assert all(p.requires_grad for p in small.parameters())
    small.save_pretrained(tmp_path)
    opened = from_pretrained(type(small), tmp_path)
    assert size(opened) == size(small)
    assert_same(opened(**batch).logits[..., :96], before, 1e-5)
    assert_same(opened(**batch).logits, small(**batch).logits, 1e-5)
    opened.resize_token_embeddings(96)
    assert size(opened) == start
    assert_same(opened(**batch).logits, before, 1e-5)


def test_each_trial_model_is_freed_before_the_next(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    seen, alive = weakref.WeakSet(), []

    def loss(model, batch):
        seen.add(model)
        alive.append(len(seen))
        return model(**batch).logits.square().mean()

    compress(pretrained("gpt2"), keep=0.6, data=[batch_for("gpt2")] * 4, loss=loss, verbose=False)
    # The copy that records the batches stays throughout.
    assert max(alive) == 2


@pytest.mark.parametrize("name", ["mlp.c_fc.1.bias", "ln_2.weight", "attn.c_proj.weight"])
@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "GPT2ForSequenceClassification"])
def test_an_incomplete_folder_is_refused(name, kind, tmp_path):
    compress(lowered(pretrained("gpt2")), "*.mlp").save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    state = {k: v.clone() for k, v in state.items() if k != f"transformer.h.0.{name}"}
    safetensors.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"lacks transformer.h.0.{name}"):
        from_pretrained(getattr(transformers, kind), tmp_path)


def test_an_earlier_save_in_the_folder_never_wins(tmp_path):
    model = pretrained("gpt2")
    small = compress(model, keep=0.5)
    model.save_pretrained(tmp_path)
    small.save_pretrained(tmp_path, max_shard_size="8KB")
    with pytest.raises(ValueError, match="left from an earlier save"):
        from_pretrained(type(model), tmp_path)
    small.save_pretrained(tmp_path)
    assert size(from_pretrained(type(model), tmp_path)) == size(small)


def test_a_factorized_layer_opens_only_by_our_loader(tmp_path):
    model, batch = pretrained("gpt2"), batch_for("gpt2")
    mlp = model.transformer.h[0].mlp
    mlp.c_fc = torchortho.training.factorize(mlp.c_fc, rank=4)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError):
        type(model).from_pretrained(tmp_path)
    assert_same(from_pretrained(type(model), tmp_path)(**batch).logits, model(**batch).logits)


def test_bad_input(tmp_path):
    model = pretrained("llama")
    compress(model, keep=0.4).save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    state = {k: v.clone() for k, v in state.items() if k != "lm_head.1.weight"}
    safetensors.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="lacks a factor of lm_head"):
        from_pretrained(type(model), tmp_path)
    with pytest.raises(TypeError, match=r"an instance of \w+\. .*use `restore`"):
        from_pretrained(model, tmp_path)
    peft = pytest.importorskip("peft")
    with pytest.raises(ValueError, match="merge_and_unload"):
        compress(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))


@pytest.mark.slow
def test_every_family_opens_in_a_fresh_process(tmp_path):
    for family in FAMILIES:
        small, batch = compress(pretrained(family), keep=0.5), batch_for(family)
        small.save_pretrained(tmp_path / family)
        assert {file.suffix for file in (tmp_path / family).iterdir()} == {".json", ".safetensors"}
        torch.save((FAMILIES[family][0], batch, small(**batch).logits), tmp_path / f"{family}.pt")
    program = f"""
import torch, transformers
from torchortho.compression import from_pretrained
for family in {list(FAMILIES)}:
    kind, batch, logits = torch.load(f"{tmp_path}/{{family}}.pt")
    model = from_pretrained(getattr(transformers, kind), f"{tmp_path}/{{family}}")
    torch.testing.assert_close(model(**batch).logits, logits)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5", "mixtral", "resnet"])
def test_it_trains_compiles_and_exports(family, device):
    small = compress(pretrained(family).to(device), keep=0.5)
    batch = batch_for(family, device)
    optimizer, before = torch.optim.Adam(small.parameters(), 3e-3), own_loss(small, batch).item()
    for _ in range(5):
        optimizer.zero_grad()
        own_loss(small, batch).backward()
        optimizer.step()
    assert own_loss(small, batch) < before

    def inputs():
        batch = batch_for(family, device)
        labels = batch.pop("labels")
        extra = {"decoder_input_ids": labels.clone()} if family == "t5" else {}
        return batch | extra | ({} if family in ("bert", "resnet") else {"use_cache": False})

    exported, batch = torch.export.export(small, (), inputs()).module(), inputs()
    for same in exported, torch.compile(small, backend="eager", fullgraph=True):
        assert_same(same(**batch).logits, small(**batch).logits)
    torch.compiler.reset()

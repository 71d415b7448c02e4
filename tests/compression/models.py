"""Small random models of each family, with batches for them."""

import pytest
import torch
from torch import nn

from torchortho.compression._layers import find_matrices

VOCABULARY = 96
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}
_EXPERTS = {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
#: Each family's Auto class, model type and settings.
FAMILIES = {
    "bert": (
        "AutoModelForMaskedLM",
        {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "max_position_embeddings": 32,
            "initializer_range": 0.2,
        },
    ),
    "gpt2": (
        "AutoModelForCausalLM",
        {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 32, "initializer_range": 0.2},
    ),
    "llama": ("AutoModelForCausalLM", _DECODER),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {
            "d_model": 32,
            "d_ff": 48,
            "d_kv": 8,
            "num_layers": 1,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
    "mixtral": ("AutoModelForCausalLM", _EXPERTS),
    # Its experts store their inputs first, and have biases.
    "gpt_oss": ("AutoModelForCausalLM", _EXPERTS),
    # Its embedding is tied, and has a forward pass that scales it.
    "gemma2": ("AutoModelForCausalLM", _DECODER),
    "resnet": (
        "AutoModelForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"},
    ),
}
_ENCODER = {**FAMILIES["bert"][1], "num_hidden_layers": 2}
_TWO_LAYERS = {**_DECODER, "num_hidden_layers": 2}
_CAUSAL = "AutoModelForCausalLM"
#: Further families, whose feed-forward blocks differ.
OTHERS = {
    "qwen2": (_CAUSAL, _TWO_LAYERS),
    "phi3": (_CAUSAL, _TWO_LAYERS),
    "gpt_neox": (_CAUSAL, _ENCODER),
    "opt": (_CAUSAL, {**_ENCODER, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "distilbert": (
        "AutoModelForMaskedLM",
        {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    ),
    "modernbert": ("AutoModelForMaskedLM", {**_ENCODER, "cls_token_id": 1, "sep_token_id": 2}),
    "mt5": FAMILIES["t5"],
    "vit": ("AutoModelForImageClassification", {**_ENCODER, "image_size": 16, "patch_size": 4}),
}


def auto_class(family):
    return getattr(pytest.importorskip("transformers"), (FAMILIES | OTHERS)[family][0])


def pretrained(family, **settings):
    transformers = pytest.importorskip("transformers")
    settings = {
        **({} if family == "resnet" else _TOKENS),
        **(FAMILIES | OTHERS)[family][1],
        **settings,
    }
    return (
        auto_class(family).from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    )


def batch_for(family, device="cpu", size=4):
    if family in ("resnet", "vit"):
        images, labels = torch.randn(size, 3, 16, 16), torch.randint(2, (size,))
        return {"pixel_values": images.to(device), "labels": labels.to(device)}
    tokens = torch.randint(3, VOCABULARY, (size, 12), device=device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def own_loss(model, batch):
    return model(**batch).loss


class Mixed(nn.Module):
    """torch's own layers: a tied embedding, attention, and convolutions of three kinds."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 24, padding_idx=0)
        self.encoder = nn.TransformerEncoderLayer(24, 2, 40, dropout=0.0, batch_first=True)
        self.convolutions = nn.Sequential(
            nn.Conv1d(24, 32, 3, padding=1, groups=2),
            nn.BatchNorm1d(32),
            nn.ReLU(inplace=True),
            nn.Conv1d(32, 32, 3, padding=1, groups=32),
            nn.ConvTranspose1d(32, 20, 3, padding=1),
        )
        self.cross = nn.MultiheadAttention(24, 2, kdim=20, vdim=20)
        self.head = nn.Linear(24, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.encoder(self.embedding(tokens))
        memory = self.convolutions(x.mT).permute(2, 0, 1)
        attended = self.cross(x.transpose(0, 1), key=memory, value=memory)[0]
        return self.head(x + attended.transpose(0, 1))


def tokens(device="cpu"):
    return torch.randint(VOCABULARY, (4, 12), device=device)


def token_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).mT, tokens)


@torch.no_grad()
def lowered(model, rank=3):
    """Truncate every weight that can be factored, and give every bias a value."""
    for matrix in find_matrices(model)[0]:
        weight = matrix.weights(model)[0]
        U, sigma, Vh = torch.linalg.svd(weight.rows().double(), full_matrices=False)
        rows = U[..., :rank] * sigma[..., None, :rank] @ Vh[..., :rank, :]
        weight.tensor().copy_(weight.as_stored(rows))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    return model


def size(model):
    return sum(p.numel() for p in model.parameters())


def assert_same(found, expected, tol=1e-4):
    assert (found - expected).norm() <= tol * expected.norm()

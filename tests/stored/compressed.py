"""Compressed models as users store them, each in a folder beside the output that it must give.

As in ``cases``, add cases and never change one: a stored model needs its architecture.
"""

import json

import torch
from torch import nn

from torchortho.compression import compress, from_pretrained, narrow, restore

TOKENS = torch.tensor([[3, 7, 11, 5]])
_COMMON = {"vocab_size": 16, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
#: The settings of each model type of transformers.
PRETRAINED = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8},
    "mixtral": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_local_experts": 3,
    },
}
NAMES = ["module", "uneven", *PRETRAINED]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.head.weight = self.embedding.weight
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.down, self.up = nn.Conv1d(8, 12, 2, groups=2), nn.ConvTranspose1d(12, 8, 2)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.up(self.down(self.attention(x, x, x)[0].mT)).mT)


def save(name, place):
    import transformers
    from safetensors.torch import save_model

    if name == "module":
        place.mkdir(parents=True)
        save_model(compress(Network(), keep=0.5), place / "model.safetensors")
    elif name == "uneven":
        config = transformers.GPT2Config(**_COMMON, **PRETRAINED["gpt2"] | {"n_layer": 2})
        model = transformers.GPT2LMHeadModel(config)
        for block, dead in zip(model.transformer.h, (3, 5), strict=True):
            block.mlp.c_proj.weight.data[:dead] = 0
        compress(narrow(model), "*.attn", keep=0.9).save_pretrained(place)
    else:
        config = transformers.AutoConfig.for_model(name, **_COMMON, **PRETRAINED[name])
        model = transformers.AutoModelForCausalLM.from_config(config)
        compress(model, keep=0.55).save_pretrained(place)


@torch.no_grad()
def observe(place):
    """Open a stored model as a user would, and return its output at the last token."""
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    if place.name == "module":
        return restore(Network(), load_file(place / "model.safetensors"))(TOKENS)[0, -1].tolist()
    return from_pretrained(AutoModelForCausalLM, place)(TOKENS).logits[0, -1].tolist()


def write(folder):
    for place in (folder / name for name in NAMES if not (folder / name).exists()):
        torch.manual_seed(0)
        save(place.name, place)
        (place / "expected.json").write_text(json.dumps(observe(place)) + "\n")

"""LoRARegularizer on real PEFT models, against PEFT's own updates and plain formulas."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torchortho
from torchortho import Orthogonality, TraceNorm
from torchortho.training import LoRARegularizer

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def gpt2(adapters=("old", "mid", "new"), **options):
    """Return a tiny GPT-2 whose last adapter is trainable; the ranks are 2, 3, 4."""
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    options = {"init_lora_weights": False, "target_modules": ["c_attn", "c_fc"], **options}
    for rank, name in enumerate(adapters, 2):
        lora = peft.LoraConfig(r=rank, lora_alpha=10, fan_in_fan_out=True, **options)
        if rank == 2:
            model = peft.get_peft_model(model, lora, name)
        else:
            model.add_adapter(name, lora)
    model.set_adapter(adapters[-1])
    return model.eval()


def layers(model):
    return [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def assert_same(model, found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    ours, right = (
        torch.autograd.grad(3 * value, trainable(model), materialize_grads=True)
        for value in (found, expected)
    )
    torch.testing.assert_close(ours, right, rtol=1e-3, atol=1e-4)


def updates(model):
    return sum(torch.linalg.norm(m.get_delta_weight("new"), "nuc") for m in layers(model))


def crossed(model, names=("old", "mid")):
    pairs = [(m.lora_A["new"].weight, m.lora_A[n].weight) for m in layers(model) for n in names]
    return sum((A @ V.detach().T).abs().sum() for A, V in pairs)


def truncated(matrix, rank):
    """The trace norm, less the singular values that are rounding and have no true gradient."""
    return torch.linalg.svdvals(matrix)[..., :rank].sum()


@pytest.mark.parametrize(
    "options",
    [{}, {"use_rslora": True}, {"use_dora": True}, {"alpha_pattern": {"h.0.attn.c_attn": 3}}],
)
def test_spectral_penalty_is_that_of_the_scaled_update(options, device):
    model = gpt2(**options).to(device)
    reg = LoRARegularizer(model, TraceNorm(), alpha=0.5)
    for _ in range(2):
        expected = sum(truncated(m.get_delta_weight("new"), 4) for m in layers(model))
        assert_same(model, reg(), 0.5 * expected)
        layers(model)[0].set_scale("new", 0.25)


def test_convolutions_and_embeddings():
    base = nn.ModuleDict({"conv": nn.Conv2d(3, 6, 3), "table": nn.Embedding(9, 5)})
    config = peft.LoraConfig(r=2, target_modules=["conv", "table"], init_lora_weights=False)
    model = peft.get_peft_model(base, config, "new")
    model.add_adapter("old", config)
    conv, table = layers(model)
    expected = sum(truncated(m.get_delta_weight("new").flatten(1), 2) for m in (conv, table))
    assert_same(model, LoRARegularizer(model, TraceNorm())(), expected)
    expected = (conv.lora_A.new.weight.flatten(1) @ conv.lora_A.old.weight.flatten(1).T).abs().sum()
    expected += (table.lora_embedding_A.new @ table.lora_embedding_A.old.T).abs().sum()
    assert_same(model, LoRARegularizer(model, Orthogonality())(), expected)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_a_grouped_convolution_is_a_batch():
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Conv2d(4, 6, 2, groups=2)), config, "new")
    (layer,) = layers(model)
    basis = torch.eye(16).view(16, 4, 2, 2)
    update = 2 * layer.lora_B.new(layer.lora_A.new(basis)).flatten(1).T
    assert_same(model, LoRARegularizer(model, TraceNorm())(), truncated(update.view(2, 3, 16), 2))


@pytest.mark.parametrize("penalty", [TraceNorm(), torchortho.SpectralBoxNorm(0.1, 1, 2)], ids=repr)
def test_a_fresh_adapter_has_no_penalty_and_no_gradient(penalty):
    model = gpt2(init_lora_weights=True)
    for reg in LoRARegularizer(model, penalty), LoRARegularizer(model, Orthogonality(), factor="B"):
        value = reg()
        value.backward()
        assert value == 0
    assert all(p.grad.eq(0).all() for p in trainable(model))


class Subclass(Orthogonality):
    def forward(self, W, other=None):
        return 2 * super().forward(W, other)


@pytest.mark.parametrize("factor", ["A", "B"])
@pytest.mark.parametrize(
    "penalty",
    [
        Orthogonality(),
        Orthogonality(power=2, average=True),
        Orthogonality(normalize=True),
        Orthogonality(normalize=True, power=2),
        Subclass(),
    ],
    ids=repr,
)
def test_orthogonality_is_the_cross_penalty(penalty, factor, device):
    model = gpt2().to(device)
    with torch.no_grad():
        layers(model)[0].lora_A.new.weight[0] = layers(model)[1].lora_A.old.weight[0] = 0

    def rows(layer, name):
        return layer.lora_A[name].weight if factor == "A" else layer.lora_B[name].weight.T

    expected = sum(
        penalty(rows(m, "new"), other=torch.cat([rows(m, "old"), rows(m, "mid")]))
        for m in layers(model)
    )
    assert_same(model, LoRARegularizer(model, penalty, factor=factor)(), expected)


def test_rows_orthogonal_to_rounding_get_no_gradient():
    model = gpt2(("old", "new"))
    for layer in layers(model):
        old, new = torch.linalg.qr(torch.randn(16, 5)).Q.T.split([2, 3])
        layer.lora_A.old.weight.data, layer.lora_A.new.weight.data = old, new
    LoRARegularizer(model, Orthogonality())().backward()
    assert all(layer.lora_A.new.weight.grad.eq(0).all() for layer in layers(model))


def test_changes_to_an_earlier_adapter_are_noticed():
    model = gpt2()
    reg, old = LoRARegularizer(model, Orthogonality()), layers(model)[2].lora_A.mid
    changes = [
        lambda: None,
        lambda: old.weight.mul_(2),
        lambda: setattr(old.weight, "data", torch.randn(3, 16)),
        lambda: old.load_state_dict({"weight": torch.randn(3, 16)}),
        lambda: old.load_state_dict({"weight": torch.randn(3, 16)}, assign=True),
        lambda: reg.report(),
        model.double,
    ]
    for change in changes:
        with torch.no_grad():
            change()
            torch.testing.assert_close(reg(), crossed(model))
        assert_same(model, reg(), crossed(model))


def test_earlier_adapters_get_no_gradient_even_if_trainable():
    model = gpt2()
    model.base_model.set_adapter(["old", "mid", "new"])
    with pytest.raises(ValueError, match="all trainable"):
        LoRARegularizer(model, Orthogonality())
    reg = LoRARegularizer(model, Orthogonality(), adapter="new", against="mid")
    assert_same(model, reg(), crossed(model, ["mid"]))
    layers(model)[0].lora_A.mid.weight.data.mul_(2)
    assert_same(model, reg(), crossed(model, ["mid"]))


@pytest.mark.parametrize("mode", ["grad", "decoupled"])
@pytest.mark.parametrize("penalty", [Orthogonality(), TraceNorm()], ids=repr)
def test_attaching_takes_the_step_of_the_formula(penalty, mode):
    model = gpt2()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(trainable(model), 0.1)
    LoRARegularizer(model, penalty, alpha=0.01).attach(optimizer, mode)
    optimizer.step()
    spectral = sum(truncated(m.get_delta_weight("new"), 4) for m in layers(twin))
    (0.01 * (spectral if isinstance(penalty, TraceNorm) else crossed(twin))).backward()
    torch.optim.SGD(trainable(twin), 0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_training_makes_the_new_adapter_orthogonal():
    model, tokens = gpt2(), torch.randint(20, (4, 6))
    optimizer = torch.optim.Adam(trainable(model), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 50)
    LoRARegularizer(model, Orthogonality(), alpha=0.1).attach(optimizer)
    before, losses = crossed(model), []
    for _ in range(50):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        schedule.step()
    assert crossed(model) < 0.02 * before
    assert losses[-1] < losses[0]


def test_half_precision_and_autocast():
    model = gpt2().bfloat16()
    exact = copy.deepcopy(model).float()
    for penalty, formula in [(Orthogonality(), crossed), (TraceNorm(), updates)]:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            value = LoRARegularizer(model, penalty)()
        torch.testing.assert_close(value, formula(exact), rtol=1e-5, atol=0)


@pytest.mark.parametrize("penalty", [Orthogonality(), TraceNorm()], ids=repr)
def test_autocast_leaves_the_backward_pass_alone(penalty):
    model = gpt2()
    reg = LoRARegularizer(model, penalty)
    expected = torch.autograd.grad(reg(), trainable(model), materialize_grads=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = torch.autograd.grad(reg(), trainable(model), materialize_grads=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_report_describes_the_update():
    model = gpt2()
    with torch.no_grad():
        layers(model)[0].lora_B.new.weight[:, 0] = layers(model)[0].lora_B.new.weight[:12] = 0
    row = LoRARegularizer(model, TraceNorm()).report()[0]
    formed = nn.Linear(16, 48)
    formed.weight.data = layers(model)[0].get_delta_weight("new").T.detach()
    (expected,) = torchortho.Regularizer(formed, TraceNorm()).report()
    assert (row["shape"], row["rank"], row["dead_rows"]) == ((48, 16), 3, 12)
    for column in ("value", "max_cosine", "mean_cosine", "sparsity"):
        assert row[column] == pytest.approx(expected[column], rel=1e-4)


def test_selection_state_and_copies():
    model = gpt2()
    reg = LoRARegularizer(model, Orthogonality(), "*.c_attn", exclude="*.h.0", alpha=2.0)
    assert reg.names == ("base_model.model.transformer.h.1.attn.c_attn.lora_A.new.weight",)
    value = reg()
    assert pickle.loads(pickle.dumps(reg))() == value
    other = LoRARegularizer(model, Orthogonality(), "*.1.attn")
    other.load_state_dict(reg.state_dict())
    assert other() == value


@pytest.mark.parametrize(
    ("penalty", "options", "error", "message"),
    [
        (torchortho.DisjointSupport(), {}, TypeError, "each factor alone"),
        (Orthogonality(target=1), {}, ValueError, "neither K nor target"),
        (TraceNorm(), {"against": "old"}, ValueError, "are for Orthogonality"),
        (TraceNorm(), {"adapter": "c"}, ValueError, "one of 'old', 'mid', 'new'"),
        (TraceNorm(), {"adapter": "old"}, ValueError, "is frozen"),
        (TraceNorm(), {"select": "c_attn"}, ValueError, r"no LoRA layer.*'\*\.c_attn'"),
        (TraceNorm(), {"exclude": "*"}, ValueError, "leave no LoRA layer"),
        (Orthogonality(), {"against": "new"}, ValueError, "one of 'old', 'mid'; got"),
        (Orthogonality(), {"against": []}, ValueError, "nothing to keep orthogonal"),
        (Orthogonality(), {"factor": "C"}, ValueError, "factor must be"),
    ],
)
def test_bad_arguments(penalty, options, error, message):
    with pytest.raises(error, match=message):
        LoRARegularizer(gpt2(), penalty, **options)


def test_an_exclusion_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="exclude='haed' matches no LoRA layer"):
        LoRARegularizer(gpt2(), TraceNorm(), exclude="haed")


def test_models_that_would_give_nothing_or_the_wrong_thing():
    with pytest.raises(ValueError, match="no PEFT LoRA layer"):
        LoRARegularizer(nn.Linear(3, 3), TraceNorm())
    with pytest.raises(ValueError, match="only adapter"):
        LoRARegularizer(gpt2(["new"]), Orthogonality())
    with pytest.raises(ValueError, match="Every adapter is frozen"):
        LoRARegularizer(gpt2().requires_grad_(False), TraceNorm())
    config = peft.AdaLoraConfig(target_modules=["0"], total_step=10)
    with pytest.raises(ValueError, match="not a plain pair"):
        LoRARegularizer(peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), config), TraceNorm())
    model = gpt2()
    with pytest.raises(ValueError, match="no prox"):
        LoRARegularizer(model, TraceNorm()).attach(torch.optim.SGD(trainable(model)), "prox")


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [Orthogonality(), TraceNorm()], ids=repr)
def test_compiles_as_one_graph(penalty):
    model = gpt2()
    reg = LoRARegularizer(model, penalty, alpha=1.0)
    assert_same(model, torch.compile(lambda: reg(), backend="aot_eager", fullgraph=True)(), reg())

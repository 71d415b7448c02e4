"""Each real trainer must end with the weights of a plain loop."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchortho
from tests.training.common import (
    MODES,
    Ridge,
    assert_same,
    data,
    momentum,
    network,
    plain_run,
    task,
    train,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm, training

pytestmark = pytest.mark.slow


@pytest.fixture
def transformers():
    state = pytest.importorskip("accelerate.state").AcceleratorState
    state._reset_state(reset_partial_state=True)
    yield pytest.importorskip("transformers")
    state._reset_state(reset_partial_state=True)


def expected(mode, steps=4, **options):
    return plain_run(mode, steps, dtype=torch.float32, alpha=warm_up, make=momentum, **options)


def gpt2(transformers):
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 8, "vocab_size": 11}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def test_gpt2s_layers_store_their_inputs_first(transformers):
    model, penalty = gpt2(transformers), Orthogonality(gamma=0)
    layers = [m for m in model.modules() if type(m).__name__ == "Conv1D"]
    rows = [(layer(torch.eye(layer.nx)) - layer.bias).T for layer in layers]
    reg = Regularizer(model, penalty)
    assert len(reg.names) == 8 and "lm_head.weight" not in reg.names
    torch.testing.assert_close(reg(), sum(map(penalty, rows)))
    assert len(Regularizer(model, penalty, "*.mlp.*").names) == 4
    with pytest.warns(UserWarning, match="does not select the Conv1D layers"):
        assert Regularizer(model, penalty, nn.Linear).names == ("lm_head.weight",)


def test_mixtrals_router_and_experts_take_a_layout(transformers):
    config = transformers.MixtralConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=6,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=3,
    )
    model = transformers.MixtralModel(config)
    layout = {"*.gate": "linear", "*.experts": "batch"}
    report = Regularizer(model, TraceNorm(), list(layout), layout=layout).report()
    assert [row["shape"] for row in report] == [(3, 8), (3, 12, 8), (3, 8, 6)]


def test_a_peft_layers_frozen_weight_is_never_penalised(transformers):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt2(transformers), config)
    for select in (None, "*.attn.*", "*.attn", ["*.lora_A.*", "*.lora_B.*"]):
        names = Regularizer(model, TraceNorm(), select).names
        assert len(names) == 4 and all(".lora_" in name for name in names)
    with pytest.raises(ValueError, match="is a PEFT layer"):
        Regularizer(model, TraceNorm(), "*.c_attn")
    with pytest.raises(ValueError, match="frozen"):
        Regularizer(model, TraceNorm(), "*.c_fc")


class Regression(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.net = network(torch.float32, seed)

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}


def hugging_face(transformers, folder, mode, seed=0, batch=4, optimizer=momentum, **options):
    """Return a Trainer whose four accumulated batches cover the data once."""
    model = Regression(seed)
    reg = Regularizer(model, TraceNorm(), alpha=warm_up)
    rows = [{"x": x, "labels": y} for x, y in zip(*data(torch.float32), strict=True)]
    settings = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": 4,
        "max_steps": 4,
        "max_grad_norm": 0.0,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **settings | options),
        train_dataset=rows,
        eval_dataset=rows,
        optimizers=(optimizer and optimizer(model.parameters()), None),
        callbacks=[training.HuggingFaceCallback(reg, mode)],
    )


@pytest.mark.parametrize("mode", MODES)
def test_hugging_face_trainer_with_accumulation(transformers, tmp_path, mode):
    trainer = hugging_face(transformers, tmp_path, mode)
    trainer.train()
    assert_same(trainer.model.net, expected(mode), 1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(task(trainer.model.net).item())
    assert not trainer.optimizer.optimizer._optimizer_step_pre_hooks


def test_hugging_face_trainer_resumes_with_its_own_optimizer(transformers, tmp_path):
    options = {"optimizer": None, "learning_rate": 0.01, "max_steps": 6}
    saving = {"save_strategy": "steps", "save_steps": 3}
    unbroken = hugging_face(transformers, tmp_path, "prox", **options, **saving)
    unbroken.train()
    checkpoint = str(tmp_path / "checkpoint-3")
    # Another run has left a checkpoint of the same step in the new folder.
    other = hugging_face(transformers, tmp_path / "elsewhere", "prox", 2, **options, **saving)
    other.train()
    for folder in (tmp_path, tmp_path / "elsewhere"):
        resumed = hugging_face(transformers, folder, "prox", 1, **options)
        resumed.train(resume_from_checkpoint=checkpoint)
        assert_same(resumed.model, unbroken.model, 0)
    next(tmp_path.glob("checkpoint-3/regularizer*")).unlink()
    with pytest.warns(UserWarning, match="fresh state"):
        resumed.train(resume_from_checkpoint=checkpoint)
    for reference in ("initial", Regression()):
        reg = Regularizer(resumed.model, Ridge(), alpha=0.1, reference=reference)
        resumed.pop_callback(training.HuggingFaceCallback)
        resumed.add_callback(training.HuggingFaceCallback(reg))
        lost = pytest.raises(ValueError, match="lacks the reference weights")
        with lost if reference == "initial" else pytest.warns(UserWarning, match="fresh state"):
            resumed.train(resume_from_checkpoint=checkpoint)


def clipped_by_hand(mode, limit):
    """Clip the loss's gradient, and scale the penalty by the same factor."""
    model = network(torch.float32)
    optimizer, reg = momentum(model.parameters()), Regularizer(model, TraceNorm(), alpha=warm_up)
    if mode == "prox":
        reg.attach(optimizer, mode)
    for _ in range(4):
        optimizer.zero_grad()
        task(model).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), limit)
        assert norm > 2 * limit
        reg.clipped(norm, limit) if mode == "prox" else (limit / norm * reg()).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_the_trainers_clipping_scales_the_penalty_too(transformers, tmp_path, mode):
    trainer = hugging_face(transformers, tmp_path, mode, max_grad_norm=0.1)
    trainer.train()
    assert_same(trainer.model.net, clipped_by_hand(mode, 0.1), 1e-5)


def test_rows_and_columns_of_one_weight_resume_apart(transformers, tmp_path):
    def start(*layouts):
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer = hugging_face(transformers, tmp_path, "grad", **saving)
        for layout, alpha in zip(layouts, (0.1, 0.01), strict=True):
            penalty = torchortho.KSupportNorm(2)
            reg = Regularizer(trainer.model, penalty, "net.[02]", alpha=alpha, layout=layout)
            trainer.add_callback(training.HuggingFaceCallback(reg, "prox"))
        return trainer

    unbroken = start(None, "columns")
    unbroken.train()
    resumed = start(None, "columns")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(resumed.model, unbroken.model, 0)
    with pytest.raises(ValueError, match="overwrite the other's saved state"):
        start(None, "linear").train()


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_accelerate_with_accumulation(transformers, mode):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=4
    )
    model = network(torch.float32)
    model, optimizer = accelerator.prepare(model, momentum(model.parameters()))
    reg = Regularizer(model, TraceNorm(), alpha=warm_up)
    if mode != "loss":
        reg.attach(optimizer, mode)
    for part in [0, 1, 2, 3] * 4:
        with accelerator.accumulate(model):
            loss = task(model, slice(part, None, 4))
            accelerator.backward(loss + (reg() if mode == "loss" else 0))
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, expected(mode.replace("loss", "grad")), 1e-5)


def test_accelerate_resumes(transformers, tmp_path):
    def run(seed, resume):
        accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
        model = network(torch.float32, seed)
        model, optimizer = accelerator.prepare(model, momentum(model.parameters()))
        reg = Regularizer(model, TraceNorm(), alpha=warm_up)
        reg.attach(optimizer, "prox")
        accelerator.register_for_checkpointing(reg)
        if resume:
            accelerator.load_state(tmp_path)
        else:
            train(model, optimizer, 3)
            accelerator.save_state(tmp_path)
        return train(model, optimizer, 3)

    assert_same(run(0, resume=False), run(1, resume=True), 0)


def test_a_language_model_gets_the_intended_strength(transformers, tmp_path):
    """Its loss is normalised over the accumulated batches, which multiplies an added term."""
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(11, (8, 6))]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 1}
    arguments = transformers.TrainingArguments(
        str(tmp_path), optim="sgd", learning_rate=0.1, use_cpu=True, save_strategy="no", **settings
    )
    ends = []
    for alpha in (0.0, 2.0):
        torch.manual_seed(0)
        model = gpt2(transformers)
        weight = model.transformer.h[0].mlp.c_fc.weight
        start = weight.detach().clone()
        callback = training.HuggingFaceCallback(Regularizer(model, Ridge(), alpha=alpha))
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        ends.append(weight.detach())
    torch.testing.assert_close(ends[0] - ends[1], 0.1 * 2.0 * start)


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


def fit(lightning, folder, way, mode, *, seed=0, steps=4, resume=None, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(torch.float32, seed)
            self.reg = Regularizer(self, TraceNorm(), alpha=warm_up)

        def training_step(self, part):
            with torch.autocast("cpu", enabled=False):
                loss = task(self.net, slice(int(part), None, 4))
            return loss + (self.reg() if way == "loss" else 0)

        def configure_optimizers(self):
            optimizer = momentum(self.parameters(), fused=way == "fused")
            if way == "attach":
                self.reg.attach(optimizer, mode)
            return optimizer

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=steps,
        accumulate_grad_batches=4,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[]
        if way in ("loss", "attach")
        else [training.LightningCallback(module.reg, mode)],
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(4)), ckpt_path=resume)
    return trainer, module.net


# Lightning advises on workers and idle GPUs, and uses parts of torch that are deprecated.
quiet_lightning = pytest.mark.filterwarnings("ignore:::lightning")


@quiet_lightning
@pytest.mark.parametrize(
    ("way", "mode"), [("loss", "grad"), ("attach", "prox"), *(("callback", m) for m in MODES)]
)
def test_lightning_with_accumulation(lightning, tmp_path, way, mode):
    assert_same(fit(lightning, tmp_path, way, mode)[1], expected(mode), 1e-5)


@quiet_lightning
@pytest.mark.parametrize("way", ["callback", "fused"])
def test_lightning_with_a_loss_scaler(lightning, tmp_path, way):
    precision = lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu")
    )
    model = fit(lightning, tmp_path, way, "prox", plugins=precision)[1]
    assert_same(model, expected("prox"), 1e-5)


@quiet_lightning
@pytest.mark.parametrize(("mode", "scaled"), [("grad", False), ("grad", True), ("prox", False)])
def test_lightnings_clipping_scales_the_penalty_too(lightning, tmp_path, mode, scaled):
    scaler = torch.amp.GradScaler("cpu")
    plugins = [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)] * scaled
    trainer, model = fit(
        lightning, tmp_path, "callback", mode, gradient_clip_val=0.1, plugins=plugins
    )
    assert_same(model, clipped_by_hand(mode, 0.1), 1e-5)
    assert "clip_grad_by_norm" not in vars(trainer.precision_plugin)


@quiet_lightning
def test_lightning_resumes(lightning, tmp_path):
    path = tmp_path / "half.ckpt"
    fit(lightning, tmp_path, "callback", "prox", steps=3)[0].save_checkpoint(path)
    resumed = fit(lightning, tmp_path, "callback", "prox", seed=1, steps=6, resume=path)[1]
    assert_same(resumed, fit(lightning, tmp_path, "callback", "prox", steps=6)[1], 0)


@quiet_lightning
def test_fabric(lightning):
    fabric, model = lightning.Fabric(accelerator="cpu"), network(torch.float32)
    wrapped, optimizer = fabric.setup(model, momentum(model.parameters()))
    Regularizer(wrapped, TraceNorm(), "[024]", alpha=warm_up).attach(optimizer, "prox")
    for _ in range(4):
        optimizer.zero_grad()
        fabric.backward(task(wrapped))
        optimizer.step()
    assert_same(model, expected("prox"), 1e-5)


def test_an_attached_lightning_callback_can_be_sent_to_another_process(lightning):
    model = network()
    callback = training.LightningCallback(Regularizer(model, TraceNorm(), alpha=1.0), "prox")
    optimizers = [momentum(network().parameters()), momentum(model.parameters())]
    callback.on_train_start(SimpleNamespace(optimizers=optimizers), model)
    for optimizer in optimizers:
        optimizer.step()
    twin = pickle.loads(pickle.dumps(callback))
    assert twin.state_key == callback.state_key
    assert twin.state_dict()["steps"] == 1


def test_callbacks_check_their_arguments(transformers):
    assert "HuggingFaceCallback" in dir(training)
    with pytest.raises(TypeError, match="must be a Regularizer"):
        training.HuggingFaceCallback(TraceNorm())
    with pytest.raises(ValueError, match="mode must be one of"):
        training.HuggingFaceCallback(torchortho.Regularizer(network(), TraceNorm()), "proximal")


def test_no_framework_is_required():
    program = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "accelerate", "peft"]))
from torchortho.training import *
import torchortho.training
assert not {"lightning", "pytorch_lightning", "torch._dynamo"} & set(sys.modules)
assert "HuggingFaceCallback" not in dir(torchortho.training)
try:
    torchortho.training.HuggingFaceCallback
except ImportError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs the package transformers" in done.stdout, done.stderr

"""The callbacks under trainers that stop early, start again, rebuild the model and log."""

import contextlib
import csv
import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import torchortho
from tests.training.common import assert_same, by_hand, data, network, task, warm_up
from tests.training.test_frameworks import Regression, lightning, transformers  # noqa: F401
from torchortho import BoxNorm, Orthogonality, Regularizer, TraceNorm, constraints, training

# Lightning advises on workers and idle GPUs, and uses parts of torch that are deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

ROWS = [{"x": x, "labels": y} for x, y in zip(*data(torch.float32), strict=True)]
RANK = constraints.Rank(2)


@contextlib.contextmanager
def warned(text):
    """Unlike pytest.warns, keep the filter on Lightning's own warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", f".*{text}")
        yield
    assert len(caught) == 1


def ranks(state):
    return [int(torch.linalg.matrix_rank(w, rtol=1e-5)) for w in state.values() if w.ndim == 2]


@pytest.fixture
def hf(request, tmp_path):
    """Return a function that makes a Trainer with four steps an epoch, and its regularizer."""
    package = request.getfixturevalue("transformers")

    def make(penalty=RANK, attach=None, after=(), model=None, init=None, alpha=0.05, **options):
        settings = {
            "output_dir": str(tmp_path),
            "per_device_train_batch_size": 4,
            "max_steps": 7,
            "learning_rate": 0.02,
            "lr_scheduler_type": "constant",
            "save_strategy": "no",
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": "none",
        }
        trainer = package.Trainer(
            None if init else model or Regression(),
            package.TrainingArguments(**settings | options),
            model_init=init,
            train_dataset=ROWS,
            eval_dataset=ROWS,
        )
        reg = penalty(trainer.model) if not isinstance(penalty, nn.Module) else None
        reg = reg or Regularizer(trainer.model, penalty, alpha=alpha)
        attach = {"mode": "prox", "every": 5} | (attach or {})
        for callback in [training.HuggingFaceCallback(reg, **attach), *after]:
            trainer.add_callback(callback)
        return trainer, reg

    def at(event, step, action):
        def hook(self, args, state, control, **kwargs):
            if state.global_step == step:
                action(control)

        return type("At", (package.TrainerCallback,), {event: hook})()

    make.package, make.at = package, at
    return make


def saved_model(folder):
    return pytest.importorskip("safetensors.torch").load_file(Path(folder, "model.safetensors"))


def stop(control):
    control.should_training_stop = True


@pytest.mark.parametrize("how", ["max_steps", "epochs", "early", "early at an epoch", "timer"])
def test_a_trainer_that_stops_between_two_proxes_saves_exact_weights(hf, tmp_path, how):
    every = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
    epochs = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    early = {"max_steps": 40, "metric_for_best_model": "loss"}
    patience = [hf.package.EarlyStoppingCallback(1, 10.0)]
    options, last = {
        "max_steps": (every, 7),
        "epochs": (epochs | {"max_steps": -1, "num_train_epochs": 2}, 8),
        "early": (every | early | {"after": patience}, 8),
        "early at an epoch": (epochs | early | {"after": patience}, 8),
        "timer": (every | {"max_steps": 40, "after": [hf.at("on_step_end", 8, stop)]}, 8),
    }[how]
    trainer, reg = hf(**options)
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert reg.steps == last and trainer.callback_handler.callbacks == callbacks
    assert ranks(saved_model(tmp_path / "checkpoint-4")) == [7, 7, 3]
    assert ranks(trainer.model.state_dict()) == [2, 2, 2]
    final = saved_model(tmp_path / f"checkpoint-{last}")
    torch.testing.assert_close(final, dict(trainer.model.state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_finished_with_its_own_state(hf, tmp_path, save_only_model):
    options = {"penalty": TraceNorm(), "save_strategy": "steps", "save_steps": 8}
    trainer, reg = hf(
        **options,
        max_steps=18,
        eval_strategy="steps",
        eval_steps=8,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        save_only_model=save_only_model,
    )
    trainer.train()
    assert any(tmp_path.glob("*/regularizer*")) is not save_only_model
    assert trainer.state.best_global_step == reg.steps == 8
    short = hf(**options, max_steps=8)[0]
    short.train()
    assert_same(trainer.model, short.model, 0)


def test_a_stop_during_the_ramp_is_reported_and_can_be_resumed(hf, tmp_path):
    options = {"attach": {"every": 1, "ramp": 6}, "save_strategy": "steps", "save_steps": 3}
    stopped = hf(**options, after=[hf.at("on_step_end", 3, stop)])[0]
    with pytest.warns(UserWarning, match="before the end of ramp=6"):
        stopped.train()
    assert ranks(stopped.model.state_dict()) == [2, 2, 2]
    assert max(ranks(saved_model(tmp_path / "checkpoint-3"))) > 2
    resumed, unbroken = hf(**options)[0], hf(**options)[0]
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    assert_same(resumed.model, unbroken.model, 0)


@pytest.mark.parametrize(
    ("event", "saved"), [("on_optimizer_step", 3), ("on_step_end", 2), ("on_step_begin", 2)]
)
def test_the_save_on_a_signal_resumes_exactly(hf, tmp_path, event, saved):
    def signal(control):
        (jit,) = [c for c in first.callback_handler.callbacks if hasattr(c, "jit_manager")]
        jit.jit_manager.is_checkpoint_requested = True

    first = hf(TraceNorm(), after=[hf.at(event, 2, signal)], enable_jit_checkpoint=True)[0]
    first.train()
    assert [path.parent.name for path in tmp_path.glob("*/regul*")] == [f"checkpoint-{saved}"]
    resumed, unbroken = hf(TraceNorm())[0], hf(TraceNorm())[0]
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    assert_same(resumed.model, unbroken.model, 0)


def test_the_count_starts_again_when_the_trainers_does(hf):
    class Hungry(Regression):
        calls = 0

        def forward(self, x, labels):
            self.calls += 1
            if self.calls == 3:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    seen = []
    trainer, reg = hf(
        TraceNorm(),
        {"mode": "grad", "every": 1},
        model=Hungry(),
        alpha=lambda step: seen.append(step) or 0.01,
        auto_find_batch_size=True,
        save_strategy="steps",
    )
    for _ in range(2):
        trainer.train()
        assert reg.steps == 7 and seen[-8:] == list(range(8))
    reg.steps = 100
    trainer.train()
    assert reg.steps == 107


@pytest.mark.parametrize(
    "make",
    [
        lambda model: Regularizer(model, RANK, "net.[02]"),
        lambda model: Regularizer(model.net, RANK, [model.net[0], "2"], reference="initial"),
        lambda model: Regularizer(model, RANK, reference=Regression(5), exclude=model.net[4]),
    ],
    ids=["names", "part", "reference"],
)
def test_a_model_that_is_built_anew_is_the_one_penalised(hf, make):
    plain, rebuilt = hf(make)[0], hf(make, init=lambda: Regression())[0]
    plain.train()
    for _ in range(2):
        rebuilt.train()
        assert_same(rebuilt.model, plain.model, 0)


def test_an_ambiguous_part_of_a_rebuilt_model_is_refused(hf):
    trainer = hf(lambda model: Regularizer(model.net[0], RANK), init=lambda: Regression())[0]
    with pytest.raises(ValueError, match=r"3 parts like the Linear.*as a whole"):
        trainer.train()


def test_a_search_over_the_architecture(hf, tmp_path):
    pytest.importorskip("optuna")

    def init(trial):
        model, width = Regression(), 4 + (trial.number if trial else 5)
        middle = [nn.Linear(width, width) for _ in range(width - 4)]
        model.net = nn.Sequential(nn.Linear(7, width), *middle, nn.Linear(width, 3))
        return model

    trainer, reg = hf(init=init, save_strategy="steps", eval_strategy="steps", eval_steps=7)
    trainer.hyperparameter_search(lambda trial: {}, n_trials=2, backend="optuna")
    for number in range(2):
        folder = tmp_path / f"run-{number}" / "checkpoint-7"
        assert ranks(saved_model(folder)) == [2] * (2 + number)
        assert torch.load(*folder.glob("regularizer*"))["steps"] == reg.steps == 7


def test_a_rebuilt_peft_model(hf):
    peft = pytest.importorskip("peft")

    def init():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, Regression())

    options = {"penalty": lambda model: training.LoRARegularizer(model, TraceNorm())}
    plain = hf(**options, attach={"mode": "grad"}, model=init())[0]
    rebuilt = hf(**options, attach={"mode": "grad"}, init=init)[0]
    plain.train()
    rebuilt.train()
    assert_same(rebuilt.model, plain.model, 0)


@pytest.mark.parametrize("evaluation", ["no", "steps"])
def test_the_trainers_schedule_free_optimizer_ends_exact(hf, evaluation):
    pytest.importorskip("schedulefree")
    trainer = hf(optim="schedule_free_adamw", eval_strategy=evaluation, eval_steps=3)[0]
    trainer.train()
    trainer.evaluate()
    assert ranks(trainer.model.state_dict()) == [2, 2, 2]


SPELLINGS = [
    (Orthogonality(gamma=0), Orthogonality(gamma=0.0)),
    (Orthogonality(gamma=1.0, backend="torch"), Orthogonality(gamma=1)),
    (torchortho.Spectral(BoxNorm(0.1, 1, 2)), torchortho.Spectral(BoxNorm(0.1, 1.0, 2.0))),
]


@pytest.mark.parametrize(("before", "after"), SPELLINGS, ids=["number", "backend", "nested"])
def test_the_state_is_found_however_the_penalty_is_spelt(hf, tmp_path, before, after):
    unbroken, reg = hf(before, save_strategy="steps", save_steps=3)
    unbroken.train()
    (path,) = tmp_path.glob("checkpoint-3/regularizer*")
    released = training.HuggingFaceCallback(reg, "prox")._identity
    for name in (path.name, f"regularizer-{released}.pt"):
        path = path.rename(path.with_name(name))
        resumed = hf(after)[0]
        resumed.train(resume_from_checkpoint=str(path.parent))
        assert_same(resumed.model, unbroken.model, 1e-6)


def test_the_trainers_loggers_get_the_value_and_alpha(hf):
    seen = []

    class Logger(hf.package.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.extend([logs] * ("penalty/TraceNorm/value" in logs))

    attach = {"mode": "grad", "ramp": 14, "log": True}
    trainer = hf(TraceNorm(), attach, logging_steps=7)[0]
    trainer.callback_handler.callbacks.insert(0, Logger())
    trainer.train()
    (logs,) = seen
    assert logs["penalty/TraceNorm/value"] == pytest.approx(by_hand(trainer.model.net).item())
    assert logs["penalty/TraceNorm/alpha"] == pytest.approx(0.05 / 2)
    assert sum("loss" in entry for entry in trainer.state.log_history) == 1


@pytest.fixture
def pl(request, tmp_path):
    """Return a function that makes a Trainer with four steps an epoch, and its module."""
    package = request.getfixturevalue("lightning").pytorch

    class Module(package.LightningModule):
        skipped, lr, batch_size = (), 0.02, 1

        def training_step(self, part, index):
            self.log("level", 1.0, on_epoch=True, batch_size=1)
            if index in self.skipped:
                return None
            return task(self.net, slice(int(part[0]) % 4, None, 4)) + self.extra()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
            if self.way == "attach":
                self.reg.attach(optimizer, "prox")
            return optimizer

        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.rows, batch_size=self.batch_size)

    def make(penalty=RANK, attach=None, after=(), way="callback", alpha=0.05, **options):
        module = Module()
        module.net, module.way, module.rows = network(torch.float32), way, range(4)
        module.reg = Regularizer(module, penalty, alpha=alpha)
        module.extra = module.reg if way == "loss" else lambda: 0.0
        attach = {"mode": "prox", "every": 5} | (attach or {})
        own = [training.LightningCallback(module.reg, **attach)] * (way == "callback")
        settings = {
            "accelerator": "cpu",
            "default_root_dir": tmp_path,
            "logger": False,
            "enable_checkpointing": any(isinstance(c, package.callbacks.Checkpoint) for c in after),
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "max_epochs": 2,
        }
        return package.Trainer(callbacks=[*own, *after], **settings | options), module

    make.package = package
    return make


@pytest.mark.parametrize("how", ["max_steps", "epochs", "limit", "early", "validation"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_lightning_that_stops_between_two_proxes_saves_exact_weights(
    pl, tmp_path, how, weights_only
):
    early = pl.package.callbacks.EarlyStopping
    saver = pl.package.callbacks.ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    options, after, last = {
        "max_steps": ({"max_steps": 7}, [], 7),
        "epochs": ({}, [], 8),
        "limit": ({"limit_train_batches": 3}, [], 6),
        "early": ({"max_epochs": 9}, [early("level", patience=1)], 8),
        "validation": ({"max_epochs": 9}, [early("validation", patience=1)], 8),
    }[how]
    trainer, module = pl(after=[*after, saver], **options)
    validation = None
    if how == "validation":
        validation = torch.utils.data.DataLoader(range(1))
        type(module).validation_step = lambda self, _: self.log("validation", 1.0, batch_size=1)
    trainer.fit(module, val_dataloaders=validation)
    checkpoint = torch.load(saver.best_model_path)
    assert checkpoint["global_step"] == module.reg.steps == last
    assert ranks(module.state_dict()) == [2, 2, 2]
    torch.testing.assert_close(checkpoint["state_dict"], module.state_dict(), atol=0, rtol=0)
    for state in checkpoint.get("callbacks", {}).values():
        assert not any("origin" in own for _, own in state.get("state", ()))


@pytest.mark.parametrize("way", ["callback", "attach", "loss"])
def test_a_batch_that_lightning_skips_is_no_step(pl, way):
    (trainer, module), (plain, twin) = (pl(TraceNorm(), way=way, alpha=warm_up) for _ in "ab")
    module.skipped, twin.rows = (0, 2), [1, 3]
    trainer.fit(module)
    plain.fit(twin)
    assert module.reg.steps == 4
    assert_same(module, twin, 0)


@pytest.mark.parametrize("way", ["callback", "attach", "loss"])
def test_lightnings_finders_leave_no_trace(pl, way):
    (trainer, module), (plain, twin) = (pl(TraceNorm(), way=way, alpha=warm_up) for _ in "ab")
    tuner = pl.package.tuner.Tuner(trainer)
    tuner.scale_batch_size(module, max_trials=2, init_val=1)
    module.batch_size = 1
    tuner.lr_find(module, min_lr=1e-3, max_lr=0.01, num_training=12, update_attr=False)
    trainer.fit(module)
    plain.fit(twin)
    assert module.reg.steps == 8
    assert_same(module, twin, 0)


def test_the_count_follows_lightnings_over_several_fits(pl):
    trainer, module = pl(TraceNorm())
    trainer.fit(module)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module)
    assert module.reg.steps == 12
    second = pl(way="none", after=[training.LightningCallback(module.reg, "prox")])[0]
    second.fit(module)
    assert module.reg.steps == 8


def test_a_model_that_is_pickled_during_a_fit_has_no_trace_of_the_callback(pl):
    class Copy(pl.package.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.hooks = pickle.dumps(module._state_dict_pre_hooks)

    copier, layer = Copy(), nn.Linear(1, 1)
    trainer, module = pl(after=[copier])
    trainer.fit(module)
    assert b"torchortho" not in copier.hooks and not module._state_dict_pre_hooks
    layer._state_dict_pre_hooks = pickle.loads(copier.hooks)
    assert layer._state_dict_pre_hooks and len(layer.state_dict()) == 2


@pytest.mark.parametrize("kind", ["SWA", "EMA"])
def test_lightnings_averages_end_exact(pl, tmp_path, kind):
    callbacks = pl.package.callbacks
    if kind == "SWA":
        trainer, module = pl(after=[callbacks.StochasticWeightAveraging(0.02, 1)], max_epochs=4)
        trainer.fit(module)
    else:
        trainer, module = pl(after=[callbacks.WeightAveraging(), callbacks.ModelCheckpoint()])
        with warned("save model.state_dict"):
            trainer.fit(module)
    assert ranks(module.state_dict()) == [2, 2, 2]


def test_lightning_finds_a_released_state_and_reports_a_missing_one(pl, tmp_path):
    def resume(penalty, rename):
        checkpoint = torch.load(tmp_path / "epoch=0-step=4.ckpt")
        checkpoint["callbacks"] = {rename(k): v for k, v in checkpoint["callbacks"].items()}
        torch.save(checkpoint, tmp_path / "renamed.ckpt")
        trainer, module = pl(penalty)
        trainer.fit(module, ckpt_path=tmp_path / "renamed.ckpt")
        assert module.reg.steps == 8
        return module

    saver = pl.package.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
    trainer, module = pl(Orthogonality(gamma=0.0, backend="torch"), after=[saver])
    trainer.fit(module)
    own = trainer.callbacks[0]
    for key in (own.state_key, f"torchortho.{own._identity}"):
        resumed = resume(
            Orthogonality(gamma=0), lambda old, key=key: old.replace(own.state_key, key)
        )
        assert_same(resumed, module, 1e-6)
    with warned("fresh state"):
        resume(Orthogonality(gamma=0.5), str)


def test_lightnings_loggers_get_the_value_and_alpha(pl, tmp_path):
    logger = pl.package.loggers.CSVLogger(tmp_path)
    options = {"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    trainer, module = pl(TraceNorm(), {"mode": "grad", "log": True}, alpha=warm_up, **options)
    other = Regularizer(module, constraints.SpectralBound(9.0))
    trainer.callbacks.append(training.LightningCallback(other, "prox", log=True))
    trainer.fit(module)
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))

    def column(name):
        return [float(row[f"penalty/{name}"]) for row in rows if row[f"penalty/{name}"]]

    assert column("TraceNorm/alpha") == pytest.approx([warm_up(1), warm_up(3)])
    assert column("TraceNorm/value")[1] == pytest.approx(by_hand(module.net).item())
    assert column("SpectralBound/distance") == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("framework", ["hf", "pl"])
def test_the_callbacks_pass_on_the_ramp_and_the_group(request, framework):
    group, store = torch.distributed, torch.distributed.HashStore()
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        group.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        attach = {"every": 2, "ramp": 3, "process_group": group.group.WORLD}
        trainer, other = request.getfixturevalue(framework)(attach=attach)
        real = Regularizer.attach
        with mock.patch.object(Regularizer, "attach", autospec=True, side_effect=real) as spy:
            trainer.train() if framework == "hf" else trainer.fit(other)
    finally:
        group.destroy_process_group()
    assert spy.call_args.kwargs == attach
    assert ranks((trainer.model if framework == "hf" else other).state_dict()) == [2, 2, 2]

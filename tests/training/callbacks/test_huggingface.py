"""The callback under a Trainer that stops early, starts again, rebuilds the model and logs."""

from pathlib import Path

import pytest
import torch
from torch import nn

import torchortho
from tests.stored.cases import callback_key
from tests.training.callbacks.test_frameworks import Regression, transformers  # noqa: F401
from tests.training.common import assert_same, by_hand, data, ranks, spied_attach
from torchortho import BoxNorm, Orthogonality, Regularizer, TraceNorm, constraints, training

pytestmark = pytest.mark.slow

ROWS = [{"x": x, "labels": y} for x, y in zip(*data(torch.float32), strict=True)]
RANK = constraints.Rank(2)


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


@pytest.mark.parametrize("mode", ["grad", "prox"])
def test_a_run_stopped_between_proxes_resumes_as_if_finish_had_been_called_there(hf, mode):
    options = {"penalty": TraceNorm(), "attach": {"mode": mode, "every": 5}}
    stopping = {"save_strategy": "steps", "save_steps": 3, "after": [hf.at("on_step_end", 3, stop)]}
    hf(**options, **stopping)[0].train()
    resumed, unbroken = hf(**options)[0], hf(**options)[0]
    finished, reg = hf(**options, after=[hf.at("on_step_end", 3, lambda _: reg.finish())])
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    finished.train()
    assert_same(resumed.model, finished.model, 0)
    equal = map(torch.equal, resumed.model.parameters(), unbroken.model.parameters())
    assert all(equal) is (mode == "grad")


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

    options = {"penalty": lambda model: training.LoRARegularizer(model, TraceNorm(), alpha=1.0)}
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
    released = callback_key(reg, "prox")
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


def test_the_ramp_and_the_group_are_passed_on(hf):
    with spied_attach() as attach:
        trainer = hf(attach=attach)[0]
        trainer.train()
    assert ranks(trainer.model.state_dict()) == [2, 2, 2]

"""The callback under a Lightning that stops early, skips batches, averages and logs."""

import contextlib
import csv
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.stored.cases import callback_key
from tests.training.callbacks.test_frameworks import lightning  # noqa: F401
from tests.training.common import (
    assert_same,
    by_hand,
    network,
    ranks,
    spied_attach,
    task,
    warm_up,
)
from torchortho import Orthogonality, Regularizer, TraceNorm, constraints, training

# Lightning advises on workers and idle GPUs, and uses parts of torch that are deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

RANK = constraints.Rank(2)


@contextlib.contextmanager
def warned(text):
    """Unlike pytest.warns, keep the filter on Lightning's own warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", f".*{text}")
        yield
    assert len(caught) == 1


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
    for key in (own.state_key, f"torchortho.{callback_key(module.reg, 'prox')}"):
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


def test_the_ramp_and_the_group_are_passed_on(pl):
    with spied_attach() as attach:
        trainer, module = pl(attach=attach)
        trainer.fit(module)
    assert ranks(module.state_dict()) == [2, 2, 2]

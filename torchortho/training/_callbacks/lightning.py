"""The callback for Lightning."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.nn.utils import get_total_norm

from torchortho._core.warn import warn_caller
from torchortho.training._callbacks.base import Attacher
from torchortho.training._step.watcher import note_clipping
from torchortho.training._step.wrappers import nested

# The two distributions have distinct classes, and a Trainer accepts only its own.
if not TYPE_CHECKING and (
    "lightning.pytorch" not in sys.modules
    and ("pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None)
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

# Lightning's callbacks that put an average in the weights' place when training ends.
_AVERAGING = {"WeightAveraging", "StochasticWeightAveraging"}


class _NotCopied:
    """A module's hook, which stays out of any copy or pickle that is made of the module."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __call__(self, *_: object) -> None:
        self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (slice,)  # A built-in that takes three arguments, to no effect.


def _clip_and_tell(plugin: Any, optimizer: Any, clip_val: float) -> None:
    gradients = [p.grad for p in plugin.main_params(optimizer) if p.grad is not None]
    note_clipping(nested(optimizer)[-1], get_total_norm(gradients), clip_val)
    type(plugin).clip_grad_by_norm(plugin, optimizer, clip_val)


class LightningCallback(Attacher, Callback):
    """Attaches a regularizer to the optimizer of a Lightning ``Trainer``.

    It serves ``lightning`` and ``pytorch_lightning``, and of several optimizers takes the one that
    holds the selected weights. It calls ``finish()`` before the last checkpoint. The regularizer's
    state travels in Lightning's checkpoints. When Lightning clips the gradients by their norm, the
    penalty is scaled with them.

    Args:
        regularizer: A ``Regularizer`` or ``LoRARegularizer`` of the module that is trained.
        mode: As in ``Regularizer.attach``, as are ``every``, ``ramp`` and ``process_group``.
        log: At the Trainer's logging steps, log ``penalty/<class>/value`` (without alpha) and
            ``penalty/<class>/alpha``, or a constraint's ``penalty/<class>/distance``.
    """

    _logged = 0
    _saving: Any = None
    _plugin: Any = None

    @property
    def state_key(self) -> str:
        """The state's name in a checkpoint, which depends on the penalty, mode and weights."""
        return f"torchortho.{self._keys[0]}"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.optimizers:
            raise ValueError("configure_optimizers returned no optimizer to attach the penalty to.")
        self._detach()
        self._logged = getattr(trainer, "global_step", 0)
        if not self._logged:
            self._restart()
        elif trainer.ckpt_path:
            self._go_on_afresh(trainer.global_step, str(trainer.ckpt_path))
        self._attach(trainer.optimizers)
        if hasattr(trainer, "precision_plugin"):
            # All of Lightning's clipping by norm goes through this method, which returns nothing.
            self._plugin = trainer.precision_plugin
            self._plugin.clip_grad_by_norm = functools.partial(_clip_and_tell, self._plugin)
        # EarlyStopping decides just before the last checkpoint, with no event between the two.
        hook = _NotCopied(lambda: self._finish() if self._is_stopping(trainer) else None)
        self._saving = pl_module.register_state_dict_pre_hook(hook)

    def _detach(self) -> None:
        super()._detach()
        if self._saving is not None:
            self._saving.remove()
        if self._plugin is not None:
            vars(self._plugin).pop("clip_grad_by_norm", None)
        self._saving = self._plugin = None

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_saving": None, "_plugin": None}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        kinds = [{kind.__name__ for kind in type(one).__mro__} for one in trainer.callbacks]
        places = [place for place, own in enumerate(kinds) if own & _AVERAGING]
        if self._mode != "prox" or not places:
            return
        # Run after them, to finish their average. Lightning is iterating, so make a new list.
        before, after = trainer.callbacks[: places[-1] + 1], trainer.callbacks[places[-1] + 1 :]
        if self in before:
            trainer.callbacks = [*[one for one in before if one is not self], self, *after]
        if any("WeightAveraging" in own for own in kinds) and trainer.checkpoint_callbacks:
            warn_caller(
                "WeightAveraging writes its average into each checkpoint, and that lacks the "
                "prox's exact structure. The model has it when fit() returns: save "
                "model.state_dict() then."
            )

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        # The last validation and checkpoint come next.
        if trainer.global_step >= trainer.max_steps > 0 or (last_epoch and trainer.is_last_batch):
            self._finish()
        step, every = trainer.global_step, trainer.log_every_n_steps
        if self._log and trainer.loggers and every and step // every > self._logged // every:
            self._logged, scalars = step, self._scalars()
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step=step - 1)

    def _is_stopping(self, trainer: Any) -> bool:
        """Say whether the run ends now. A stop within a ramp is left unfinished, to be resumed."""
        return (
            trainer.should_stop
            and trainer.global_step >= (trainer.min_steps or 0)
            and trainer.fit_loop.epoch_progress.current.processed >= (trainer.min_epochs or 0)
            and not self._is_ramping()
        )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        for key in self._keys:
            if f"torchortho.{key}" in states:
                states.setdefault(self.state_key, states[f"torchortho.{key}"])

    def state_dict(self) -> dict[str, Any]:
        """Return the regularizer's state, for Lightning to save."""
        return self._regularizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Give the regularizer the state that Lightning has loaded."""
        self._regularizer.load_state_dict(state_dict)

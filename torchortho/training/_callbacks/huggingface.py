"""The callback for the Hugging Face Trainer."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from torchortho.training._callbacks.base import Attacher

_FILE = "regularizer-{}.pt"


class HuggingFaceCallback(Attacher, TrainerCallback):
    """Attaches a regularizer to the optimizer that a ``transformers.Trainer`` makes.

    It calls ``finish()`` before the last checkpoint. The regularizer's state is saved wherever the
    optimizer's is, and restored from the checkpoint that training resumes from. When the Trainer
    clips the gradients, the penalty is scaled with them. With ``model_init``, it selects anew in
    each new model. The state is found again by the penalty's settings other than ``backend``, the
    mode, and the weights with their layouts.

    Args:
        regularizer: A ``Regularizer`` or ``LoRARegularizer`` of the Trainer's model.
        mode: As in ``Regularizer.attach``, as are ``every``, ``ramp`` and ``process_group``.
        log: At the Trainer's logging steps, log ``penalty/<class>/value`` (without alpha) and
            ``penalty/<class>/alpha``, or a constraint's ``penalty/<class>/distance``.
    """

    _trainer: Any = None
    _finisher: "_Finisher | None" = None
    #: The state at the best checkpoint, where that holds only the model.
    _best: dict[str, Any] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._detach()
        self._restart()
        self._trainer, self._best = _trainers_variable(self, "self"), None
        if self._trainer is not None:
            if self._trainer.model_init is not None:
                self._run.within(kwargs["model"])
                self._name_state()
            self._set_finisher(_Finisher(self._finish_if_stopping, self._finish_last))
        if state.global_step:
            self._resume(args, state)
        self._attach([kwargs["optimizer"]])

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer saves on a signal in any of these four events, and calls no on_save.
        if control.should_training_stop and args.enable_jit_checkpoint:
            self._save(args, state, overwrite=False)

    on_epoch_end = on_step_begin

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_step_begin(args, state, control)
        if args.max_grad_norm and args.max_grad_norm > 0 and self._mode != "decoupled":
            if (norm := _trainers_variable(self, "grad_norm")) is None:
                raise RuntimeError(
                    "This Trainer does not show how far it clips the gradients, so the penalty "
                    "would be too strong. Set max_grad_norm=0, or use mode='decoupled'."
                )
            self._regularizer.clipped(norm, args.max_grad_norm)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_step_begin(args, state, control)
        if state.global_step >= state.max_steps:  # The last evaluation and checkpoint come next.
            self._finish()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The loggers come before this callback, so its numbers make an entry of their own.
        if self._log and self._handle and "loss" in kwargs["logs"]:
            self._trainer.log(self._scalars())

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._save(args, state, overwrite=True)
        best = args.load_best_model_at_end and state.best_global_step == state.global_step
        if best and args.save_only_model:
            self._best = self._regularizer.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer has put the best weights back, and a prox needs the state that goes with them.
        loaded = args.load_best_model_at_end and state.best_model_checkpoint
        if loaded and not self._load(Path(state.best_model_checkpoint)):
            self._run.restart(state.best_global_step)
            if self._best is not None:
                self._regularizer.load_state_dict(self._best)
        self._end()

    def _folder(self, args: Any, state: Any) -> Path:
        run = args.output_dir
        if self._trainer is not None and state.is_hyper_param_search:
            run = self._trainer._get_output_dir(self._trainer._trial)
        return Path(run, f"checkpoint-{state.global_step}")

    def _save(self, args: Any, state: Any, overwrite: bool) -> None:
        """Add the state to this step's checkpoint. Without ``overwrite``, a current file stays."""
        if args.save_only_model:
            return
        saved = self._regularizer.state_dict()  # Under FSDP2 every rank takes part.
        folder = self._folder(args, state)
        own, theirs = folder / _FILE.format(self._keys[0]), folder / "trainer_state.json"
        if not args.should_save or not theirs.is_file():
            return
        if overwrite or not own.is_file() or own.stat().st_mtime < theirs.stat().st_mtime:
            # A process that has had its signal may be killed in the middle of writing.
            torch.save(saved, own.with_suffix(".part"))
            own.with_suffix(".part").replace(own)

    def _load(self, folder: Path) -> bool:
        for key in self._keys:
            if (path := folder / _FILE.format(key)).is_file():
                self._regularizer.load_state_dict(torch.load(path, weights_only=True))
                return True
        return False

    def _resume(self, args: Any, state: Any) -> None:
        """Look only in the checkpoint that the Trainer resumes from, and so at no other run."""
        named = _trainers_variable(self, "resume_from_checkpoint")
        folder = Path(named) if isinstance(named, (str, Path)) else self._folder(args, state)
        if not self._load(folder):
            self._go_on_afresh(state.global_step, str(folder))

    def _set_finisher(self, finisher: "_Finisher | None") -> None:
        # A new list, as the Trainer is going through the old one.
        handler = self._trainer.callback_handler
        others = [one for one in handler.callbacks if one is not self._finisher]
        handler.callbacks, self._finisher = others + [finisher] * bool(finisher), finisher

    def _finish_if_stopping(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A run that was stopped during a ramp may be resumed, so its checkpoint stays as it is.
        if control.should_training_stop and self._handle and not self._is_ramping():
            self._finish()

    def _finish_last(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self in self._trainer.callback_handler.callbacks:
            self._finish()
        self._set_finisher(None)
        self._trainer = None

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_trainer": None, "_finisher": None}


class _Finisher(TrainerCallback):
    """Runs after all other callbacks, any of which may stop the run or replace the weights."""

    def __init__(self, after_event: Callable[..., None], at_end: Callable[..., None]) -> None:
        events = "on_step_end", "on_log", "on_evaluate", "on_epoch_end"
        vars(self).update(dict.fromkeys(events, after_event), on_train_end=at_end)


def _trainers_variable(callback: TrainerCallback, name: str) -> Any:
    """Return a local variable of the Trainer that is calling ``callback``, or None.

    A Trainer passes its callbacks neither itself, nor its checkpoint, nor the gradients' norm.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "self" in frame.f_code.co_varnames and name in frame.f_code.co_varnames:
            owner, value = frame.f_locals.get("self"), frame.f_locals.get(name)
            is_ours = isinstance(owner, Trainer) and callback in owner.callback_handler.callbacks
            if is_ours and value is not None:
                return value
    return None

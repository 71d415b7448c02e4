"""The callback for the Hugging Face Trainer."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from torchortho.training._callback import Attacher

_FILE = "regularizer-{}.pt"


class HuggingFaceCallback(Attacher, TrainerCallback):
    """Attaches a :class:`Regularizer` to the optimizer that a ``transformers.Trainer`` makes.

    The arguments are those of :meth:`Regularizer.attach`. The regularizer's state is saved in
    each checkpoint, and restored when training resumes from one in ``args.output_dir`` or from
    ``args.resume_from_checkpoint``.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step:
            self._resume(args, state.global_step)
        self._attach([kwargs["optimizer"]])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:  # The last evaluation and checkpoint come next.
            self._regularizer.finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._regularizer.finish()
        self._detach()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = self._regularizer.state_dict()  # Under FSDP2 every rank takes part.
        if args.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            if folder.is_dir():  # A hyperparameter search keeps its checkpoints elsewhere.
                torch.save(saved, folder / _FILE.format(self._identity))

    def _resume(self, args: Any, step: int) -> None:
        name = _FILE.format(self._identity)
        folders = [Path(args.output_dir, f"checkpoint-{step}")]
        if isinstance(args.resume_from_checkpoint, (str, Path)):
            folders.insert(0, Path(args.resume_from_checkpoint))
        for folder in folders:
            if (folder / name).is_file():
                self._regularizer.load_state_dict(torch.load(folder / name, weights_only=True))
                return
        if self._regularizer.steps == 0:
            self._regularizer.steps = step
            warnings.warn(
                f"Training resumes at step {step}, but {folders[0]} has no {name}, so the "
                "regularizer goes on from that step with a fresh state. If the checkpoint is "
                "elsewhere, name it in TrainingArguments(resume_from_checkpoint=...).",
                stacklevel=2,
            )

"""The callback for Lightning."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from torchortho.training._callback import Attacher

# The two distributions have distinct classes, and a Trainer accepts only its own.
if not TYPE_CHECKING and (
    "lightning.pytorch" not in sys.modules
    and ("pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None)
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class LightningCallback(Attacher, Callback):
    """Attaches a :class:`Regularizer` to the optimizer of a Lightning ``Trainer``.

    The arguments are those of :meth:`Regularizer.attach`. Of several optimizers it takes the one
    that holds the selected weights. The regularizer's state travels in Lightning's checkpoints.
    """

    @property
    def state_key(self) -> str:
        return f"torchortho.{self._identity}"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.optimizers:
            raise ValueError("configure_optimizers returned no optimizer to attach the penalty to.")
        self._attach(trainer.optimizers)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        # The last validation and checkpoint come next.
        if trainer.global_step >= trainer.max_steps > 0 or (last_epoch and trainer.is_last_batch):
            self._regularizer.finish()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._regularizer.finish()
        self._detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def state_dict(self) -> dict[str, Any]:
        return self._regularizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._regularizer.load_state_dict(state_dict)

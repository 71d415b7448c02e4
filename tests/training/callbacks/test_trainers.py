"""One short run of each real trainer, for the quick suite. The files beside this one are slow."""

from tests.training.callbacks.test_frameworks import (  # noqa: F401
    expected,
    fit,
    hugging_face,
    lightning,
    quiet_lightning,
    transformers,
)
from tests.training.common import assert_same


def test_the_hugging_face_trainer_ends_where_a_plain_loop_does(request, tmp_path):
    trainer = hugging_face(request.getfixturevalue("transformers"), tmp_path, "prox")
    trainer.train()
    assert_same(trainer.model.net, expected("prox"), 1e-5)


@quiet_lightning
def test_lightning_ends_where_a_plain_loop_does(request, tmp_path):
    model = fit(request.getfixturevalue("lightning"), tmp_path, "callback", "prox")[1]
    assert_same(model, expected("prox"), 1e-5)

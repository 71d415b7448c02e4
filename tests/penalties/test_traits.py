"""A penalty's traits are found once, and follow its settings."""

import copy
import gc
import pickle
import weakref

import torchortho as to
from torchortho.penalties._traits import traits_of


def test_they_are_kept_until_a_setting_changes():
    penalty = to.Orthogonality()
    assert traits_of(penalty) is traits_of(penalty) and traits_of(penalty).has("prox")
    penalty.power = 2
    assert not traits_of(penalty).has("prox")
    assert traits_of(penalty.set_params(power=1)).has("prox")


def test_they_follow_a_base_at_any_depth():
    base = to.KSupportNorm(2)
    penalty = to.Spectral(base)
    ball = to.constraints.Ball(penalty, 1.0)
    before = traits_of(ball)
    base.set_params(k=3, squared=True)
    assert traits_of(ball) is not before
    assert traits_of(penalty).squared and traits_of(penalty).family.k == 3


def test_they_follow_a_method_that_is_set_on_the_object():
    penalty = to.TraceNorm()
    assert traits_of(penalty).is_builtin
    penalty.forward = lambda W: W.sum()
    assert not traits_of(penalty).is_builtin
    del penalty.forward
    assert traits_of(penalty).is_builtin


def test_they_are_not_copied_and_keep_nothing_alive():
    penalty = to.TraceNorm()
    before = pickle.dumps(penalty)
    traits_of(penalty)
    assert pickle.dumps(penalty) == before
    for copied in copy.copy(penalty), copy.deepcopy(penalty):
        assert traits_of(copied).penalty is copied
    alive = weakref.ref(penalty)
    del penalty
    gc.collect()
    assert alive() is None

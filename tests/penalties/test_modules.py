"""A penalty as a module: the parameters that it holds, and what a subclass inherits."""

import copy
import pickle

import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn.utils import parametrize

import torchortho as to

W = torch.tensor([[1.0, 2.0], [0.5, -1.0]])


class Scaled(to.Penalty):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, w):
        return self.factor * w.abs().sum()


def number():
    return nn.Parameter(torch.tensor(2.0))


LEARNED = {
    "gamma": lambda: to.Orthogonality(gamma=number()),
    "K": lambda: to.DisjointSupport(nn.Parameter(torch.ones(2, 2))),
    "base.factor": lambda: to.Spectral(Scaled(number())),
    "1.gamma": lambda: to.L1Norm() + 2 * to.DisjointSupport(gamma=number()),
}


@pytest.mark.parametrize("name", LEARNED)
def test_a_parameter_is_trained_saved_moved_and_copied(name):
    penalty = LEARNED[name]()
    assert list(penalty.state_dict()) == [name]
    before, optimizer = penalty(W), torch.optim.SGD(penalty.parameters(), 0.01)
    before.backward()
    optimizer.step()
    assert (after := penalty(W)) < before
    for assign in (False, True):
        fresh = LEARNED[name]()
        fresh.load_state_dict(penalty.state_dict(), assign=assign)
        assert fresh(W) == after
    assert torch.func.functional_call(LEARNED[name](), penalty.state_dict(), W) == after
    for copied in clone(penalty), copy.deepcopy(penalty), pickle.loads(pickle.dumps(penalty)):
        assert copied(W) == after and repr(copied) == repr(penalty)
        assert copied.get_parameter(name) is not penalty.get_parameter(name)
    assert penalty.double().get_parameter(name).dtype == torch.float64
    assert penalty.to("meta")(W.to("meta")).is_meta


def test_a_setting_stops_being_a_parameter_in_its_own_penalty_alone():
    penalty = to.Orthogonality(gamma=number())
    fixed = copy.copy(penalty).set_params(gamma=2.0)
    assert (list(fixed.state_dict()), list(penalty.state_dict())) == ([], ["gamma"])
    assert fixed(W) == penalty(W)


def test_a_parametrization_keeps_gamma_positive():
    penalty = to.Orthogonality(gamma=nn.Parameter(torch.tensor(0.0)))
    parametrize.register_parametrization(penalty, "gamma", nn.Softplus())
    torch.testing.assert_close(penalty(W), to.Orthogonality(gamma=0.693147)(W))


def test_a_pickle_that_holds_an_unregistered_parameter_opens_with_it_registered():
    state = to.Orthogonality(gamma=2.0).__getstate__() | {"gamma": number()}
    opened = object.__new__(to.Orthogonality)
    opened.__setstate__(state)
    assert list(opened.state_dict()) == ["gamma"]


def test_an_inner_penalty_is_printed_once():
    assert repr(to.Spectral(to.KSupportNorm(2))) == "Spectral(base=KSupportNorm(k=2))"


class Tenfold(to.TraceNorm):
    def forward(self, W):
        return 10 * self.norm(W)


class Mixin:
    def forward(self, W):
        return 10 * super().forward(W)


class Mixed(Mixin, to.TraceNorm):
    pass


@pytest.mark.parametrize("kind", [Tenfold, Mixed])
def test_a_new_forward_has_none_of_its_parents_operators(kind):
    assert kind()(W) == 10 * to.TraceNorm()(W) and not kind().is_convex(2)
    for name in ("prox", "project", "dual", "lmo", "norm"):
        with pytest.raises(NotImplementedError, match=rf"Define {name} in {kind.__name__}"):
            getattr(kind(), name)(W, *[0.1] * (name == "prox"))


def test_super_reaches_the_parents_operator_through_a_new_forward():
    class WithProx(Tenfold):
        def prox(self, W, step, *, state=None):
            return super().prox(W, 10 * step)

    assert torch.equal(WithProx().prox(W, 0.125), to.TraceNorm().prox(W, 1.25))

"""Sums of penalties: their values, their settings and their errors."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone

import torchortho as to
from tests.penalties import reference as ref
from tests.penalties.cases import assert_near, value_and_gradient
from torchortho.constraints import NonNegative, Rank
from torchortho.penalties._traits import traits_of
from torchortho.training import product_penalty

TRACE, L1, GROUPS = to.TraceNorm(), to.L1Norm(), to.GroupLasso()


@pytest.mark.parametrize(
    "penalty",
    [
        TRACE + 0.2 * L1 + GROUPS * 2,
        sum([TRACE, np.float64(0.2) * L1, 2 * GROUPS]),
        2 * (0.5 * TRACE + (0.1 * L1 + GROUPS)),
        to.Sum([TRACE, to.Sum([L1, GROUPS], np.array([0.1, 1]))], [1, 2]),
    ],
)
def test_every_spelling_gives_the_weighted_sum(penalty, device):
    def reference(W):
        return ref.spectral(W, ref.l1) + 0.2 * ref.l1(W) + 2 * ref.grouped(W, ref.l1)

    W = torch.randn(4, 6, dtype=torch.float64)
    for copied in penalty, clone(penalty), pickle.loads(pickle.dumps(penalty)):
        found = value_and_gradient(copied, W.to(device))
        for ours, expected in zip(found, value_and_gradient(reference, W), strict=True):
            assert_near(ours, expected, 1e-12)
        assert repr(copied) == repr(penalty) and not copied.state_dict()
    assert traits_of(penalty).parts == ((1, TRACE), (0.2, L1), (2, GROUPS))


@pytest.mark.slow
def test_it_compiles_and_works_under_func():
    penalty, W = TRACE + 0.2 * L1, torch.randn(2, 4, 6)
    gradient = value_and_gradient(penalty, W)[1]
    assert_near(torch.func.vmap(torch.func.grad(penalty))(W), gradient, 1e-5)
    compiled = torch.compile(penalty, fullgraph=True, backend="aot_eager")
    assert_near(value_and_gradient(compiled, W)[1], gradient, 1e-5)


def test_the_parts_reduction_is_the_sums():
    W, each = torch.randn(3, 4, 6), {"reduction": "none"}
    penalty = to.TraceNorm(**each) + 2 * to.GroupLasso(**each)
    assert penalty.reduction == "none"
    assert_near(penalty(W), TRACE.norm(W) + 2 * GROUPS.norm(W), 1e-6)


def test_a_constraint_holds_whatever_its_weight():
    penalty, W = 0 * (L1 + NonNegative()), torch.ones(2, 2)
    assert (penalty(W), penalty(-W)) == (0, torch.inf)
    assert not traits_of(penalty).is_constraint
    both = traits_of(Rank(1) + NonNegative())
    assert both.is_constraint and both.distance(torch.diag(torch.tensor([1.0, -2]))) == 2


def test_set_params_reaches_the_weights_and_the_parts():
    penalty = to.KSupportNorm(2) + to.L1Norm()
    changed = clone(penalty).set_params(penalties__0__k=1, weights=[2, 3])
    assert changed(torch.ones(4)) == 20 and changed.get_params()["penalties__0__k"] == 1
    assert penalty.penalties[0].k == 2
    assert len(list(changed.set_params(penalties=[L1], weights=None).children())) == 1
    with pytest.raises(ValueError, match="no parameter 'penalties__5__k'"):
        penalty.set_params(penalties__5__k=1)


def test_the_traits_follow_a_parts_settings():
    penalty = to.Orthogonality() + L1
    assert not penalty.is_convex(3)
    penalty.penalties[0].gamma = "convex"
    assert penalty.is_convex(3)


def test_a_direct_prox_is_exact_or_raises():
    W = torch.randn(4, 6)
    assert torch.equal((4 * TRACE).prox(W, 0.25), TRACE.prox(W, 1.0))
    with pytest.raises(NotImplementedError, match="no exact prox; use ProxAdam"):
        (TRACE + L1).prox(W, 0.1)


def test_it_serves_where_its_parts_do():
    W, V = torch.randn(2, 4, 6)
    assert (2 * to.Orthogonality())(W, other=V) == 2 * to.Orthogonality()(W, other=V)
    spectral = TRACE + 2 * to.OperatorNorm()
    assert_near(product_penalty(spectral, W.T, V), spectral(W.T @ V), 1e-5)
    lifted = to.Spectral(L1 + 2 * to.KSupportNorm(np.inf, np.inf))
    assert_near(lifted(torch.stack([W, V])), spectral(W) + spectral(V), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: -0.1 * L1, ValueError, "factor must be finite and at least 0; got -0.1"),
        (lambda: to.Sum([L1], [-1]), ValueError, "at least 0"),
        (lambda: L1 * TRACE, TypeError, "real number"),
        (lambda: torch.tensor(0.1) * L1, TypeError, "real number"),
        (lambda: torch.tensor(1.0) + L1, TypeError, r"call it: loss \+ alpha"),
        (lambda: L1 + 1, TypeError, "Only penalties"),
        (lambda: L1 + to.TraceNorm, TypeError, "Only penalties"),
        (lambda: to.Sum([]), TypeError, "one or more"),
        (lambda: to.Sum(L1, TRACE), TypeError, "must be a list"),
        (lambda: to.Sum([L1, TRACE], [1]), ValueError, "must list 2"),
        (lambda: L1 + to.TraceNorm(reduction="mean"), ValueError, "reduce the batch alike"),
        (
            lambda: to.L1Norm(reduction="none") + to.TraceNorm(reduction="none"),
            ValueError,
            "vectors",
        ),
        (lambda: (L1 + TRACE)(torch.ones(3)), ValueError, r"\(\.\.\., T, d\)"),
        (lambda: (to.AtomicNorm() + TRACE)(torch.ones(3, 3)), ValueError, "two rows"),
        (lambda: to.Grouped(L1 + TRACE), TypeError, "on vectors"),
    ],
)
def test_a_bad_sum_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Weighted(to.Penalty):
    """Written for one vector."""

    def forward(self, w):
        return w.abs() @ torch.arange(len(w), dtype=w.dtype)

    def prox(self, w, step):
        return w.sign() * (w.abs() - step * torch.arange(len(w))).relu()


def test_grouped_lifts_a_users_penalty_and_a_sum():
    W = torch.tensor([[3.0, 4.0], [0.0, 2.0], [1.0, 0.0]]).expand(2, 3, 2)
    assert to.Grouped(Weighted() + L1)(W) == 2 * (4 + 8)
    assert to.Grouped(Weighted()).prox(W, 1.0).tolist() == [[[3, 4], [0, 1], [0, 0]]] * 2

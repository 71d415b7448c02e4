"""Settings, and the errors for bad arguments."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import clone

import torchortho as to

W = torch.ones(3, 4)
NORM = to.TraceNorm()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: to.Orthogonality(torch.eye(3), gamma=1), ValueError, "both K and gamma"),
        (lambda: to.Orthogonality(gamma=-1), ValueError, "gamma must be finite and at least 0"),
        (lambda: to.Orthogonality(gamma="concave"), ValueError, 'number or "convex"'),
        (lambda: to.Orthogonality(gamma="convex", power=2), ValueError, "needs power=1"),
        (lambda: to.constraints.Orthonormal(W), TypeError, r"Tensor of shape \(3, 4\)\.$"),
        (lambda: to.Orthogonality(0.5), ValueError, "pass gamma="),
        (lambda: to.Orthogonality("convex"), TypeError, "matrix of real numbers"),
        (lambda: to.Orthogonality([[1, 2], [3, 1]]), ValueError, r"K\[0, 1\] is 2"),
        (lambda: to.Orthogonality([[1, -1], [-1, 1]]), ValueError, "non-negative"),
        (lambda: to.Orthogonality([[math.nan]]), ValueError, "finite"),
        (lambda: to.Orthogonality(torch.ones(2, 3)), ValueError, "T × T"),
        (lambda: to.Orthogonality(gamma=torch.ones(2)), TypeError, "one real number"),
        (lambda: to.DisjointSupport(gamma=torch.tensor(-1.0)), ValueError, "at least 0"),
        (lambda: to.AtomicNorm(torch.ones(2, requires_grad=True)), ValueError, "no gradient"),
        (lambda: to.Orthogonality(torch.nn.Linear(3, 2).weight), ValueError, "build the penalty"),
        (lambda: to.Orthogonality(torch.eye(4))(W), ValueError, r"4 × 4 .* 3 rows.*W\.mT"),
        (lambda: to.Orthogonality(power=3), ValueError, "1 or 2"),
        (lambda: to.Orthogonality(gamma=0, target=1), ValueError, "no effect"),
        (lambda: to.Orthogonality(1 - torch.eye(2), target=1), ValueError, "no effect"),
        (lambda: to.Orthogonality(normalize=True, target=1), ValueError, "no effect"),
        (lambda: to.Orthogonality(normalize="yes"), TypeError, "True or False"),
        (lambda: to.Orthogonality(backend="cuda"), ValueError, "'triton'"),
        (lambda: to.Orthogonality(torch.eye(3))(W, other=W), ValueError, "neither K nor target"),
        (lambda: to.Orthogonality(target=1)(W, other=W), ValueError, "neither K nor target"),
        (lambda: to.Orthogonality()(W, other=W.T), ValueError, "one length"),
        (lambda: to.Orthogonality()(W, other=W.to("meta")), ValueError, "move one"),
        (lambda: to.AtomicNorm()(W), ValueError, r"\(\.\.\., 2, d\)"),
        (lambda: to.AtomicNorm((1, 0)), ValueError, "above 0"),
        (lambda: to.AtomicNorm(2), ValueError, "two positive numbers"),
        (lambda: to.KSupportNorm(0.5), ValueError, "k must be at least 1"),
        (lambda: to.KSupportNorm(math.nan), ValueError, "k must be at least 1"),
        (lambda: to.KSupportNorm("2"), TypeError, "real number"),
        (lambda: to.KSupportNorm(2, p=0.5), ValueError, "p must be at least 1"),
        (lambda: to.KSupportNorm(2, squared=1), TypeError, "True or False"),
        (lambda: to.KSupportNorm(2, reduction="max"), ValueError, "'mean'"),
        (lambda: to.BoxNorm(1, 1, 2), ValueError, "0 ≤ a < b"),
        (lambda: to.ClusterNorm(0, 1, 2, mean_weight=-1), ValueError, "mean_weight"),
        (lambda: to.Spectral(NORM), TypeError, "on vectors"),
        (lambda: to.Spectral(to.KSupportNorm), TypeError, "must be a Penalty"),
        (lambda: to.TraceNorm(method="qr"), ValueError, "'gram'"),
        (lambda: NORM(torch.nn.Linear(2, 2)), TypeError, r"\.weight"),
        (lambda: NORM(W.numpy()), TypeError, "as_tensor"),
        (lambda: NORM(W.long()), TypeError, "torch.int64"),
        (lambda: NORM(W.to_sparse()), TypeError, "to_dense"),
        (lambda: NORM(W[0]), ValueError, r"shape \(4,\)"),
        (lambda: NORM(W[:0]), ValueError, "T, d ≥ 1"),
        (lambda: NORM.prox(W, -0.1), ValueError, "step must be finite and at least 0"),
        (lambda: NORM.prox(W, math.nan), ValueError, "step"),
        (lambda: NORM.prox(W, None), TypeError, "step"),
        (lambda: NORM.prox(W, torch.tensor(-1.0)), ValueError, "got -1"),
        (lambda: NORM.prox(W, torch.ones(3)), ValueError, r"batch shape \(\)"),
        (lambda: NORM.project(W, math.inf), ValueError, "radius"),
        (lambda: NORM.lmo(W, -1), ValueError, "radius"),
        (lambda: NORM.set_params(k=2), ValueError, "no parameter 'k'"),
        (lambda: to.Penalty()(W), NotImplementedError, "forward"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_changed_settings_take_effect():
    penalty = to.SpectralKSupportNorm(1)
    assert penalty(torch.eye(4)) == 4
    assert penalty.set_params(k=np.int64(4))(torch.eye(4)) == 2
    penalty.squared = True
    assert penalty(3 * torch.eye(4)) == 18
    assert repr(to.Orthogonality(gamma=0, power=2)) == "Orthogonality(gamma=0, power=2)"


def test_a_refused_setting_changes_nothing():
    penalty = to.BoxNorm(0.1, 1.0, 2)
    with pytest.raises(ValueError, match="a < b"):
        penalty.set_params(k=3, a=2.0)
    assert penalty.get_params() == to.BoxNorm(0.1, 1.0, 2).get_params()
    assert penalty.set_params(a=2.0, b=3.0).a == 2


def test_a_clone_has_its_own_base():
    penalty = to.Spectral(to.KSupportNorm(2, squared=True))
    copied = clone(penalty).set_params(base__k=3)
    assert (penalty.base.k, copied.get_params()["base__k"], copied.squared) == (2, 3, True)


def test_importing_and_using_a_penalty_loads_nothing_heavy():
    script = (
        "import sys, torch, torchortho\n"
        "torchortho.Orthogonality()(torch.ones(2, 2, requires_grad=True)).backward()\n"
        "print({'cvxpy', 'sklearn', 'matplotlib', 'triton', 'torch._dynamo'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.strip() == "set()"


def test_spectral_has_no_squared_of_its_own():
    with pytest.raises(AttributeError, match=r"set base\.squared"):
        to.Spectral(to.KSupportNorm(2)).squared = True


@pytest.mark.parametrize("penalty", [to.Orthogonality(), to.DisjointSupport()])
def test_state_must_be_a_dict(penalty):
    with pytest.raises(TypeError, match="state must be a dict"):
        penalty.prox(W, 0.1, state=[])


def test_a_subclass_with_other_arguments_can_be_printed():
    class Rank(to.SpectralKSupportNorm):
        def __init__(self, rank):
            super().__init__(k=rank)

    assert repr(Rank(3)).startswith("Rank(k=3")


@pytest.mark.parametrize(
    "penalty",
    [
        *(to.Orthogonality(), NORM, to.GroupLasso(), to.KSupportNorm(2), to.Coherence()),
        *(to.functional.trace_norm, to.functional.coherence),
    ],
)
@pytest.mark.parametrize(
    "layer", [torch.nn.Conv2d(2, 4, (1, 3)), torch.nn.Conv3d(2, 4, 1)], ids=repr
)
def test_a_convolutions_bare_weight_is_refused_and_both_remedies_work(penalty, layer):
    with pytest.raises(ValueError, match="as_matrix"):
        penalty(layer.weight)
    assert penalty(layer.weight[:]) == penalty(layer.weight.detach())
    assert penalty(to.as_matrix(layer.weight, "conv")) == penalty(layer.weight.flatten(1))


def test_what_ignores_the_layout_takes_a_convolutions_bare_weight():
    weight = torch.nn.Conv2d(2, 4, 3).weight
    torch.testing.assert_close(to.L1Norm()(weight), weight.abs().sum())
    assert torch.equal(to.constraints.NonNegative().prox(weight), weight.relu())

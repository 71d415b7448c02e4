import copy
import math
import pickle

import pytest
import torch

from torchortho import AtomicDualSDP, AtomicNorm

pytest.importorskip("cvxpylayers")

LAYER = AtomicDualSDP()
SPECIAL = {
    "equal rows": [[1, 2, 3], [1, 2, 3]],
    "opposite rows": [[1, 2, 3], [-1, -2, -3]],
    "parallel rows": [[1, 2, 3], [2, 4, 6]],
    "nearly equal rows": [[1, 2, 3], [1, 2, 3 + 1e-7]],
    "zero row": [[0, 0, 0], [1, -2, 2]],
    "orthonormal rows": [[1, 0], [0, 1]],
    "one column": [[3], [-4]],
    "one column, tied": [[2], [2]],
    "one column, zero row": [[0], [-2]],
}


def assert_maximising_atom(atom, X):
    ones = X.new_ones(X.shape[:-2])
    torch.testing.assert_close(atom.square().sum((-2, -1)), ones, rtol=0, atol=1e-12)
    assert (atom[..., 0, :] * atom[..., 1, :]).sum(-1).abs().max() < 1e-12
    torch.testing.assert_close((atom * X).sum((-2, -1)), AtomicNorm().dual(X), rtol=1e-9, atol=0)


@pytest.mark.parametrize("d", [1, 2, 3, 200])
def test_agrees_with_the_closed_form_at_every_scale(d, device):
    scales = torch.tensor([1e-100, 1e-6, 1e-3, 1, 1e3, 1e6, 1e100], dtype=torch.float64)
    X = (torch.randn(3, 7, 2, d, dtype=torch.float64) * scales[:, None, None]).to(device)
    torch.testing.assert_close(LAYER(X), AtomicNorm().dual(X), rtol=1e-9, atol=0)
    atom = LAYER.atom(X)
    assert_maximising_atom(atom, X)
    torch.testing.assert_close(atom, -AtomicNorm().lmo(X), rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", SPECIAL)
def test_degenerate_inputs_have_an_atom_as_their_gradient(name, device):
    X = torch.tensor(SPECIAL[name], dtype=torch.float64, device=device, requires_grad=True)
    value = LAYER(X)
    value.backward()
    torch.testing.assert_close(value, AtomicNorm().dual(X), rtol=1e-9, atol=0)
    assert_maximising_atom(LAYER.atom(X), X)
    assert_maximising_atom(X.grad, X)


@pytest.mark.parametrize("d", [1, 4])
def test_zero(d, device):
    X = torch.zeros(2, d, dtype=torch.float64, device=device, requires_grad=True)
    value = LAYER(X)
    value.backward()
    assert value == 0 and not X.grad.any()
    assert_maximising_atom(LAYER.atom(X), X)


def test_no_atom_does_better():
    X = torch.randn(2, 2, dtype=torch.float64)
    turn, share = torch.cartesian_prod(*[torch.linspace(0, 2 * math.pi, 500).double()] * 2).T
    first = torch.stack([turn.cos(), turn.sin()], -1) @ X[0] * share.cos()
    second = torch.stack([-turn.sin(), turn.cos()], -1) @ X[1] * share.sin()
    assert 0 <= LAYER(X) - (first + second).max() < 1e-4


def test_derivatives_match_finite_differences():
    X = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(LAYER, X)
    assert torch.autograd.gradcheck(LAYER.atom, X, eps=1e-4)
    assert torch.autograd.gradgradcheck(LAYER, X, eps=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dtypes(dtype, device):
    X = torch.randn(3, 2, 5, device=device).to(dtype).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        value = LAYER(X)
    value.sum().backward()
    torch.testing.assert_close(value, AtomicNorm().dual(X.float()), rtol=1e-6, atol=0)
    torch.testing.assert_close(X.grad, LAYER.atom(X))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_item_spoils_only_itself(bad, device):
    X = torch.randn(3, 2, 4, device=device)
    X[1, 0, 0] = bad
    X.requires_grad_()
    value = LAYER(X)
    value.sum().backward()
    assert value[1].isnan() and LAYER.atom(X)[1].isnan().all()
    torch.testing.assert_close(value[::2], AtomicNorm().dual(X[::2]))
    torch.testing.assert_close(X.grad[::2], LAYER.atom(X[::2]))


@pytest.mark.parametrize("X", [torch.zeros(4, 0, 2, 3), torch.zeros(4, 2, 3, device="meta")])
def test_inputs_with_no_data(X):
    assert LAYER(X).shape == X.shape[:-2] and LAYER(X).device == X.device
    assert LAYER.atom(X).shape == X.shape


def test_is_a_stateless_module():
    X = torch.randn(2, 3)
    with torch.inference_mode():
        value = LAYER(X)
    assert not LAYER.state_dict()
    assert pickle.loads(pickle.dumps(LAYER))(X) == value == copy.deepcopy(LAYER)(X)


def test_bad_inputs():
    with pytest.raises(ValueError, match=r"two rows.*\(5, 2\).*mT"):
        LAYER(torch.zeros(5, 2))
    with pytest.raises(ValueError, match="shape"):
        LAYER.atom(torch.zeros(2))
    with pytest.raises(TypeError, match="int64"):
        LAYER(torch.zeros(2, 3, dtype=torch.int64))

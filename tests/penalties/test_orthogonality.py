"""What is particular to ``Orthogonality``: tiles, rounding noise, cross pairs and convexity."""

import subprocess
import sys

import pytest
import torch
from torch.func import grad, vmap

import torchortho as to
from tests.penalties import reference as ref
from tests.penalties.cases import assert_near, over, value_and_gradient
from tests.stand_in import Recorder
from torchortho._kernels import tiles


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "tile_side", lambda device: 2)


def orthonormal(T, d, device):
    return torch.linalg.qr(torch.randn(d, T, dtype=torch.float64)).Q.T.to(device, torch.float32)


@over(lambda case: isinstance(case.penalty, to.Orthogonality))
def test_many_tiles_give_what_one_does(case, device, request):
    W = torch.cat([case.draw(3), case.awkward()]).to(device)
    W[0, 3, 1] = torch.nan

    def per_item(W):
        return case.function(W, "none")

    value, gradient = value_and_gradient(per_item, W)
    request.getfixturevalue("small_tiles")
    tiled, slope = value_and_gradient(per_item, W)
    torch.testing.assert_close((tiled, per_item(W)), (value, value), equal_nan=True)
    torch.testing.assert_close(slope[1:], gradient[1:])
    assert slope[0].isnan().any()


@pytest.mark.parametrize("T", [40, 800])
@pytest.mark.parametrize("options", [{"gamma": 0}, {"normalize": True}, {"target": 1.0}])
def test_rounding_noise_has_no_gradient(T, options, device):
    value, gradient = value_and_gradient(to.Orthogonality(**options), orthonormal(T, 832, device))
    assert value == 0 and not gradient.any()


def test_a_product_just_above_the_noise_counts(device):
    W = torch.tensor([[1e6, 0.0], [1e-11, 1e-6]], device=device)
    value, gradient = value_and_gradient(to.Orthogonality(gamma=0), W)
    assert value.item() == pytest.approx(1e-5)
    assert torch.equal(gradient, W.flip(0))


def test_half_precision_rows_are_judged_by_float32s_noise(device):
    W = torch.tensor([[1.0, 0.0], [2.0**-12, 1.0]], device=device, dtype=torch.bfloat16)
    assert to.Orthogonality(gamma=0)(W) == 2.0**-12


def test_a_small_strength_keeps_a_float16_gradient_finite(device):
    W = torch.full((40, 3), 4000.0, device=device, dtype=torch.float16)
    gradient = value_and_gradient(lambda W: 1e-3 * to.Orthogonality()(W), W)[1]
    assert_near(gradient, torch.full((40, 3), 160.0), 1e-3)


@pytest.mark.parametrize(
    "options", [{"gamma": 0}, {"gamma": 0.5, "target": 2.0}, {"normalize": True}]
)
@pytest.mark.parametrize("lengths", ["even", "one long", "mostly zero"])
def test_tall_squares_through_the_small_gram(options, lengths, device):
    W = torch.randn(2, 300, 6)
    if lengths == "one long":
        W[:, 7] *= 1e5
    elif lengths == "mostly zero":
        W[:, 3:] = 0
    K = ref.uniform(300, options.get("gamma", 1))
    rest = {name: value for name, value in options.items() if name != "gamma"}
    value, gradient = value_and_gradient(to.Orthogonality(power=2, **options), W.to(device))
    expected, slope = value_and_gradient(
        lambda W: sum(ref.orthogonality(item, K, 2, **rest) for item in W), W.double()
    )
    assert_near(value, expected, 1e-5)
    for rows in (slice(None), slice(7, 8)):
        live = W[:, rows].any(-1, keepdim=True)
        assert_near(gradient.cpu()[:, rows], slope[:, rows] * live, 1e-5)


@pytest.mark.parametrize("penalty", [to.Orthogonality, to.DisjointSupport])
@pytest.mark.parametrize("between", [None, 0.0, 0.5])
def test_no_array_is_t_by_t(penalty, between):
    T = 2048
    K = None if between is None else to.couplings.groups(torch.arange(T) % 3, between=between)
    with Recorder() as seen:
        value_and_gradient(penalty(K), torch.randn(T, 4))
    assert seen.largest <= T * T // 8


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("options", [{}, {"power": 2, "average": True}, {"normalize": True}])
def test_cross_pairs(tiled, options, device, request):
    if tiled:
        request.getfixturevalue("small_tiles")
    W, V = torch.randn(3, 4, 6, dtype=torch.float64), torch.randn(5, 6, dtype=torch.float64)
    penalty = to.Orthogonality(**options)

    def reference(W, V):
        return sum(ref.cross(item, V, **options) for item in W)

    expected = grad(reference, argnums=(0, 1))(W, V)
    A, B = W.to(device), V.to(device)
    assert_near(penalty(A, other=B), reference(W, V), 1e-12)
    for side in (0, 1):
        assert_near(grad(penalty, argnums=side)(A, B), expected[side], 1e-12)
    both = grad(lambda A, B: vmap(penalty, (0, None))(A, B).sum(), argnums=(0, 1))(A, B)
    for ours, theirs in zip(both, expected, strict=True):
        assert_near(ours, theirs, 1e-12)


@pytest.mark.parametrize("options", [{}, {"power": 2, "normalize": True, "average": True}])
def test_no_other_rows_give_the_empty_sum(options, device):
    W, V = (torch.randn(2, n, 8, device=device, requires_grad=True) for n in (4, 0))
    values = to.Orthogonality(**options, reduction="none")(W, other=V)
    of_W, of_V = torch.autograd.grad(values.sum(), (W, V))
    assert values.tolist() == [0, 0] and not of_W.any() and of_V.shape == V.shape
    with pytest.raises(ValueError, match="rows must have one length"):
        to.Orthogonality(**options)(W, other=V[..., :7])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident memory")
def test_the_value_alone_holds_a_few_tiles():
    """Freed tiles can stay resident without torch knowing, so this asks the system."""
    script = """
import resource, torch, torchortho
W, start = torch.randn(30_000, 16), resource.getrusage(0).ru_maxrss
for _ in range(4):
    torchortho.Orthogonality(gamma=0)(W)
print(resource.getrusage(0).ru_maxrss - start)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 100 * 1024


def test_cross_pairs_with_a_frozen_half_precision_or_zero_side(device):
    Q = orthonormal(12, 64, device)
    for W in (Q[:4], 0 * Q[:4]):
        value, gradient = value_and_gradient(lambda W: to.Orthogonality()(W, other=Q[4:]), W)
        assert value == 0 and not gradient.any()
    V = torch.randn(3, 64, device=device).bfloat16()
    assert_near(to.functional.orthogonality(Q, other=V), ref.cross(Q.double(), V.double()), 1e-6)


@pytest.mark.parametrize(
    ("penalty", "convex"),
    [
        (to.Orthogonality(gamma=3), True),
        (to.Orthogonality(gamma=2.999), False),
        (to.Orthogonality(gamma="convex"), True),
        (to.Orthogonality(torch.full((4, 4), 0.1).fill_diagonal_(0.3)), True),
        (to.Orthogonality(power=2), True),
        (to.Orthogonality(power=2, gamma=0.9), False),
        (to.Orthogonality(gamma=9, target=1.0), False),
        (to.Orthogonality(gamma=9, normalize=True), False),
        (to.Orthogonality(to.couplings.groups([0, 0, 1, 1])), True),
        (to.DisjointSupport(), True),
        (to.DisjointSupport(gamma=0.999), False),
    ],
)
def test_is_convex(penalty, convex):
    assert penalty.is_convex(4) is convex


def test_the_convexity_limit_is_sharp():
    """Just under γ = T − 1, the penalty curves downward between two regular simplices."""
    simplex = torch.eye(4, dtype=torch.float64) - 0.25
    sideways = torch.full((4, 1), 0.1, dtype=torch.float64)
    ends = [torch.cat([simplex, sign * sideways], 1) for sign in (1, -1)]
    for gamma, below in [(2.9, False), (3.1, True)]:
        penalty = to.Orthogonality(gamma=gamma)
        assert bool(penalty(sum(ends) / 2) < penalty(ends[0])) is below


def test_the_unsquared_penalty_is_the_frobenius_distance_and_flat_at_zero():
    penalty, W = to.Orthogonality(power=2, target=1, squared=False), torch.randn(3, 5)
    torch.testing.assert_close(penalty(W), (W @ W.T - torch.eye(3)).norm())
    value, gradient = value_and_gradient(penalty, torch.eye(3, 5))
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"target": 2.0, "average": True}])
def test_unsquared_is_the_root_of_twice_the_value(options):
    root, whole = (to.Orthogonality(**options, squared=x) for x in (False, True))
    W, V = torch.randn(2, 3, 5)
    torch.testing.assert_close(root(W), (2 * whole(W)).sqrt())
    if "target" not in options:
        torch.testing.assert_close(root(W, other=V), (2 * whole(W, other=V)).sqrt())
    with pytest.raises(NotImplementedError, match="prox"):
        root.prox(W, 0.1)

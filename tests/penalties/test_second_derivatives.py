"""Second derivatives and forward mode, against differences of the gradient."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import torchortho as to
from tests.penalties import reference as ref
from tests.penalties.cases import DENSE, assert_near, over, value_and_gradient
from tests.penalties.test_spectral import with_spectrum
from tests.penalties.test_values import per_item
from torchortho import functional
from torchortho.training import product_penalty

#: One case for each twin.
ROUTES = {
    "orthogonality-cosines",
    "coherence",
    "disjoint-groups",
    "atomic-weighted",
    "k-support-2.5-1.5",
    "box-0.2-2.0-2.5",
    "spectral-k-gram",
    "low-rank",
    "l1",
    "group-k-squared",
}


def hvp(function, W, V):
    return torch.autograd.functional.vhp(function, W, V)[1]


def differenced(function, W, V, step=1e-6):
    ahead, behind = (value_and_gradient(function, W + s * V)[1] for s in (step, -step))
    return (ahead - behind) / (2 * step)


def assert_curves_as_its_gradient_does(function, W, tolerance=1e-6):
    V = torch.randn_like(W)
    expected = differenced(function, W, V)
    scale = max(expected.abs().max(), 1)
    assert_near(hvp(function, W, V), expected, tolerance, scale)
    return V, expected, scale


@over()
def test_gradgradcheck_and_forward_mode(case, device):
    W = case.draw(2, device=device).requires_grad_()
    assert torch.autograd.gradgradcheck(per_item(case), W, fast_mode=True)
    V = torch.randn_like(W)
    value, gradient = value_and_gradient(case.penalty, W)
    pushed = jvp(case.penalty, (W.detach(),), (V,))
    assert pushed[0] == value
    assert_near(pushed[1], (gradient * V).sum(), 1e-11, gradient.norm())


@pytest.mark.slow
@over()
def test_gradgradcheck_batched_and_forward_over_reverse(case, device):
    W = case.draw(2, device=device).requires_grad_()
    assert torch.autograd.gradgradcheck(
        per_item(case), W, fast_mode=True, check_fwd_over_rev=True, check_batched_grad=True
    )


@pytest.mark.slow
@over(lambda case: case.name in ROUTES)
def test_every_nesting_gives_one_hessian(case, device):
    W, f = case.draw(2, device=device), case.penalty
    V, expected, scale = assert_curves_as_its_gradient_does(f, W)
    matrix = hessian(f)(W[0])
    assert_near(torch.tensordot(matrix, V[0], case.axes), expected[0], 1e-6, scale)
    for outer, inner in [(jacrev, jacrev), (jacrev, jacfwd), (jacfwd, jacfwd)]:
        assert_near(outer(inner(f))(W[0]), matrix, 1e-9, scale)
    assert_near(vmap(hessian(f))(W)[0], matrix, 1e-9, scale)
    mapped = grad(lambda W: (vmap(grad(f))(W) * V).sum())(W)
    assert_near(mapped, expected, 1e-6, scale)
    assert_near(hvp(lambda W: vmap(f)(W).sum(), W, V), expected, 1e-6, scale)
    assert_near(hvp(lambda W: checkpoint(f, W, use_reentrant=False), W, V), expected, 1e-6, scale)
    assert_near(torch.autograd.functional.hvp(f, W, V)[1], expected, 1e-6, scale)
    with torch.no_grad(), forward_ad.dual_level():
        slope = forward_ad.unpack_dual(f(forward_ad.make_dual(W, V))).tangent
    assert_near(slope, (grad(f)(W) * V).sum(), 1e-9, scale)


@pytest.mark.slow
@over()
def test_finite_at_ties_and_zeros_and_alike_in_float32(case, device):
    W = torch.cat([case.awkward(), 0 * case.draw(1), case.draw(1)]).to(device, torch.float32)
    V = torch.randn_like(W)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        narrow = hvp(case.penalty, W, V)
    expected = hvp(case.penalty, W[-1].double(), V[-1].double())
    assert narrow.isfinite().all()
    assert_near(narrow[-1], expected, 1e-4, max(expected.abs().max(), 1))


@pytest.mark.slow
@over(lambda case: case.has_norm)
def test_norms_and_duals(case, device):
    W = case.draw(device=device)
    assert_curves_as_its_gradient_does(case.penalty.norm, W)
    if case.operators == "norm":
        assert_curves_as_its_gradient_does(case.penalty.dual, W)


@pytest.mark.parametrize("shape", [(4, 6), (6, 4), (4, 4)])
@pytest.mark.parametrize(
    ("penalty", "sigma"),
    [
        (to.TraceNorm(), [1, 1, 1, 1]),
        (to.TraceNorm(squared=True), [2, 2, 1, 1]),
        (to.SpectralKSupportNorm(3, squared=True), [5, 5, 1, 1]),
        (to.SpectralKSupportNorm(3, 3.0), [5, 5 + 1e-11, 1, 1 - 1e-7]),
        (to.SpectralKSupportNorm(9, squared=True), [2, 2, 0, 0]),
        (to.SpectralKSupportNorm(9, squared=True), [0, 0, 0, 0]),
        (to.SpectralBoxNorm(0.5, 2.0, 1), [3, 3, 0, 0]),
        (to.LowRank(2), [1, 1, 1, 1]),
        (to.LowRank(2), [9, 1, 1, 1]),
    ],
)
def test_smooth_points_with_tied_or_zero_singular_values(penalty, sigma, shape, device):
    W = with_spectrum(sigma, *shape, device)
    V, expected, scale = assert_curves_as_its_gradient_does(penalty, W, 1e-5)
    assert_near(hvp(penalty, W.float(), V.float()), expected, 1e-5, scale)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_at_deficient_rank_the_trace_norm_curves_as_its_truncated_gradient(dtype):
    W = with_spectrum([2, 1, 0, 0], 4, 6)
    V = torch.randn_like(W)

    def truncated(W):
        return torch.linalg.svdvals(W)[:2].sum()

    assert_near(hvp(to.TraceNorm(), W.to(dtype), V.to(dtype)), differenced(truncated, W, V), 1e-5)


@pytest.mark.parametrize(
    ("penalty", "curvature"),
    [
        (to.Orthogonality(gamma=3), 3),
        (to.Orthogonality(power=2, target=1), -2),
        (to.Orthogonality(normalize=True, power=2), 0),
        (to.DisjointSupport(gamma=3), 3),
        (to.KSupportNorm(9, squared=True), 1),
        (to.BoxNorm(0.5, 2, 9, squared=True), 0.5),
        (to.TraceNorm(), 0),
    ],
)
def test_at_zero_only_the_smooth_part_curves(penalty, curvature):
    V = torch.randn(3, 4, dtype=torch.float64)
    assert_near(hvp(penalty, 0 * V, V), curvature * V, 1e-12, 1)


@pytest.mark.parametrize("options", [{}, {"power": 2}, {"power": 2, "normalize": True}])
def test_cross_pairs_have_mixed_derivatives(options):
    W, V = (torch.randn(*n, 4, dtype=torch.float64, requires_grad=True) for n in [(2, 3), (5,)])
    penalty = to.Orthogonality(**options)
    assert torch.autograd.gradgradcheck(penalty, (W, V), fast_mode=True, check_fwd_over_rev=True)

    def mixed(f):
        def inner(V):
            gradient, value = torch.func.grad_and_value(f)(W[0].detach(), V)
            return gradient.square().sum() + value

        return grad(inner)(V.detach())

    assert_near(mixed(penalty), mixed(lambda W, V: ref.cross(W, V, **options)), 1e-12)


class LogDet(to.Penalty):
    def __init__(self):
        super().__init__()
        self.floor = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, w):
        return (w.square() + self.floor).log().sum()


def test_a_users_base_and_its_parameter():
    base, W = LogDet(), with_spectrum([2, 2, 0], 3, 5).requires_grad_()

    def by_hand(W):
        return torch.logdet(W @ W.T + base.floor * torch.eye(3))

    def derivatives(f):
        (gradient,) = torch.autograd.grad(f(W), W, create_graph=True)
        return torch.autograd.grad(gradient.sin().sum(), (W, base.floor))

    torch.testing.assert_close(derivatives(to.Spectral(base)), derivatives(by_hand))


@pytest.mark.slow
@pytest.mark.parametrize("sides", [(6, 3, 5), (2, 3, 5), (5, 4, 3)])
def test_products_of_factors(sides):
    m, r, n = sides
    B, A = (torch.randn(2, *s, dtype=torch.float64, requires_grad=True) for s in [(m, r), (r, n)])
    for penalty in (to.TraceNorm(), to.SpectralBoxNorm(0.2, 2.0, 1.5, squared=True)):

        def factored(B, A, penalty=penalty):
            return product_penalty(penalty, B, A, scaling=0.7)

        assert torch.autograd.gradgradcheck(
            factored, (B, A), fast_mode=True, check_fwd_over_rev=True
        )


@pytest.mark.parametrize("columns", [0, 1, 3])
def test_products_of_deficient_rank_curve_as_the_dense_matrix_does(columns):
    B = torch.eye(6, 3, dtype=torch.float64) * (torch.arange(3) < columns)
    A = with_spectrum([1, 1, 1], 3, 5)
    directions = torch.randn_like(B), torch.randn_like(A)
    for penalty in (to.TraceNorm(), to.SpectralKSupportNorm(9, squared=True)):
        ours = hvp(lambda B, A, p=penalty: product_penalty(p, B, A), (B, A), directions)
        dense = hvp(lambda B, A, p=penalty: p(B @ A), (B, A), directions)
        torch.testing.assert_close(ours, dense)


@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_a_third_derivative_is_right_or_raises(mode):
    def third(f, W):
        V = torch.ones_like(W).cumsum(0)
        return mode(mode(mode(lambda t: f(W + t * V))))(torch.zeros((), dtype=W.dtype))

    W = torch.randn(3, 4, dtype=torch.float64)
    expected = third(lambda W: ref.orthogonality(W, ref.uniform(3, 1), 2), W)
    assert_near(third(to.Orthogonality(power=2), W), expected, 1e-12)
    with pytest.raises(NotImplementedError, match="a third was"):
        third(to.TraceNorm(), W)


@pytest.mark.parametrize("method", ["polar", "polar-fast"])
def test_the_polar_methods_refuse(method):
    W, penalty = torch.randn(4, 6), to.TraceNorm(method=method)
    for derivative in (jacfwd(penalty), jacrev(jacrev(penalty)), lambda W: hvp(penalty, W, W)):
        with pytest.raises(NotImplementedError, match='use method="auto"'):
            derivative(W)


@pytest.mark.parametrize(
    ("function", "reference", "options"),
    [
        (functional.orthogonality, ref.orthogonality, {}),
        (functional.orthogonality, ref.orthogonality, {"power": 2, "target": 1.0, "average": True}),
        (functional.orthogonality, ref.orthogonality, {"normalize": True}),
        (functional.disjoint_support, ref.disjoint, {}),
    ],
)
def test_a_tensor_gamma_or_K_gets_its_derivatives(function, reference, options):
    W, gamma = torch.randn(5, 7, dtype=torch.float64), torch.tensor(0.3, dtype=torch.float64)
    pairs = [
        (lambda W, g: function(W, gamma=g, **options), lambda g: ref.uniform(5, g), gamma),
        (lambda W, K: function(W, K, **options), lambda K: K, DENSE),
    ]
    for ours, matrix, coupling in pairs:

        def exact(W, coupling, matrix=matrix):
            return reference(W, matrix(coupling), **options)

        for derivative in (jacrev, jacfwd, hessian):
            expected = derivative(exact, argnums=(0, 1))(W, coupling)
            torch.testing.assert_close(derivative(ours, argnums=(0, 1))(W, coupling), expected)


@pytest.mark.parametrize("kind", [to.Orthogonality, to.DisjointSupport])
@pytest.mark.parametrize("name", ["gamma", "K"])
def test_a_learned_coupling_is_followed_and_never_dropped(kind, name):
    learned = torch.nn.Parameter(DENSE.clone() if name == "K" else torch.tensor(6.0).double())
    penalty, W = kind(**{name: learned}), torch.randn(5, 7, dtype=torch.float64)
    assert len(penalty.state_dict()) == 1
    penalty(W).backward()
    with torch.no_grad():
        learned += 0.01 * learned.grad
    fixed = kind(**{name: learned.tolist()})
    assert_near(penalty(W), fixed(W), 1e-12)
    assert_near(penalty.norm(W), fixed.norm(W), 1e-12)
    assert penalty.is_convex(5) == fixed.is_convex(5)
    assert torch.autograd.grad(penalty.norm(W), learned)[0].all()
    shrunk = penalty.prox(W, 0.01)
    assert_near(shrunk, fixed.prox(W, 0.01), 1e-9)
    with pytest.raises(NotImplementedError, match="no derivative in gamma or K"):
        shrunk.sum().backward()
    with torch.no_grad():
        learned.neg_()
    assert penalty(W).isnan()

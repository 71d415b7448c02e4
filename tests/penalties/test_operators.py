"""Properties that characterise each prox, dual, LMO and projection."""

import pytest
import torch
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint

from tests.penalties.cases import assert_near, over, value_and_gradient
from torchortho import KSupportNorm, LowRank


def has_prox(case):
    return bool(case.operators)


def is_norm(case):
    return case.operators == "norm"


def has_ball(case):
    return case.operators in ("norm", "seminorm")


def inputs(case, device):
    return torch.cat([case.draw(3), case.awkward(), 0 * case.draw(1)]).to(device)


def inner(case, A, B):
    return (A * B).flatten(-case.axes).sum(-1)


def tolerance(case):
    # A float64 Gram matrix resolves singular values only to the root of float64's precision.
    return 1e-6 if getattr(case.penalty, "method", None) == "gram" else 1e-9


def assert_supports(case, X, pull, strength, scale):
    """Check that ``pull`` is a subgradient of ``strength``·‖·‖ at X, by Hölder's equality."""
    slack = tolerance(case) * scale
    if case.operators == "seminorm":
        assert pull.mean(-2).abs().max() <= slack
        pull = pull - pull.mean(-2, keepdim=True)
        pull = pull - pull.mean(-2, keepdim=True)
    assert (case.penalty.dual(pull) <= strength + slack).all()
    assert_near(inner(case, pull, X), strength * case.penalty.norm(X), slack, scale=1)


@over(has_ball)
@pytest.mark.parametrize("step", [1e-7, 0.3, 2.0, 1e4])
def test_prox_meets_moreaus_identity(case, step, device):
    """Z − prox(Z) is the projection of Z on the dual ball, or the dual's prox if squared."""
    Z = inputs(case, device)
    X = case.penalty.prox(Z, step)
    strength = step * (case.penalty.norm(X) if case.penalty.squared else 1)
    assert_supports(case, X, Z - X, strength, 10 if step < 10 else 1000)


@over(has_ball)
@pytest.mark.parametrize("radius", [0.0, 1e-20, 0.3, 2.5, 1e4])
def test_projection_is_feasible_and_nearest(case, radius, device):
    Z = inputs(case, device)
    X = case.penalty.project(Z, radius)
    expected = case.penalty.norm(Z).clamp_max(radius)
    slack = 1e-14 if case.operators == "seminorm" else 0
    torch.testing.assert_close(case.penalty.norm(X), expected, rtol=tolerance(case), atol=slack)
    pull = Z - X
    if case.operators == "seminorm":
        pull = pull - pull.mean(-2, keepdim=True)
        pull = pull - pull.mean(-2, keepdim=True)
    assert_supports(case, X, Z - X, case.penalty.dual(pull), 10)


@over(has_prox)
@pytest.mark.parametrize("step", [0.05, 0.4, 3.0])
def test_no_nearby_point_beats_the_prox(case, step, device):
    Z = case.draw(device=device)
    X = case.penalty.prox(Z, step).cpu()

    def objective(X):
        return (X - Z.cpu()).square().sum() / 2 + step * case.reference(X)

    rivals = [X * 1.001, X * 0.999, 0 * X, Z.cpu(), X + 1e-3 * (Z.cpu() - X)]
    rivals += [X + size * case.draw() for size in (1e-2, 1e-5)]
    rivals += [X * (1 + size * case.draw()) for size in (1e-2, 1e-4)]
    assert objective(X) <= min(map(objective, rivals)) + 1e-9


@over(is_norm)
def test_lmo_attains_the_dual_norm(case, device):
    G = inputs(case, device)
    S = case.penalty.lmo(G, 2.0)
    assert (case.penalty.norm(S) <= 2 + 10 * tolerance(case)).all()
    assert_near(inner(case, S, G), -2 * case.penalty.dual(G), tolerance(case))
    assert_near(value_and_gradient(case.penalty.dual, G[:3])[1], -S[:3] / 2, tolerance(case))
    # The norm's own gradient has dual norm 1, which ties the dual to the checked value.
    slope = value_and_gradient(case.penalty.norm, G[:3])[1]
    assert_near(case.penalty.dual(slope), torch.ones(3), tolerance(case))


@over(has_prox)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_extreme_scales(case, dtype, device):
    Z = case.draw(2, device=device, dtype=dtype)
    penalty, near = case.penalty, 1e-8 if dtype == torch.float64 else 1e-5
    for scale in (1e-12, 1e12, 1e-30, 1e30):
        step = 0.4 * scale ** (2 - case.degree)
        assert_near(penalty.prox(Z * scale, step) / scale, penalty.prox(Z, 0.4), near)
        if has_ball(case):
            assert_near(penalty.project(Z * scale, scale) / scale, penalty.project(Z), near)
        if is_norm(case):
            assert_near(penalty.dual(Z * scale) / scale, penalty.dual(Z), near)
            assert_near(penalty.lmo(Z * scale), penalty.lmo(Z), 10 * near)


def operators(case):
    names = ["prox"] + ["project"] * has_ball(case) + ["lmo"] * is_norm(case)
    return [getattr(case.penalty, name) for name in names]


@over(has_prox)
def test_each_item_has_its_own_amount(case, device):
    Z = case.draw(2, 2, device=device)
    original, amounts = Z.clone(), torch.tensor([[0.0, 0.25], [1.0, 4.0]], device=device)
    for operator in operators(case):
        items = zip(Z.flatten(0, 1), amounts.flatten().tolist(), strict=True)
        singles = torch.stack([operator(item, amount) for item, amount in items])
        assert_near(operator(Z, amounts).flatten(0, 1), singles, 1e-8)
        assert operator(Z[:0], 1.0).shape == Z[:0].shape
    assert_near(case.penalty.prox(Z, 0.0), Z, 1e-13)
    assert torch.equal(Z, original)


@over(has_prox)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_dtypes_autocast_and_non_finite_items(case, dtype, device):
    Z = case.draw(3, device=device, dtype=dtype)
    Z.flatten(1)[:2, 1] = torch.tensor([torch.nan, torch.inf], dtype=dtype)
    for operator in operators(case):
        with torch.autocast(device.type, dtype=torch.bfloat16):
            X = operator(Z, 0.4)
        assert X.dtype == dtype
        assert X.flatten(1).isfinite().all(1).tolist() == [False, False, True]
        assert_near(X[2], operator(Z[2].double(), 0.4), max(1e-5, torch.finfo(dtype).eps))


@over(has_prox)
def test_operators_stay_on_the_inputs_device(case):
    Z = torch.empty(3, *case.shape, device="meta")
    for operator in operators(case):
        X = operator(Z, 0.4)
        assert (X.device, X.shape, X.dtype) == (Z.device, Z.shape, Z.dtype)


@over(lambda case: has_prox(case) and case.differentiable_prox)
def test_proxes_and_projections_are_differentiable(case, device):
    Z = case.draw(2, device=device).requires_grad_()
    amount = torch.tensor([0.3, 1.1], dtype=Z.dtype, device=device, requires_grad=True)
    for operator in operators(case)[:2]:
        assert torch.autograd.gradcheck(operator, (Z, amount), fast_mode=True, atol=1e-6)
        awkward = inputs(case, device)
        assert value_and_gradient(lambda Z: operator(Z, 0.3), awkward)[1].isfinite().all()  # noqa: B023


@over(lambda case: case.name in {"atomic", "box-0.2-2.0-2.5", "trace", "disjoint-gamma-0.3"})
def test_prox_under_func_transforms(case, device):
    Z, upstream = case.draw(2, device=device), case.draw(device=device)

    def layer(Z):
        return (case.penalty.prox(Z, 0.3) * upstream).sum()

    expected = value_and_gradient(layer, Z)[1]
    assert_near(grad(layer)(Z), expected, 1e-9)
    assert_near(grad(lambda Z: vmap(layer)(Z).sum())(Z), expected, 1e-9)


@over(lambda case: has_prox(case) and case.differentiable_prox)
def test_forward_mode_through_an_operator_matches_reverse_mode(case):
    Z, V, upstream = case.draw(3)
    amount, rate = Z.new_tensor([0.3, 0.7])
    for operator in operators(case)[:2]:
        slopes = torch.func.vjp(operator, Z, amount)[1](upstream)
        with torch.no_grad():
            tangent = torch.func.jvp(operator, (Z, amount), (V, rate))[1]
        assert_near((tangent * upstream).sum(), (slopes[0] * V).sum() + slopes[1] * rate, 1e-9, 1)


@over(lambda case: case.name in {"trace", "box-0.2-2.0-2.5"})
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("argument", [0, 1])
def test_a_second_derivative_through_forward_mode_raises(case, outer, argument):
    Z = case.draw()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        outer(torch.func.jacfwd(case.penalty.prox), argument)(Z, Z.new_tensor(0.3))


@over(lambda case: case.name in {"trace", "box-0.2-2.0-2.5"})
def test_a_hessian_through_a_prox_raises(case):
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.func.hessian(lambda Z: case.penalty.prox(Z, 0.3).sin().sum())(case.draw())


@over(lambda case: has_prox(case) and case.differentiable_prox)
def test_a_second_derivative_of_the_prox_is_right_or_raises(case, device):
    Z = case.draw(device=device).requires_grad_()
    try:
        assert torch.autograd.gradgradcheck(lambda Z: case.penalty.prox(Z, 0.3), Z, fast_mode=True)
    except NotImplementedError as error:
        assert "first derivatives only" in str(error)


@over(lambda case: is_norm(case) or (has_prox(case) and not case.differentiable_prox))
def test_an_operator_with_no_derivative_says_so(case, device):
    operator = case.penalty.lmo if is_norm(case) else case.penalty.prox
    result = operator(case.draw(device=device).requires_grad_(), 0.3)
    with pytest.raises(NotImplementedError, match="not differentiable"):
        result.sum().backward()
    with pytest.raises(NotImplementedError, match="not differentiable"):
        torch.func.jvp(lambda Z: operator(Z, 0.3), *[(case.draw(device=device),)] * 2)


@over(lambda case: case.operators != "norm")
def test_a_missing_operator_names_an_alternative(case):
    missing = {"seminorm": ["lmo"], "prox": ["dual", "lmo", "project"], "": ["norm", "prox"]}
    for name in missing[case.operators]:
        with pytest.raises(NotImplementedError, match=r"; .*(use|set|add|penalise)"):
            getattr(case.penalty, name)(case.draw(), *[0.1] * (name == "prox"))


@pytest.mark.parametrize("name", ["norm", "dual", "lmo", "project"])
def test_low_rank_names_itself_for_a_missing_operator(name):
    with pytest.raises(NotImplementedError, match=r"^LowRank has no"):
        getattr(LowRank(1), name)(torch.eye(2))


@over(lambda case: has_prox(case) and case.differentiable_prox)
def test_a_learnable_amount_has_a_slope_at_both_ends(case, device):
    Z, upstream = case.draw(device=device), case.draw(device=device)
    for operator in operators(case)[:2]:

        def layer(amount, operator=operator):
            return (operator(Z, amount) * upstream).sum()

        value, slope = value_and_gradient(layer, Z.new_zeros(()))
        assert_near(value, layer(0.0), 1e-7, scale=1)
        assert_near(slope, (layer(2e-6) - layer(1e-6)) / 1e-6, 1e-3, scale=1 + slope.abs())
        assert_near(value_and_gradient(layer, Z.new_tensor(1e6))[1], Z.new_zeros(()), 1e-9, scale=1)


@over(lambda case: case.name in {"atomic", "k-support-2.5-1.5", "trace", "cluster-mean"})
def test_a_prox_layer_can_be_checkpointed(case, device):
    Z = case.draw(2, device=device)

    def layer(Z):
        return case.penalty.prox(Z.sin(), Z.square().mean() / 4).square()

    checkpointed = value_and_gradient(lambda Z: checkpoint(layer, Z, use_reentrant=False), Z)
    assert_near(checkpointed[1], value_and_gradient(layer, Z)[1], 1e-12)


@over(lambda case: case.name in {"orthogonality-default", "orthogonality-dense", "disjoint-dense"})
def test_prox_ignores_the_default_device(case, device):
    Z = case.draw(device=device)
    with torch.device("meta"):
        X = case.penalty.prox(Z, 0.1)
    assert_near(X, case.penalty.prox(Z, 0.1), 1e-12)


@pytest.mark.parametrize("p", [1e8, 1e9, 1e12, 1e60])
def test_a_huge_p_gives_the_operators_of_infinity(p, device):
    z = torch.randn(4, 9, dtype=torch.float64, device=device)
    near, limit = KSupportNorm(2.5, p), KSupportNorm(2.5, torch.inf)
    assert_near(near.prox(z, 1.0), limit.prox(z, 1.0), 1e-6)
    assert_near(near.project(z), limit.project(z), 1e-6)

"""Every penalty under ``torch.func``, ``torch.compile``, and on devices that hold no data."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import grad, vmap

import torchortho as to
from tests.penalties.cases import FUNCTIONS, assert_near, over, value_and_gradient

#: One case for each route through the compiler; the slow suite compiles them all.
ROUTES = {"orthogonality-dense", "disjoint-groups", "k-support-3-2.0", "spectral-k"}


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield lambda function, backend="aot_eager", **options: torch.compile(
        function, fullgraph=True, backend=backend, **options
    )
    torch.compiler.reset()


@over()
def test_func_grad_and_vmap(case, device):
    W = case.draw(3, device=device)
    value, gradient = value_and_gradient(case.penalty, W)
    assert_near(grad(case.penalty)(W), gradient, 1e-12)
    assert_near(vmap(case.penalty, in_dims=-1)(W.movedim(0, -1)).sum(), value, 1e-12)
    assert_near(vmap(grad(case.penalty))(W), gradient, 1e-12)
    assert_near(grad(lambda W: vmap(case.function)(W).sum())(W), gradient, 1e-12)
    assert_near(value_and_gradient(vmap(case.penalty), W)[1], gradient, 1e-12)


@over()
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_nothing_is_read_on_the_host(case, dtype):
    def run():
        W = torch.empty(3, *case.shape, device="meta", dtype=dtype, requires_grad=True)
        value = case.penalty(W) + (case.penalty.norm(W).sum() if case.has_norm else 0)
        value.backward()
        assert (value.device.type, W.grad.shape, W.grad.dtype) == ("meta", W.shape, dtype)

    run()
    with FakeTensorMode():
        run()


@pytest.mark.parametrize("power", [1, 2])
def test_large_shapes_read_nothing_on_the_host(power):
    with FakeTensorMode():
        W = torch.empty(9000, 300, device="meta", requires_grad=True)
        penalty = to.Orthogonality(power=power, normalize=True)
        (penalty(W) + penalty(W, other=W[:5000]) + to.TraceNorm()(W)).backward()
        assert W.grad.shape == W.shape


def check_compiled(case, device, compiler, **options):
    W = case.draw(3, device=device, dtype=torch.float32)
    value, gradient = value_and_gradient(case.penalty, W)
    compiled = value_and_gradient(compiler(case.penalty, **options), W)
    assert_near(compiled[0], value, 1e-5)
    assert_near(compiled[1], gradient, 1e-5)
    return W, gradient


@over(lambda case: case.name in ROUTES)
def test_compile_with_transforms(case, device, compiler):
    W, gradient = check_compiled(case, device, compiler)
    assert_near(compiler(grad(lambda W: case.penalty(W)))(W), gradient, 1e-5)
    assert_near(value_and_gradient(compiler(vmap(lambda W: case.penalty(W))), W)[1], gradient, 1e-5)
    function, settings = FUNCTIONS[type(case.penalty)], case.penalty.get_params(deep=False)
    assert_near(
        value_and_gradient(compiler(lambda W: function(W, **settings)), W)[1], gradient, 1e-5
    )


@pytest.mark.slow
def test_a_compiled_second_derivative_is_right_or_raises(compiler):
    def second(penalty):
        return grad(lambda W: grad(lambda W: penalty(W))(W).square().sum())

    W, smooth = torch.randn(4, 6), second(to.Orthogonality(power=2))
    assert_near(compiler(smooth)(W), smooth(W), 1e-5)
    with pytest.raises(Exception, match="outside the compiled function"):
        compiler(second(to.TraceNorm()))(W)


def test_compile_follows_new_shapes_settings_and_autocast(device, compiler):
    penalties = [to.Orthogonality(gamma="convex", average=True), to.SpectralBoxNorm(0.1, 1.0, 2.0)]

    def total(W):
        return penalties[0](W) + penalties[0](W, other=W[:2]) + penalties[1](W)

    compiled = compiler(total)
    for rows, k in [(4, 2.0), (6, 2.5), (9, 3.5)]:
        penalties[1].k = k
        W = torch.randn(rows, 8, device=device)
        with torch.autocast(device.type, dtype=torch.bfloat16):
            actual = value_and_gradient(compiled, W)
        for ours, expected in zip(actual, value_and_gradient(total, W), strict=True):
            assert_near(ours, expected, 1e-5)


@pytest.mark.slow
@over(lambda case: case.name not in ROUTES)
def test_every_case_compiles(case, device, compiler):
    check_compiled(case, device, compiler)


@pytest.mark.slow
@over(lambda case: case.name in {*ROUTES, "cluster-mean"})
def test_inductor(case, device, compiler):
    check_compiled(case, device, compiler, backend="inductor")


@over()
def test_the_value_can_be_changed_in_place(case, device):
    W = case.draw(device=device)
    doubled = value_and_gradient(lambda W: case.penalty(W).mul_(2), W)
    assert_near(doubled[1], 2 * value_and_gradient(case.penalty, W)[1], 1e-12)

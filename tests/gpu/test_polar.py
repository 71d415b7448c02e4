"""``method="polar"`` against a float64 SVD, in a CPU's arithmetic and in CUDA's."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import torchortho as to
from benchmarks.gpu.problems import SPECTRA, with_spectrum
from tests.penalties import reference as ref
from tests.penalties import test_transforms, test_values
from tests.penalties.cases import assert_near, spectral, value_and_gradient
from tests.penalties.test_transforms import compiler  # noqa: F401
from tests.stand_in import Recorder
from torchortho import functional

NORMS = [(1, 2.0), (2.5, 2.0), (8, 2.0), (30, 2.0), (8, 1.2), (8, 5.0), (8, math.inf)]
CASES = [
    spectral("trace", to.TraceNorm(method="polar"), ref.k_support, 1),
    spectral(
        "k-support",
        to.SpectralKSupportNorm(2.5, squared=True, method="polar"),
        ref.k_support,
        2.5,
        shape=(9, 6),
    ),
    spectral("kp", to.Spectral(to.KSupportNorm(2, 3.0), method="polar"), ref.k_support, 2, 3.0),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
#: CUDA multiplies float16 factors where the CPU takes float32.
both_arithmetics = pytest.mark.stand_in_too


def exact(W, k, p):
    def norm(W):
        sigma = torch.linalg.svdvals(W)
        return ref.k_support(sigma * (sigma > 1e-14 * sigma[0]), k, p)

    return value_and_gradient(norm, W.cpu().double())


@pytest.mark.parametrize("name", SPECTRA)
@both_arithmetics
def test_values_on_every_spectrum(name, device):
    W = with_spectrum(name, 61, 90, device)
    for k, p in NORMS:
        value = functional.spectral_k_support_norm(W, k, p, squared=True, method="polar")
        assert_near(value, exact(W, k, p)[0] ** 2 / 2, 1e-3)


@pytest.mark.parametrize("name", ["Gaussian", "flat", "decaying to 1e-3", "spikes"])
@both_arithmetics
def test_gradients_where_every_direction_is_resolved(name, device):
    W = with_spectrum(name, 90, 61, device)
    tolerance = 2e-4 if device.type == "cpu" else 5e-3
    for k, p in NORMS:
        _, gradient = value_and_gradient(to.SpectralKSupportNorm(k, p, method="polar"), W)
        expected = exact(W, k, p)[1]
        assert (gradient.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", SPECTRA)
@both_arithmetics
def test_the_gradient_is_nearly_a_subgradient_on_every_spectrum(name, device):
    W = with_spectrum(name, 61, 90, device)
    for k, p in NORMS:
        penalty = to.SpectralKSupportNorm(k, p, method="polar")
        _, gradient = value_and_gradient(penalty, W)
        assert penalty.dual(gradient.double()) <= 1 + 2e-3
        assert_near((gradient.double() * W).sum(), exact(W, k, p)[0], 1e-3)


@pytest.mark.parametrize("rows", [8, 42, 153, pytest.param(550, marks=pytest.mark.slow)])
@both_arithmetics
def test_the_worst_spectrum_for_the_value(rows, device):
    """One large value over a floor, at the row counts that get the fewest steps for their size."""
    U, V = (torch.linalg.qr(torch.randn(rows, rows, dtype=torch.float64)).Q for _ in "UV")
    sigma = torch.logspace(-3.7, -1.7, 5, dtype=torch.float64)[:, None].repeat(1, rows) / rows
    sigma[:, 0] = 1
    W = ((U * sigma[:, None]) @ V).float()
    assert_near(to.TraceNorm(method="polar").norm(W.to(device)), sigma.sum(1), 4e-4)


@pytest.mark.parametrize("rows", [8, 42, 153])
@both_arithmetics
def test_the_smallest_singular_value_that_is_promised_its_gradient(rows, device):
    U, V = (torch.linalg.qr(torch.randn(rows, rows, dtype=torch.float64)).Q for _ in "UV")
    sigma = torch.full((rows,), 1 / (300 * rows), dtype=torch.float64)
    sigma[0] = 1
    W = ((U * sigma) @ V).to(device, torch.float32)
    _, gradient = value_and_gradient(to.TraceNorm(method="polar"), W)
    assert (gradient.cpu() - U @ V).norm() <= 5e-3 * rows**0.5


@both_arithmetics
def test_rounding_noise_in_a_low_rank_matrix_gets_no_gradient(device):
    """This noise grows to about 0.1 in every direction, as that of tensor cores does."""
    W = with_spectrum("rank 4", 128, 200, device)
    noisy = W + 5e-7 * W.norm() * torch.randn_like(W) / 200**0.5
    _, gradient = value_and_gradient(to.TraceNorm(method="polar"), noisy)
    assert (gradient - value_and_gradient(to.TraceNorm(), W)[1]).norm() <= 0.01


@pytest.mark.parametrize("name", SPECTRA)
@both_arithmetics
def test_polar_fast_keeps_its_stated_accuracy(name, device):
    W = with_spectrum(name, 90, 61, device)
    U, sigma, Vh = torch.linalg.svd(W.double(), full_matrices=False)
    reached = sigma >= sigma.pow(4).sum() ** 0.25 / 200
    value, gradient = value_and_gradient(to.TraceNorm(method="polar-fast"), W)
    slopes = (U.mT @ gradient.double() @ Vh.mT).diagonal()
    assert (slopes[reached] - 1).abs().max() <= 0.01
    assert slopes.min() >= -0.05 and torch.linalg.matrix_norm(gradient, 2) <= 1.01
    assert 0.99 * sigma[reached].sum() <= value <= 1.01 * sigma.sum()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@both_arithmetics
def test_polar_fast_on_batches_with_odd_items(dtype, device):
    W = torch.randn(5, 21, 50, device=device).to(dtype)
    W[0], W[1], W[2, 0, 0], W[3] = 0, 1, torch.inf, W[3] * 2.0**100
    for k in (1, 3):
        ours, exact = (
            value_and_gradient(to.SpectralKSupportNorm(k, method=method, reduction="none"), W)
            for method in ("polar-fast", "auto")
        )
        torch.testing.assert_close(ours[0], exact[0], rtol=0.01, atol=0, equal_nan=True)
        assert not ours[1][0].any() and ours[1][2].isnan().all()
        assert (ours[1][3:] - exact[1][3:]).norm() <= 0.01 * exact[1][3:].norm()


@pytest.mark.parametrize("shape", [(12, 768, 768), (12, 3072, 768), (4, 16, 4096)])
def test_polar_fast_does_under_half_the_arithmetic(shape):
    def flops(method):
        # The counter knows only the out-of-place form.
        in_place = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[2]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            W = torch.empty(shape, device="meta", requires_grad=True)
            to.TraceNorm(method=method)(W).backward()
        return counter.get_total_flops()

    assert 0 < flops("polar-fast") <= 0.5 * flops("polar")


@pytest.mark.parametrize("W", [torch.eye(24), torch.ones(24, 40), torch.eye(7, 9) + 1])
@both_arithmetics
def test_rounding_errors_that_all_agree(W, device):
    for k in (1, 3):
        value = functional.spectral_k_support_norm(W.to(device), k, method="polar")
        assert_near(value, exact(W, k, 2.0)[0], 1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1), (2, 2), (3, 4), (4, 4), (12, 7)])
def test_every_k_on_small_shapes(shape, device):
    W = torch.randn(shape, dtype=torch.float64, device=device)
    for k in (1, 1.5, 2, 3.5, 6, 7, math.inf):
        for p in (1, 2.0, 3.0, math.inf):
            penalty = to.SpectralKSupportNorm(k, p, method="polar")
            expected = exact(W, 1 if p == 1 else k, p)
            for ours, theirs in zip(value_and_gradient(penalty, W), expected, strict=True):
                assert_near(ours, theirs, 1e-4)


@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_dtypes(case, dtype, device):
    W = case.draw(device=device, dtype=dtype)
    value, gradient = value_and_gradient(case.penalty, W)
    expected, slope = value_and_gradient(case.reference, W.cpu().double())
    assert value.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert gradient.dtype == dtype
    assert_near(value, expected, 1e-3)
    assert_near(gradient, slope, max(5e-3, torch.finfo(dtype).eps))


@each_case
def test_the_contract_of_the_exact_methods(case):
    cpu = torch.device("cpu")
    test_values.test_gradcheck(case, cpu)
    test_values.test_batches_and_reductions(case, cpu)
    test_values.test_norm_is_the_unsquared_value(case, cpu)
    test_values.test_non_contiguous_input_is_read_and_left_alone(case, cpu)
    test_values.test_autocast_changes_nothing(case, cpu)
    test_values.test_is_stateless_and_can_be_copied(case, cpu)
    test_transforms.test_func_grad_and_vmap(case, cpu)
    for dtype, scale in [(torch.float32, 2.0**100), (torch.float64, 2.0**900)]:
        test_values.test_zero_has_no_gradient(case, dtype, cpu)
        test_values.test_non_finite_weights_spoil_their_own_item_alone(case, dtype, cpu)
        test_values.test_norms_and_cosines_survive_scales_whose_squares_do_not(
            case, dtype, scale, cpu
        )
        test_transforms.test_nothing_is_read_on_the_host(case, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[:2], ids=lambda case: case.name)
def test_compile(case, device, compiler):  # noqa: F811
    test_transforms.test_compile_with_transforms(case, device, compiler)
    compiled = compiler(lambda W: case.penalty(W), dynamic=True)
    for shape in [(12, 20), (31, 14)]:
        W = torch.randn(shape, device=device)
        expected = value_and_gradient(case.penalty, W)
        torch.testing.assert_close(value_and_gradient(compiled, W), expected)


@pytest.mark.parametrize("method", ["polar", "polar-fast"])
def test_the_trace_norm_is_products_alone_and_never_waits(method, stand_in):
    W = torch.randn(2, 21, 30, device="cuda")
    with Recorder() as seen:
        value, _ = value_and_gradient(to.TraceNorm(squared=True, method=method), W)
    assert ("baddbmm", "dtype_out") in {launch[:2] for launch in seen.launches}
    assert not stand_in.waits
    assert_near(value, to.TraceNorm(squared=True)(W), 1e-3 if method == "polar" else 1e-2)


def test_k_support_decomposes_only_a_thin_block():
    with Recorder() as seen:
        value_and_gradient(to.SpectralKSupportNorm(5, method="polar"), torch.randn(100, 130))
    decomposed = [x.operands[0] for x in seen.launches if x.name in ("linalg_qr", "_linalg_eigh")]
    assert {min(matrix.shape[-2:]) for matrix in decomposed} == {18}


def test_large_shapes_need_no_data():
    with FakeTensorMode():
        W = torch.empty(11008, 4096, device="meta", dtype=torch.bfloat16, requires_grad=True)
        to.SpectralKSupportNorm(64, method="polar")(W).backward()
        assert W.grad.shape == W.shape


def test_results_repeat_and_leave_the_generator_alone():
    W, penalty = torch.randn(30, 40), to.SpectralKSupportNorm(4, method="polar")
    state = torch.get_rng_state()
    assert torch.equal(value_and_gradient(penalty, W)[1], value_and_gradient(penalty, W)[1])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("operator", ["prox", "project", "lmo", "dual"])
def test_operators_stay_exact(operator, device):
    W = with_spectrum("decaying to 1e-6", 12, 20, device)
    arguments = (W,) if operator == "dual" else (W, 0.1)
    polar, auto = (to.SpectralKSupportNorm(3, method=method) for method in ("polar", "auto"))
    assert torch.equal(getattr(polar, operator)(*arguments), getattr(auto, operator)(*arguments))


class Custom(to.Penalty):
    def forward(self, w):
        return w.sum()


@pytest.mark.parametrize(
    "build",
    [
        lambda: to.SpectralBoxNorm(0.1, 1, 2, method="polar"),
        lambda: to.ClusterNorm(0.1, 1, 2, method="polar"),
        lambda: to.ClusterNorm(0.1, 1, 2, method="polar-fast"),
        lambda: to.Spectral(to.BoxNorm(0.1, 1, 2), method="polar"),
        lambda: to.Spectral(Custom(), method="polar"),
        lambda: to.Spectral(to.KSupportNorm(2), method="polar").set_params(base=Custom()),
        lambda: functional.spectral(torch.eye(3), Custom(), method="polar"),
        lambda: functional.spectral_box_norm(torch.eye(3), 0.1, 1, 2, method="polar"),
        lambda: functional.cluster_norm(torch.eye(3), 0.1, 1, 2, method="polar"),
    ],
)
def test_other_penalties_refuse_it(build):
    with pytest.raises(ValueError, match="serves only the trace"):
        build()


def test_follows_a_change_to_its_base():
    W, penalty = with_spectrum("spikes", 30, 40), to.Spectral(to.KSupportNorm(1), method="polar")
    assert_near(penalty.set_params(base__k=6)(W), exact(W, 6, 2.0)[0], 1e-3)

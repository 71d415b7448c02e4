"""The Triton back end, on a GPU or in the interpreter. ``test_kernels.py`` runs this file."""

from unittest import mock

import pytest
import torch
from torch.func import grad, vmap

import torchortho as to
from benchmarks._harness import peak_bytes
from benchmarks.gpu import checks, problems
from benchmarks.gpu.problems import PRECISIONS, distance, evaluate
from tests.penalties.cases import CASES, assert_near, value_and_gradient
from torchortho._kernels import fused, trial, tuning
from torchortho._kernels.pairs import Pairs

DEVICE = "cpu" if fused.kernels.INTERPRETED else "cuda"
ORTHOGONALITY = [case for case in CASES if isinstance(case.penalty, to.Orthogonality)]
HALVES = [torch.bfloat16, torch.float16]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter runs one program at a time, so give each more rows."""
    monkeypatch.setattr(tuning, "ROW_BLOCK", (32, 32, 4))


def shrink(monkeypatch, rows=16, columns=16, panel=48, group=2):
    """Make small inputs span several tiles, groups of tiles and panels."""
    tile = tuning.Tile(rows, columns, 32, 2, 2, group)
    monkeypatch.setattr(tuning, "TILES", dict.fromkeys(tuning.TILES, tile))
    monkeypatch.setattr(tuning, "PANEL", panel)
    monkeypatch.setattr(tuning, "NARROW_SIGNS_FROM", 20)


def both(**options):
    return [to.Orthogonality(**options, backend=backend) for backend in ("triton", "torch")]


def assert_like_torch(inputs, tolerance=1e-5, **options):
    ours, theirs = (evaluate(penalty, *inputs) for penalty in both(**options))
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert distance(ours[0], theirs[0]) <= 1e-5
    for actual, expected in zip(ours[1:], theirs[1:], strict=True):
        assert distance(actual, expected) <= tolerance


def assert_right(row):
    assert row["right"], row


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("form", "precision"),
    [
        pytest.param(form, precision, marks=[slow] if (i + j) % 4 else [])
        for i, form in enumerate(checks.FORMS)
        for j, precision in enumerate(PRECISIONS)
    ],
)
def test_every_form_across_tiles_and_panels(form, precision, monkeypatch):
    shrink(monkeypatch)
    assert_right(checks.pairs(form, precision, (55, 37), "triton", DEVICE))


@slow
@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 16), (17, 16), (33, 16), (64, 16), (65, 16), (33, 32), (97, 32)]
)
def test_each_pair_is_counted_once(rows, columns, monkeypatch):
    shrink(monkeypatch, columns=columns, panel=128, group=3)
    assert_right(checks.pairs("target", "float16", (rows, 16), "triton", DEVICE))


@slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("size", ["tiny", "small", "large"])
def test_the_shipped_tiles(size, precision, monkeypatch):
    monkeypatch.setattr(tuning, "size_class", lambda *_: size)
    kind = {"float32": "ieee", "tf32": "tf32"}.get(precision, "half")
    rows = 2 * tuning.TILES[kind, size].columns + 3
    assert_right(checks.pairs("groups", precision, (rows, 48), "triton", DEVICE))


@slow
@pytest.mark.parametrize("form", ["squares", "other, squared cosines"])
def test_batches_are_split_to_fit_the_panel(form, monkeypatch):
    shrink(monkeypatch, panel=32)
    assert_right(checks.pairs(form, "float16", (2, 3, 11, 5), "triton", DEVICE))
    assert_right(checks.pairs(form, "float32", (2, 50, 5), "triton", DEVICE))


@slow
@pytest.mark.parametrize("case", ORTHOGONALITY, ids=lambda case: case.name)
def test_the_contract_table_on_awkward_inputs(case):
    dtype = (
        torch.bfloat16 if [c.name for c in ORTHOGONALITY].index(case.name) % 2 else torch.float32
    )
    W = torch.cat([case.awkward(), 0 * case.draw(1)]).to(DEVICE, dtype)
    settings = {**case.penalty.get_params(), "reduction": "none"}
    del settings["backend"]
    ours, theirs = (value_and_gradient(penalty, W) for penalty in both(**settings))
    for value, gradient, expected, slope in zip(*ours, *theirs, strict=True):
        assert_near(value, expected, 1e-5)
        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        assert_near(gradient, slope, tolerance, scale=max(slope.abs().max(), 1))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_gaussian_rows_and_the_norm(dtype):
    W, tolerance = draw(2, 9, 300, dtype=dtype), max(1e-5, torch.finfo(dtype).eps)
    assert_like_torch([W], tolerance, normalize=True, average=True)
    ours, theirs = (value_and_gradient(p.norm, W * 2.0**100) for p in both(gamma="convex"))
    assert_near(ours[0], theirs[0], 1e-5)
    assert_near(ours[1], theirs[1], tolerance)


def test_orthonormal_rows_have_no_gradient():
    assert_right(checks.orthonormal(DEVICE))
    W = torch.linalg.qr(torch.randn(9, 9, dtype=torch.float64)).Q.to(DEVICE, torch.float32)
    for options in ({"target": 1.0}, {"normalize": True}):
        assert not any(result.any() for result in evaluate(both(**options)[0], W))


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_2_to_the_31(axis):
    assert_right(checks.far_apart(axis, DEVICE))


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cosines_at_any_scale(dtype):
    scales = 2.0 ** torch.tensor([[-100.0], [-60], [0], [60], [125]], device=DEVICE)
    W = draw(5, 20, dtype=dtype)
    penalty = both(normalize=True)[0]
    value, gradient = value_and_gradient(penalty, W)
    scaled, slope = value_and_gradient(penalty, (W * scales).to(dtype))
    assert_near(scaled, value, 1e-6)
    assert_near((slope * scales)[:4], gradient[:4], 1e-6)


@slow
@pytest.mark.parametrize(("scale", "weight"), [(200.0, 1e-6), (1e-4, 1e9), (1.0, 1e-9)])
def test_float16_slopes_neither_overflow_nor_vanish(scale, weight):
    W = (scale * draw(2, 6, 20)).half()
    groups = to.couplings.groups([0, 1] * 3, within=weight, between=weight / 3, gamma=0)
    for coupling in (
        Pairs(2, False, 0.0, 0.0, weight, weight / 3, torch.arange(6, device=DEVICE) % 2),
        Pairs(2, matrix=groups.dense().to(DEVICE, torch.float32)),
    ):
        _, gradient = fused.pair_penalty([W], coupling, (True,))
        exact = evaluate(lambda W: problems.pair_penalty(W, K=groups.dense(), power=2), W.double())
        assert distance(gradient / 64, exact[1]) < 1e-3


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, *(pytest.param(dtype, marks=slow) for dtype in HALVES)]
)
@pytest.mark.parametrize("power", [1, pytest.param(2, marks=slow)])
def test_non_finite_weights_spoil_their_own_item_alone(dtype, power, normalize):
    penalty = both(gamma=0, power=power, normalize=normalize, reduction="none")[0]
    W = draw(3, 4, 16, dtype=dtype)
    clean = value_and_gradient(penalty, W[2])
    W[:2, 0, 2] = torch.tensor([torch.nan, -torch.inf], dtype=dtype)
    values, gradients = value_and_gradient(penalty, W)
    assert values.isfinite().tolist() == [False, False, True]
    assert gradients.isfinite().flatten(1).all(1).tolist() == [False, False, True]
    torch.testing.assert_close((values[2], gradients[2]), clean)
    for values in (penalty(W[:, :1]), penalty(torch.zeros_like(W[2]), other=W)):
        assert values.isfinite().tolist() == [False, False, True]


def test_strided_input_is_read_and_left_alone():
    base = draw(2, 40, 48)
    kept = base.clone()
    for W in (base[:, :9].mT[:, :7], base[:, ::8, 1:17], base[:1, :5, :32].expand(2, -1, -1)):
        assert_like_torch([W])
    assert torch.equal(base, kept)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_side_and_no_gradient_at_all(frozen, monkeypatch):
    shrink(monkeypatch, panel=16)
    inputs = [draw(20, 9), draw(21, 9)]
    expected = evaluate(both()[1], *inputs)
    assert_near(both()[0](*inputs), expected[0], 1e-6)
    inputs[1 - frozen].requires_grad_()
    (both()[0](*inputs) / 64).backward()
    assert_near(inputs[1 - frozen].grad, expected[2 - frozen], 1e-6)


def test_an_empty_batch():
    value, gradient = value_and_gradient(both()[0], draw(0, 4, 5))
    assert value == 0 and gradient.shape == (0, 4, 5)


@slow
def test_transforms_autocast_and_compile():
    W = draw(2, 5, 7)
    ours, theirs = both(normalize=True)
    expected = value_and_gradient(theirs, W)[1]
    assert_near(vmap(grad(ours))(W), expected, 1e-5)
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        assert_near(value_and_gradient(ours, W)[1], expected, 1e-5)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(value_and_gradient(compiled, W)[1], expected, 1e-5)


def test_the_gradient_product_gets_narrow_signs_in_bounded_panels(monkeypatch):
    shrink(monkeypatch, panel=32)
    seen, add_product = [], fused.add_product

    def record(total, S, rows, *factors):
        seen.append(S.clone())
        return add_product(total, S, rows, *factors)

    monkeypatch.setattr(fused, "add_product", record)
    assert_like_torch([draw(40, 8)], gamma=0.1)
    assert {(S.dtype, max(S.shape) <= 32) for S in seen} == {(torch.bfloat16, True)}
    assert torch.cat([S.flatten() for S in seen]).unique().tolist() == [-1, 0, 1]


def test_other_whose_squares_leave_the_range():
    assert_like_torch([draw(3, 16) * 2.0**70, draw(4, 16) * 2.0**-70])


def test_a_65536_row_autoencoder_allocates_under_2_gib(monkeypatch):
    """The allocations are real, and nothing is launched to fill them."""
    for name in ("measure_rows", "pair_slopes", "finish_rows"):
        monkeypatch.setattr(fused.kernels, name, mock.MagicMock(**{"__getitem__": ignore_launch}))
    monkeypatch.setattr(fused, "add_product", ignore_launch())
    W = torch.empty(1, 65536, 2304, dtype=torch.bfloat16, device=DEVICE)
    size = peak_bytes(lambda: fused.pair_penalty([W], Pairs(normalize=True), (True,)), DEVICE)
    assert 2**30 < size < 2**31


def ignore_launch(*grid):
    return lambda *args, **kwargs: None


def test_float64_is_refused():
    with pytest.raises(TypeError, match='float64; use backend="torch"'):
        both()[0](draw(3, 3, dtype=torch.float64))


@pytest.fixture
def auto(monkeypatch):
    """Have "auto" try the kernels at any size, with no form yet tried. Yield their launches."""
    shrink(monkeypatch, panel=64)
    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(trial, "_failed", set())
    monkeypatch.setattr(to._kernels, "_suits_kernels", trial.passes)
    with mock.patch.object(fused, "run", wraps=fused.run) as run:
        yield run


def test_auto_tries_each_form_once(auto):
    W, state = draw(9, 16), torch.get_rng_state()
    for penalty, launches in [(to.Orthogonality(gamma=g), n) for g, n in [(3, 2), (4, 3), (1, 5)]]:
        evaluate(penalty, W)
        assert auto.call_count == launches
    assert torch.equal(torch.get_rng_state(), state)


@slow
@pytest.mark.parametrize(
    ("form", "precision"), list(zip(checks.FORMS, 4 * list(PRECISIONS), strict=False))
)
def test_every_form_passes_its_trial(form, precision, auto):
    assert_right(checks.pairs(form, precision, (70, 21), "auto", DEVICE))
    assert auto.call_count % 2 == 0 < auto.call_count


@pytest.mark.parametrize("fault", ["wrong", "no compiler"])
def test_auto_falls_back_with_one_warning(fault, auto, monkeypatch):
    def faulty(total, S, rows, beta, alpha):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler")
        return add_product(total, S, rows, beta, 1.1 * alpha)

    add_product, W = fused.add_product, draw(9, 16)
    monkeypatch.setattr(fused, "add_product", faulty)
    with pytest.warns(RuntimeWarning, match="is off by|C compiler") as caught:
        for gamma in (0, 0, 1):
            expected = evaluate(to.Orthogonality(gamma=gamma, backend="torch"), W)
            torch.testing.assert_close(evaluate(to.Orthogonality(gamma=gamma), W), expected)
    assert len(caught) == auto.call_count == 1


def test_no_trial_runs_during_a_capture(auto, stand_in):
    arguments = [draw(1, 9, 16).cuda()], Pairs(), (True,)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert not trial.passes(*arguments) and not auto.called
    assert trial.passes(*arguments)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert trial.passes(*arguments) and auto.call_count == 1

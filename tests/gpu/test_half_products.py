"""The torch back end's route for half types on CUDA, whose products sum in float32."""

import pytest
import torch

import torchortho as to
from benchmarks.gpu import checks, problems
from tests.penalties.cases import assert_near, over, value_and_gradient
from tests.stand_in import Recorder
from torchortho._kernels import tiles

each_half = pytest.mark.parametrize("precision", ["bfloat16", "float16"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "tile_side", lambda device: 32)


@each_half
@pytest.mark.parametrize("shape", [(2, 70, 37), (6, 30, 40), (260, 20)])
@pytest.mark.parametrize("form", checks.FORMS)
def test_every_form_against_float64(form, shape, precision, gpu):
    row = checks.pairs(form, precision, shape, "torch", str(gpu))
    assert row["right"], row


@each_half
@pytest.mark.parametrize("shape", [(20, 24), (70, 24), (260, 20)])
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"power": 2, "gamma": 0}])
def test_every_product_has_half_factors(options, shape, precision, stand_in):
    W = torch.randn(shape).to("cuda", problems.PRECISIONS[precision][0])
    with Recorder() as seen:
        value_and_gradient(to.Orthogonality(**options), W)
    assert {x[:2] for x in seen.launches if "mm" in x.name} == {("baddbmm", "dtype_out")}


@over(lambda case: isinstance(case.penalty, to.Orthogonality))
@each_half
def test_awkward_and_non_finite_items(case, precision, gpu, monkeypatch):
    monkeypatch.setattr(tiles, "tile_side", lambda device: 3)
    W = torch.cat([case.draw(2), case.awkward()[:4], 0 * case.draw(1)])
    W = W.to(gpu, problems.PRECISIONS[precision][0])
    W[0, 3, 1], W[1, 0, 0] = torch.nan, torch.inf
    values, gradients = value_and_gradient(lambda W: case.function(W, "none"), W)
    expected, slopes = value_and_gradient(lambda W: case.function(W, "none"), W[2:].float())
    assert not values[:2].isfinite().any() and not gradients[:2].isfinite().all((1, 2)).any()
    assert_near(values[2:], expected, 1e-5)
    assert_near(case.function(W, "none")[2:], expected, 1e-5)
    assert_near(gradients[2:], slopes, 2 * torch.finfo(W.dtype).eps)


@pytest.mark.parametrize("rows", [20, 70])
def test_extreme_scales(rows, gpu):
    W, cosines = torch.randn(rows, 80, device=gpu), to.Orthogonality(normalize=True)
    for factor in (2.0**100, 2.0**-100):
        assert_near(cosines(W.bfloat16() * factor), cosines(W.bfloat16().float()), 1e-5)
    # The slopes, at 1e6, are past the range of float16.
    W, squares = (100 * W).half(), to.Orthogonality(power=2)
    ours, exact = (value_and_gradient(lambda W: 1e-7 * squares(W), x)[1] for x in (W, W.double()))
    assert_near(ours, exact, 2e-3)


@pytest.mark.parametrize(("product", "value"), [(2.0**-17, 2.0**-17), (2.0**-19, 0.0)])
def test_products_are_judged_by_float32s_noise(product, value, gpu):
    W = torch.eye(40, dtype=torch.bfloat16, device=gpu)
    W[39, 0] = product
    assert value_and_gradient(to.Orthogonality(gamma=0), W)[0] == value

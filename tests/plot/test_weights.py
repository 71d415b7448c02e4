"""What the pictures of weights hold, read back from matplotlib."""

import numpy as np
import pytest
import torch
from torch import nn

import torchortho
from torchortho import plot
from torchortho.estimators import MultiTaskRegressor


def cells(ax):
    return np.asarray(ax.images[0].get_array())


def test_gram_holds_cosines_or_products(device):
    W = torch.tensor([[3.0, 4], [0, -2], [0, 0]], device=device, requires_grad=True)
    np.testing.assert_allclose(cells(plot.gram(W)), [[1, -0.8, 0], [-0.8, 1, 0], [0, 0, 0]])
    ax = plot.gram(W.bfloat16(), normalize=False)
    np.testing.assert_allclose(cells(ax), [[25, -8, 0], [-8, 4, 0], [0, 0, 0]])
    assert ax.images[0].get_clim() == (-25, 25)


def test_large_matrices_keep_their_extremes():
    W = torch.eye(601)
    W[600] = -W[4]
    expected = np.eye(201)
    expected[200, 1] = expected[1, 200] = -1
    np.testing.assert_allclose(cells(plot.gram(W)), expected)
    drawn = cells(plot.support(W))
    assert (drawn.shape, drawn[200, 1], drawn[200, 200]) == ((201, 201), pytest.approx(1 / 3), 0)


def test_spectrum_holds_the_singular_values_and_rank(device):
    ax = plot.spectrum({"low": np.diag([1, 0, 3]), "full": torch.eye(2, device=device)})
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [3, 1, 0])
    assert [line.get_label() for line in ax.lines] == ["low: rank 2 of 3", "full: rank 2 of 2"]
    assert plot.spectrum(torch.diag(torch.tensor([1.0, 0])), log=True, ax=ax) is ax
    assert ax.get_yscale() == "log" and 0 < ax.lines[2].get_ydata()[1] < 1e-7


def test_support_marks_what_is_above_tol(device):
    W = torch.tensor([[1.0, 0, 1e-30], [0, -4, 0]], device=device)
    assert cells(plot.support(W)).tolist() == [[1, 0, 1], [0, 1, 0]]
    assert cells(plot.support(W, tol=0.3)).tolist() == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("draw", [plot.gram, plot.support, lambda W: plot.spectrum(W, log=True)])
def test_a_zero_row_renders(draw, tmp_path, pyplot):
    draw(torch.zeros(1, 3)).figure.savefig(tmp_path / "zero.png", dpi=30)
    assert pyplot.imread(tmp_path / "zero.png").std() > 0


def test_layers_and_regularizers_are_read_as_rows(device):
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.Linear(5, 7)).to(device)
    for source in model, torchortho.Regularizer(model, torchortho.TraceNorm()):
        grid = plot.support(source)
        assert [ax.get_title() for ax in grid] == ["0.weight[0]", "0.weight[1]", "1.weight"]
        assert [cells(ax).shape for ax in grid] == [(3, 8), (3, 8), (7, 5)]
    assert cells(plot.gram(model[1].requires_grad_(False), layout="columns")).shape == (5, 5)
    assert cells(plot.support(torch.ones(4, 3, 2, 2), layout="conv")).shape == (4, 12)


def test_fits_are_read_as_their_weights():
    X, Y = torch.eye(2), torch.tensor([[3.0, 0], [0, 0]])
    fit = torchortho.solve(torchortho.losses.LeastSquares(X, Y), torchortho.KSupportNorm(1), 0.1)
    model = MultiTaskRegressor(torchortho.KSupportNorm(1), 0.1, fit_intercept=False).fit(X, Y)
    for ax in plot.support({"solution": fit, "estimator": model}):
        assert cells(ax).tolist() == [[1, 0], [0, 0]]


def test_lora_products():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(5, 7)), config)
    layer = model.base_model.model[0]
    reg = torchortho.training.LoRARegularizer(model, torchortho.TraceNorm())
    update = layer.get_delta_weight("default").detach()
    (line,) = plot.spectrum(reg).lines
    np.testing.assert_allclose(line.get_ydata(), torch.linalg.svdvals(update)[:2], rtol=1e-5)
    np.testing.assert_allclose(cells(plot.gram(reg)), cells(plot.gram(update)), atol=1e-5)
    assert cells(plot.support(reg)).shape == (7, 5)
    with pytest.raises(ValueError, match="base_layer"):
        plot.gram(layer)


def test_bad_input(pyplot):
    for source, error, message in [
        ("weight", TypeError, "got str"),
        (torch.ones(3), ValueError, "must be"),
        (torch.full((2, 2), torch.nan), ValueError, "finite"),
        (torch.ones(16, 8, 3, 3), ValueError, "layout='conv'"),
        (nn.ReLU(), ValueError, "Got 0 matrices"),
    ]:
        with pytest.raises(error, match=message):
            plot.gram(source)
    with pytest.raises(ValueError, match="2 matrices and 1 axes"):
        plot.support(torch.ones(2, 3, 3), ax=pyplot.subplots()[1])

import pytest
import torch

import torchortho as to
from tests.solvers.problems import build


def loss_on(device):
    return build("shared", lambda X: torch.tensor(X, device=device))


def test_convergence_draws_each_runs_excess_and_gap(device):
    loss, penalty = loss_on(device), to.Orthogonality(gamma="convex")
    fits = {name: to.solve(loss, penalty, 0.05, solver=name) for name in ("gram", "admm")}
    ax = to.plot.convergence(fits)
    ax.figure.canvas.draw()
    assert [line.get_label() for line in ax.lines] == ["gram", "gram: gap", "admm", "admm: gap"]
    assert list(ax.lines[3].get_ydata()) == [record.gap for record in fits["admm"].history]


def test_a_run_that_ends_at_once_can_be_drawn(pyplot):
    fit = to.solve(build("shared"), to.TraceNorm(), 0.0)
    ax = pyplot.subplots()[1]
    assert to.plot.convergence(fit, x="seconds", ax=ax) is ax
    ax.figure.canvas.draw()


@pytest.mark.parametrize(
    ("show", "count"), [("singular values", 4), ("weights", 20), ("row norms", 4), ("cosines", 6)]
)
def test_path_draws_one_curve_per_quantity(show, count, device):
    fits = to.solvers.path(loss_on(device), to.TraceNorm(), [1.0, 0.0, 100.0], tol=1e-2)
    ax = to.plot.path(fits, show)
    assert len(ax.lines) == count and list(ax.lines[0].get_xdata()) == [0, 1, 100]
    if show == "singular values":
        assert ax.lines[0].get_ydata()[1] == torch.linalg.svdvals(fits[0].weight.cpu())[0]


def test_bad_arguments_open_no_figure(pyplot):
    with pytest.raises(TypeError, match="what solve or path returns"):
        to.plot.path(torch.zeros(2, 2))
    with pytest.raises(ValueError, match="empty"):
        to.plot.convergence([])
    assert not pyplot.get_fignums()

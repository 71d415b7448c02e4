import io
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import torchortho as to
from tests.solvers.problems import LOSSES, TREE, D, T, arguments, build
from torchortho.losses import Custom, HierarchicalHinge, LeastSquares, Logistic, _spectrum
from torchortho.losses._base import datafit_of

X, Y = np.arange(12.0).reshape(4, 3) ** 2, np.arange(8.0).reshape(4, 2)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def by_hand(name, W, b):
    _, (X, Y, *_), options = arguments(name)
    Z = X @ W.T + b
    if name == "hinge":
        a, stone, a1, a2 = Z.T
        top = np.where(Y == "b", stone - a, a - stone)
        below = np.where(Y == "b", np.inf, np.where(Y == "a1", a1 - a2, a2 - a1))
        return np.maximum(0, 1 - np.minimum(top, below)).mean()
    Z = Z[np.arange(len(X)), options["tasks"]] if "tasks" in options else Z
    terms = np.log1p(np.exp((1 - 2 * Y) * Z)) if "logistic" in name else (Z - Y) ** 2 / 2
    return np.nansum(terms) / len(X)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, "torch sparse"])
@pytest.mark.parametrize("name", [*LOSSES, "logistic long"])
@pytest.mark.parametrize("factored", [True, False])
def test_value_and_derivatives_match_the_formula(name, form, factored, device, monkeypatch):
    if not factored:
        monkeypatch.setattr(_spectrum, "_MAX_OPERATIONS", 0)
    convert = form if callable(form) else lambda X: torch.tensor(X, device=device).to_sparse()
    loss = pickle.loads(pickle.dumps(build(name, convert)))
    W, V = randn(2, T, D).to(loss.device) / 2
    b = datafit_of(loss).as_returned(W)[1]
    expected = by_hand(name, W.cpu().numpy(), 0 if b is None else b.cpu().numpy())
    value, gradient = datafit_of(loss).value_and_gradient(W)
    given = () if b is None else (b,)
    assert value == pytest.approx(expected, rel=1e-12) == loss(W, *given).item()
    (ahead, slope_ahead), (behind, slope_behind) = (
        datafit_of(loss).value_and_gradient(W + h * V) for h in (1e-6, -1e-6)
    )
    assert (gradient * V).sum().item() == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)
    if name != "hinge":
        torch.testing.assert_close(
            datafit_of(loss).hessian(W)(V), (slope_ahead - slope_behind) / 2e-6
        )
    torch.testing.assert_close(
        torch.autograd.grad(loss(W.requires_grad_(), *given), W)[0], gradient
    )
    if b is not None:
        slope = torch.autograd.grad(loss(W, b.requires_grad_()), b)[0]
        assert slope.abs().max() < 1e-12


def test_the_three_layouts_agree():
    designs, targets, W = randn(3, 6, 4), randn(3, 6), randn(3, 4)
    tasks = torch.arange(3).repeat_interleave(6)
    wide = torch.full((18, 3), math.nan, dtype=torch.float64)
    wide[torch.arange(18), tasks] = targets.flatten()
    order = torch.randperm(18)
    expected = ((designs @ W[..., None])[..., 0] - targets).square().sum().item() / 36
    for loss in [
        LeastSquares(designs, targets),
        LeastSquares(designs.tolist(), targets.tolist()),
        LeastSquares([scipy.sparse.csc_matrix(x.numpy()) for x in designs], list(targets)),
        LeastSquares(designs.flatten(0, 1), wide),
        LeastSquares(designs.flatten(0, 1)[order], targets.flatten()[order], tasks=tasks[order]),
    ]:
        assert loss(W).item() == pytest.approx(expected) == datafit_of(loss).value(W)


def test_tasks_with_no_rows_one_row_or_one_class():
    rows, tasks = randn(7, 2), [0, 0, 0, 0, 1, 2, 2]
    labels = [0, 1, 1, 0, 1, 0, 0]
    ridge = to.KSupportNorm(2, squared=True)
    fit = to.solve(LeastSquares(rows, labels, tasks=tasks, n_tasks=4, intercept=True), ridge, 0.1)
    assert not fit.weight[1:].any() and fit.intercept[1:].tolist() == [1, 0, 0]
    fit = to.solve(Logistic(rows, labels, tasks=tasks, n_tasks=4, intercept=True), ridge, 0.1)
    assert not fit.weight[1:].any() and fit.intercept[1:].tolist() == [30, -30, 0]


def test_logistic_intercepts_survive_huge_scores():
    loss = Logistic(randn(30, 2), torch.rand(30, 3) < 0.3, intercept=True)
    for scale in (1e4, 1.0, 1e2):
        W = scale * randn(3, 2)
        b = datafit_of(loss).as_returned(W)[1].requires_grad_()
        assert torch.autograd.grad(loss(W, b), b)[0].abs().max() < 1e-10


@pytest.mark.parametrize("kind", [LeastSquares, Logistic])
def test_a_held_out_loss_takes_the_fits_intercepts_and_never_its_own(kind):
    rows, labels = randn(30, 2), (torch.rand(30, 2) < 0.5).double()
    labels[20:, 0] = 1  # One class is no reason to leave a task out of the score.
    fit = to.solve(kind(rows[:20], labels[:20], intercept=True), to.TraceNorm(), 0.01)
    Z, held = rows[20:] @ fit.weight.T + fit.intercept, labels[20:]
    terms = (Z - held) ** 2 / 2 if kind is LeastSquares else ((1 - 2 * held) * Z).exp().log1p()
    loss = kind(rows[20:], held, intercept=True)
    torch.testing.assert_close(loss(fit.weight, fit.intercept), terms.sum() / 10)
    torch.testing.assert_close(loss(fit.weight.numpy(), fit.intercept.numpy()), terms.sum() / 10)
    with pytest.raises(TypeError, match=r"loss\(fit.weight, fit.intercept\)"):
        loss(fit.weight)


@pytest.mark.parametrize("name", [*LOSSES, "custom"])
def test_a_pickle_names_only_public_classes_and_keeps_the_dtype(name):
    loss = Custom(torch.sum, (T, D)) if name == "custom" else build(name, np.float32)
    fit = to.solve(loss, to.TraceNorm(squared=True), 1.0, tol=0.1)
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.update([name] * module.startswith("torchortho"))
            return super().find_class(module, name)

    copy, _ = Reader(io.BytesIO(pickle.dumps((loss, fit)))).load()
    assert named == {type(loss).__name__, "Solution", "Record"}
    again = to.solve(copy, to.TraceNorm(squared=True), 1.0, tol=0.1)
    torch.testing.assert_close(again.weight, fit.weight)


def test_both_label_conventions_agree():
    W, labels = randn(2, 3) / 50, Y % 3 == 0
    assert Logistic(X, labels)(W) == Logistic(X, 2.0 * labels - 1)(W)


@pytest.mark.parametrize(
    ("given", "expected"),
    [(np.float32, torch.float32), (np.float64, torch.float64), (np.uint8, torch.float64)],
)
def test_the_weight_has_the_datas_dtype(given, expected):
    fit = to.solve(LeastSquares(X.astype(given), Y.astype(given)), to.TraceNorm(), 1.0)
    assert fit.weight.dtype == expected and fit.gap <= 1e-6 * fit.objective


def test_a_flat_tree_is_the_crammer_singer_hinge():
    rows, labels, W = randn(9, 3), torch.arange(9) % 4, randn(4, 3)
    scores = rows @ W.T
    rivals = (scores + 1).scatter(1, labels[:, None], -math.inf).amax(1)
    expected = (rivals - scores[torch.arange(9), labels]).relu().mean()
    torch.testing.assert_close(HierarchicalHinge(rows, labels, [-1] * 4)(W), expected)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: LeastSquares(X * np.nan, Y), ValueError, "X holds NaN"),
        (lambda: LeastSquares(scipy.sparse.csr_array(X + np.inf), Y), ValueError, "infinity"),
        (lambda: LeastSquares(X, Y + np.inf), ValueError, "Y holds infinity"),
        (lambda: LeastSquares(X, Y * np.nan), ValueError, "Every target"),
        (lambda: LeastSquares(X, Y[:3]), ValueError, "X has 4 rows"),
        (lambda: LeastSquares(X[0], Y), ValueError, r"must be \(n, d\)"),
        (lambda: LeastSquares(X[:0], Y[:0]), ValueError, "no rows"),
        (lambda: LeastSquares(X.astype(str), Y), TypeError, "real numbers"),
        (lambda: LeastSquares(X * 1j, Y), TypeError, "real numbers"),
        (lambda: LeastSquares([X, X[:, :2]], Y.T), ValueError, r"X\[1\] has 2 features"),
        (lambda: LeastSquares([X, X], Y), ValueError, "2 target vectors"),
        (lambda: LeastSquares(X, Y, tasks=[0, 0, 1, 1]), ValueError, "one target per row"),
        (lambda: LeastSquares(X, Y[:, 0], tasks=[0, 1]), ValueError, "one id each"),
        (lambda: LeastSquares(X, Y[:, 0], tasks=[0, -1, 1, 1]), ValueError, "holds -1"),
        (lambda: LeastSquares(X, Y[:, 0], tasks=[0, 0.5, 1, 1]), ValueError, "whole numbers"),
        (lambda: LeastSquares(X, Y[:, 0], tasks=[0, 1, 2, 2], n_tasks=2), ValueError, "holds 2"),
        (lambda: Logistic(X, Y[:, 0] > 1, tasks=[0, 0, 1, 10**12]), ValueError, "3 ids up to"),
        (lambda: LeastSquares(X, Y)(torch.zeros(3, 2)), ValueError, r"takes \(2, 3\)"),
        (lambda: Logistic(X, Y), ValueError, "labels 0 and 1"),
        (lambda: HierarchicalHinge(X, ["a1"] * 3, TREE), ValueError, "3 labels"),
        (lambda: HierarchicalHinge(X, ["root"] * 4, TREE), ValueError, "'root'"),
        (lambda: HierarchicalHinge(X, [1] * 4, {1: 2, 2: 1}), ValueError, "cycle"),
        (lambda: HierarchicalHinge(X, [1] * 4, {1: "a", 2: "b"}), ValueError, "than one root"),
        (lambda: LeastSquares(X, Y[:, 0], tasks=list("aabb")), TypeError, "return_inverse"),
        (lambda: type("Mine", (LeastSquares,), {}), TypeError, "cannot subclass"),
        (lambda: Custom(torch.sum, (2, 2), dtype=torch.float16), TypeError, "float32 or float64"),
        (lambda: Custom(torch.abs, (2, 2))(torch.ones(2, 2)), TypeError, "one element"),
    ],
)
def test_bad_data_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()

"""The objects that are pickled, and what is observed of them once they have been opened again.

A case's name is its file's, and the recorded values depend on its code. So add cases, and never
rename or change one. Nothing here draws random numbers, which may differ between releases of torch.
"""

from functools import partial

import numpy as np
import scipy.sparse
import torch
from torch import nn

import torchortho
from torchortho import (
    DisjointSupport,
    KSupportNorm,
    Orthogonality,
    Regularizer,
    TraceNorm,
    constraints,
    couplings,
    estimators,
    losses,
)
from torchortho.compression import compress
from torchortho.training import factorize
from torchortho.training._callbacks import keys as _keys
from torchortho.training._regularizer import run_of


def values(*shape, phase=0.0):
    """Return irregular numbers in [−1, 1]."""
    steps = torch.arange(np.prod(shape), dtype=torch.float64)
    return (0.7 * steps.square() + steps + phase).sin().reshape(shape)


def plain(value):
    """Return ``value`` as JSON can hold it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, (str, int, float)) else repr(value)


K = [[3.0, 1.0, 0.5], [1.0, 4.0, 0.0], [0.5, 0.0, 2.0]]
PARENTS = {"sport": "root", "cars": "root", "hockey": "sport", "tennis": "sport"}
COUPLINGS = {
    "groups": lambda: couplings.groups([0, 0, 1], within=0.5, between=0.25, gamma=2),
    "tree": lambda: couplings.tree([None, 0, 0], strength=0.5),
}
PENALTIES = {
    "Orthogonality": lambda: Orthogonality(gamma="convex"),
    "Orthogonality-target": lambda: Orthogonality(power=2, target=1.5, average=True),
    "Orthogonality-cosines": lambda: Orthogonality(normalize=True, backend="torch"),
    "Orthogonality-tensor": lambda: Orthogonality(torch.tensor(K)),
    "Orthogonality-tree": lambda: Orthogonality(COUPLINGS["tree"]()),
    "DisjointSupport": lambda: DisjointSupport(gamma=0.1),
    "DisjointSupport-array": lambda: DisjointSupport(np.array(K)),
    "DisjointSupport-groups": lambda: DisjointSupport(COUPLINGS["groups"]()),
    "AtomicNorm": lambda: torchortho.AtomicNorm((1, 2), squared=True),
    "KSupportNorm": lambda: KSupportNorm(2.5, 3, reduction="none"),
    "BoxNorm": lambda: torchortho.BoxNorm(0.1, 2, 2, reduction="mean"),
    "Spectral": lambda: torchortho.Spectral(KSupportNorm(2, squared=True), method="gram"),
    "SpectralKSupportNorm": lambda: torchortho.SpectralKSupportNorm(2, np.inf),
    "SpectralBoxNorm": lambda: torchortho.SpectralBoxNorm(0.1, 2, 1.5, squared=True),
    "TraceNorm": lambda: TraceNorm(method="svd"),
    "ClusterNorm": lambda: torchortho.ClusterNorm(0.1, 2, 1, mean_weight=0.5),
    "Coherence": lambda: torchortho.Coherence(power=1.5, signed=True, average=True),
    "KSparse": lambda: torchortho.KSparse(2),
    "LowRank": lambda: torchortho.LowRank(1, method="svd"),
    "Orthogonality-root": lambda: Orthogonality(power=2, target=1, squared=False),
    "L1Norm": lambda: torchortho.L1Norm(),
    "OperatorNorm": lambda: torchortho.OperatorNorm(squared=True),
    "Grouped": lambda: torchortho.Grouped(KSupportNorm(2)),
    "GroupLasso": lambda: torchortho.GroupLasso(),
    "Sum": lambda: TraceNorm() + 0.1 * torchortho.L1Norm(),
}
CONSTRAINTS = {
    "Orthonormal": lambda: constraints.Orthonormal(2.0),
    "SpectralBound": lambda: constraints.SpectralBound(0.5),
    "Rank": lambda: constraints.Rank(keep=0.6),
    "Ball": lambda: constraints.Ball(KSupportNorm(2), 0.7),
    "Sparse": lambda: constraints.Sparse(2),
    "UnitRows": lambda: constraints.UnitRows(2.0),
    "NonNegative": lambda: constraints.NonNegative(),
}


def callback_key(regularizer, mode):
    """Return the name under which format 1's callbacks kept the regularizer's state."""
    return _keys.key(regularizer.penalty, mode, run_of(regularizer).selection.current())


def observe_penalty(penalty):
    W = values(2 if isinstance(penalty, torchortho.AtomicNorm) else 3, 5).requires_grad_()
    value = penalty(W)
    seen = {"value": value, "gradient": torch.autograd.grad(value.sum(), W)[0]}
    seen.update(penalty.get_params())
    if isinstance(seen.get("K"), couplings.Coupling):
        seen["K"] = seen["K"].dense()
    if penalty.reduction == "sum":
        seen["callback key"] = callback_key(Regularizer(nn.Linear(5, len(W)), penalty), "grad")
    return seen


def observe_constraint(constraint):
    return {"projection": constraint.prox(values(3, 5), 1.0), **constraint.get_params()}


def observe_coupling(coupling):
    return {"K": coupling.dense(), "least": coupling.least_eigenvalue(), "size": coupling.size}


X, NEW = values(18, 4).numpy(), values(3, 4, phase=1).numpy()
Y = X @ values(4, 3, phase=2).numpy() + 0.3 * values(18, 3, phase=3).numpy()
TABLE = np.where(values(18, 3, phase=4).numpy() < -0.8, np.nan, Y)
LEAVES = np.array(["cars", "hockey", "tennis"])[Y.argmax(1)]
PAIRS = [(f"user {row}", column) for row, column in np.argwhere(~np.isnan(TABLE)).tolist()]
RATINGS = TABLE[~np.isnan(TABLE)]


def with_tasks(rows):
    return np.column_stack([np.arange(len(rows)) % 3, rows])


def settings_and_results(estimator):
    results = {k: v for k, v in vars(estimator).items() if k.endswith("_") and k[0] != "_"}
    return estimator.get_params() | results


def observe_linear(model):
    rows = NEW if getattr(model, "task_column", None) is None else with_tasks(NEW)
    methods = [m for m in ("predict", "decision_function", "predict_proba") if hasattr(model, m)]
    return settings_and_results(model) | {m: getattr(model, m)(rows) for m in methods}


def observe_completion(model):
    pairs = [*PAIRS[:3], ("user 1", 2), ("user 2", 9), ("new", 0), ("new", 2)]
    seen = plain(settings_and_results(model))
    seen.update(predict=model.predict(pairs), recommend=model.recommend(n=1))
    model.fold_in([("new", 0), ("new", 1), ("user 1", 0)], [1.0, -0.5, 0.25])
    return seen | {"predict after fold_in": model.predict(pairs)}


def observe_imputer(imputer):
    return settings_and_results(imputer) | {"transform": imputer.transform(TABLE[:8] + 0.1)}


def solution(init=None):
    loss = losses.LeastSquares(X, Y, intercept=True)
    return torchortho.solve(loss, TraceNorm(), 0.05, init=init, tol=1e-3 if init is None else 1e-9)


def observe_solution(fit):
    fields = {name: value for name, value in vars(fit).items() if name[0] != "_"}
    return fields | {"objective after resuming": solution(init=fit).objective}


LOSSES = {
    "LeastSquares-long": lambda: losses.LeastSquares(
        scipy.sparse.csr_array(X * (X > 0)), Y[:, 0], tasks=np.arange(len(X)) % 3
    ),
    "Logistic": lambda: losses.Logistic(X.astype("float32"), Y > 0),
    "HierarchicalHinge": lambda: losses.HierarchicalHinge(X, LEAVES, PARENTS),
    "Custom": lambda: losses.Custom(KSupportNorm(2), (3, 4), convex=True),
}


def observe_loss(loss, **options):
    value = loss(values(*loss.shape), **options)
    return {"value": value, "shape": loss.shape, "dtype": loss.dtype}


def thin_layer():
    layer = nn.Linear(4, 3, device="meta")
    layer.weight, layer.bias = nn.Parameter(values(3, 4)), nn.Parameter(values(3))
    return factorize(layer, rank=1)


def filled(model):
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(values(*parameter.shape, phase=index))
    return model


def observe_attention(layer):
    return {"weight": layer.in_proj_weight, "at": layer(*[values(2, 6)] * 3)[0]}


def sparse_completion():
    """Nearly all of its rows are empty, and are not stored."""
    rows, columns = np.nonzero(~np.isnan(TABLE))
    matrix = scipy.sparse.coo_array((RATINGS, (100 * rows, columns)))
    return estimators.MatrixCompletion(alpha=0.1).fit(matrix)


def observe_sparse_completion(model):
    seen = {"factors": model.row_factors_[99:101], "rows": len(model.row_ids_)}
    model.fold_in([(7, 0), (7, 1)], [1.0, -0.5])
    return seen | {"predict": model.predict([(0, 0), (100, 2), (7, 2), (8, 1)])}


#: For each pickled object, the function that makes it and the one that observes it.
OBJECTS = {
    **{name: (make, observe_penalty) for name, make in PENALTIES.items()},
    **{name: (make, observe_constraint) for name, make in CONSTRAINTS.items()},
    **{name: (make, observe_coupling) for name, make in COUPLINGS.items()},
    **{name: (make, observe_loss) for name, make in LOSSES.items()},
    "LeastSquares": (
        lambda: losses.LeastSquares(X, TABLE, intercept=True),
        partial(observe_loss, intercept=values(3)),
    ),
    "Solution": (solution, observe_solution),
    "ThinLayer": (thin_layer, lambda thin: {"weight": thin.weight, "at": thin(values(2, 4))}),
    "ThinEmbedding": (
        lambda: factorize(filled(nn.Embedding(5, 4).double()), rank=2),
        lambda thin: {"weight": thin.weight, "at": thin(torch.tensor([4, 1]))},
    ),
    "ThinTransposed": (
        lambda: factorize(filled(nn.ConvTranspose1d(4, 5, 3, stride=2).double()), rank=2),
        lambda thin: {"weight": thin.weight, "at": thin(values(4, 3), output_size=[8])},
    ),
    "ThinMultiheadAttention": (
        lambda: compress(filled(nn.MultiheadAttention(6, 2).double()), keep=0.6),
        observe_attention,
    ),
    "MultiTaskRegressor": (
        lambda: estimators.MultiTaskRegressor(cv=2).fit(X, TABLE),
        observe_linear,
    ),
    "MultiTaskRegressor-long": (
        lambda: estimators.MultiTaskRegressor(TraceNorm(), 0.05, task_column=0).fit(
            with_tasks(X), Y[:, 0]
        ),
        observe_linear,
    ),
    "MultiTaskClassifier": (
        lambda: estimators.MultiTaskClassifier(alpha=0.05).fit(X, Y > 0),
        observe_linear,
    ),
    "MultiTaskClassifier-classes": (
        lambda: estimators.MultiTaskClassifier(alpha=0.05).fit(X, LEAVES),
        observe_linear,
    ),
    "HierarchicalClassifier": (
        lambda: estimators.HierarchicalClassifier(alpha=0.05, parents=PARENTS).fit(X, LEAVES),
        observe_linear,
    ),
    "MatrixCompletion": (
        lambda: estimators.MatrixCompletion().fit(PAIRS, RATINGS),
        observe_completion,
    ),
    "MatrixCompletion-box": (
        lambda: estimators.MatrixCompletion(
            torchortho.SpectralBoxNorm(0.1, 1, 1, squared=True), 0.3, biases=False, threshold=0.5
        ).fit(PAIRS, RATINGS),
        observe_completion,
    ),
    "SpectralImputer": (lambda: estimators.SpectralImputer(alpha=0.1).fit(TABLE), observe_imputer),
    "MatrixCompletion-sparse": (sparse_completion, observe_sparse_completion),
    "SpectralImputer-indicator": (
        lambda: estimators.SpectralImputer(alpha=0.1, add_indicator=True, min_value=0).fit(TABLE),
        observe_imputer,
    ),
}

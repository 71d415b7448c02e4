"""The table of penalties. A new penalty gets every contract test from one row here."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import torchortho as to
from tests.penalties import reference as ref
from torchortho import functional

T, D = 5, 7
INF = math.inf


@dataclass
class Case:
    name: str
    penalty: to.Penalty
    #: The slow reference of the penalty, on one float64 item.
    reference: Callable
    shape: tuple = (T, D)
    #: penalty(c·W) = c^degree · penalty(W), or None if there is no such law.
    degree: int | None = 1
    #: Which operators exist: "prox" alone, "seminorm" (no lmo), "norm" (all), or "".
    operators: str = "norm"
    differentiable_prox: bool = True

    @property
    def has_norm(self):
        return bool(self.operators) and not isinstance(
            getattr(self.penalty, "base", self.penalty), to.KSparse
        )

    @property
    def axes(self):
        return len(self.shape)

    def draw(self, *batch, device="cpu", dtype=torch.float64):
        return torch.randn(*batch, *self.shape, dtype=torch.float64).to(device, dtype)

    def awkward(self):
        """Return a batch of inputs with ties, zeros, deficient rank and uneven scales."""
        ones, dense = torch.ones(self.shape, dtype=torch.float64), self.draw()
        single, holed = torch.zeros_like(ones), dense.clone()
        single.view(-1)[1] = -2
        holed[0] = 0
        steps = 10.0 ** -torch.arange(self.shape[0], dtype=torch.float64)
        items = [
            ones,
            single,
            holed,
            self.draw().mul(1.5).round(),
            (dense.T * steps).T if self.axes == 2 else dense * steps,
        ]
        if self.axes == 2:
            rows, columns = self.shape
            items += [torch.eye(rows, columns), dense[:, :1] * dense[:1], dense[:, :2] @ dense[:2]]
        return torch.stack([item.double() for item in items])

    def function(self, W, reduction="sum"):
        """Call the plain function that matches the penalty's class."""
        settings = {**self.penalty.get_params(deep=False), "reduction": reduction}
        return FUNCTIONS[type(self.penalty)](W, **settings)


FUNCTIONS = {
    to.Orthogonality: functional.orthogonality,
    to.Coherence: functional.coherence,
    to.DisjointSupport: functional.disjoint_support,
    to.AtomicNorm: functional.atomic_norm,
    to.KSupportNorm: functional.k_support_norm,
    to.BoxNorm: functional.box_norm,
    to.Spectral: functional.spectral,
    to.SpectralKSupportNorm: functional.spectral_k_support_norm,
    to.SpectralBoxNorm: functional.spectral_box_norm,
    to.TraceNorm: functional.trace_norm,
    to.KSparse: functional.k_sparse,
    to.LowRank: functional.low_rank,
    to.ClusterNorm: functional.cluster_norm,
    to.L1Norm: functional.l1_norm,
    to.OperatorNorm: functional.operator_norm,
    to.Grouped: functional.grouped,
    to.GroupLasso: functional.group_lasso,
}

# Each structured coupling beside the matrix that it stands for, written out by hand.
_A = torch.rand(T, T, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
DENSE = _A + _A.T + 6 * torch.eye(T)
TREE = to.couplings.tree({"a": "root", "b": "a", "c": "a", "d": "root", "e": "d"}, strength=0.5)
TREE_MATRIX = torch.tensor(
    [
        [3, 0.5, 0.5, 0, 0],
        [0.5, 1, 0, 0, 0],
        [0.5, 0, 1, 0, 0],
        [0, 0, 0, 2, 0.5],
        [0, 0, 0, 0.5, 1],
    ]
).double()
LABELS = [0, 1, 0, 1, 0]
SAME = torch.tensor([[float(i == j) for j in LABELS] for i in LABELS]).double()
EYE = torch.eye(T).double()
BLOCKS = to.couplings.groups(LABELS, within=2.0, gamma=4.0), 2 * SAME + 2 * EYE
MIXED = to.couplings.groups(LABELS, within=0.25, between=1, gamma=0.5), 1 - 0.75 * SAME + 0.25 * EYE


def orthogonality(name, K, matrix, **options):
    plain = not options.keys() & {"power", "target", "normalize"}
    degree = (
        0
        if "normalize" in options
        else None
        if "target" in options
        else 2 * options.get("power", 1)
    )
    coupling = {"gamma": K} if isinstance(K, (int, float, str)) else {"K": K}
    return Case(
        f"orthogonality-{name}",
        to.Orthogonality(**coupling, **options),
        lambda W: ref.orthogonality(W, matrix, **options),
        degree=degree,
        operators="prox" if plain else "",
        differentiable_prox=False,
    )


def unsquared(name, gamma, degree, **options):
    return Case(
        f"orthogonality-root-{name}",
        to.Orthogonality(gamma=gamma, squared=False, **options),
        lambda W: ref.root(ref.orthogonality(W, ref.uniform(T, gamma), **options)),
        degree=degree,
        operators="",
    )


def grouped(name, penalty, *base):
    return norm(name, penalty, lambda W: ref.grouped(W, *base))


def coherence(name, **options):
    return Case(
        name, to.Coherence(**options), lambda W: ref.coherence(W, **options), degree=0, operators=""
    )


def disjoint(name, K, matrix, closed=True):
    coupling = {"gamma": K} if isinstance(K, (int, float, str)) else {"K": K}
    return Case(
        f"disjoint-{name}",
        to.DisjointSupport(**coupling),
        lambda W: ref.disjoint(W, matrix),
        degree=2,
        operators="prox",
        differentiable_prox=closed,
    )


def norm(name, penalty, reference, shape=(T, D), operators="norm"):
    if penalty.squared:
        return Case(name, penalty, lambda W: reference(W) ** 2 / 2, shape, 2, operators)
    return Case(name, penalty, reference, shape, 1, operators)


def k_support(k, p=2.0, squared=False):
    name = f"k-support-{k}-{p}" + "-squared" * squared
    return norm(
        name, to.KSupportNorm(k, p, squared=squared), lambda w: ref.k_support(w, k, p), (D,)
    )


def box(a, b, k, squared=False):
    name = f"box-{a}-{b}-{k}" + "-squared" * squared
    return norm(name, to.BoxNorm(a, b, k, squared=squared), lambda w: ref.box(w, a, b, k), (D,))


def spectral(name, penalty, *base, shape=(T, D)):
    return norm(name, penalty, lambda W: ref.spectral(W, *base), shape)


def cluster(name, weight, squared=False, shape=(T, D)):
    penalty = to.ClusterNorm(0.2, 2.0, 2, mean_weight=weight, squared=squared)
    operators = "norm" if weight else "seminorm"
    return norm(name, penalty, lambda W: ref.cluster(W, 0.2, 2.0, 2, weight), shape, operators)


CASES = [
    orthogonality("default", 1, ref.uniform(T, 1)),
    orthogonality("gamma-0", 0, ref.uniform(T, 0)),
    orthogonality("limit", "convex", ref.uniform(T, T - 1)),
    orthogonality("average", 9.0, ref.uniform(T, 9), average=True),
    orthogonality("dense", DENSE, DENSE),
    orthogonality("tree", TREE, TREE_MATRIX),
    orthogonality("blocks", *BLOCKS),
    orthogonality("groups", *MIXED),
    orthogonality("target", 0.5, ref.uniform(T, 0.5), target=1.5),
    orthogonality("squares", 0, ref.uniform(T, 0), power=2),
    orthogonality("squares-target", DENSE, DENSE, power=2, target=1.0),
    orthogonality("cosines", DENSE, DENSE, normalize=True),
    orthogonality("squared-cosines", *BLOCKS, power=2, normalize=True, average=True),
    unsquared("frobenius", 1, None, power=2, target=1.0),
    unsquared("squares", 1, 2, power=2, average=True),
    coherence("coherence"),
    coherence("coherence-signed", neighbors=2, power=1, signed=True),
    coherence("coherence-all", neighbors=9, power=2.5, average=True),
    disjoint("exclusive", "convex", ref.uniform(T, 1)),
    disjoint("gamma-0", 0, ref.uniform(T, 0)),
    disjoint("gamma-0.3", 0.3, ref.uniform(T, 0.3)),
    disjoint("dense", DENSE, DENSE, closed=False),
    disjoint("blocks", *BLOCKS),
    disjoint("groups", *MIXED, closed=False),
    norm("atomic", to.AtomicNorm(), ref.atomic, (2, D)),
    norm("atomic-weighted", to.AtomicNorm((2, 0.5)), lambda W: ref.atomic(W, (2, 0.5)), (2, D)),
    norm(
        "atomic-squared",
        to.AtomicNorm((1, 3), squared=True),
        lambda W: ref.atomic(W, (1, 3)),
        (2, D),
    ),
    k_support(1),
    k_support(3, 1, squared=True),
    k_support(3),
    k_support(2.5, squared=True),
    k_support(20),
    k_support(2.5, 1.5),
    k_support(3, 4.0, squared=True),
    k_support(20, 3.0),
    k_support(3, INF),
    k_support(2.5, INF, squared=True),
    k_support(20, INF),
    box(0.2, 2.0, 2.5),
    box(0.5, 1.0, 3, squared=True),
    box(0, 3.0, 2),
    spectral("trace", to.TraceNorm(), ref.k_support, 1),
    spectral("trace-squared", to.TraceNorm(squared=True), ref.k_support, 1, shape=(D, T)),
    spectral("spectral-k", to.SpectralKSupportNorm(2, squared=True), ref.k_support, 2),
    spectral("spectral-k-svd", to.SpectralKSupportNorm(2.5, method="svd"), ref.k_support, 2.5),
    spectral(
        "spectral-k-gram", to.SpectralKSupportNorm(3, method="gram"), ref.k_support, 3, shape=(D, T)
    ),
    spectral("spectral-kp", to.Spectral(to.KSupportNorm(3, 3.0)), ref.k_support, 3, 3.0),
    spectral("spectral-k-inf", to.SpectralKSupportNorm(3, INF), ref.k_support, 3, INF),
    spectral("spectral-box", to.SpectralBoxNorm(0.2, 2.0, 2), ref.box, 0.2, 2.0, 2),
    spectral("operator", to.OperatorNorm(), torch.max),
    norm("l1", to.L1Norm(), ref.l1, (D,)),
    grouped("group-lasso", to.GroupLasso(), ref.l1),
    grouped("group-k-squared", to.Grouped(to.KSupportNorm(2, squared=True)), ref.k_support, 2),
    grouped("group-box", to.Grouped(to.BoxNorm(0.2, 2.0, 2)), ref.box, 0.2, 2.0, 2),
    Case(
        "group-k-sparse",
        to.Grouped(to.KSparse(2)),
        lambda W: ref.grouped(W, ref.k_sparse, 2),
        (T, D),
        2,
        "prox",
    ),
    cluster("cluster", 0.0),
    cluster("cluster-mean", 0.5, shape=(D, T)),
    cluster("cluster-mean-squared", 2.0, squared=True),
    Case("k-sparse", to.KSparse(3), lambda w: ref.k_sparse(w, 3), (D,), 2, "prox"),
    Case("low-rank", to.LowRank(2), lambda W: ref.low_rank(W, 2), (T, D), 2, "prox"),
]


def over(condition=lambda case: True):
    """Parametrize a test over the cases that meet a condition."""
    return pytest.mark.parametrize("case", filter_cases(condition), ids=lambda case: case.name)


def filter_cases(condition):
    return [case for case in CASES if condition(case)]


def value_and_gradient(function, W):
    W = W.detach().requires_grad_()
    value = function(W)
    return value.detach(), torch.autograd.grad(value.sum(), W)[0]


def assert_near(actual, expected, tolerance, scale=None):
    """Compare in the maximum norm, relative to the largest expected entry or to ``scale``."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = expected.abs().max() if scale is None else scale
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(scale))

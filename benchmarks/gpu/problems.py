"""Inputs that are hard for the GPU paths, and what float64 makes of them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize as unit_rows


class Machine(NamedTuple):
    """Where a run happens. A ``quick`` one shrinks every shape, to check that the code works."""

    device: str
    quick: bool
    triton: bool
    compiled: bool


#: One check or race. Its row of results holds a false ``"right"`` if an answer was wrong.
Case = Callable[[], dict[str, Any]]

#: Each precision's dtype, and whether float32 products may use TF32.
PRECISIONS = {
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "float32": (torch.float32, False),
    "tf32": (torch.float32, True),
}

#: Singular values as functions of their place, from 0 to 1, or None for Gaussian entries.
SPECTRA: dict[str, Callable[[Tensor], Tensor] | None] = {
    "Gaussian": None,
    "flat": lambda t: 1 - t / 2,
    "ties": lambda t: torch.where(t < 0.05, 30.0, 1.0),
    "spikes": lambda t: 1 + 300 * 0.5 ** (t * len(t)),
    "decaying to 1e-3": lambda t: 1e-3**t,
    "decaying to 1e-6": lambda t: 1e-6**t,
    "power law": lambda t: (1 + t * len(t)) ** -2,
    "rank 4": lambda t: (torch.arange(len(t)) < 4) * (1 - t),
    "half rank": lambda t: (t < 0.5) * (1 - t),
    "spike over a floor": lambda t: torch.where(t == 0, 1.0, 2e-3 / len(t)),
}


def with_spectrum(name: str, rows: int, columns: int, device: torch.device | str = "cpu") -> Tensor:
    """Return a float32 matrix with random singular vectors and one of ``SPECTRA``."""
    profile, side = SPECTRA[name], min(rows, columns)
    if profile is None:
        return torch.randn(rows, columns, device=device)
    sigma = profile(torch.linspace(0, 1, side, dtype=torch.float64)).to(device)
    U, V = (torch.randn(n, side, dtype=torch.float64, device=device) for n in (rows, columns))
    return ((torch.linalg.qr(U).Q * sigma) @ torch.linalg.qr(V).Q.T).float()


def lattice(*shape: int, device: torch.device | str = "cpu", signs: bool = False) -> Tensor:
    """Return rows of small integers over 16, each times 1, 2 or 4.

    Every precision holds them and sums their products exactly, so no sign is in doubt, and an
    error in one tile cannot hide among signs that rounding has flipped. With ``signs`` a row's
    entries are all of one size, so that its zero products survive rounding it to unit length.
    """
    entries = torch.randint(-7, 8, shape, device=device) / 16
    if signs:
        entries = torch.where(entries > 0, 0.25, -0.25)
    return entries * 2 ** torch.randint(3, (*shape[:-1], 1), device=device)


@contextlib.contextmanager
def precision(name: str) -> Iterator[torch.dtype]:
    """Set torch's TF32 switch as one of ``PRECISIONS`` says, and yield its dtype."""
    dtype, tf32 = PRECISIONS[name]
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        yield dtype
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def pair_penalty(
    W: Tensor,
    V: Tensor | None = None,
    *,
    K: Tensor | None = None,
    gamma: float = 1.0,
    power: int = 1,
    target: float = 0.0,
    normalize: bool = False,
) -> Tensor:
    """Return the orthogonality penalty as it is defined, for autograd to differentiate."""
    inputs = [W, W if V is None else V]
    signs = (inputs[0] @ inputs[1].mT).detach().sign()
    A, B = [unit_rows(x, dim=-1) for x in inputs] if normalize else inputs
    G = A @ B.mT
    if V is not None:
        return (signs * G if power == 1 else G.square()).sum()
    eye = torch.eye(W.shape[-2], dtype=W.dtype, device=W.device)
    K = 1 + (gamma - 1) * eye if K is None else K.to(W)
    if normalize:
        # The rows' own products give the signs, since dividing them would round an exact zero.
        return (K * (1 - eye) * (signs * G if power == 1 else G.square())).sum() / 2
    return (K * (G - target * eye).abs() ** power).sum() / 2


def evaluate(penalty: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """Return the value, then each input's gradient under an upstream gradient other than 1."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = penalty(*leaves)
    return [value.detach(), *torch.autograd.grad(value * 2.0**-6, leaves)]


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error in the Frobenius norm."""
    size = expected.double().norm().item()
    return (actual.double() - expected).norm().item() / (size or 1.0)


def by(shape: tuple[int, ...]) -> str:
    """Write a shape as it is spoken."""
    return " × ".join(map(str, shape))


def captured(run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Return a call that replays ``run`` as a CUDA graph, and the results that it overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    return graph.replay, results

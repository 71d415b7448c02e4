"""The completion experiments of McDonald, Pontil and Stamos: no biases, no rank limit, and a cut.

Every search sees one split's training and validation entries, and nothing else. For each candidate
norm, ``MatrixCompletion`` chooses alpha and the threshold of the cut. The candidates are:

- k: 1, then 5%, 15%, 45% and so on above that fit's Σσ/σ₁, while the error falls;
- p, at the best such k above 1: 4 and 4/3, then outward by factors of 3 in p − 1, while it beats
  all before it;
- the box norm's a, at b = 1 and the best k: by halves, from a value that shrinks far too much down
  to half of the best alpha.

Alpha starts at the loss's curvature, which is about the share of the entries that are observed. It
moves by factors of 2 until a step saves under 0.05% of the error. The error levels off as alpha
goes to 0, so that walk mostly ends on a plateau rather than at a minimum. On the ratings, the box
norm always took the least alpha that the estimator tries, a/100.

These rules were settled after a look at the validation errors of one MovieLens split, from which no
value of a parameter is taken.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array

from reproductions.ratings import Ratings, Split, nmae
from torchortho import Penalty, SpectralBoxNorm, SpectralKSupportNorm, TraceNorm
from torchortho.estimators import MatrixCompletion

Record = dict[str, float]
SIDE = 100  # of the simulated matrices


def error(model: MatrixCompletion) -> float:
    """The validation error of the settings that ``model`` chose."""
    return min(trial["error"] for trial in model.path_)


def walk(
    fit: Callable[[float], MatrixCompletion], steps: Iterable[float], start: MatrixCompletion
) -> list[MatrixCompletion]:
    """Fit at each of ``steps``, up to the first that does no better than the one before."""
    models = [start]
    for step in steps:
        models.append(fit(step))
        if error(models[-1]) >= error(models[-2]):
            break
    return models[1:]


def tie(trace: MatrixCompletion) -> float:
    """Σσ/σ₁. Up to this k, every (k, p)-support norm has the trace norm's solution too."""
    return float(trace.norm_ / trace.singular_values_[0])


def ks_above(k: float) -> Iterator[float]:
    return (k * (1 + 0.05 * 3**step) for step in range(6))


class Task:
    """One split. Ratings are clipped and scored by MAE, and other values by squared error."""

    def __init__(self, data: Split, *, ratings: bool, threshold: float | str = "auto") -> None:
        self.train = coo_array((data.train.values, tuple(data.train.pairs.T)), data.shape)
        self.validation = data.validation
        self.settings: dict[str, Any] = {
            "biases": False,
            "max_rank": None,
            "threshold": threshold,
            "clip": ratings,
            "metric": "mae" if ratings else "rmse",
        }

    def fit(self, penalties: list[Penalty]) -> MatrixCompletion:
        """Let the estimator choose among ``penalties``, and find alpha and the threshold."""
        model = MatrixCompletion(penalties, **self.settings)
        return model.fit(self.train, X_val=self.validation.pairs, y_val=self.validation.values)

    def support(self, k: float, p: float = 2.0) -> MatrixCompletion:
        return self.fit([SpectralKSupportNorm(k, p, squared=True)])

    def box(self, k: float, alpha: float) -> MatrixCompletion:
        """Choose a for b = 1, given the k-support norm's best ``alpha``.

        The box norm shrinks at least as the k-support norm does at a strength of a/(1 − a). That
        strength halves from one candidate to the next, from far too strong to half of ``alpha``.
        """
        strongest = 4 * k * self.train.nnz / math.prod(self.train.shape)
        least = alpha * 2.0 ** np.arange(max(math.log2(strongest / alpha) // 1, 2), -2, -1)
        return self.fit([SpectralBoxNorm(a, 1, k, squared=True) for a in least / (1 + least)])

    def search(self, norms: Sequence[str]) -> dict[str, list[MatrixCompletion]]:
        """Return each norm's candidates, which include those of the norms that it generalises."""
        trace = self.support(1)
        wider = walk(self.support, ks_above(tie(trace)), trace)
        found = {"trace": [trace], "k-support": [trace, *wider]}
        if "(k, p)" in norms:
            k = min(wider, key=error).penalty_.k  # At a tied k, p would have no effect.
            found["(k, p)"] = models = list(found["k-support"])
            for ratio in (3, 1 / 3):
                ps = (1 + ratio**step for step in range(1, 6))
                models += walk(partial(self.support, k), ps, min(models, key=error))
        if "box" in norms:
            start = min(found["k-support"], key=error)
            found["box"] = [*found["k-support"], self.box(start.penalty_.k, start.alpha_)]
        return found


def settings(model: MatrixCompletion) -> Record:
    penalty = model.penalty_
    return {
        "k": float(penalty.k),
        "p": float(getattr(penalty, "p", 2)),
        "a": float(getattr(penalty, "a", 0)),
        "alpha": model.alpha_,
        "rank": model.rank_,
        "gap": model.gap_ / model.objective_,
        "validation": error(model),
    }


def _records(
    found: dict[str, list[MatrixCompletion]], score: Callable[[MatrixCompletion], Record]
) -> dict[str, Any]:
    """Each norm's best candidate with its ``score``, the others' settings, and the trace's tie."""
    chosen = {norm: min(models, key=error) for norm, models in found.items()}
    tried = dict.fromkeys(model for models in found.values() for model in models)
    return {
        "chosen": {norm: settings(model) | score(model) for norm, model in chosen.items()},
        "tried": [settings(model) for model in tried],
        "tie": tie(chosen["trace"]),
    }


def ratings_table(data: Split, span: float) -> dict[str, Any]:
    """Search all four norms on one split of ratings, and score the winners by test NMAE."""
    return _records(
        Task(data, ratings=True).search(("(k, p)", "box")),
        lambda model: {"test": nmae(model.predict(data.test.pairs), data.test.values, span)},
    )


def simulate(rank: int, noise: float, observed: float, seed: int) -> tuple[Split, np.ndarray]:
    """Split the entries of ABᵀ + noise·E, a tenth of them to validate, and return ABᵀ too."""
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((SIDE, rank)) @ rng.standard_normal((rank, SIDE))
    values = signal + noise * rng.standard_normal(signal.shape)
    entries = Ratings(np.argwhere(np.ones(signal.shape)), values.ravel())
    ends = [round(share * signal.size) for share in (observed, observed + 0.1)]
    return Split(*map(entries.take, np.split(rng.permutation(signal.size), ends))), signal


def _relative_errors(data: Split, signal: np.ndarray) -> Callable[[MatrixCompletion], Record]:
    """The relative squared error on the test entries, on all entries, and on all of ABᵀ."""
    everything = Ratings(*map(np.concatenate, zip(*data, strict=True)))
    readings = {
        "test": data.test,
        "all": everything,
        "signal": Ratings(everything.pairs, signal[tuple(everything.pairs.T)]),
    }
    return lambda model: {
        name: float(np.square(model.predict(pairs) - values).sum() / np.square(values).sum())
        for name, (pairs, values) in readings.items()
    }


def synthetic_test(seed: int) -> dict[str, Any]:
    """Search the norms with a cut, and without one. Uncut, a has no effect on unseen entries."""
    data, signal = simulate(5, 1.0, 0.2, seed)
    found = Task(data, ratings=False).search(("box",))
    uncut = Task(data, ratings=False, threshold=0.0).search(())
    found |= {f"{norm}, uncut": models for norm, models in uncut.items()}
    return _records(found, _relative_errors(data, signal))


def role_of_a(noise: float, seed: int) -> dict[str, Any]:
    """Choose a with k held at the true rank, since the best a is proportional to a tied k."""
    data, signal = simulate(5, noise, 0.5, seed)
    task = Task(data, ratings=False)
    trace = task.support(1)
    found = {"trace": [trace], "box": [task.box(5, 5 * trace.alpha_)]}
    record = _records(found, _relative_errors(data, signal))
    return record | {"a": record["chosen"]["box"]["a"]}


def role_of_k(rank: int, seed: int) -> dict[str, Any]:
    """Choose the box norm's k by a walk up from the last k that ties with 1, and a at each k."""
    data, signal = simulate(rank, 1.0, 0.5, seed)
    task = Task(data, ratings=False)
    trace = task.support(1)

    def box(k: float) -> MatrixCompletion:
        return task.box(k, k * trace.alpha_)

    first = box(1)
    # The tie is that of the box solution's low-rank part, which is a trace norm's solution.
    a = first.penalty_.a
    low_rank = MatrixCompletion(TraceNorm(squared=True), (first.alpha_ + a) / (1 - a), biases=False)
    tied = tie(low_rank.fit(task.train))
    found = {"trace": [trace], "tied": [first], "box": [first, *walk(box, ks_above(tied), first)]}
    record = _records(found, _relative_errors(data, signal))
    return record | {"tie": tied, "k": max(record["chosen"]["box"]["k"], tied)}


def spectra(ps: Sequence[float], seed: int) -> dict[str, list[float]]:
    """Return the first 8 singular values of a rank-5 signal, and of its (5, p)-support fits.

    Each fit is held to half the signal's own norm, so that every p shrinks about as much.
    """
    data, signal = simulate(5, 1.0, 0.5, seed)
    found = {"signal": np.linalg.svd(signal, compute_uv=False)}
    for p in ps:
        penalty = SpectralKSupportNorm(5, p)
        radius = penalty.norm(torch.from_numpy(signal)).item() / 2
        model = MatrixCompletion(penalty, radius=radius, biases=False, tol=1e-3).fit(*data.train)
        found[f"p = {p:g}"] = np.pad(model.singular_values_, (0, 8))
    return {name: values[:8].tolist() for name, values in found.items()}

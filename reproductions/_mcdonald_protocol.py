"""The completion experiments of McDonald, Pontil and Stamos: no biases, and a cut spectrum."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh
from scipy.sparse import coo_array

from benchmarks.completion_data import Ratings, Split, nmae
from torchortho import SpectralBoxNorm, SpectralKSupportNorm
from torchortho.estimators import MatrixCompletion

Norm = tuple[float, float]  # k and p
Record = dict[str, float]
SIDE = 100  # of the simulated matrices


class Candidate(NamedTuple):
    """A fit under a squared norm, cut to ``rank``. ``error`` is on the validation entries."""

    k: float
    p: float
    a: float
    alpha: float
    rank: int
    error: float
    predict: Callable[[np.ndarray], np.ndarray]

    def settings(self) -> Record:
        names = ("k", "p", "a", "alpha", "rank", "error")
        return {name: float(getattr(self, name)) for name in names}


# Each family holds the ones that it generalises, so it loses to them only by luck in validation.
NORMS: dict[str, Callable[[Candidate], bool]] = {
    "trace": lambda fit: (fit.k, fit.p, fit.a) == (1, 2, 0),
    "k-support": lambda fit: (fit.p, fit.a) == (2, 0),
    "(k, p)": lambda fit: fit.a == 0,
    "box": lambda fit: fit.p == 2,
}


def best(fits: Iterable[Candidate]) -> Candidate:
    return min(fits, key=lambda fit: fit.error)


class Task:
    """One split. Ratings are clipped and scored by MAE, and other values by squared error."""

    def __init__(self, data: Split, *, ratings: bool, max_rank: int | None = None) -> None:
        self.data, self.ratings = data, ratings
        self.shape = tuple(np.max([part.pairs.max(0) for part in data], axis=0) + 1)
        self.train = coo_array((data.train.values, tuple(data.train.pairs.T)), self.shape)
        self.model = partial(MatrixCompletion, biases=False, max_rank=max_rank, clip=ratings)
        self._seen = np.bincount(data.train.pairs[:, 1], minlength=self.shape[1]) > 0

    def _error(self, predicted: np.ndarray) -> np.ndarray:
        errors = predicted - self.data.validation.values
        return (np.abs(errors) if self.ratings else np.square(errors)).mean(-1)

    def _finished(self, predicted: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Treat unrated items and the range of the ratings as ``MatrixCompletion`` does."""
        values = self.data.train.values
        predicted = np.where(self._seen[columns], predicted, values.mean())
        return predicted.clip(values.min(), values.max()) if self.ratings else predicted

    def _predict(self, left: np.ndarray, right: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        return self._finished((left @ right.T)[tuple(pairs.T)], pairs[:, 1])

    def support(self, k: float, p: float, alpha: float | str) -> Candidate:
        """Fit the squared (k, p)-support norm, and let the estimator choose the threshold."""
        metric = "mae" if self.ratings else "rmse"
        penalty = SpectralKSupportNorm(k, p, squared=True)
        model = self.model(penalty, alpha, threshold="auto", metric=metric)
        model.fit(self.train, X_val=self.data.validation.pairs, y_val=self.data.validation.values)
        error = float(self._error(model.predict(self.data.validation.pairs)))
        return Candidate(k, p, 0.0, model.alpha_, model.rank_, error, model.predict)

    def box_solutions(
        self, k: float, strength: float, shares: Sequence[float]
    ) -> Iterator[tuple[float, float, np.ndarray]]:
        """Yield a, alpha and W for the box norms with b = 1 and (alpha + a)/(1 − a) = ``strength``.

        All have the same low-rank part, and add a share a/(alpha + a) of its residual at the
        observed entries. So one fit serves them all. A share of 0 is the k-support norm.
        """

        def setting(share: float) -> tuple[float, float]:
            a = share * strength / (1 + share * strength)
            return a, strength * (1 - a) - a

        a, alpha = setting(0.5)
        model = self.model(SpectralBoxNorm(a, 1, k, squared=True), alpha, clip=False)
        low_rank = model.fit(self.train).row_factors_ @ model.column_factors_.T
        observed = tuple(self.data.train.pairs.T)
        residual = 2 * (model.predict(self.data.train.pairs) - low_rank[observed])
        for share in shares:
            W = low_rank.copy()
            W[observed] += share * residual
            yield *setting(share), W

    def boxes(self, k: float, strength: float, shares: Sequence[float]) -> Iterator[Candidate]:
        """Cut the spectrum of each whole W of ``box_solutions`` at its best rank up to 20.

        The estimator's own threshold cuts only the low-rank part, on which a has no effect.
        """
        rows, columns = self.data.validation.pairs.T
        for a, alpha, W in self.box_solutions(k, strength, shares):
            left, right = _leading_factors(W, min(20, *W.shape))
            by_rank = (left[rows] * right[columns]).cumsum(1).T
            errors = self._error(self._finished(by_rank, columns))
            rank = int(errors.argmin()) + 1
            predict = partial(self._predict, left[:, :rank].copy(), right[:, :rank].copy())
            yield Candidate(k, 2.0, a, alpha, rank, float(errors.min()), predict)


def _leading_factors(W: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Factors whose first r columns give W's best approximation of rank r."""
    if len(W) < W.shape[1]:
        return _leading_factors(W.T, rank)[::-1]
    right = eigh(W.T @ W, subset_by_index=(W.shape[1] - rank, W.shape[1] - 1))[1][:, ::-1].copy()
    return W @ right, right


def pilot(data: Split, norms: Sequence[Norm], max_rank: int) -> list[Record]:
    """Search for the trace norm's alpha, and fit each of ``norms`` at the matching one.

    While σ₁ ≤ Σσ/k, the (k, p)-support norm is the trace norm over k^(1 − 1/p).
    """
    task = Task(data, ratings=True, max_rank=max_rank)
    trace = task.support(1, 2, "auto")
    others = (task.support(k, p, trace.alpha * k ** (2 - 2 / p)) for k, p in norms)
    return [fit.settings() for fit in (trace, *others)]


def ratings_table(
    data: Split, span: float, found: Sequence[Record], max_rank: int
) -> dict[str, Record]:
    """Return each norm's validated settings, with their test NMAE.

    The candidates are the pilot's trace norm, its best k > 1 at p = 2, and its best p ≠ 2.
    """
    task = Task(data, ratings=True, max_rank=max_rank)
    ranked = sorted(found, key=lambda trial: trial["error"])
    trace = next(trial for trial in ranked if trial["k"] == 1)
    wider = next(trial for trial in ranked if trial["k"] > 1 and trial["p"] == 2)
    curved = next(trial for trial in ranked if trial["p"] != 2)
    fits = []
    for factor in (1, 1.4):
        fits.append(task.support(curved["k"], curved["p"], factor * curved["alpha"]))
        for trial in (trace, wider):
            fits += task.boxes(trial["k"], factor * trial["alpha"], (0, 0.5, 0.99))
    chosen = {name: best(filter(belongs, fits)) for name, belongs in NORMS.items()}
    return {
        name: {**fit.settings(), "test": nmae(fit.predict(data.test.pairs), data.test.values, span)}
        for name, fit in chosen.items()
    }


def unlimited(data: Split, span: float) -> Record:
    """Return the trace norm's settings and test NMAE, after a search with no limit on the rank."""
    fit = Task(data, ratings=True).support(1, 2, "auto")
    return {**fit.settings(), "test": nmae(fit.predict(data.test.pairs), data.test.values, span)}


def simulate(rank: int, noise: float, observed: float, seed: int) -> tuple[Split, np.ndarray]:
    """Split the entries of ABᵀ + noise·E, a tenth of them to validate, and return ABᵀ too."""
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((SIDE, rank)) @ rng.standard_normal((rank, SIDE))
    values = signal + noise * rng.standard_normal(signal.shape)
    entries = Ratings(np.argwhere(np.ones(signal.shape)), values.ravel())
    ends = [round(share * signal.size) for share in (observed, observed + 0.1)]
    return Split(*map(entries.take, np.split(rng.permutation(signal.size), ends))), signal


def _relative_error(fit: Candidate, pairs: np.ndarray, values: np.ndarray) -> float:
    return float(np.square(fit.predict(pairs) - values).sum() / np.square(values).sum())


def simulation(
    rank: int,
    noise: float,
    observed: float,
    seed: int,
    ks: Sequence[float],
    strengths: Sequence[float],
) -> dict[str, Record]:
    """Return each norm's validated settings, with three readings of its relative squared error."""
    data, signal = simulate(rank, noise, observed, seed)
    task = Task(data, ratings=False)
    shares = (0, 0.25, 0.5, 0.75, 0.99)
    # Where k has no effect on the spectrum, the squared norm is the squared trace norm over k.
    fits = [fit for k in ks for level in strengths for fit in task.boxes(k, k * level, shares)]
    everything = [np.concatenate(parts) for parts in zip(*data, strict=True)]
    chosen = {name: best(filter(NORMS[name], fits)) for name in ("trace", "k-support", "box")}
    return {
        name: {
            **fit.settings(),
            "test": _relative_error(fit, *data.test),
            "all": _relative_error(fit, *everything),
            "signal": _relative_error(fit, data.test.pairs, signal[tuple(data.test.pairs.T)]),
        }
        for name, fit in chosen.items()
    }


def spectra(seed: int, ps: Sequence[float]) -> dict[str, list[float]]:
    """Return the first 8 singular values of a rank-5 signal, and of its (5, p)-support fits.

    Each fit is held to half the signal's own norm, so that every p shrinks about as much.
    """
    data, signal = simulate(5, 1.0, 0.5, seed)
    task = Task(data, ratings=False)
    found = {"signal": np.linalg.svd(signal, compute_uv=False)}
    for p in ps:
        penalty = SpectralKSupportNorm(5, p)
        radius = penalty.norm(torch.from_numpy(signal)).item() / 2
        model = task.model(penalty, radius=radius, tol=1e-3).fit(task.train)
        found[f"p = {p:g}"] = np.pad(model.singular_values_, (0, 8))
    return {name: values[:8].tolist() for name, values in found.items()}

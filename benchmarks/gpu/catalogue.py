"""Every case by name, and the order in which a run takes them."""

import os
from functools import partial
from typing import NamedTuple

from benchmarks.gpu import checks, models, races, tune
from benchmarks.gpu.problems import Case, Machine

#: The sources of the cases that a run takes first, so that even a short one measures them.
HEADLINE = (models.spectral_steps, races.headline, models.cases)


class Phase(NamedTuple):
    names: list[str]
    workers: int
    #: The share of the run's time by which it must have ended.
    share: float


def cases(machine: Machine) -> dict[str, Case]:
    """Return every case."""
    parts = (*HEADLINE, checks.cases, checks.heavy_cases, races.cases, tune.cases)
    found = {name: case for part in parts for name, case in part(machine).items()}
    return {"hardware": partial(races.hardware, machine), **found}


def phases(machine: Machine, tuning: bool) -> list[Phase]:
    """Return the headline races, the checks and the other races, or the sweeps. Races run alone."""
    if tuning:
        return [Phase(list(tune.cases(machine)), 1, 1.0)]
    first = [name for part in HEADLINE for name in part(machine)]
    light, heavy, timed = (
        list(f(machine)) for f in (checks.cases, checks.heavy_cases, races.cases)
    )
    if machine.quick:
        return [Phase(first, 1, 1.0), Phase(light + heavy + timed, 1, 1.0)]
    # The light checks spend their time compiling, which several cores can share.
    workers = max(1, min(8, (os.cpu_count() or 1) // 2))
    return [
        Phase(first, 1, 1.0),
        Phase(light, workers, 0.6),
        Phase(heavy, 1, 0.7),
        Phase(timed, 1, 1.0),
    ]

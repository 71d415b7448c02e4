"""Every case by name, and the order in which a run takes them."""

import os
from functools import partial
from typing import NamedTuple

from benchmarks.gpu import checks, races, tune
from benchmarks.gpu.problems import Case, Machine


class Phase(NamedTuple):
    names: list[str]
    workers: int
    #: The share of the run's time by which it must have ended.
    share: float


def cases(machine: Machine) -> dict[str, Case]:
    """Return every case."""
    parts = (checks.cases, checks.heavy_cases, races.cases, tune.cases)
    found = {name: case for part in parts for name, case in part(machine).items()}
    return {"hardware": partial(races.hardware, machine), **found}


def phases(machine: Machine, tuning: bool) -> list[Phase]:
    """Return the checks and then the races, or the sweeps. Whatever is timed runs alone."""
    if tuning:
        return [Phase(list(tune.cases(machine)), 1, 1.0)]
    light, heavy, timed = (
        list(f(machine)) for f in (checks.cases, checks.heavy_cases, races.cases)
    )
    if machine.quick:
        return [Phase(light + heavy + timed, 1, 1.0)]
    # The light checks spend their time compiling, which several cores can share.
    workers = max(1, min(8, (os.cpu_count() or 1) // 2))
    return [Phase(light, workers, 0.35), Phase(heavy, 1, 0.5), Phase(timed, 1, 1.0)]

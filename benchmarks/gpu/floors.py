"""What ``--check`` asks of an H100."""

import math

from benchmarks._command import Floors
from benchmarks.gpu.report import Rows

_SPECTRAL = {("polar", "vs svdvals"): 20, ("auto", "vs svdvals"): 3}
_ATTACH = {("attach", "vs eager"): 2}

#: Bounds by case, and then by the contestant and the column of its results.
LEAST = {
    "a warm step of Rank(keep=0.5), 4096 × 4096": {("Adam under Rank", "vs exact"): 20},
    "products, 16384 × 768, bfloat16": {
        ("triton", "vs eager"): 3,
        ("triton", "vs compiled"): 1.5,
        ("torch", "vs eager"): 1,
    },
    "spectral 64-support, 4096 × 4096": _SPECTRAL,
    "spectral 64-support, 4096 × 11008": _SPECTRAL,
    "attach, 224 adapters of 8 against 56 × 4096, bfloat16": _ATTACH,
    "attach, 28 routers of 64 × 2560, bfloat16": _ATTACH,
    "attach, squared products on ResNet-50, tf32": _ATTACH,
}
MOST = {
    "GPT-2 124M under Rank(keep=0.5), 16,384 tokens": {("Rank", "share of the step"): 0.05},
    "cosines, 65536 × 2304, bfloat16": {("triton", "extra GiB"): 4},
    "a step of GPT-2 124M on 16,384 tokens": {
        ("orthogonality by gradient", "share of the step"): 0.03,
        ("orthogonality by prox", "share of the step"): 0.1,
        ("Orthonormal", "share of the step"): 0.1,
        ("trace norm by polar-fast", "share of the step"): 0.1,
    },
}


def of(rows: Rows) -> Floors:
    """Return the floors of the cases that were run."""
    floors = Floors()
    for case, row in rows.items():
        for bounds, record in ((LEAST, floors.at_least), (MOST, floors.at_most)):
            for (contestant, column), bound in bounds.get(case, {}).items():
                measured = row.get("contestants", {}).get(contestant, {}).get(column, math.nan)
                record(bound, f"{case}: {contestant}, {column}", measured)
    return floors

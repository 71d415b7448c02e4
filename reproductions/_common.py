"""Options, standard errors and figures shared by the reproductions."""

import argparse
import io
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from benchmarks._harness import describe, table

__all__ = ["describe", "estimate", "mean_and_error", "options", "save", "table"]


def options(description: str | None, *, data: bool = False) -> argparse.ArgumentParser:
    """Return a parser of ``--quick`` and ``--output``, and with ``data`` of ``--data`` too."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="tiny runs, to check that it works")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/reproductions"),
        metavar="DIR",
        help="where the results go (default: %(default)s)",
    )
    if data:
        parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the data sets")
    return parser


def mean_and_error(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over the first axis, which holds the repeats, and its standard error."""
    values = np.asarray(samples, dtype=float)
    return values.mean(0), values.std(0, ddof=1) / math.sqrt(len(values))


def estimate(samples: ArrayLike, digits: int = 3) -> str:
    """Format one number per repeat as "mean ± standard error"."""
    mean, error = mean_and_error(samples)
    return f"{mean:.{digits}f} ± {error:.{digits}f}"


def save(figure: Figure, folder: Path, name: str) -> Path:
    """Write ``name``.png with a 256-colour palette, which keeps it small enough to commit."""
    folder.mkdir(parents=True, exist_ok=True)
    path, buffer = folder / f"{name}.png", io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    image = Image.open(buffer).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    return path

"""Options, standard errors and output files shared by the reproductions."""

import argparse
import io
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

Row = dict[str, object]


def options(description: str | None, *, data: bool = False) -> argparse.ArgumentParser:
    """Return a parser of the options that ``Output`` takes, and with ``data`` of ``--data``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="tiny runs, to check that it works")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/reproductions"),
        metavar="DIR",
        help="where the results go (default: %(default)s)",
    )
    parser.add_argument("--resume", action="store_true", help="keep the fits already in DIR")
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


class Output:
    """The files of one paper: its figures, its report, and each experiment's results."""

    def __init__(self, paper: str, given: argparse.Namespace) -> None:
        self.paper, self.folder, self.resume = paper, given.output, given.resume
        self.results = self.folder / (f"{paper}-quick" if given.quick else paper)
        self.results.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, experiment: Callable[..., Any], *arguments: Any) -> Any:
        """Save the result as JSON and return that, so that an interrupted run can go on."""
        path = self.results / f"{name}.json"
        if not (self.resume and path.exists()):
            text = json.dumps(experiment(*arguments), default=np.ndarray.tolist)
            unfinished = path.with_suffix(".unfinished")
            unfinished.write_text(text, encoding="utf-8")
            unfinished.replace(path)
        return json.loads(path.read_text(encoding="utf-8"))

    def save(self, name: str, figure: Figure) -> None:
        """Write a PNG with a 256-colour palette, which keeps it small enough to commit."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        image = Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        image.save(self.folder / f"{self.paper}-{name}.png", optimize=True)

    def report(self, sections: Mapping[str, str]) -> None:
        text = "\n".join(f"## {title}\n\n{body}\n" for title, body in sections.items())
        (self.folder / f"{self.paper}.md").write_text(text, encoding="utf-8")
        print(f"{text}\nFigures and tables are in {self.folder}.")

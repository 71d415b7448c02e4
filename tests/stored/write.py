"""Record the fixtures of the current format, and the public signatures, that are not there yet.

    python -m tests.stored.write

It replaces no fixture: until a format is released, delete a file to have it recorded again. It
needs the ``frameworks`` extra.
"""

import json
import pickle
from pathlib import Path

import torch

from tests.stored import cases, compressed, runs, signatures
from torchortho._core import storage

HERE = Path(__file__).parent
SIGNATURES = HERE / "signatures.txt"


def folder(number):
    return HERE / f"format-{number}"


def recorded(place):
    """Return, for each fixture's file name, the values that it must give."""
    path = place / "expected.json"
    return json.loads(path.read_text()) if path.exists() else {}


def observe(path):
    """Open a fixture as a user would, and return the values that it gives."""
    if path.suffix == ".pt":
        return cases.plain(runs.observe_run(runs.RUNS[path.stem](), torch.load(path)))
    return cases.plain(cases.OBJECTS[path.stem][1](pickle.loads(path.read_bytes())))


def write_fixtures(place):
    place.mkdir(exist_ok=True)
    expected = recorded(place)
    paths = [place / f"{name}.pkl" for name in cases.OBJECTS]
    for path in paths + [place / f"{name}.pt" for name in runs.RUNS]:
        if path.exists():
            continue
        if path.suffix == ".pt":
            torch.save(runs.checkpoint(path.stem), path)
        else:
            path.write_bytes(pickle.dumps(cases.OBJECTS[path.stem][0]()))
        expected[path.name] = observe(path)
        print("Wrote", path.name)
    entries = [f"{json.dumps(name)}: {json.dumps(seen)}" for name, seen in expected.items()]
    (place / "expected.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def write_signatures():
    lines = SIGNATURES.read_text().splitlines() if SIGNATURES.exists() else []
    for name in [*signatures.names(), *signatures.CALLBACKS]:
        lines += signatures.lines(name)
    SIGNATURES.write_text("".join(f"{line}\n" for line in sorted(set(lines))))


if __name__ == "__main__":
    write_fixtures(folder(storage.current()))
    compressed.write(folder(storage.current()) / "compressed")
    write_signatures()

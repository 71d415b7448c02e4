"""The examples run from a copy outside the clone, in their quick modes, with no download."""

import ast
import gzip
import importlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[1]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield path.parent.name if node.level else node.module.split(".")[0]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("examples", {"benchmarks", "examples", "reproductions", "tests"}),
        ("reproductions", {"benchmarks", "examples", "tests"}),
    ],
)
def test_no_other_folder_of_the_clone_is_imported(folder, forbidden):
    imports = {(p.name, n) for p in (ROOT / folder).rglob("*.py") for n in imported_packages(p)}
    assert any(package == "torchortho" for _, package in imports)
    assert [(file, package) for file, package in imports if package in forbidden] == []


@pytest.fixture
def run_copy(tmp_path):
    """Run an example in a folder with only the examples and the package, and return its output."""
    (tmp_path / "torchortho").symlink_to(ROOT / "torchortho")
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)

    def run(file, *options):
        command = [sys.executable, file, "--quick", *options]
        environment = {**os.environ, "PYTHONPATH": ""}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_continual_example(run_copy):
    pytest.importorskip("peft")
    output = run_copy("continual_lora.py")
    assert re.search(r"^orthogonality, .*\n.*\d ± \d", output, flags=re.M)
    assert "nan" not in output


@pytest.mark.slow
def test_plasticity_study(run_copy, tmp_path):
    output = run_copy("plasticity.py", "--plot", "plasticity.png")
    rows = re.findall(r"^(.+?) +[\d.]+ +([\d.]+) ±", output, flags=re.M)
    assert len(rows) == 9 and rows[-1][0] == "Orthonormal constraint"
    assert all(float(accuracy) > 15 for _, accuracy in rows)  # Guessing gives 10.
    assert (tmp_path / "plasticity.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_size_study(run_copy, tmp_path):
    output = run_copy("training_for_size.py", "--plot", "size.png")
    rows = re.findall(r"^(.{19})(.{17}) *([\d,]+) +(\S+) ±", output, flags=re.M)
    sizes = np.array([int(parameters.replace(",", "")) for _, _, parameters, _ in rows])
    shares = sizes / sizes.max()
    targets = 2 ** np.log2(shares).round()
    assert ((shares > 0.9 * targets) & (shares <= targets)).all()
    assert [(targets == share).sum() for share in (1, 1 / 2, 1 / 4, 1 / 8)] == [1, 10, 9, 9]
    assert all(float(loss) < np.log(96) for *_, loss in rows)
    assert (tmp_path / "size.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_pretrained_study(run_copy):
    losses = re.findall(r"([\d.]+) ± [\d.]+", run_copy("cutting_pretrained.py"))
    assert len(losses) == 5 and all(float(loss) < np.log(96) for loss in losses)


@pytest.mark.slow
def test_robustness_study(run_copy):
    output = run_copy("robustness.py")
    rows = re.findall(r"(\S+) ± \S+ +(\S+) ± \S+ +\S+ ± \S+ +(\d+) ", output)
    assert len(rows) == output.count("ms a step") == 14
    for clean, certified, broken in rows:
        assert 0 < float(certified) < float(clean) and broken == "0"


@pytest.fixture
def example(monkeypatch):
    """Import a file of the examples by its name."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_tuning_goes_as_far_as_the_best_setting_lies(example):
    def score(setting):
        a, b = np.log2(setting["a"]), np.log10(setting["b"])
        return np.nan if a > 7 else -((a - 7) ** 2) - (b + 3 * (a > 6) + 1) ** 2 / 100

    best = example("tuning").climb(score, {"a": 1.0, "b": 1.0}, {"b": 10.0, "a": 2.0}, 1e-6)
    assert best == {"a": 128, "b": 1e-4}


def test_a_linear_networks_certificate_is_what_the_search_finds(example):
    """With the outputs (x₀, −x₀, ...), the lead is 2x₀ and the gain √2, so the radius is x₀."""
    study, layer = example("robustness"), nn.Linear(784, 10)
    nn.init.zeros_(layer.weight), nn.init.constant_(layer.bias, -99)
    layer.weight.data[:2, 0], layer.bias.data[:2] = torch.tensor([1.0, -1.0]), 0
    model = nn.Sequential(nn.Flatten(), layer)
    data = torch.full((2, 1, 28, 28), 0.7), torch.zeros(2, dtype=torch.long)
    radii = study.lead(model, *data) / (2**0.5 * study.lipschitz_bound(model))
    assert radii.tolist() == pytest.approx([0.7, 0.7])
    assert study.survives(model, data, torch.tensor([0.69, 0.71]), 5).tolist() == [True, False]


def test_the_true_gain_of_a_convolution_counts_its_overlaps(example):
    conv = nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular")
    nn.init.constant_(conv.weight, 1 / 3)  # The filter has length 1, and triples a flat image.
    assert example("robustness").lipschitz_bound(nn.Sequential(conv)) == pytest.approx(3)


def test_the_plasticity_study_reads_the_official_format(example, tmp_path):
    images = np.zeros((6, 28, 28), np.uint8)
    images[range(6), 0, range(0, 12, 2)] = 255
    contents = bytes(16) + images.tobytes(), bytes(8) + bytes(range(6))
    for name, content in zip(example("fashion_mnist").FILES["train"], contents, strict=True):
        (tmp_path / name).write_bytes(gzip.compress(content))
    (_, tuning), (pooled, reported) = example("plasticity").load(tmp_path)
    assert pooled.shape == (4, 196) and tuning.tolist() == [0, 1]
    assert pooled.argmax(1).tolist() == reported.tolist() == [2, 3, 4, 5]


def test_the_size_study_keeps_its_texts_apart(example, tmp_path):
    study = example("language_model")
    with tarfile.open(tmp_path / study.ARCHIVE, "w:gz") as archive:
        for letter in "abcdefghijYZ":
            post = f"Subject: header\n\n{letter}\n\n".encode()
            part = "test" if letter.isupper() else "train"
            member = tarfile.TarInfo(f"20news-bydate-{part}/sci.med/{letter}")
            member.size = len(post)
            archive.addfile(member, io.BytesIO(post))
    texts = {n: bytes((t + 32).tolist()).decode() for n, t in study.load(tmp_path).items()}
    assert texts["test"] == "Y Z" and len(texts["validation"]) == 1
    assert sorted([*texts["train"].split(), texts["validation"]]) == list("abcdefghij")

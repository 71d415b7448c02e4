"""Every Python block of the manual runs, top to bottom on each page, and every link resolves."""

import re
from pathlib import Path

import pytest

from tests.stored import signatures

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = {"accelerate", "cvxpy", "cvxpylayers", "lightning", "peft", "transformers", "triton"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.S | re.M)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "__main__"}
    try:
        for number, block in enumerate(blocks(page), 1):
            exec(compile(block, f"{name(page)}, block {number}", "exec"), namespace)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"needs {error.name}")


def test_the_readme_shows_what_its_example_prints(capsys):
    def cells(text):
        return [float(w) if re.fullmatch(r"[\d.e-]+", w) else w for w in text.split()]

    exec(blocks(PAGES[0])[0], {})
    shown = re.search(r"^```text\n(.*?)^```", PAGES[0].read_text(), flags=re.S | re.M)[1]
    # The cosines are rounding error, whose digits differ between machines.
    assert cells(capsys.readouterr().out) == pytest.approx(cells(shown), abs=1e-6)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_gives_every_public_signature():
    page = (ROOT / "docs/api.md").read_text().replace('"', "'")
    lines = [signatures.signature(public) for public in signatures.names()]
    assert [line for line in lines if f"`{re.sub(r'^[a-z]+[.]', '', line)}`" not in page] == []

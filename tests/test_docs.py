"""Every Python block of the manual runs, top to bottom on each page, and every link resolves."""

import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stored import signatures

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / page for page in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
]
# The reference describes these with their modules.
EXPORTED_TWICE = {"Regularizer", "Solution", "solve"}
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


@pytest.mark.stand_in_too
def test_the_readme_shows_what_its_examples_print(capsys, device):
    with device:
        exec("".join(blocks(PAGES[0])), names := {})
    assert {p.device.type for p in names["small"].parameters()} == {device.type}
    shown = re.search(r"^```text\n(.*?)^```", PAGES[0].read_text(), flags=re.S | re.M)[1]
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Return the HTML of each page of the site, by its path."""
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return {str(page.relative_to(folder)): page.read_text() for page in folder.rglob("*.html")}


@pytest.mark.slow
def test_the_reference_has_every_public_name(site):
    anchors = set(re.findall(r'id="torchortho\.([\w.]+)"', "".join(site.values())))
    names = [*signatures.names(), *signatures.CALLBACKS]
    assert set(names) - anchors == EXPORTED_TWICE


@pytest.mark.slow
def test_the_reference_gives_the_true_parameters(site):
    """The site reads the source without running it, and so can be wrong about a dataclass."""

    def parameters(line):
        return re.findall(r"[(,]\s*(\*+\w*|[A-Za-z_]\w*)", line)

    entry = r'<h2 id="torchortho\.([\w.]+)".*?</h2>.*?<code>(.*?)</code>'
    shown = dict(re.findall(entry, "".join(site.values()), flags=re.S))
    for public in sorted(set(signatures.names()) - EXPORTED_TWICE):
        if "(" in (line := signatures.signature(public)):
            text = html.unescape(re.sub(r"<.*?>", "", shown[public]))
            assert parameters(text) == parameters(line), public


@pytest.mark.slow
def test_the_site_renders_its_formulas_and_notebooks(site):
    assert all("data:image/png" in site[page] for page in site if page.startswith("notebooks/"))
    for page, text in site.items():
        assert 'class="arithmatex"' not in text, page
        # The converter copies a command that it does not know.
        assert not re.findall(r"<m[io]>\\\w+", text), page

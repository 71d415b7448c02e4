"""A released signature keeps working, unless the changelog gives the step to upgrade."""

import pytest

from tests.stored import signatures
from tests.stored.write import HERE, SIGNATURES

RECORDED = SIGNATURES.read_text().splitlines()
CHANGELOG = " ".join((HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8").split())
#: The lines of signatures.txt that were broken on purpose, each with words from its upgrade step.
BREAKS = {
    line: step
    for line in RECORDED
    for words, step in [
        ("max_rank=None", "Pass `max_rank=None` for the convex fit"),
        ("select=None, *, alpha=1.0", "Pass `alpha=1.0` to keep the old strength"),
    ]
    if words in line
}


def check(names, recorded, breaks=BREAKS):
    lines = [line for name in names for line in signatures.lines(name)]
    now = {line.partition("(")[0]: line for line in lines}
    broken = {
        old: now.get(name)
        for old in recorded
        if (name := old.partition("(")[0]) not in now or not signatures.serves(now[name], old)
    }
    explained = {old for old, step in breaks.items() if step in CHANGELOG}
    assert {old: new for old, new in broken.items() if old not in explained} == {}, (
        "These signatures were released. Keep them, or if users gain by the break, give the "
        "upgrade step in the changelog and list it in BREAKS."
    )
    assert set(lines) - set(recorded) == set(), "If these are meant, run -m tests.stored.write."


def test_every_released_signature_still_serves_its_callers():
    recorded = [line for line in RECORDED if not line.startswith(signatures.CALLBACKS)]
    check(signatures.names(), recorded)


def test_a_break_needs_its_step_in_the_changelog():
    old = "as_matrix(weight, layout='conv')"
    recorded = [old, *signatures.lines("as_matrix")]
    for breaks in {}, {old: "words that the changelog lacks"}:
        with pytest.raises(AssertionError, match="upgrade step"):
            check(["as_matrix"], recorded, breaks)
    check(["as_matrix"], recorded, {old: CHANGELOG[:20]})


@pytest.mark.slow
def test_so_do_those_of_the_callbacks():
    pytest.importorskip("transformers")
    pytest.importorskip("lightning")
    check(signatures.CALLBACKS, [x for x in RECORDED if x.startswith(signatures.CALLBACKS)])


@pytest.mark.parametrize(
    ("new", "serves"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=0, *, e=0, c=2)", True),
        ("f(a, b=1, c=2)", True),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1)", False),
        ("f", False),
    ],
)
def test_what_counts_as_a_break(new, serves):
    assert signatures.serves(new, "f(a, b=1, *, c=2)") == serves

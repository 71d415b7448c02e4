"""A program that was written against any release still runs."""

import pytest

from tests.stored import signatures
from tests.stored.write import SIGNATURES

RECORDED = SIGNATURES.read_text().splitlines()


def check(names, recorded):
    lines = [line for name in names for line in signatures.lines(name)]
    now = {line.partition("(")[0]: line for line in lines}
    broken = {
        old: now.get(name)
        for old in recorded
        if (name := old.partition("(")[0]) not in now or not signatures.serves(now[name], old)
    }
    assert broken == {}, "These signatures were released, and must keep working."
    assert set(lines) - set(recorded) == set(), "If these are meant, run -m tests.stored.write."


def test_every_released_signature_still_serves_its_callers():
    recorded = [line for line in RECORDED if not line.startswith(signatures.CALLBACKS)]
    check(signatures.names(), recorded)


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

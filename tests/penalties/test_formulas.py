"""Each row of the manual's table gives the same by hand and by the call."""

import re
from pathlib import Path

import torch

import torchortho

PAGE = (Path(__file__).parents[2] / "docs" / "penalties.md").read_text(encoding="utf-8")


def test_each_call_replaces_its_formula():
    table = PAGE.partition("## From formula to call")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.+)` \| `(.+)` \|$", table, flags=re.M)
    W, V = torch.randn(2, 4, 6, dtype=torch.float64)
    names = {
        **vars(torchortho),
        "torch": torch,
        "W": W,
        "V": V,
        "I": torch.eye(4),
        "t": 0.3,
        "k": 2,
    }
    assert len(rows) > 10
    for formula, call in rows:
        torch.testing.assert_close(eval(call, names), eval(formula, names), msg=call)

"""Every operator against cvxpy's stored optima; ``make_optima.py`` writes them."""

import json
from pathlib import Path

import pytest
import torch

from tests.penalties.cases import assert_near, over

OPTIMA = json.loads(Path(__file__).with_name("optima.json").read_text())


@over(lambda case: case.operators and case.penalty.is_convex(case.shape[0]))
def test_operators_match_cvxpy(case, device):
    stored = OPTIMA[case.name]
    Z = torch.tensor(stored["input"], dtype=torch.float64, device=device)
    # An interior-point solver finds a minimiser to about the root of its 1e-10 gap.
    assert_near(case.penalty.prox(Z, stored["step"]), torch.tensor(stored["prox"]), 5e-5, scale=1)
    if case.operators != "prox":
        nearest = case.penalty.project(Z, stored["radius"])
        assert_near(nearest, torch.tensor(stored["project"]), 5e-5, scale=1)
    if case.operators == "norm":
        assert case.penalty.dual(Z).item() == pytest.approx(stored["dual"], abs=1e-6)
        assert (case.penalty.lmo(Z) * Z).sum().item() == pytest.approx(-stored["dual"], abs=1e-6)

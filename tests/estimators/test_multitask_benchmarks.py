import numpy as np
import pytest
from sklearn.linear_model import Ridge

from benchmarks import _newsgroups, fitting, multitask, multitask_faces, multitask_newsgroups


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, row",
    [
        (fitting, "collinear"),
        (multitask, "cluster norm"),
        (multitask_faces, "DisjointSupport"),
        (multitask_newsgroups, "orthogonal transfer"),
    ],
)
def test_quick_mode_needs_no_data(script, row, capsys):
    script.main(["--quick"])
    output = capsys.readouterr().out
    assert f"| {row}" in output and "nan" not in output


@pytest.mark.parametrize("sharing", ["own", "pooled"])
def test_the_ridge_baselines_are_scikit_learns(sharing):
    data = multitask.synthetic(3, 10)
    rows = data.task == 1 if sharing == "own" else slice(None)
    expected = Ridge(multitask.RIDGES[10]).fit(data.X[rows], data.y[rows]).predict(data.X[rows])
    predicted = multitask.ridge_path(data, data, sharing, sharing)
    np.testing.assert_allclose(predicted[rows, 10], expected)


def test_the_newsgroup_tree_has_a_node_wherever_names_branch():
    parents = multitask_newsgroups.name_tree(_newsgroups.GROUPS)
    assert set(parents) - set(_newsgroups.GROUPS) == {"comp", "comp.sys", "rec", "rec.sport"}
    assert parents["comp.sys.mac.hardware"] == "comp.sys" and parents["comp.windows.x"] == "comp"

"""Heads, gates and experts: their layouts, the default selection's warning, and their report."""

import pytest
import torch
from torch import nn

from tests.training.common import adam
from torchortho import Orthogonality, Regularizer, TraceNorm, as_matrix, constraints, optim
from torchortho._core.layouts import Layout, from_matrix


def nuclear(matrices):
    return sum(torch.linalg.norm(matrix, "nuc") for matrix in matrices)


@pytest.mark.parametrize(
    ("layout", "shape", "second"),
    [
        ("blocks:2", (6, 4), lambda W: W[2:4]),
        ("inputs_first,blocks:2", (4, 6), lambda W: W[:, 2:4].T),
        ("linear.T, blocks:3", (4, 6), lambda W: W[:, 3:].T),
        ("batch,blocks:2", (3, 4, 5), lambda W: W[0, 2:]),
        (("conv,blocks:2", 2), (8, 3, 2), lambda W: W[2:4].flatten(1)),
        (("conv_transpose,blocks:2", 2), (6, 4, 2), lambda W: W[:3, 2:].transpose(0, 1).flatten(1)),
    ],
)
def test_blocks_follow_the_stored_layout(layout, shape, second):
    W, layout = torch.randn(shape), Layout.parse(layout).written
    rows = as_matrix(W, layout)
    assert torch.equal(rows.flatten(0, -3)[1], second(W))
    assert torch.equal(from_matrix(rows, shape, layout), W)


@pytest.mark.parametrize(
    ("layout", "message"),
    [("blocks:4", "4 divides"), ("x,blocks:2", "one of")]
    + [(bad, "'blocks:64'") for bad in ("blocks", "blocks:0", "blocks:2.T", "blocks:2,blocks:1")],
)
def test_bad_blocks_are_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        Regularizer(nn.Linear(4, 6), TraceNorm(), layout=layout)
    with pytest.raises(ValueError, match=message):
        optim.ProxSGD([torch.ones(6, 4)], penalty=TraceNorm(), alpha=1, layout=layout)


def test_gates_and_heads_of_torchs_layers():
    lstm, attention = nn.LSTM(5, 3), nn.MultiheadAttention(8, 2)
    gates = Regularizer(lstm, TraceNorm(), "weight_hh*", layout="blocks:3")
    torch.testing.assert_close(gates(), nuclear(lstm.weight_hh_l0.chunk(4)))
    heads = Regularizer(
        attention, TraceNorm(), layout={"out_proj": "columns,blocks:4", "*": "blocks:4"}
    )
    parts = *attention.in_proj_weight.chunk(6), *attention.out_proj.weight.chunk(2, 1)
    torch.testing.assert_close(heads(), nuclear(parts))
    report = heads.report(each=True)
    assert [row["value"] for row in report] == pytest.approx([nuclear([p]).item() for p in parts])
    assert [report[3]["name"], report[7]["name"]] == ["in_proj_weight[1, 1]", "out_proj.weight[1]"]


@pytest.mark.parametrize("attached", [True, False])
def test_a_constraint_holds_for_each_block_alone(attached):
    layer = nn.Linear(6, 8, bias=False)
    options = {"penalty": constraints.Rank(1), "layout": "blocks:4", "alpha": 1.0}
    reg = Regularizer(layer, **options)
    optimizer = (
        adam(layer.parameters()) if attached else optim.ProxAdam(layer.parameters(), **options)
    )
    if attached:
        reg.attach(optimizer, "prox")
    layer(torch.randn(3, 6)).square().sum().backward()
    optimizer.step()
    assert torch.linalg.matrix_rank(layer.weight.view(2, 4, 6)).tolist() == [1, 1]
    assert torch.linalg.matrix_rank(layer.weight) == 2
    layer.weight.data[4:] = 0
    assert [(r["rank"], r["dead_rows"]) for r in reg.report(each=True)] == [(1, 0), (0, 4)]
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    from torchortho import plot

    for source in (layer, layer.weight):
        lines = plot.spectrum(source, layout="blocks:4", ax=Figure().subplots()).lines
        assert [line.get_label()[-11:] for line in lines] == ["rank 1 of 4", "rank 0 of 4"]


def test_the_default_warns_of_large_unknown_weights_unless_they_are_excluded_or_frozen():
    own = nn.ParameterDict({"table": torch.randn(23, 16)})
    model = nn.ModuleDict({"own": own, "head": nn.Linear(8, 4), "e": nn.Embedding(999, 8)})
    with pytest.warns(UserWarning, match=r"own\.table.* 92% ") as caught:
        assert Regularizer(model, TraceNorm()).names == ("head.weight",)
    assert caught[0].filename == __file__
    Regularizer(model, TraceNorm(), exclude="own")
    own.requires_grad_(False)
    Regularizer(model, TraceNorm())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe", "Qwen3Moe", "GptOss"])
def test_a_mixtures_rows_are_its_output_units(family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=20,
        hidden_size=16,
        head_dim=4,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts_per_tok=2,
        **dict.fromkeys(["num_experts", "num_local_experts"], 3),
        **{f"{kind}intermediate_size": 12 for kind in ("", "moe_", "shared_expert_")},
    )
    model = getattr(transformers, f"{family}Model")(config)
    assert sum(".experts." in name for name in Regularizer(model, TraceNorm()).names) == 2
    report = Regularizer(model, Orthogonality(), "*.mlp", exclude=nn.Linear).report()
    assert sorted(row["shape"] for row in report) == [(3, 16), (3, 16, 12), (3, 24, 16)]
    heads = Regularizer(model, TraceNorm(), ["*.q_proj", "*.k_proj"], layout="blocks:4").report()
    assert [row["shape"] for row in heads] == [(4, 4, 16), (2, 4, 16)]

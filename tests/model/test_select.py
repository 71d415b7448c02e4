import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchortho
from tests.stand_in import Recorder
from tests.training.common import Ridge, network
from torchortho import Orthogonality, Regularizer, TraceNorm
from torchortho._core import stacks

PENALTY = Orthogonality(gamma=0)


def blocks():
    def block():
        mlp = nn.ModuleDict({"w1": nn.Linear(4, 6), "norm": nn.LayerNorm((2, 3))})
        return nn.ModuleDict({"attn": nn.Linear(4, 4), "mlp": mlp})

    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(9, 4),
            "h": nn.ModuleList([block(), block()]),
            "head": nn.Linear(4, 9),
        }
    )
    model.head.weight = model.embed.weight
    return model


def layers(*args, **options):
    reg = Regularizer(blocks(), PENALTY, *args, **options)
    return [name.removesuffix(".weight") for name in reg.names]


@pytest.mark.parametrize(
    ("select", "exclude", "expected"),
    [
        (None, None, ["h.0.attn", "h.0.mlp.w1", "h.1.attn", "h.1.mlp.w1"]),
        ("*.mlp.*", None, ["h.0.mlp.w1", "h.1.mlp.w1"]),
        ("*.mlp", None, ["h.0.mlp.w1", "h.1.mlp.w1"]),
        ("*.w*", None, ["h.0.mlp.w1", "h.1.mlp.w1"]),
        ("h.0.attn.weight", None, ["h.0.attn"]),
        (None, ["h.0", "*.attn"], ["h.1.mlp.w1"]),
        (nn.Embedding, None, ["embed"]),
        (["head", "embed"], None, ["embed"]),
        ("*", ["head", "h.1", "*.w1"], ["h.0.attn"]),
        ((nn.Conv2d, "h.1.attn"), None, ["h.1.attn"]),
        (lambda name, m: getattr(m, "out_features", 0) == 6, "h.0.*", ["h.1.mlp.w1"]),
        (lambda name, m: "h." not in name, None, ["embed"]),
    ],
)
def test_selectors(select, exclude, expected):
    assert layers(select, exclude=exclude) == expected


def test_a_module_selects_itself_and_all_within_it():
    model = blocks()
    first, second = model.h
    reg = Regularizer(
        model, PENALTY, [first.attn, second], exclude=second.attn, layout={second: "columns"}
    )
    shapes = {row["name"]: row["shape"] for row in reg.report()}
    assert shapes == {"h.0.attn.weight": (4, 4), "h.1.mlp.w1.weight": (4, 6)}
    with pytest.raises(ValueError, match="exclude=<a Linear> matches no weight"):
        Regularizer(model, PENALTY, exclude=copy.deepcopy(first.attn))


def test_tied_and_shared_weights_count_once():
    layer = nn.Linear(4, 4)
    other = nn.Linear(4, 4)
    other.weight = layer.weight
    reg = Regularizer(nn.Sequential(layer, layer, other), PENALTY, alpha=0.5)
    torch.testing.assert_close(reg(), 0.5 * PENALTY(layer.weight))


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")], ids=["dp", "compile"]
)
def test_names_leave_out_wrappers_but_not_a_layer_called_module(wrap):
    model = nn.ModuleDict(
        {"module": nn.Linear(3, 3), "inner": wrap(nn.Sequential(nn.Linear(3, 3)))}
    )
    assert Regularizer(wrap(model), PENALTY).names == ("module.weight", "inner.0.weight")


def unit_vectors(layer, input_shape):
    """Read each output unit's weights from the layer's Jacobian, without knowing its layout."""
    x = torch.zeros(1, *input_shape, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(layer, x)[0]
    return jacobian.flatten(1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("layer", "input_shape"),
    [
        (nn.Linear(5, 3), (5,)),
        (nn.Conv1d(4, 6, 3), (4, 3)),
        (nn.Conv2d(4, 6, (2, 3)), (4, 2, 3)),
        (nn.Conv2d(4, 6, 2, groups=2), (4, 2, 2)),
        (nn.Conv2d(4, 4, 2, groups=4), (4, 2, 2)),
        (nn.Conv3d(2, 3, 2), (2, 2, 2, 2)),
        (nn.ConvTranspose2d(4, 6, 2), (4, 1, 1)),
        (nn.ConvTranspose2d(4, 6, 2, groups=2), (4, 1, 1)),
    ],
    ids=str,
)
def test_rows_are_the_output_units(layer, input_shape, channels_last):
    layer = copy.deepcopy(layer).double()
    if channels_last and layer.weight.ndim == 4:
        layer = layer.to(memory_format=torch.channels_last)
    rows = unit_vectors(layer, input_shape)
    torch.testing.assert_close(Regularizer(layer, PENALTY)(), PENALTY(rows))

    strides = layer.weight.stride()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
    Regularizer(layer, PENALTY, alpha=1.0).attach(optimizer, "prox")
    for _ in range(40):
        optimizer.zero_grad()
        optimizer.step()
    assert PENALTY(unit_vectors(layer, input_shape)) < 1e-7
    assert layer.weight.stride() == layer.weight.grad.stride() == strides


@pytest.mark.parametrize("kdim", [None, 5])
def test_attention_has_one_matrix_for_each_projection(kdim):
    layer = nn.MultiheadAttention(4, 2, kdim=kdim, add_bias_kv=True)
    if kdim is None:
        projections = layer.in_proj_weight.chunk(3)
    else:
        projections = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    expected = sum(map(PENALTY, [*projections, layer.out_proj.weight]))
    for select in (None, "*", nn.MultiheadAttention):
        torch.testing.assert_close(Regularizer(layer, PENALTY, select)(), expected)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(5, 3)
        self.fused = nn.Parameter(torch.randn(3, 5, 2))
        self.fused_bias = nn.Parameter(torch.randn(3, 2))


def test_an_unknown_layout_is_never_guessed():
    model = Experts()
    with pytest.warns(UserWarning, match="leaves out fused: 67%"):
        assert Regularizer(model, PENALTY).names == ("router.weight",)
    with pytest.raises(ValueError, match=r"layout of fused, of shape \(3, 5, 2\).*unknown"):
        Regularizer(model, PENALTY, "*")
    reg = Regularizer(model, PENALTY, "*", layout={"fused": "batch_inputs_first"})
    torch.testing.assert_close(reg(), PENALTY(model.fused.mT) + PENALTY(model.router.weight))


def test_layouts_relative_to_each_layer():
    model = nn.Sequential(nn.Linear(2, 5), nn.Conv2d(5, 3, 2))
    shapes = {
        layout: [row["shape"] for row in Regularizer(model, PENALTY, layout=layout).report()]
        for layout in (None, "columns", "wide")
    }
    assert shapes[None] == [(5, 2), (3, 20)]
    assert shapes["columns"] == [(2, 5), (20, 3)]
    assert shapes["wide"] == [(2, 5), (3, 20)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"select": "mlp"}, ValueError, r"matches no weight.*as '\*.mlp' does.*h.0.mlp.w1"),
        ({"select": "ml"}, ValueError, "a whole name, and the model's"),
        ({"select": torch.ones(2, 2)}, TypeError, "Tensor. Pass the layer that holds it"),
        ({"select": ["*.attn", "*.atn"]}, ValueError, r"'\*.atn' matches no weight"),
        ({"select": nn.Conv2d}, ValueError, "matches no weight"),
        ({"select": "*.norm"}, ValueError, "matches no weight"),
        ({"select": []}, ValueError, "matches no weight"),
        ({"select": 1e-3}, TypeError, "select must be a glob.*float.*pass alpha=.*keep="),
        ({"select": nn.Linear(2, 2)}, ValueError, "<a Linear> matches no weight.*very model"),
        ({"select": "head", "exclude": "embed"}, ValueError, "leaves out every"),
        ({"layout": "rows"}, ValueError, "layout must be one of.*'.T'.*'wide'"),
        ({"layout": "conv"}, ValueError, r"h.0.attn.weight: layout='conv'.*\(4, 4\)"),
        ({"layout": {"head": "linear"}}, ValueError, "matches none of the selected"),
        ({"alpha": -1}, ValueError, "alpha must be finite and at least 0"),
        ({"alpha": "big"}, TypeError, "alpha must be a real number"),
        ({"alpha": lambda step: float("nan")}, ValueError, r"alpha\(0\)"),
        ({"penalty": TraceNorm}, TypeError, "instance of torchortho.Penalty"),
        ({"penalty": TraceNorm(reduction="mean")}, ValueError, "reduction='sum'"),
        ({"model": TraceNorm()}, TypeError, r"Regularizer\(model, penalty\)"),
        ({"model": nn.ReLU()}, ValueError, "no linear or convolution weight"),
        ({"model": nn.LazyLinear(3)}, ValueError, "lazy layer"),
        ({"model": nn.Linear(2, 2).requires_grad_(False)}, ValueError, "frozen"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        Regularizer(**{"model": blocks(), "penalty": PENALTY, **options})


def test_an_exclusion_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="exclude='haed' matches no weight"):
        layers(exclude="haed")
    assert len(layers(exclude="*.norm")) == 4


def test_frozen_weights_are_left_out_and_later_freezing_is_reported():
    model = network()
    model[0].requires_grad_(False)
    reg = Regularizer(model, PENALTY)
    assert reg.names == ("2.weight", "4.weight")
    model.requires_grad_(False)
    with pytest.warns(UserWarning, match="frozen since"):
        reg()
    with pytest.raises(ValueError, match="frozen since"):
        reg.attach(torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("placeholder", [torch.empty(0), torch.zeros(10), torch.zeros(3, 7)])
def test_a_placeholder_shard_raises(placeholder):
    model = network(torch.float32)
    reg = Regularizer(model, PENALTY)
    model[0].weight.data = placeholder
    with pytest.raises(ValueError, match=r"0\.weight has shape.*placeholder"):
        reg()
    if placeholder.ndim == 1:
        with pytest.raises(ValueError, match="placeholder"):
            Regularizer(model, PENALTY)


def test_replaced_parameters_are_followed():
    model = network()
    reg = Regularizer(model, PENALTY)
    other = network(torch.float32, seed=5)
    model.load_state_dict(other.state_dict(), assign=True)
    assert reg() == Regularizer(other, PENALTY)()


def legacy_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


@pytest.mark.parametrize("made_first", [False, True])
@pytest.mark.parametrize(
    "parametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        legacy_weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
def test_parametrized_weights(parametrize, made_first):
    layer = nn.Linear(5, 3)
    reg = Regularizer(layer, PENALTY) if made_first else None
    parametrize(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.rand_like(parameter))
    before = copy.deepcopy(layer.state_dict())
    reg = reg or Regularizer(layer, PENALTY)
    value = reg()
    reg.report()
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in layer.modules())

    seen = (layer.eval()(torch.eye(5)) - layer.bias).T
    torch.testing.assert_close(value, PENALTY(seen))
    leaves = [p for p in layer.parameters() if p is not layer.bias]
    expected = torch.autograd.grad(PENALTY(seen), leaves)
    layer.train()(torch.eye(5))
    torch.testing.assert_close(torch.autograd.grad(value, leaves), expected)
    with pytest.raises(ValueError, match=r"parametrized.*mode='grad'"):
        reg.attach(torch.optim.SGD(layer.parameters()), "prox")


def test_like_weights_form_batches_of_bounded_size(monkeypatch):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(7)), nn.Linear(4, 20))
    model[6].double()
    penalty, shapes = TraceNorm(), []
    expected = sum(penalty(layer.weight) for layer in model)
    penalty.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    monkeypatch.setattr(stacks, "_CPU_ENTRIES", 64)
    torch.testing.assert_close(Regularizer(model, penalty)(), expected)
    assert shapes == [(4, 4, 4), (2, 4, 4), (4, 4), (20, 4)]


def test_a_users_penalty_sees_one_weight_at_a_time():
    class Length(torchortho.Penalty):
        def forward(self, W):
            return W.norm()

    model = network()
    expected = sum(layer.weight.norm() for layer in model[::2])
    torch.testing.assert_close(Regularizer(model, Length())(), expected)


def test_a_penaltys_error_names_the_layer():
    reg = Regularizer(network(), Orthogonality(torch.ones(7, 7)))
    with pytest.raises(ValueError, match=r"penalty of 4\.weight"):
        reg()


@pytest.mark.parametrize("mode", ["loss", "grad", "prox", "decoupled"])
@pytest.mark.parametrize("penalty", [Ridge(), torchortho.DisjointSupport()], ids=repr)
def test_everything_stays_on_the_weights_device(mode, penalty):
    model = network(torch.float32).to("meta")
    reg = Regularizer(model, penalty, alpha=lambda step: 0.1)
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder() as seen:
        if mode == "loss":
            reg().backward()
        else:
            reg.attach(optimizer, mode)
        optimizer.step()
        optimizer.step()
    reads = [launch for launch in seen.launches if launch.name == "_local_scalar_dense"]
    assert reg.steps == 2 and all(read.operands[0].device.type == "cpu" for read in reads)
    assert mode == "decoupled" or model[0].weight.grad.is_meta

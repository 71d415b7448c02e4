"""Compressing by what passes through the layers, and by the loss."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.compression.models import Mixed, assert_same, size, token_loss, tokens
from torchortho._model.factorize import Basis
from torchortho.compression import _batches, _compress, compress, narrow
from torchortho.compression._cuts import weighted_cut
from torchortho.compression._layers import find_matrices
from torchortho.compression._recorder import Recorder
from torchortho.training import factorize


def uneven(*shape, device="cpu"):
    """Return inputs whose features are correlated, and differ in scale a hundredfold."""
    mixing = torch.linalg.qr(torch.randn(shape[-1], shape[-1])).Q
    return (torch.randn(shape) * torch.logspace(0, -2, shape[-1]) @ mixing).to(device)


def whitened(W, x, rank):
    """SVD-LLM's cut, as published: truncate W S, where S Sᵀ = XᵀX, and multiply by S⁻¹."""
    S = torch.linalg.cholesky(x.double().mT @ x.double())
    U, sigma, Vh = torch.linalg.svd(W.double() @ S, full_matrices=False)
    return (U[:, :rank] * sigma[:rank] @ Vh[:rank] @ S.inverse()).float()


def recorded(model, batches, loss, select=None):
    bases = {m: Basis(m.weights(model)[0].rows().detach()) for m in find_matrices(model, select)[0]}
    recorder = Recorder(model, bases, loss)
    for batch in batches:
        recorder.add(batch)
    return recorder


@pytest.mark.parametrize("widths", [(20, 48), (48, 20)])
def test_without_a_loss_it_is_input_whitening(widths, device):
    layer, x = nn.Linear(*widths, device=device), uneven(300, widths[0], device=device)
    loader = DataLoader(TensorDataset(x.cpu(), torch.zeros(300)), batch_size=64)
    thin = compress(layer, keep=0.45, data=loader)
    expected = whitened(layer.weight, x, thin[0].out_features)
    assert_same(x @ thin.weight.T, x @ expected.T, 1e-3)


def test_a_classifier_is_spared_when_one_share_would_harm_the_outputs():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 10)), torch.randn(512, 64)
    model[0].weight.data[12:] *= 0.01
    small = compress(model, keep=0.5, data=x.split(64))
    assert type(small[1]) is nn.Linear and size(small) <= size(model) / 2


def test_otherwise_the_layers_keep_one_share_and_a_tiny_one_stays_whole(monkeypatch):
    monkeypatch.setattr(_compress, "CLEARLY_NEARER", 0)
    model = nn.Sequential(
        nn.Linear(120, 360), nn.Linear(360, 120), nn.Linear(120, 8), nn.Linear(8, 8)
    )
    small = compress(model, keep=0.5, data=[uneven(200, 120)])
    assert [size(small[i]) / size(model[i]) for i in (0, 1)] == pytest.approx([0.5, 0.5], abs=0.015)
    assert type(small[3]) is nn.Linear


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(6, 24, 3, stride=2, padding=1),
        lambda: nn.Conv2d(6, 24, 3, groups=2),
        lambda: nn.ConvTranspose2d(6, 24, 3, stride=2),
    ],
)
def test_a_convolution_keeps_the_principal_components_of_its_output(make, device):
    layer, x = make().to(device), uneven(8, 7, 7, 6, device=device).movedim(-1, 1)
    thin = compress(layer, keep=0.5, data=x.split(3))
    outputs = (
        (layer(x) - layer.bias[:, None, None])
        .movedim(1, 0)
        .reshape(layer.groups, -1, layer(x)[:, 0].numel())
    )
    least = torch.linalg.svdvals(outputs)[:, thin[0].out_channels // layer.groups :].norm()
    assert (thin(x) - layer(x)).norm().item() == pytest.approx(least.item(), rel=1e-3)


@pytest.mark.parametrize("widths", [(10, 24), (24, 10)])
def test_with_a_loss_the_cut_is_optimal_in_both_metrics(widths, device):
    layer = nn.Linear(*widths, device=device)
    x, gradients = (uneven(200, width, device=device) for width in widths)
    recorder = recorded(layer, [x], lambda model, x: (model(x) * gradients).sum())
    ((matrix, basis),) = recorder.bases.items()
    cut = weighted_cut(basis, recorder.moments(matrix), 1e-6)
    left, right = basis.factors(4, cut.outward, cut.inward)
    # The cost is ‖G ΔW Xᵀ‖², whose least value at rank 4 is the tail of G W Xᵀ's spectrum.
    least = torch.linalg.svdvals(gradients @ layer.weight @ x.T)[4:].square().sum().item()
    cost = (gradients @ (layer.weight - (left @ right).float()) @ x.T).square().sum().item()
    assert cost == pytest.approx(least, rel=1e-2)
    assert cut.gains[4:].sum().item() * len(x) == pytest.approx(least, rel=1e-2)


def test_watching_changes_no_output_and_reaches_every_kind_of_layer(device):
    model, x = Mixed().eval().to(device), tokens(device)
    recorder = recorded(model, [x], token_loss)
    assert_same(recorder.model(x), model(x))
    for matrix in recorder.bases:
        uses = recorder.moments(matrix)
        assert len(uses) == len(matrix.names)
        assert all(use.signal.any() and use.importance.any() for use in uses)


def test_under_autocast(device):
    model = Mixed().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        small = compress(model, keep=0.5, data=[tokens()], loss=token_loss)
    assert size(small) <= size(model) / 2
    assert all(p.dtype == torch.float32 and p.isfinite().all() for p in small.parameters())


def test_attention_is_cut_by_its_own_inputs(device):
    layer = nn.TransformerEncoderLayer(24, 2, 24, batch_first=True, device=device)
    x = uneven(16, 10, 24, device=device)
    attention = compress(layer, "self_attn.in_proj_weight", keep=0.75, data=[x]).self_attn
    rank, rows = attention.left_in_proj_weight.shape[-1], x.flatten(0, 1)
    for found, W in zip(
        attention.in_proj_weight.chunk(3), layer.self_attn.in_proj_weight.chunk(3), strict=True
    ):
        assert_same(rows @ found.T, rows @ whitened(W, rows, rank).T, 1e-3)


def test_an_embedding_keeps_its_frequent_tokens_and_its_zero_row(device):
    table = nn.Embedding(200, 32, padding_idx=0, device=device)
    frequent = torch.randint(1, 7, (50, 10), device=device)
    thin = compress(table, keep=0.3, data=[frequent])
    assert_same(thin(frequent), table(frequent), 0.1)
    assert not thin.weight[0].any()


class Branches(nn.Module):
    """The loss depends a hundred times more on one branch than on another, and not on a third."""

    def __init__(self):
        super().__init__()
        self.major, self.minor, self.unused = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return self.major(x) + 0.01 * self.minor(x)


def test_the_loss_divides_the_budget_and_beats_whitening(device, monkeypatch):
    monkeypatch.setattr(_compress, "CLEARLY_NEARER", 0)
    model, x = Branches().to(device), torch.randn(640, 32, device=device)
    targets = model(x).detach() + 0.1 * torch.randn_like(x)
    *batches, test = zip(x.split(64), targets.split(64), strict=True)

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    by_outputs = compress(model, keep=0.5, data=batches)
    with torch.no_grad():
        by_loss = compress(model, keep=0.5, data=iter(batches), loss=loss)
    assert size(by_loss.major) > 4 * size(by_loss.minor) and size(by_loss) <= size(model) / 2
    assert loss(by_loss, test) < loss(by_outputs, test) / 2
    assert all(p.grad is None for p in model.parameters()) and model.training and by_loss.training
    for small in by_outputs, by_loss:
        rank = small.unused[0].out_features
        assert rank in (7, 8)
        assert_same(small.unused.weight, factorize(model.unused, rank=rank).weight)


def test_a_cut_that_does_worse_on_held_back_batches_is_not_taken(monkeypatch):
    monkeypatch.setattr(_compress, "CLEARLY_NEARER", 0)
    model, x = Branches(), uneven(512, 32)

    def misleading(candidate, x):
        """Its value is the distance from the model, and its gradient that of something else."""
        decoy = candidate.minor(x)[:, :4].sum() + 1e-3 * candidate.major(x)[:, :4].sum()
        return (candidate(x) - model(x)).square().mean().detach() + decoy - decoy.detach()

    found = compress(model, keep=0.5, data=x.split(64), loss=misleading)
    assert_same(found(x), compress(model, keep=0.5, data=x.split(64))(x))


def test_tol_applies_to_the_outputs():
    layer, x = nn.Linear(32, 32), torch.randn(100, 3) @ torch.randn(3, 32)
    for loss in None, lambda model, x: model(x).square().mean():
        thin = compress(layer, tol=0.01, data=[x], loss=loss)
        assert thin[0].out_features == 3
        assert_same(thin(x), layer(x))


def test_few_or_dead_inputs_leave_the_other_directions_to_the_weight(device):
    layer, x = nn.Linear(32, 32, device=device), torch.randn(2, 32, device=device)
    plain = compress(layer, keep=0.6)
    thin = compress(layer, keep=0.6, data=[x])
    assert_same(thin(x), layer(x))
    assert (thin.weight - layer.weight).norm() < 1.15 * (plain.weight - layer.weight).norm()
    assert_same(compress(layer, keep=0.6, data=[0 * x]).weight, plain.weight)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("with_loss", [True, False])
def test_padding_is_ignored(batch_first, with_loss, device):
    model = nn.TransformerEncoderLayer(16, 2, 24, batch_first=batch_first, device=device).eval()
    padding = (torch.arange(9) >= torch.randint(4, 9, (12, 1))).to(device)
    x, real = torch.randn(12, 9, 16, device=device), ~padding
    if not batch_first:
        x, real = x.transpose(0, 1), real.T

    def loss(model, batch):
        return model(batch[0], None, batch[1])[real].sin().mean()

    results = []
    for filler in 0.0, 50.0:
        padded = x.where(real.unsqueeze(-1), filler * torch.randn_like(x))
        batch = (padded, padding) if with_loss else {"src": padded, "src_key_padding_mask": padding}
        small = compress(model, keep=0.5, data=[batch], loss=loss if with_loss else None)
        results.append(small(x))
    assert_same(*results, 1e-3)


class Masked(nn.Module):
    """An encoder whose mask arrives inside a dict, under another name, or not at all."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)

    def forward(self, features):
        x = features["x"]
        padding = features.get("hidden", x[..., 0] > 9)
        return self.layer(x, src_key_padding_mask=padding)


class Pooled(nn.Sequential):
    def forward(self, features):
        features["output"] = super().forward(features["x"])
        return features["output"]


@pytest.mark.parametrize("shrink", [compress, narrow])
@pytest.mark.parametrize("way", ["nested", "bare", "renamed", "computed"])
def test_a_mask_is_found_wherever_it_is(shrink, way):
    x, real = torch.randn(12, 9, 16), torch.arange(9) < torch.randint(4, 9, (12, 1))
    plain = way in ("nested", "bare")
    model = Pooled(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16)) if plain else Masked()
    masks = {"attention_mask": real} if plain else {"hidden": ~real} if way == "renamed" else {}
    results = []
    for filler in 10.0, 50.0:
        features = {"x": x.where(real.unsqueeze(-1), filler + torch.rand_like(x)), **masks}
        small = shrink(model.eval(), keep=0.7, data=[features if way == "bare" else (features,)])
        assert "output" not in features
        results.append(small({"x": x}))
    assert_same(*results, 1e-3)


def test_a_tuple_is_refused_if_an_item_may_be_an_input():
    class Scaled(nn.Sequential):
        def forward(self, x, scale=None):
            return super().forward(x)

    class Flagged(nn.Sequential):
        def forward(self, x, features=False):
            return super().forward(x)

    layer, x = nn.Linear(8, 8), torch.randn(6, 8)
    with pytest.raises(ValueError, match=r"a label, or the model's input `scale`.* dict"):
        compress(Scaled(layer), keep=0.6, data=[(x, x)])
    expected = compress(layer, keep=0.6, data=[x])(x)
    for model, batch in (Scaled(layer), (x,)), (Flagged(layer), (x, x)):
        assert_same(compress(model, keep=0.6, data=[batch])(x), expected)


def test_batches_are_streamed_and_each_counts_once(monkeypatch):
    alive, most, added = weakref.WeakValueDictionary(), [], []

    def batches():
        for number in range(100):
            alive[number] = batch = torch.full((2, 8), float(number))
            most.append(len(alive))
            yield batch

    add = Recorder.add
    monkeypatch.setattr(Recorder, "add", lambda self, x: added.append(int(x[0, 0])) or add(self, x))
    compress(nn.Linear(8, 8), keep=0.6, data=batches(), loss=lambda model, x: model(x).sum())
    assert max(most) <= _batches.HELD_BACK + 6 and sorted(added) == list(range(100))


def test_a_recurrent_layer_passes_the_gradient_on(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.LSTM(16, 4, 2, dropout=0.5)).to(device)
    data = [torch.randn(5, 3, 16)]
    small = compress(model, keep=0.8, data=data, loss=lambda model, x: model(x)[0].sum())
    assert isinstance(small[0], nn.Sequential) and small[1].dropout == 0.5


def test_bad_data_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    before, x = copy.deepcopy(model.state_dict()), torch.randn(4, 8)
    for batch, loss, error, message in [
        (x / 0, None, ValueError, "outputs of 0.weight"),
        (x / 0, lambda m, x: m(x).sum(), ValueError, "The loss is nan"),
        (x, lambda m, x: (0 * m(x)).sum().sqrt(), ValueError, "or their gradients"),
        (x, lambda m, x: m(x), TypeError, "one number"),
        (x, lambda m, x: m(x).sum().item(), TypeError, "one number"),
        (x, lambda m, x: m(x).sum().detach(), ValueError, "no gradient"),
    ]:
        with pytest.raises(error, match=message):
            compress(model, keep=0.7, data=[batch], loss=loss)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(m.training and not m._forward_hooks for m in model.modules())
    assert torch.backends.mha.get_fastpath_enabled()
    with pytest.raises(ValueError, match="the model that it is given"):
        compress(model, keep=0.7, data=[x], loss=lambda _, x: model(x).sum())


@pytest.mark.parametrize("cut", [compress, narrow])
def test_a_model_that_fails_on_a_batch_is_told_what_a_batch_is(cut):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    x, y = torch.randn(32, 8), torch.randint(8, (32,))
    with pytest.raises(RuntimeError, match=r"pass one batch as \[\(x, y\)\]"):
        cut(model, keep=0.6, data=(x, y))
    with pytest.raises(TypeError, match="batch of type str"):
        cut(model, keep=0.6, data=["a text", "another"])


def test_a_functional_criterion_is_refused_with_an_example():
    with pytest.raises(TypeError, match=r"got mse_loss\. For example"):
        compress(nn.Linear(8, 8), keep=0.6, data=[torch.ones(4, 8)], loss=nn.functional.mse_loss)

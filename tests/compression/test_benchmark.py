import pytest
import torch

from tests.compression.models import assert_same
from torchortho.compression import compress

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def test_the_benchmark_runs(capsys):
    from benchmarks import compression

    compression.main(["--quick"])
    printed = capsys.readouterr().out
    assert [printed.count(f"| {method} ") for method in compression.METHODS] == [3, 3, 3]
    assert printed.count("× ") == 3


def test_its_whitening_is_the_cut_that_data_alone_gives():
    from benchmarks import compression
    from tests.compression.models import pretrained, tokens

    model, batches = pretrained("gpt2"), [tokens() for _ in range(8)]
    cut = compression.baseline(model, compression.input_factors(model, batches))(0.5)[0]
    name = "transformer.h.0.mlp.c_fc"
    keep = 1 - 0.5 * model.get_submodule(name).weight.numel() / compression.size(model)
    thin, x = compress(model, name, keep=keep, data=batches).get_submodule(name), torch.randn(9, 32)
    assert_same(thin(x), cut.get_submodule(name)(x), 1e-2)

import pytest
import torch

from tests.training.common import MODES, adam, assert_same, network, plain_run, task, train, warm_up
from torchortho import L1Norm, Orthogonality, Regularizer, TraceNorm

pytestmark = pytest.mark.slow
PENALTY = Orthogonality()


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("alpha", [0.02, warm_up])
def test_the_loss_term_compiles_into_one_graph_once(alpha):
    model = network()
    reg = Regularizer(model, PENALTY, alpha=alpha)
    compiled = torch.compile(lambda: reg(), backend="aot_eager", fullgraph=True)
    optimizer = adam(model.parameters())
    train(model, optimizer, 1, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, optimizer, 4, compiled)
    assert_same(model, plain_run("grad", 5, alpha=alpha, penalty=PENALTY))


@pytest.mark.parametrize("mode", [*MODES, "loss"])
def test_a_compiled_model_and_optimizer_step(mode):
    model = network()
    compiled = torch.compile(model, backend="aot_eager")
    optimizer, reg = adam(model.parameters()), Regularizer(compiled, PENALTY, "?", alpha=warm_up)
    if mode != "loss":
        reg.attach(optimizer, mode)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for _ in range(5):
        optimizer.zero_grad()
        (task(compiled) + (reg() if mode == "loss" else 0)).backward()
        step()
    expected = plain_run(mode.replace("loss", "grad"), 5, alpha=warm_up, penalty=PENALTY)
    assert reg.steps == 5
    assert_same(model, expected, 1e-6)  # A compiled Adam keeps its step count in float32.


@pytest.mark.slow
def test_a_sum_that_has_never_run_compiles_as_one_graph():
    reg = Regularizer(network(), TraceNorm() + 0.1 * L1Norm(), alpha=0.1)
    compiled = torch.compile(lambda: reg(), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(), reg())

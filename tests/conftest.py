import importlib.util
import random
from collections import defaultdict

import pytest
import torch

import tests.stand_in

HAS_GPU = torch.cuda.is_available()
#: The device and the compute capability of each stand-in that ``--stand-in`` runs a test on.
STAND_INS = {
    "stand-in": ("cuda", (9, 0)),
    "stand-in-sm75": ("cuda", (7, 5)),
    "stand-in-second-card": ("cuda:1", (8, 6)),
}


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in",
        action="store_true",
        help="run only the tests that take `device` or `gpu`, on the stand-ins for CUDA; "
        "ignored where there is a GPU",
    )
    parser.addoption(
        "--sample",
        type=int,
        metavar="SEED",
        help="with --stand-in, draw one case and one card for each test function",
    )


def uses_stand_ins(config):
    return config.getoption("stand_in") and not HAS_GPU


def pytest_generate_tests(metafunc):
    for fixture, host in ("device", ["cpu"]), ("gpu", []):
        if fixture not in metafunc.fixturenames:
            continue
        if uses_stand_ins(metafunc.config):
            places = list(STAND_INS)
        elif HAS_GPU:
            places = [*host, "cuda"]
        elif fixture == "gpu" or metafunc.definition.get_closest_marker("stand_in_too"):
            places = [*host, "stand-in"]
        else:
            places = host
        metafunc.parametrize(fixture, places, indirect=True)


def pytest_collection_modifyitems(config, items):
    if importlib.util.find_spec("cvxpylayers") is None:
        for item in items:  # A docstring's example cannot skip itself.
            if item.name.endswith(".AtomicDualSDP"):
                item.add_marker(pytest.mark.skip("needs cvxpylayers"))
    if uses_stand_ins(config):
        keep_device_tests(config, items)


def keep_device_tests(config, items):
    cases = defaultdict(list)
    for item in items:
        if {"device", "gpu"} & set(getattr(item, "fixturenames", ())):
            cases[item.nodeid.partition("[")[0]].append(item)
    if (seed := config.getoption("sample")) is None:
        kept = {item for group in cases.values() for item in group}
    else:
        # Each function has its own draw, which a change to other tests leaves as it is.
        kept = {random.Random(f"{seed} {name}").choice(group) for name, group in cases.items()}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture
def stand_in():
    """Make "cuda", "cuda:1" and "mps" stand-ins, and return the `Machine` that counts for them."""
    if HAS_GPU:
        pytest.skip("the stand-in is off where there is a GPU")
    with tests.stand_in.active() as machine:
        yield machine


def _place(request):
    if request.param not in STAND_INS:
        return torch.device(request.param)
    if mark := request.node.get_closest_marker("hardware"):
        pytest.skip(f"needs a GPU, for {mark.args[0]}")
    name, capability = STAND_INS[request.param]
    request.getfixturevalue("stand_in").capability = capability
    return torch.device(name)


@pytest.fixture
def device(request):
    """Run the test on the CPU, and again on CUDA when there is one."""
    return _place(request)


@pytest.fixture
def gpu(request):
    """Run the test on CUDA when there is one, and otherwise on the stand-in."""
    return _place(request)


@pytest.fixture
def tf32():
    """Let CUDA round the factors of float32 products, as many training scripts do."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    yield
    settings.fp32_precision = before


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

import pytest


@pytest.fixture(autouse=True)
def pyplot():
    """Give matplotlib with no display, and close what the test drew."""
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")

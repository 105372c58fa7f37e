"""Every test, and every process that it starts, runs quietly and reports to nobody."""

import gc
import os

import pytest

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    TF_CPP_MIN_LOG_LEVEL="2",
)
# A test that wants these sets them itself.
for name in ("ANNC_FLAGS", "KPGEMM_VERBOSE"):
    os.environ.pop(name, None)


def pytest_collection_finish():
    """Saving a model collects garbage, which takes 0.2 s if it must walk the frameworks too."""
    gc.freeze()


@pytest.fixture
def products_may_lose():
    """Turns `every_product_pays` off."""


@pytest.fixture(autouse=True)
def every_product_pays(request, monkeypatch):
    """Most tests have products that are far too small to gain, and `all` would leave them alone.
    This does not reach the commands that a test runs in another process."""
    if "products_may_lose" not in request.fixturenames:
        monkeypatch.setattr("annc_opt.passes.matmul.payoff.against", lambda *_: None)

"""Every test, and every process that it starts, runs quietly and reports to nobody."""

import gc
import os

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

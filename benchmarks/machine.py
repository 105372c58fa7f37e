"""The machine, the versions, and the limits that a product is held against."""

import os
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import threadpoolctl

from kpgemm.shared import runtime

PACKAGES = ("annc-opt", "nncf", "numpy", "onnxruntime", "openvino", "tensorflow")


class Roofline:
    """One core's measured limits."""

    def __init__(self) -> None:
        self.peak = runtime.measure_fma_peak()
        self.bandwidth = cache(runtime.measure_bandwidth)

    def limits(self, m: int, k: int, n: int, footprint: int) -> dict[str, float]:
        """The least seconds for the arithmetic, and for reading a weight that is one of
        `footprint` bytes in use."""
        return {
            "compute_seconds": 2 * m * k * n / self.peak,
            "read_seconds": 4 * k * n / self.bandwidth(footprint),
        }


def _onednn_is_default() -> bool:
    ask = "from tensorflow.python.util import _pywrap_util_port as p; print(p.IsMklEnabled())"
    return subprocess.check_output([sys.executable, "-c", ask], text=True).strip() == "True"


def cpu_name() -> str:
    cpu = dict(
        map(str.strip, line.split(":", 1))
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if ":" in line
    )
    # A virtual machine often hides the name, but not the numbers.
    return f"{cpu.get('model name')} (family {cpu.get('cpu family')}, model {cpu.get('model')})"


def describe() -> dict:
    roofline = Roofline()
    caches = dict(zip(("L1", "L2", "L3"), runtime.cache_sizes(), strict=True))
    footprints = {level: size // 2 for level, size in caches.items()}
    footprints["memory"] = 8 * caches["L3"]
    return {
        "cpu": cpu_name(),
        "cores": len(os.sched_getaffinity(0)),
        "isa": runtime.isa(),
        "openblas_kernel": next(
            (
                library["architecture"]
                for library in threadpoolctl.threadpool_info()
                if library["internal_api"] == "openblas"
            ),
            None,
        ),
        "onednn": _onednn_is_default(),
        "caches": caches,
        "fma_peak": roofline.peak,
        "bandwidth": {level: roofline.bandwidth(size) for level, size in footprints.items()},
        "versions": {name: version(name) for name in PACKAGES},
    }

"""The CPU and the versions that a run's figures belong to."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

from kpgemm.shared import runtime

PACKAGES = ("onnxruntime", "openvino", "nncf", "tensorflow", "numpy")


def _cpu_facts() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return dict(map(str.strip, line.split(":", 1)) for line in lines if ":" in line)


def _has(feature: str) -> bool:
    facts = _cpu_facts()
    return feature in facts.get("flags", facts.get("Features", ""))


def has_bf16() -> bool:
    return _has("bf16")


def byte_products_saturate() -> bool:
    """Whether this is an x86 CPU without VNNI, for which both peers advise 7-bit weights."""
    return platform.machine() == "x86_64" and not _has("vnni")


def cpu_name() -> str:
    facts = _cpu_facts()
    if "model name" not in facts:
        return f"Arm part {facts.get('CPU part')} by {facts.get('CPU implementer')}"
    # A virtual machine often hides the name, but not the numbers.
    name = facts["model name"].replace("(R)", "").replace("(TM)", "")
    return f"{name} (family {facts.get('cpu family')}, model {facts.get('model')})"


def describe() -> dict:
    return {
        "cpu": cpu_name(),
        "cores": len(os.sched_getaffinity(0)),
        "isa": runtime.isa(),
        "versions": {name: version(name) for name in PACKAGES},
    }

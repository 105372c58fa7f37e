"""What this installation would do with an optimized model, and what to change if that is slow."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from annc_opt.doctor.trial import FLAG, try_host
from kpgemm.onnxruntime import library_path
from kpgemm.shared import runtime
from kpgemm.shared.format import PRECISIONS, Format
from kpgemm.tensorflow import plugin_path


class _Framework(NamedTuple):
    package: str
    fix: str  # for a tiny model that runs, but not on KPGEMM, when the runtime does not say why


_CPUINFO = Path("/proc/cpuinfo")
_NO_HOOK = "Python did not run our .pth hook: install annc-opt into a site-packages folder"
_HOSTS = {
    "onnxruntime": _Framework(
        "onnxruntime", f"{_NO_HOOK}, or call kpgemm.onnxruntime.register(session_options)"
    ),
    "tensorflow": _Framework(
        "tensorflow", f"{_NO_HOOK}, or call tf.load_library(str(kpgemm.tensorflow.plugin_path()))"
    ),
    "xla": _Framework("tensorflow", f"{_NO_HOOK}, then run `annc-opt build-xla`"),
}


def examine() -> dict[str, Any]:
    """The report of `annc-opt doctor`. `ok` is false for a fault, but not for a step not yet taken:
    a flag that is unset, a host that is absent, or an XLA extension that is not built."""
    text = os.environ.get("ANNC_FLAGS")
    routing, ignored = runtime.parse_flags(text or "")
    cpu = _cpu()
    # A distribution such as tensorflow-cpu goes by another name than its package.
    providers = metadata.packages_distributions()
    hosts = _hosts(routing, providers)
    return {
        "ok": not cpu["error"] and all(host["status"] != "failed" for host in hosts.values()),
        "cpu": cpu,
        "flags": {"value": text, "routing": routing, "ignored": ignored},
        "hosts": hosts,
        "warnings": _clashes(providers.get("onnxruntime", [])),
        "paths": {
            "header": str(runtime.include_dir() / "kpgemm.h"),
            "library": str(runtime.library_dir() / "libkpgemm.so"),
            "onnxruntime": str(library_path()),
            "tensorflow": str(plugin_path()),
        },
    }


def _cpu() -> dict[str, Any]:
    cpuinfo = _CPUINFO.read_text()
    name = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    try:
        kernel, error = runtime.isa(), None
    except RuntimeError as refusal:
        kernel, error = None, str(refusal)
    kernels = _kernels() if kernel else {}
    has_amx = "amx_int8" in cpuinfo.split()
    return {
        "name": name[1] if name else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "cache_bytes": list(runtime.cache_sizes()),
        "kernel": kernel,
        "kernels": kernels,
        "amx": "in use" if "AMX" in kernels.values() else "unused" if has_amx else "absent",
        "error": error,
    }


def _kernels() -> dict[str, str]:
    """The kernel that each precision gets for a product large enough to suit them all."""
    return {
        precision: runtime.blocking(Format("kn16", 768, 768, precision), 128).kernel
        for precision in PRECISIONS
    }


def _clashes(distributions: list[str]) -> list[str]:
    """Every build of ONNX Runtime installs the same files, and we depend on the plain one."""
    names = sorted({name.replace("_", "-") for name in distributions})
    if len(names) < 2:
        return []
    wanted = next(name for name in names if name != "onnxruntime")
    others = " ".join(name for name in names if name != wanted)
    return [
        f"{' and '.join(names)} have overwritten each other's files. To keep {wanted}: "
        f"pip uninstall -y {others} && pip install --force-reinstall --no-deps {wanted}"
    ]


def _hosts(routing: bool, providers: Mapping[str, list[str]]) -> dict[str, dict[str, Any]]:
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(lambda name: _status(name, routing), _HOSTS)
    return {
        name: {
            "version": next(map(metadata.version, providers.get(host.package, [])), None),
            "status": status,
            "reaches_kpgemm": status == "ok",
            "fix": fix,
        }
        for (name, host), (status, fix) in zip(_HOSTS.items(), statuses, strict=True)
    }


def _status(name: str, routing: bool) -> tuple[str, str | None]:
    host = _HOSTS[name]
    if not find_spec(host.package):
        return "not installed", f"pip install {host.package}"
    trial = try_host(name)
    if trial.reached:
        return ("ok", None) if routing else ("flag off", f"export ANNC_FLAGS={FLAG}")
    if name == "xla" and trial.warning:
        return "not built", trial.warning
    return "failed", trial.error or trial.warning or host.fix

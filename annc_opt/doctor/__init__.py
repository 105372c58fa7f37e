"""What this installation would do with an optimized model, and what to change if that is slow."""

from __future__ import annotations

import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from annc_opt.doctor.trial import FLAG, try_host
from kpgemm import _runtime
from kpgemm.onnxruntime import library_path
from kpgemm.tensorflow import plugin_path


class _Host(NamedTuple):
    package: str
    fix: str  # for a tiny model that runs, but not on KPGEMM, when the runtime does not say why


_REINSTALL = "reinstall annc-opt into the site-packages that holds TensorFlow"
_HOSTS = {
    "onnxruntime": _Host(
        "onnxruntime",
        "Python did not run our .pth hook: install annc-opt into a site-packages folder, "
        "or call kpgemm.onnxruntime.register(session_options)",
    ),
    "tensorflow": _Host("tensorflow", f"TensorFlow did not load the plugin: {_REINSTALL}"),
    "xla": _Host("tensorflow", f"{_REINSTALL}, then run `annc-opt build-xla`"),
}


def examine() -> dict[str, Any]:
    """The report of `annc-opt doctor`. `ok` is false for a fault, but not for a step not yet taken:
    a flag that is unset, a host that is absent, or an XLA extension that is not built."""
    text = os.environ.get("ANNC_FLAGS")
    routing, ignored = _runtime.parse_flags(text or "")
    cpu = _cpu()
    hosts = _hosts(routing)
    return {
        "ok": not cpu["error"] and all(host["status"] != "failed" for host in hosts.values()),
        "cpu": cpu,
        "flags": {"value": text, "routing": routing, "ignored": ignored},
        "hosts": hosts,
        "paths": {
            "header": str(_runtime.include_dir() / "kpgemm.h"),
            "library": str(_runtime.library_dir() / "libkpgemm.so"),
            "onnxruntime": str(library_path()),
            "tensorflow": str(plugin_path()),
        },
    }


def _cpu() -> dict[str, Any]:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    try:
        kernel, error = _runtime.isa(), None
    except RuntimeError as refusal:
        kernel, error = None, str(refusal)
    return {
        "name": name[1] if name else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "cache_bytes": list(_runtime.cache_sizes()),
        "kernel": kernel,
        "error": error,
    }


def _hosts(routing: bool) -> dict[str, dict[str, Any]]:
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(lambda name: _status(name, routing), _HOSTS)
        # A distribution such as tensorflow-cpu goes by another name than its package.
        providers = metadata.packages_distributions()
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

"""annc-opt doctor"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from annc_opt.cli import parameters
from annc_opt.cli.console import print_json, say, working
from annc_opt.cli.parameters import HELP
from annc_opt.cli.units import counted
from annc_opt.doctor import examine

_HOSTS = {"onnxruntime": "ONNX Runtime", "tensorflow": "TensorFlow", "xla": "XLA"}
_STATUSES = {
    "ok": ("reaches KPGEMM", "green"),
    "flag off": ("does not reach KPGEMM, but will once the flag is set", "yellow"),
    "not built": ("does not reach KPGEMM", "yellow"),
    "not installed": ("not installed", "dim"),
    "failed": ("FAILS to reach KPGEMM", "red"),
}
_AMX = {
    "in use": ("in use", "green"),
    "unused": ("present, but Linux or KPGEMM_ISA does not allow it", "yellow"),
    "absent": ("absent", ""),
}
_PATHS = {
    "header": "C header",
    "library": "C library",
    "onnxruntime": "ONNX Runtime ops",
    "tensorflow": "TensorFlow plugin",
}


@click.command(context_settings=HELP)
@parameters.as_json
def doctor(as_json: bool) -> None:
    """Check that each host really reaches KPGEMM here.

    Run it in the server's own environment. It exits 1 if something is broken, but not for a flag
    that is unset, a host that is not installed, or an XLA extension that is not built.
    """
    with working(as_json) as observer:
        observer.step("Running a tiny model in each host")
        report = examine()
    if as_json:
        print_json(report)
    else:
        _print(report)
    if not report["ok"]:
        raise click.exceptions.Exit(1)


def _line(label: str, text: str, style: str = "") -> None:
    say(f"{label:<22}{text}", style)


def _print(report: Mapping[str, Any]) -> None:
    cpu, flags = report["cpu"], report["flags"]
    caches = ", ".join(f"L{i} {size >> 10:,} KiB" for i, size in enumerate(cpu["cache_bytes"], 1))
    _line("CPU", f"{cpu['name']}; {counted(cpu['cores'], 'core')}")
    _line("Caches", caches)
    _line("Kernel", cpu["kernel"] or cpu["error"], "red" if cpu["error"] else "")
    for precision, kernel in cpu["kernels"].items():
        _line(f"  {precision}", kernel)
    _line("AMX", *_AMX[cpu["amx"]])
    value = "unset" if flags["value"] is None else repr(flags["value"])
    _line("ANNC_FLAGS", f"{value}: routing is {'on' if flags['routing'] else 'off'}")
    if flags["ignored"]:
        _line("", f"ignored: {' '.join(flags['ignored'])}", "yellow")
    say("")
    for name, host in report["hosts"].items():
        _line(f"{_HOSTS[name]} {host['version'] or ''}", *_STATUSES[host["status"]])
        if host["fix"]:
            _line("", host["fix"])
    for warning in report["warnings"]:
        _line("Warning", warning, "yellow")
    say("")
    for name, path in report["paths"].items():
        _line(_PATHS[name], path)

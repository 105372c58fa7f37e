"""Whether a host reaches KPGEMM, tried in a fresh process: hosts read ANNC_FLAGS as they load."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import NamedTuple

from annc_opt.trace import parse_trace

FLAG = "--layout-matmul"

_WARNING = "kpgemm: warning: "


class Reach(NamedTuple):
    reached: bool
    error: str | None = None  # why the tiny model did not give its answer
    warning: str | None = None  # the runtime's own account of why it was passed by


def try_host(host: str, **settings: str) -> Reach:
    """Run a tiny model with routing on, in this environment plus `settings`."""
    result = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.tiny_model", host],
        env={**os.environ, "ANNC_FLAGS": FLAG, "KPGEMM_VERBOSE": "1", **settings},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    lines = result.stderr.strip().splitlines()
    if result.returncode < 0:
        return Reach(False, f"the process died: {signal.strsignal(-result.returncode)}")
    if result.returncode:
        return Reach(False, lines[-1] if lines else f"exit status {result.returncode}")
    warnings = (line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING))
    reached = any(call.host == host for call in parse_trace(result.stderr))
    return Reach(reached, warning=next(warnings, None))

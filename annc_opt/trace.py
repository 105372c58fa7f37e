"""Reads the lines that KPGEMM prints under KPGEMM_VERBOSE."""

from __future__ import annotations

from typing import NamedTuple


class TracedCall(NamedTuple):
    host: str
    isa: str
    layout: str
    m: int
    k: int
    n: int
    microseconds: float
    name: str = ""  # of the op's node; only KPGEMM_VERBOSE=2 prints it


def parse_trace(stderr: str) -> list[TracedCall]:
    # A name may hold commas, and characters that splitlines() would take for a line's end.
    lines = (line.split(",", 8) for line in stderr.split("\n") if line.startswith("kpgemm,"))
    return [
        TracedCall(host, isa, layout, int(m), int(k), int(n), float(microseconds), *name)
        for _, host, isa, layout, m, k, n, microseconds, *name in lines
    ]

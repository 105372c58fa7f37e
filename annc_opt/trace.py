"""Reads the lines that KPGEMM prints under KPGEMM_VERBOSE=1."""

from __future__ import annotations

from typing import NamedTuple


class Call(NamedTuple):
    host: str
    isa: str
    layout: str
    m: int
    k: int
    n: int
    microseconds: float


def parse_trace(stderr: str) -> list[Call]:
    lines = (line.split(",") for line in stderr.splitlines() if line.startswith("kpgemm,"))
    return [
        Call(host, isa, layout, int(m), int(k), int(n), float(microseconds))
        for _, host, isa, layout, m, k, n, microseconds in lines
    ]

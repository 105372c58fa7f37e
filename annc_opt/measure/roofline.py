"""The roofline of this machine and of an accelerator, and Amdahl's law."""

from __future__ import annotations

import hashlib
import json
import math
import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from annc_opt.errors import ModelError
from kpgemm.shared import runtime

LEVELS = ("L1", "L2", "L3", "memory")
LARGEST_BATCH = 2**20


@dataclass(frozen=True)
class Roof:
    peak: float  # FLOP/s
    bandwidth: float  # bytes/s

    @property
    def ridge(self) -> float:
        """The FLOPs for each byte from which arithmetic is the limit."""
        return self.peak / self.bandwidth

    def seconds(self, flops: Any, nbytes: Any) -> Any:
        return np.maximum(flops / self.peak, nbytes / self.bandwidth)


@dataclass(frozen=True)
class Machine:
    """One core of this CPU."""

    cpu: str
    isa: str
    cache_bytes: dict[str, int]
    peak: float
    bandwidth: dict[str, float]

    def level(self, nbytes: int) -> str:
        """Where data of this size stays between runs. A cache holds other things too."""
        fitting = (name for name, size in self.cache_bytes.items() if nbytes <= size * 3 // 4)
        return next(fitting, "memory")

    def roof(self, level: str) -> Roof:
        return Roof(self.peak, self.bandwidth[level])


@dataclass(frozen=True)
class Workload:
    """One request, and the weights that a whole batch reads once."""

    flops: float
    nbytes: float
    transferred: float
    shared_bytes: float = 0.0

    def seconds_on(self, roof: Roof, batch: Any) -> Any:
        return roof.seconds(batch * self.flops, batch * self.nbytes + self.shared_bytes)


@dataclass(frozen=True)
class Device:
    peak: float  # FLOP/s
    bandwidth: float  # bytes/s
    link: float  # bytes/s
    launch: float  # seconds

    def seconds(self, work: Workload, batch: Any) -> Any:
        running = work.seconds_on(Roof(self.peak, self.bandwidth), batch)
        return self.launch + batch * work.transferred / self.link + running

    def break_even(self, work: Workload, cpu: Roof) -> int | None:
        """The batch from which this device always wins. With weights it may win, then lose."""
        batches = np.arange(1, LARGEST_BATCH + 1, dtype=np.float64)
        losing = batches[self.seconds(work, batches) >= work.seconds_on(cpu, batches)]
        last = int(losing.max(initial=0))
        return None if last == LARGEST_BATCH else last + 1

    def limit(self, work: Workload, cpu: Roof) -> float:
        """Where its gain levels off as batches grow."""
        endless = 1e30
        return float(work.seconds_on(cpu, endless) / self.seconds(work, endless))


def amdahl(share: float, gain: float) -> float:
    """The gain of a whole job when `share` of it runs `gain` times faster."""
    remaining = 1 - share + share / gain
    return 1 / remaining if remaining else math.inf


def this_machine(remeasure: bool = False) -> Machine:
    """Measured once for each kind of CPU, since one home folder may serve several."""
    try:
        cpu, isa = _cpu_name(), runtime.isa()
    except RuntimeError as error:  # KPGEMM_ISA cannot be met
        raise ModelError(str(error)) from error
    caches = dict(zip(LEVELS, runtime.cache_sizes(), strict=False))
    key = hashlib.sha256(repr((cpu, isa, caches)).encode()).hexdigest()[:16]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    file = home / "annc-opt" / f"roofline-{key}.json"
    if not remeasure:
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(file.read_bytes())
            bandwidth = {level: float(saved["bandwidth"][level]) for level in LEVELS}
            return Machine(cpu, isa, caches, float(saved["peak"]), bandwidth)

    # A quarter of L3, which other cores share; and well past it for memory.
    sizes = [caches["L1"] // 2, caches["L2"] // 2, caches["L3"] // 4]
    sizes.append(min(max(8 * caches["L3"], 2**27), 2**30))
    bandwidth = dict(zip(LEVELS, map(runtime.measure_bandwidth, sizes), strict=True))
    machine = Machine(cpu, isa, caches, runtime.measure_fma_peak(), bandwidth)
    with suppress(OSError):  # a read-only home only costs the next run a second
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(machine), indent=2))
    return machine


def _cpu_name() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()

"""The memory and time that a worker process may take, since a model can ask for any amount."""

from __future__ import annotations

import ctypes
import gc
import math
import os
from dataclasses import dataclass

from annc_opt.formats import ModelFile
from annc_opt.formats.folders import walk
from annc_opt.options import OptionError

MEMORY_VARIABLE, TIME_VARIABLE = "ANNC_MEMORY_LIMIT", "ANNC_TIME_LIMIT"

_GB, _MB = 10**9, 10**6
_LEAST_BYTES, _LEAST_SECONDS = 4 * _GB, 120
# A host may widen a quantized weight to float32, and holds several copies while it loads.
_BYTES_PER_MODEL_BYTE = 16
# The layers of a network give many times as many values as it takes in.
_BYTES_PER_INPUT_BYTE = 64
# The part of both limits that a generated request gets, as long as a smaller one could replace it.
_FRUGAL_SHARE = 1 / 8


@dataclass(frozen=True)
class Budget:
    """The limits for one call to a worker."""

    nbytes: float  # of the whole process
    seconds: float
    growth: float = math.inf  # the bytes that the call may add

    @classmethod
    def of(cls, model_bytes: int, input_bytes: int = 0, is_frugal: bool = False) -> Budget:
        needed = _BYTES_PER_MODEL_BYTE * model_bytes + _BYTES_PER_INPUT_BYTE * input_bytes
        nbytes = _setting(MEMORY_VARIABLE, "gigabytes") * _GB or _LEAST_BYTES + needed
        seconds = (
            _setting(TIME_VARIABLE, "seconds") or _LEAST_SECONDS + (model_bytes + input_bytes) / _MB
        )
        if is_frugal:
            return cls(nbytes, seconds * _FRUGAL_SHARE, nbytes * _FRUGAL_SHARE)
        return cls(nbytes, seconds)

    def excess(self, held: int, held_before: int, seconds: float) -> str | None:
        """Say which limit a running call has passed, if any."""
        if held > (limit := min(self.nbytes, held_before + self.growth)):
            return f"the memory limit of {limit / _GB:.3g} GB; raise {MEMORY_VARIABLE}"
        if seconds > self.seconds:
            return f"the time limit of {self.seconds:.3g} s; raise {TIME_VARIABLE}"
        return None


def size_of(source: ModelFile) -> int:
    """The bytes of all of a model's files."""
    is_folder = source.kind == "savedmodel"
    files = walk(source.path) if is_folder else (source.entry, *source.data_files().values())
    return sum(file.stat().st_size for file in files if file.is_file())


def release_memory() -> None:
    """Give freed memory back to the system. glibc would keep it, beside the next model's."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _setting(variable: str, unit: str) -> float:
    """The number in an environment variable, or zero if it is not set."""
    if not (text := os.environ.get(variable)):
        return 0
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number > 0:
        raise OptionError(f"{variable} must be a positive number of {unit}, not {text!r}")
    return number

"""How large an optimized model may be."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from annc_opt.products import Stored

_SLACK_BYTES = 100_000


def total(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def limit(input_files: Iterable[Path], stored: Iterable[Stored]) -> int:
    """The input's size within 1% plus 100 KB, and the copies that the report lists."""
    copies = sum(weight.format.nbytes for weight in stored if weight.copy_reason)
    return total(input_files) * 101 // 100 + _SLACK_BYTES + copies

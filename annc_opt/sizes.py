"""How large an optimized model may be."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from annc_opt.products import Stored

_SLACK_BYTES = 100_000


def total(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def allowance(input_files: Iterable[Path]) -> int:
    return total(input_files) // 100 + _SLACK_BYTES


def limit(input_files: Sequence[Path], stored: Iterable[Stored], per_byte: int = 1) -> int:
    """The input's size within 1% plus 100 KB, and the copies that the report lists.

    The format spends `per_byte` bytes on each byte of a copy.
    """
    copies = sum(weight.format.nbytes for weight in stored if weight.copy_reason)
    return total(input_files) + allowance(input_files) + copies * per_byte

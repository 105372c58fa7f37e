"""Where an ONNX model's large tensors go when it is saved."""

from __future__ import annotations

import re
from dataclasses import dataclass

_CONTENT_NAME = re.compile(r".*\.[0-9a-f]{16}\.data", re.DOTALL)


@dataclass(frozen=True)
class Placement:
    """By default, a changed model's data file is named after its content."""

    single_file: bool = False
    data_file: str | None = None  # relative to the model's folder
    # Whether a model that has not changed must follow this too, and so cannot be copied.
    is_required: bool = False
    # Data beyond this goes into further files, which are `numbered` after `data_file`.
    most_data_bytes: int | None = None


DEFAULT_PLACEMENT = Placement()


def content_name(model: str, sha256: str) -> str:
    """A name under which no model can ever meet another version's data."""
    return f"{model}.{sha256[:16]}.data".encode(errors="replace").decode()  # ONNX holds only UTF-8


def numbered(data_file: str, number: int) -> str:
    """The name of one of a model's data files, as transformers.js expects it."""
    return f"{data_file}_{number}" if number else data_file


def is_content_name(name: str) -> bool:
    return bool(_CONTENT_NAME.fullmatch(name))

"""The JSON files in which libraries describe a folder of models."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def read(file: Path) -> Config:
    """The file's object. It is empty if the file is missing or damaged."""
    try:
        return section(json.loads(file.read_bytes()) if file.is_file() else None)
    except (OSError, ValueError, RecursionError):
        return {}


def section(value: Any, *keys: str) -> Config:
    """The object under these keys, or an empty one if something else is there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def write(file: Path, config: Config) -> None:
    text = json.dumps(config, indent=2, ensure_ascii=False)  # onnxruntime-genai refuses \uXXXX
    file.unlink()  # a copy may be read-only, as its original was
    file.write_text(f"{text}\n", encoding="utf-8", errors="backslashreplace")

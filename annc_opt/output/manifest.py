"""The part of annc-report.json that says which files we wrote, so that we replace no others."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypedDict

REPORT_NAME = "annc-report.json"


class FileEntry(TypedDict):
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """Names are relative to the report's folder."""

    model: str
    files: dict[str, FileEntry]


def describe(file: Path) -> FileEntry:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256")
    return {"bytes": file.stat().st_size, "sha256": digest.hexdigest()}


def matches(file: Path, entry: FileEntry) -> bool:
    return file.is_file() and file.stat().st_size == entry["bytes"] and describe(file) == entry


def read(report: Path) -> Manifest | None:
    """None unless `report` is a report of ours."""
    try:
        content = json.loads(report.read_bytes())
        files = {
            name: FileEntry(bytes=entry["bytes"], sha256=entry["sha256"])
            for name, entry in content["files"].items()
        }
        is_sound = content["model"] in files and all(map(_stays_inside, files))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return Manifest(content["model"], files) if is_sound else None


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts

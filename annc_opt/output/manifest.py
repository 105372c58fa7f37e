"""The part of a report that says which files we wrote, so that we replace no others."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypedDict

REPORT_NAME = "annc-report.json"
# What a run keeps beside its output while it works.
ROOM_SUFFIX, SWITCH_NAME, LOCK_NAME = ".annc-draft", ".annc-switch", ".annc-lock"


class FileEntry(TypedDict):
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """Names are relative to the report's folder."""

    models: tuple[str, ...]  # the file of each that a host opens
    files: dict[str, FileEntry]
    is_of_folder: bool  # whether the input was a folder, whose other files were copied too
    place_in_input: str | None  # the path from the input folder to the report's, if it lay inside


def is_scratch(path: Path) -> bool:
    return path.suffix == ROOM_SUFFIX or path.name in (SWITCH_NAME, LOCK_NAME)


def report_name(model: str) -> str:
    """The name of a model's report where REPORT_NAME is not its own."""
    return f"{model.replace('/', '-')}.{REPORT_NAME}"


def describe(file: Path) -> FileEntry:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256")
    return {"bytes": file.stat().st_size, "sha256": digest.hexdigest()}


def matches(file: Path, entry: FileEntry) -> bool:
    return _is_file(file) and file.stat().st_size == entry["bytes"] and describe(file) == entry


def read(report: Path) -> Manifest | None:
    """None unless `report` is a report of ours."""
    if not _is_file(report):
        return None
    try:
        content = json.loads(report.read_bytes())
        files = {
            name: FileEntry(bytes=entry["bytes"], sha256=entry["sha256"])
            for name, entry in content["files"].items()
        }
        models = tuple(each["model"] for each in content.get("models", [content]))
        place = content.get("place_in_input")
        is_sound = models and files.keys() >= set(models) and all(map(_is_plain_name, files))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    place = place if isinstance(place, str) else None
    return Manifest(models, files, "models" in content, place) if is_sound else None


def read_all(folder: Path) -> dict[str, Manifest]:
    """Every report of ours that lies directly in a folder, by its name."""
    reports = {file.name: read(file) for file in sorted(folder.glob(f"*{REPORT_NAME}"))}
    return {name: report for name, report in reports.items() if report}


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises for a name that is too long)


def stays_inside(name: str | PurePath) -> bool:
    """Whether a relative path cannot leave its folder, links aside."""
    path = PurePath(name)
    return not path.is_absolute() and ".." not in path.parts


def _is_plain_name(name: str) -> bool:
    return stays_inside(name) and b"\0" not in os.fsencode(name)

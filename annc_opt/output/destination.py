"""Where an output goes, and what may be replaced there."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from annc_opt.formats import KINDS, SAVED_MODEL_FILES, Source
from annc_opt.options import OptionError
from annc_opt.output import manifest
from annc_opt.products import ModelError

_ROOM_SUFFIX = ".annc-draft"


@dataclass(frozen=True)
class Destination:
    """File names are relative to `folder`."""

    shown: Path  # as the user gave it
    folder: Path
    entry: str
    report: str
    inputs: frozenset[tuple[int, int]]  # device and inode, which see through every kind of link
    force: bool

    @property
    def is_whole_folder(self) -> bool:
        return self.report == manifest.REPORT_NAME

    @cached_property
    def room(self) -> Path:
        """For the draft: beside a folder that can be swapped, else in the nearest one there is."""
        folder = self.folder
        can_swap = (
            self.is_whole_folder
            and not os.path.ismount(folder)
            and not Path.cwd().is_relative_to(folder)
            and os.access(folder.parent, os.W_OK)
        )
        home = next(home for home in (folder, *folder.parents)[can_swap:] if home.exists())
        return home / f".{folder.name if self.is_whole_folder else self.entry}{_ROOM_SUFFIX}"

    @property
    def pending_report(self) -> Path:
        """The report until its files are all in place. After a kill it shows that they are ours."""
        return self.room / "report"

    def earlier_files(self) -> set[str]:
        """What an earlier run wrote here and nobody has changed since."""
        published = manifest.read(self.folder / self.report)
        names = {
            name
            for written in filter(None, (published, manifest.read(self.pending_report)))
            for name, entry in written.files.items()
            if self._is_own_path(name) and manifest.matches(self.folder / name, entry)
        }
        return names | {self.report} if published else names

    def holds_input(self, name: str) -> bool:
        file = self.folder / name
        return file.exists() and _identity(file) in self.inputs

    def require_replaceable(self, names: Iterable[str], earlier: set[str]) -> None:
        for name in names:
            file = self.folder / name
            if self.holds_input(name):
                raise ModelError(f"{file}: the output would overwrite the input; choose another -O")
            if file.is_dir():
                raise ModelError(f"{file}: a folder is in the way of the output")
            if os.path.lexists(file) and name not in earlier and not self.force:
                raise ModelError(
                    f"{file}: exists, and is not as annc-opt wrote it; --force overwrites it"
                )

    def require_free(self) -> None:
        """Refuse before any work what would be refused after it."""
        earlier = self.earlier_files()
        self.require_replaceable((self.entry, self.report), earlier)
        if self.is_whole_folder and not (earlier or self.force) and _holds_files(self.folder):
            raise ModelError(
                f"{self.shown}: holds files that annc-opt did not write; --force writes beside them"
            )

    def _is_own_path(self, name: str) -> bool:
        """We write no links, so what lies behind one is somebody else's."""
        return (self.folder / name).resolve() == self.folder / name


def choose(output: Path, source: Source, inputs: Sequence[Path], force: bool) -> Destination:
    """Apply the rules for OUT, and refuse a place that we may not write."""
    folder, entry, report = output, source.entry.name, manifest.REPORT_NAME
    if source.kind == "savedmodel" and output.name in SAVED_MODEL_FILES:
        folder = output.parent
    elif named := KINDS.get(output.suffix.lower()):
        if named != source.kind or output.name in SAVED_MODEL_FILES:
            fitting = "" if source.kind == "savedmodel" else f" or a {source.entry.suffix} file"
            raise OptionError(f"{output} cannot hold {source.path}: -O takes a folder{fitting}")
        folder, entry, report = output.parent, output.name, f"{output.name}.{report}"

    if folder.exists() and not folder.is_dir():
        raise ModelError(f"{folder}: a file is in the way of the output folder")
    folder = Path(os.path.realpath(folder))
    if source.kind == "savedmodel":
        original = source.path.resolve()
        if folder.is_relative_to(original) or original.is_relative_to(folder):
            raise ModelError(
                f"{output}: the output would overwrite the input's folder; choose another -O"
            )
    identities = frozenset(map(_identity, (source.entry, *inputs)))
    destination = Destination(output, folder, entry, report, identities, force)
    destination.require_free()
    return destination


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def _holds_files(folder: Path) -> bool:
    return folder.is_dir() and any(file.suffix != _ROOM_SUFFIX for file in folder.iterdir())

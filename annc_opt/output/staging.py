"""An output appears whole or not at all.

It is written as a hidden draft on the same file system and published by renaming, so a file that a
server has open or mapped is never written to.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from annc_opt.formats import SAVED_MODEL_FILES
from annc_opt.output import manifest
from annc_opt.output.destination import Destination
from annc_opt.output.manifest import FileEntry
from annc_opt.products import ModelError
from annc_opt.report import Report, write_json

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_HASHING_THREADS = 4


@dataclass(frozen=True)
class Draft:
    destination: Destination
    folder: Path  # made by whoever saves into it

    def publish(self, report: Report, known: Mapping[Path, FileEntry]) -> None:
        """Add the list of files to the report, and put the draft in its place.

        The files `known` were hashed as they were written.
        """
        destination = self.destination
        # A SavedModel that was copied whole brings its old report along.
        (self.folder / destination.report).unlink(missing_ok=True)
        files = self._settle_files(known)
        entry = next(name for name in (destination.entry, *SAVED_MODEL_FILES) if name in files)
        earlier = destination.earlier_files()
        # An identical file of somebody else's, such as the input's data, stays theirs.
        present = {n for n, new in files.items() if manifest.matches(destination.folder / n, new)}
        borrowed = present - earlier - {entry}
        report["model"] = entry
        report["files"] = {name: new for name, new in files.items() if name not in borrowed}
        with (self.folder / destination.report).open("w", encoding="ascii") as file:
            write_json(report, file)
        folders = [path for path in self.folder.rglob("*") if path.is_dir()]
        for path in (self.folder / destination.report, *folders, self.folder):
            _flush(path)

        if not destination.folder.exists():
            destination.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.rename(destination.folder)
            _flush(destination.folder.parent)
            return
        companions = sorted(files.keys() - present - {entry})
        destination.require_replaceable((*companions, entry, destination.report), earlier)
        stale = {
            name
            for name in earlier - {*files, destination.report}
            if not destination.holds_input(name)
        }
        if any(os.path.lexists(destination.folder / name) for name in companions):
            if self._swap_folders(stale):
                return
            # The old graph must never be read with new weights, so for a moment there is none.
            (destination.folder / entry).unlink(missing_ok=True)
        self._move_in([*companions, entry], stale)

    def _settle_files(self, known: Mapping[Path, FileEntry]) -> dict[str, FileEntry]:
        """Flush the files and describe them. Hashing takes the longest, so it runs meanwhile."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            entries = pool.map(lambda path: known.get(path) or manifest.describe(path), paths)
            for path in paths:
                _flush(path)
            names = (path.relative_to(self.folder).as_posix() for path in paths)
            return dict(zip(names, entries, strict=True))

    def _move_in(self, names: list[str], stale: set[str]) -> None:
        """Nothing reads a new file until the entry file, which names it, has been renamed."""
        destination, target = self.destination, self.destination.folder
        (self.folder / destination.report).replace(destination.pending_report)
        for path in self.folder.rglob("*"):
            if path.is_dir():
                (target / path.relative_to(self.folder)).mkdir(parents=True, exist_ok=True)
        for name in names:
            (self.folder / name).replace(target / name)
        _flush(target)
        for name in stale:
            (target / name).unlink()
        destination.pending_report.replace(target / destination.report)

    def _swap_folders(self, stale: set[str]) -> bool:
        """Exchange the two folders in one step, where the system allows it."""
        target = self.destination.folder
        if self.folder.is_relative_to(target):
            return False
        try:
            _link_missing(target, self.folder, stale)
            shutil.copymode(target, self.folder)
            _exchange(self.folder, target)
        except OSError:
            return False
        _link_missing(self.folder, target, stale)  # whatever arrived in the meantime
        _flush(target.parent)
        return True


@contextmanager
def staged(destination: Destination) -> Iterator[Draft]:
    """A draft that is removed on the way out, or by the next run if this one is killed."""
    room = destination.room
    try:
        room.mkdir(exist_ok=True)
        with _opened(room) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ModelError(f"{destination.shown}: another annc-opt is writing it") from None
            try:
                with suppress(FileNotFoundError):
                    shutil.rmtree(room / "draft")
                yield Draft(destination, room / "draft")
            finally:
                shutil.rmtree(room, ignore_errors=True)
    except OSError as error:
        raise ModelError(f"{destination.shown}: cannot write: {error.strerror or error}") from error


def _link_missing(source: Path, target: Path, stale: set[str]) -> None:
    """Give `target` everything that only `source` has, but for our stale files."""
    for path in sorted(source.rglob("*")):
        name = path.relative_to(source)
        if name.as_posix() in stale or os.path.lexists(target / name):
            continue
        if path.is_dir() and not path.is_symlink():
            (target / name).mkdir()
            shutil.copymode(path, target / name)
        else:
            os.link(path, target / name, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        raise OSError(errno.ENOSYS, "no renameat2")
    if renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), "cannot exchange folders")


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    """A full disk may show only now, and a rename must not reach the disk before the data."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)

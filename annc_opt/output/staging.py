"""An output appears whole or not at all.

It is written as a hidden draft on the same file system and published by renaming, so a file that a
server has open or mapped is never written to.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from annc_opt.formats import SAVED_MODEL_FILES
from annc_opt.output import manifest, switching
from annc_opt.output.destination import ROOM_SUFFIX, Destination, Occupants, holds_files
from annc_opt.output.manifest import REPORT_NAME, FileEntry
from annc_opt.output.switching import flush, with_parent
from annc_opt.products import ModelError
from annc_opt.report import Report, write_json

_HASHING_THREADS = 4


@dataclass(frozen=True)
class Draft:
    destination: Destination
    folder: Path  # made by whoever saves into it

    def publish(self, report: Report, known: Mapping[Path, FileEntry]) -> None:
        """Add the list of files to the report, and put the draft in its place.

        The files `known` were hashed as they were written.
        """
        destination, target = self.destination, self.destination.folder
        files = self._flush_and_describe(known)
        # Of a SavedModel that has its graph in both forms, a rewrite keeps the binary one.
        models = [name for name in destination.models if name in files] or [SAVED_MODEL_FILES[0]]
        report["model"] = models[0]
        if not target.exists():
            self._write_report(report, files)
            try:
                self.folder.rename(with_parent(target))
            except OSError:
                if not target.is_dir():  # else another run has just made it
                    raise
            else:
                flush(target.parent)
                return
        with switching.locked(target):
            occupants = Occupants(destination)
            others = [name for name in files if name not in models]
            present = {name for name in others if manifest.matches(target / name, files[name])}
            # An identical file of somebody else's, such as the input's data, stays theirs.
            borrowed = {name for name in present if not occupants.is_ours(name)}
            changed = [name for name in others if name not in present]
            if displaced := occupants.displaced_report():
                flush(shutil.copyfile(target / REPORT_NAME, self.folder / displaced))
                changed.append(displaced)
            occupants.require_replaceable((*changed, *models, destination.report))
            self._write_report(report, {n: new for n, new in files.items() if n not in borrowed})
            self._replace(models, changed, occupants.stale((*files, *changed, destination.report)))

    def _flush_and_describe(self, known: Mapping[Path, FileEntry]) -> dict[str, FileEntry]:
        """Hashing takes the longest, so it runs while the files are flushed."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            entries = pool.map(lambda path: known.get(path) or manifest.describe(path), paths)
            for path in paths:
                flush(path)
            names = (path.relative_to(self.folder).as_posix() for path in paths)
            return dict(zip(names, entries, strict=True))

    def _write_report(self, report: Report, files: Mapping[str, FileEntry]) -> None:
        report["files"] = files
        with (self.folder / self.destination.report).open("w", encoding="ascii") as file:
            write_json(report, file)
        for name in (self.destination.report, *self._subfolders(), ""):
            flush(self.folder / name)

    def _subfolders(self) -> list[str]:
        folders = filter(Path.is_dir, self.folder.rglob("*"))
        return [path.relative_to(self.folder).as_posix() for path in folders]

    def _replace(self, models: Sequence[str], changed: Sequence[str], stale: Sequence[str]) -> None:
        destination, target = self.destination, self.destination.folder
        subfolders = self._subfolders()
        overwrites = any(os.path.lexists(target / name) for name in changed)
        needs_one_step = overwrites or destination.is_of_folder
        # A draft that lies inside the folder, ours or another run's, must stay where it is.
        can_exchange = needs_one_step and not any(target.rglob(f"*{ROOM_SUFFIX}"))
        if not (can_exchange and switching.by_exchange(self.folder, target, set(stale))):
            for name in subfolders:
                (target / name).mkdir(parents=True, exist_ok=True)
            others = [*changed, destination.report, *stale]
            if not needs_one_step:
                self._move_in([*changed, *models], stale)
            elif not switching.by_links(self.folder, target, models, others):
                # The old graph must never be read with new weights, so for a moment there is none.
                for name in models:
                    (target / name).unlink(missing_ok=True)
                self._move_in([*changed, *models], stale)
        emptied = {str(parent) for name in stale for parent in Path(name).parents[:-1]}
        for folder in (target / name for name in emptied.difference(subfolders)):
            if folder.is_dir() and not holds_files(folder):
                shutil.rmtree(folder)

    def _move_in(self, names: Sequence[str], stale: Sequence[str]) -> None:
        """Rename file by file. Nothing reads a new one until the model that names it is there."""
        target, report = self.destination.folder, self.folder / self.destination.report
        # If we are killed, this hidden report shows the next run that the new files are ours.
        pending = target / f".{manifest.describe(report)['sha256'][:16]}.{REPORT_NAME}"
        report.replace(pending)
        for name in names:
            (self.folder / name).replace(target / name)
        flush(target)
        for name in stale:
            if name != pending.name:
                (target / name).unlink()
        pending.replace(target / report.name)


@contextmanager
def staged(destination: Destination) -> Iterator[Draft]:
    """A draft that is removed on the way out, or by the next run if this one is killed."""
    room = destination.room
    try:
        room.mkdir(exist_ok=True)
        with switching.opened(room) as descriptor:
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

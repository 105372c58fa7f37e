"""An output appears whole or not at all.

It is written as a hidden draft on the same file system and published by renaming, so a file that a
server has open or mapped is never written to.
"""

from __future__ import annotations

import fcntl
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from annc_opt.errors import ModelError
from annc_opt.formats import SAVED_MODEL_FILES, SAVED_MODEL_FOLDERS, ModelFile
from annc_opt.output import manifest, switching
from annc_opt.output.destination import Destination, Occupants
from annc_opt.output.manifest import REPORT_NAME, FileEntry
from annc_opt.output.placement import is_content_name
from annc_opt.output.switching import flush, with_parent
from annc_opt.output.versions import DraftFiles
from annc_opt.report import Report, json_text

# Changes a draft, and gives warnings.
Finish = Callable[[DraftFiles], Iterable[str]]


@dataclass(frozen=True)
class Draft:
    destination: Destination
    folder: Path  # made by whoever saves into it

    def publish(
        self,
        report: Report,
        known: Mapping[Path, FileEntry],
        data_file: str | None = None,
        finish: Finish | None = None,
    ) -> None:
        """Add the list of files to the report, and put the draft in its place.

        The files `known` were hashed as they were written. `data_file` is a name that the user
        asked for. `finish` may change the draft once its data files have their last names.
        """
        destination, target = self.destination, self.destination.folder
        # Of a SavedModel that has its graph in both forms, a rewrite keeps the binary one.
        models = [name for name in destination.models if (self.folder / name).is_file()]
        models = models or [SAVED_MODEL_FILES[0]]
        report["model"] = models[0]
        drafted = DraftFiles(self.folder, target, known)
        if not target.exists():
            _warn(report, finish(drafted) if finish else ())
            self._write_report(report, drafted.listing())
            try:
                self.folder.rename(with_parent(target))
            except OSError:
                if not target.is_dir():  # else another run has just made it
                    raise
                (self.folder / destination.report).unlink()
            else:
                flush(target.parent)
                return
        with switching.locked(target):
            occupants = Occupants(destination)
            drafted.is_replacement = occupants.has_earlier_version
            for name in models:
                ModelFile.of(self.folder / name).tie_to_its_data(drafted)
            renamed = (
                f"the data is in {moved.name}: a model that is still loading could read "
                f"{data_file} as its own. To have that name, write to a new folder"
                for file, moved in drafted.moved.items()
                if file.name == data_file
            )
            _warn(report, (*renamed, *(finish(drafted) if finish else ())))
            self._publish_among(occupants, report, models, drafted)

    def _publish_among(
        self, occupants: Occupants, report: Report, models: Sequence[str], drafted: DraftFiles
    ) -> None:
        destination, target, files = self.destination, self.destination.folder, drafted.listing()
        others = [name for name in files if name not in models]
        present = {name for name in others if drafted.is_published(self.folder / name)}
        # An identical file of somebody else's, such as the input's data, stays theirs.
        borrowed = {name for name in present if not occupants.is_ours(name)}
        changed = [name for name in others if name not in present]
        if displaced := occupants.displaced_report():
            shutil.copyfile(target / REPORT_NAME, self.folder / displaced)
            changed.append(displaced)
        occupants.require_replaceable((*changed, *models, destination.report))
        self._write_report(report, {n: new for n, new in files.items() if n not in borrowed})
        self._replace(models, changed, occupants.stale((*files, *changed, destination.report)))

    def _write_report(self, report: Report, files: Mapping[str, FileEntry]) -> None:
        """Complete the draft, and wait until all of it is on the disk."""
        report["files"] = files
        (self.folder / self.destination.report).write_text(json_text(report), encoding="ascii")
        for path in (*self.folder.rglob("*"), self.folder):
            flush(path)

    def _replace(self, models: Sequence[str], changed: Sequence[str], stale: Sequence[str]) -> None:
        """Change our files, and leave every folder in place."""
        target, report = self.destination.folder, self.destination.report
        folders = {
            target / path.relative_to(self.folder)
            for path in self.folder.rglob("*")
            if path.is_dir()
        }
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        # Nothing reads a file that is named after its content until its model is there.
        read_by_name = [
            name
            for name in (*models, *changed, *stale)
            if not (is_content_name(name) or name.endswith(REPORT_NAME))
        ]
        if len(read_by_name) == 1 or not switching.by_links(
            self.folder, target, models, [*changed, report, *stale]
        ):
            self._move_in([*changed, *models], stale)

        emptied = {target / parent for name in stale for parent in Path(name).parents[:-1]}
        # No report lists a SavedModel's folders if they had no file in them.
        graphs = (target / name for name in stale if Path(name).name in SAVED_MODEL_FILES)
        emptied.update(graph.with_name(name) for graph in graphs for name in SAVED_MODEL_FOLDERS)
        for folder in sorted(emptied - folders, reverse=True):
            with suppress(OSError):  # it holds something of the user's
                folder.rmdir()

    def _move_in(self, names: Sequence[str], stale: Sequence[str]) -> None:
        """Rename file by file, in this order."""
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


def _warn(report: Report, warnings: Iterable[str]) -> None:
    for warning in warnings:
        report.setdefault("warnings", []).append(warning)


@contextmanager
def staged(destination: Destination) -> Iterator[Draft]:
    """A draft that is removed on the way out, or by the next run if this one is killed."""
    room = destination.room
    with suppress(OSError):  # a first run that was killed at its very end left this, empty
        (room.parent.parent / room.name).rmdir()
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

"""Where an output goes, and what may be replaced there."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from annc_opt.errors import ModelError
from annc_opt.formats import KINDS, SAVED_MODEL_FILES, ModelFile
from annc_opt.options import OptionError
from annc_opt.output import manifest, switching
from annc_opt.output.guard import Guard, real_path
from annc_opt.output.manifest import REPORT_NAME, ROOM_SUFFIX, Manifest

_OVER_THE_INPUT = "the output would overwrite the input's folder; choose another -O"


@dataclass(frozen=True)
class Destination:
    """File names are relative to `folder`, which other outputs may share."""

    shown: Path  # as the user gave it
    folder: Path
    models: tuple[str, ...]  # the file of each that a host opens
    report: str
    inputs: Sequence[Path]
    force: bool
    is_of_folder: bool = False  # whether the input is a folder, which the output mirrors

    @property
    def is_whole_folder(self) -> bool:
        return self.report == REPORT_NAME

    @cached_property
    def room(self) -> Path:
        """The hidden folder that holds the draft, in the nearest folder that exists."""
        home = next(home for home in (self.folder, *self.folder.parents) if home.exists())
        name = self.folder.name if self.is_whole_folder else self.models[0]
        return home / f".{name}{ROOM_SUFFIX}"


class Occupants:
    """What a destination holds at this moment, and whose it is."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._folder = folder = destination.folder
        self._reports = manifest.read_all(folder)
        self._superseded = {
            name: report for name, report in self._reports.items() if self._supersedes(name, report)
        }
        earlier = (name for report in self._superseded.values() for name in report.models)
        replaced = {*destination.models, *filter(self.is_ours, earlier)}
        self.guard = Guard(destination.inputs, (folder / name for name in replaced))

    @property
    def has_earlier_version(self) -> bool:
        """Whether a host may be loading a model here that the output is going to replace."""
        models = (self._folder / name for name in self._destination.models)
        return bool(self._superseded) or any(map(os.path.lexists, models))

    def is_ours(self, name: str) -> bool:
        """Whether some run wrote this file, and nobody has changed it since."""
        file = self._folder / name
        entries = [report.files[name] for report in self._reports.values() if name in report.files]
        # We write no links, so what lies behind one is somebody else's.
        return name in self._reports or (
            real_path(file) == file and any(manifest.matches(file, entry) for entry in entries)
        )

    def stale(self, written: Iterable[str]) -> list[str]:
        """The files of the earlier output that nothing needs any more, with its reports last."""
        files = {name for report in self._superseded.values() for name in report.files}
        kept = set(written)
        return [
            name
            for name in (*sorted(files), *self._superseded)
            if name not in kept and self.is_ours(name) and self.guard.allows(self._folder / name)
        ]

    def displaced_report(self) -> str | None:
        """A new name for annc-report.json, if it describes another output that is still there."""
        report = self._reports.get(REPORT_NAME)
        if not (report and self._destination.is_whole_folder) or REPORT_NAME in self._superseded:
            return None
        is_there = any(os.path.lexists(self._folder / name) for name in report.models)
        return manifest.report_name(report.models[0]) if is_there else None

    def require_replaceable(self, names: Iterable[str]) -> None:
        for name in names:
            file = self._folder / name
            self.guard.require(file, "choose another -O")
            if file.is_dir():
                raise ModelError(f"{file}: a folder is in the way of the output")
            for parent in (self._folder / each for each in Path(name).parents):
                if parent.is_symlink() or parent.is_file():
                    raise ModelError(f"{parent}: a file or a link is in the way of a folder")
            if os.path.lexists(file) and not (self._destination.force or self.is_ours(name)):
                raise ModelError(
                    f"{file}: exists, and is not as annc-opt wrote it; --force overwrites it"
                )

    def require_free(self) -> None:
        """Refuse before any work what would be refused after it."""
        destination = self._destination
        self.require_replaceable((*destination.models, destination.report))
        is_foreign = destination.is_whole_folder and not self._reports
        if is_foreign and not destination.force and holds_files(self._folder):
            raise ModelError(
                f"{destination.shown}: holds files that annc-opt did not write; "
                "--force writes beside them"
            )

    def _supersedes(self, name: str, report: Manifest) -> bool:
        """Whether the new output is a new version of the one that this report describes."""
        is_our_name = name in (REPORT_NAME, manifest.report_name(report.models[0]))
        shared = set(map(_model_key, report.models)) & set(
            map(_model_key, self._destination.models)
        )
        # One model does not replace the folder that it was a part of.
        is_covered = self._destination.is_of_folder or not report.is_of_folder
        return (is_our_name or name.startswith(".")) and bool(shared) and is_covered


def for_model(output: Path, source: ModelFile, inputs: Sequence[Path], force: bool) -> Destination:
    """Apply the rules for OUT, and refuse a place that we may not write."""
    folder, entry, report = output, source.entry.name, REPORT_NAME
    if source.kind == "savedmodel" and output.name in SAVED_MODEL_FILES:
        folder = output.parent
    elif named := KINDS.get(output.suffix.lower()):
        if named != source.kind or output.name in SAVED_MODEL_FILES:
            fitting = "" if source.kind == "savedmodel" else f" or a {source.entry.suffix} file"
            raise OptionError(f"{output} cannot hold {source.path}: -O takes a folder{fitting}")
        folder, entry, report = output.parent, output.name, manifest.report_name(output.name)
    destination = Destination(output, real_path(folder), (entry,), report, inputs, force)
    return _vetted(destination, [source])


def for_folder(
    output: Path, input: Path, sources: Sequence[ModelFile], inputs: Sequence[Path], force: bool
) -> Destination:
    """As `for_model`, for an output that mirrors the folder `input`."""
    models = tuple(source.entry.relative_to(input).as_posix() for source in sources)
    folder = real_path(output)
    is_inside = folder.is_relative_to(real_path(input))
    if is_inside and any(real_path(file.parent).is_relative_to(folder) for file in inputs):
        raise ModelError(f"{output}: {_OVER_THE_INPUT}")
    destination = Destination(output, folder, models, REPORT_NAME, inputs, force, is_of_folder=True)
    return _vetted(destination, sources)


def holds_files(folder: Path) -> bool:
    """Whether there is a file at any depth, our drafts and locks aside."""
    return folder.is_dir() and any(
        holds_files(path) if path.is_dir() and not path.is_symlink() else True
        for path in folder.iterdir()
        if not manifest.is_scratch(path)
    )


def _vetted(destination: Destination, sources: Iterable[ModelFile]) -> Destination:
    folder = destination.folder
    if os.path.lexists(folder) and not folder.is_dir():
        raise ModelError(f"{folder}: a file is in the way of the output folder")
    for original in (real_path(source.path) for source in sources if source.kind == "savedmodel"):
        if folder.is_relative_to(original) or original.is_relative_to(folder):
            raise ModelError(f"{destination.shown}: {_OVER_THE_INPUT}")
    switching.recover(folder)
    Occupants(destination).require_free()
    return destination


def _model_key(name: str) -> str:
    """A SavedModel is the same model whether its graph is binary or text."""
    path = Path(name)
    return str(path.parent) if path.name in SAVED_MODEL_FILES else name

"""A folder of models and side files, as Hugging Face lays one out: folder in, folder out."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from glob import escape
from pathlib import Path

from annc_opt import formats
from annc_opt.check.verify import CheckError
from annc_opt.errors import ModelError, OutputError
from annc_opt.folder import transformers_js
from annc_opt.folder.bundle import Action, Bundle
from annc_opt.folder.reports import merged
from annc_opt.formats import ModelFile
from annc_opt.formats.folders import contents_of
from annc_opt.options import OptionError
from annc_opt.output import manifest
from annc_opt.output.destination import holds_files
from annc_opt.output.guard import real_path
from annc_opt.output.placement import Placement, is_content_name
from annc_opt.output.switching import with_parent
from annc_opt.output.versions import DraftFiles
from annc_opt.report import Report

# Does the work on one model, and writes it at the path given if there is one.
Convert = Callable[[ModelFile, Path | None, Placement], Report]

# The parts of its own report that each model keeps in the folder's.
_OWN_KEYS = ("summary", "arithmetic_share", "auto", "check")


@dataclass(frozen=True)
class Folder:
    path: Path
    contents: Sequence[Path]  # files and folders, at any depth
    sources: Sequence[ModelFile]

    @classmethod
    def read(cls, path: Path, output: Path | None) -> Folder:
        """An earlier output that lies inside the folder is no part of it."""
        own = None
        if output and (manifest.read_all(output) or not holds_files(output)):
            own = real_path(output)
        contents = contents_of(path, own)
        return cls(path, contents, formats.models_among(path, contents))

    @property
    def files(self) -> list[Path]:
        data = (file for files in self._data.values() for file in files.values())
        return [*filter(Path.is_file, self.contents), *data]

    def convert(self, convert: Convert, draft: Path | None, placement: Placement) -> Report:
        """Convert each model into `draft`, copy all else, and return one report for them all.

        A model that cannot be converted is copied, unless that leaves nothing to show.
        """
        if placement.data_file and sum(each.kind == "onnx" for each in self.sources) != 1:
            raise OptionError(f"--data-file is for one ONNX model; name it within {self.path}")
        outcomes: dict[ModelFile, Report | ModelError] = {}
        # Only the last reader of a shared data file can keep its name, so that is its namesake.
        waiting = sorted(self.sources, key=self._names_its_data, reverse=True)
        while waiting:
            source = waiting.pop()
            entry = draft and draft / self._name(source.entry)
            own = placement
            if entry and not placement.is_required:
                own = self._placement(source, entry, waiting)
            before = _files_in(draft) if draft else set()
            try:
                outcomes[source] = convert(source, entry, own)
            except CheckError as error:
                raise CheckError(str(error), self._report({source: error.report})) from None
            except OutputError:
                raise
            except ModelError as error:
                outcomes[source] = error
                if draft:
                    for file in _files_in(draft) - before:
                        file.unlink()
                    self._copy(self._files_of(source), draft)
        outcomes = {source: outcomes[source] for source in self.sources}
        _require_progress(outcomes.values())
        if draft:
            if placement.data_file:
                self._require_no_side_file(placement.data_file)
            self._copy(self._side_files, draft)
        return self._report(outcomes)

    def bundle(self, action: Action) -> Bundle:
        models = [source.entry for source in self.sources if source.kind == "onnx"]
        if action == "add" and not models:
            raise OptionError(f"--bundle-runtime is for ONNX, and {self.path} has no such model")
        return Bundle.of_folder(self.path, self._side_files, models, action)

    def finish(self, placement: Placement, drafted: DraftFiles) -> Iterable[str]:
        """Make the side files agree with the names that the data files have now."""
        others = [Path(self._name(e.entry)) for e in self.sources if e not in self._served]
        served = list(self._served.values())
        return transformers_js.keep_loadable(served, others, drafted, not placement.data_file)

    @cached_property
    def _served(self) -> dict[ModelFile, transformers_js.Served]:
        found = {e: transformers_js.served(self.path, e, self._data[e]) for e in self.sources}
        return {source: served for source, served in found.items() if served}

    @cached_property
    def _data(self) -> dict[ModelFile, dict[str, Path]]:
        return {source: source.data_files() for source in self.sources}

    @cached_property
    def _side_files(self) -> list[Path]:
        taken = {file for source in self.sources for file in self._files_of(source)}
        return [path for path in self.contents if path not in taken]

    def _files_of(self, source: ModelFile) -> list[Path]:
        if source.kind == "savedmodel":
            return [path for path in self.contents if path.is_relative_to(source.path)]
        data = (source.entry.parent / name for name in self._data[source])
        listed = set(self.contents)  # which keeps out whatever a model names outside the folder
        return [source.entry, *(file for file in data if file in listed)]

    def _names_its_data(self, source: ModelFile) -> bool:
        return any(name.startswith(source.entry.name) for name in self._data[source])

    def _placement(self, source: ModelFile, entry: Path, waiting: Sequence[ModelFile]) -> Placement:
        """The data keeps the name of its one file, or else gets the one that optimum expects."""
        kept = [name for name in self._data[source] if not is_content_name(name)]
        taken = {*self._side_files, *(each.entry for each in self.sources)}
        taken.update(each.entry.parent / name for each in waiting for name in self._data[each])
        for name in (*(kept if len(kept) == 1 else ()), f"{entry.name}_data"):
            place, drafted = source.entry.parent / name, entry.parent / name
            if place in taken or drafted.exists():
                continue
            served = self._served.get(source)
            is_crowded = any(str(each).startswith(f"{place}_") for each in taken)
            if served and not (is_crowded or any(entry.parent.glob(f"{escape(name)}_*"))):
                return served.placed(name)
            return Placement(data_file=name)
        return Placement()

    def _require_no_side_file(self, data_file: str) -> None:
        for source in self.sources:
            if (file := source.entry.parent / data_file) in self._side_files:
                raise OptionError(f"--data-file {data_file} is the name of {file}")

    def _copy(self, paths: Sequence[Path], draft: Path) -> None:
        for path in paths:
            copy = draft / self._name(path)
            if path.is_dir():
                copy.mkdir(parents=True, exist_ok=True)
            elif not copy.exists():  # shared data comes twice
                shutil.copy(path, with_parent(copy))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _report(self, outcomes: Mapping[ModelFile, Report | ModelError]) -> Report:
        rows, reports = [], {}
        for source, outcome in outcomes.items():
            name = self._name(source.entry)
            row: Report = {"model": name, "format": source.kind, "reason": None}
            row.update(dict.fromkeys(_OWN_KEYS))
            if isinstance(outcome, ModelError):
                row["reason"] = _cause(outcome, source, self.path)
            else:
                reports[name] = outcome
                row.update({key: outcome.get(key) for key in _OWN_KEYS})
            rows.append(row)
        result = merged(reports) if len(self.sources) > 1 else next(iter(reports.values()))
        copied = [f"{r['model']} is copied as it is: {r['reason']}" for r in rows if r["reason"]]
        return {**result, "warnings": copied + result.get("warnings", []), "models": rows}


def _files_in(folder: Path) -> set[Path]:
    return set(filter(Path.is_file, folder.rglob("*")))


def _require_progress(outcomes: Collection[Report | ModelError]) -> None:
    """Raise the first error if no model was converted, or if a check had only copies to pass."""
    errors = [each for each in outcomes if isinstance(each, ModelError)]
    checks = [each.get("check") for each in outcomes if not isinstance(each, ModelError)]
    if errors and all(check and not check["kpgemm"]["calls"] for check in checks):
        raise errors[0]


def _cause(error: ModelError, source: ModelFile, folder: Path) -> str:
    """The message without the input's path, which a report never holds."""
    text = str(error).removeprefix(f"{source.entry}: ").removeprefix(f"{source.path}: ")
    for prefix in (folder.absolute(), folder):
        text = text.replace(f"{prefix}/", "") if prefix.name else text
    return text

"""Verifies each model of a folder against its namesake in another."""

from __future__ import annotations

import filecmp
from pathlib import Path

from annc_opt import formats
from annc_opt.check import verify as verification
from annc_opt.folder.reports import merged_check
from annc_opt.formats import ModelFile
from annc_opt.formats.folders import walk
from annc_opt.options import CheckOptions
from annc_opt.progress import Observer
from annc_opt.report import Report


def verify(original: Path, optimized: Path, options: CheckOptions, observer: Observer) -> Report:
    """Verify one model, or all of a folder's but for those that are plain copies."""
    pairs = _pairs(original, optimized)
    if not pairs:
        return verification.verify(*formats.locate_pair(original, optimized), options, observer)
    changed = [name for name, pair in pairs.items() if not _is_copy(*pair)]
    checks = {}
    for name in changed or pairs:
        observer.subject(name)
        checks[name] = verification.verify(*pairs[name], options, observer)
    rows = [{"model": name, "check": checks.get(name)} for name in pairs]
    return {**merged_check(checks), "models": rows}


def _pairs(original: Path, optimized: Path) -> dict[str, tuple[ModelFile, ModelFile]]:
    """The models by name, if both paths are folders and the first holds several."""
    if not (formats.is_plain_folder(original) and formats.is_plain_folder(optimized)):
        return {}
    sources = formats.models_in(original)
    names = {source.entry.relative_to(original).as_posix(): source for source in sources}
    if len(names) == 1:
        return {}
    return {name: (source, formats.locate(optimized / name)) for name, source in names.items()}


def _is_copy(original: ModelFile, optimized: ModelFile) -> bool:
    first, second = _files(original), _files(optimized)
    if first.keys() != second.keys() and original.kind == optimized.kind == "onnx":
        return bool(original.module("io.versions").is_renamed_copy(original.entry, optimized.entry))
    return first.keys() == second.keys() and all(
        filecmp.cmp(file, second[name], shallow=False) for name, file in first.items()
    )


def _files(source: ModelFile) -> dict[str, Path]:
    if source.kind == "savedmodel":
        files = {str(file.relative_to(source.path)): file for file in walk(source.path)}
    else:
        files = {source.entry.name: source.entry, **source.data_files()}
    return {name: file for name, file in files.items() if file.is_file()}

"""The one test of whether a file may be changed or removed: no input and no model may need it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from annc_opt.errors import ModelError
from annc_opt.formats import KINDS, SAVED_MODEL_FILES, SAVED_MODEL_FOLDERS, ModelFile
from annc_opt.output import manifest

_SAVED_MODEL_PARTS = (*SAVED_MODEL_FOLDERS, "fingerprint.pb")


class Guard:
    """Reads the models around a file, so it also protects those that we did not write.

    It remembers what it has read; make a new one when time has passed.
    """

    def __init__(self, inputs: Iterable[Path], replaced: Iterable[Path] = ()) -> None:
        """The models `replaced` are on their way out, and so need nothing."""
        self._inputs = frozenset(map(_identity, inputs)) - {None}
        self._replaced = frozenset(replaced)
        self._needs_in = cache(lambda folder: dict(self._needs(folder)))

    def holds_input(self, file: Path) -> bool:
        return _identity(file) in self._inputs

    def needed_by(self, file: Path) -> Path | None:
        """The model that would break without this file, if there is one."""
        if _identity(file) is None:
            return None
        real = real_path(file)
        # A model's files lie in its own folder or below it.
        for folder in dict.fromkeys((*real.parents, *file.absolute().parents)):
            if model := self._needs_in(folder).get(real):
                return model
        return None

    def allows(self, file: Path) -> bool:
        return not (self.holds_input(file) or self.needed_by(file))

    def require(self, file: Path, advice: str) -> None:
        if self.holds_input(file):
            raise ModelError(f"{file}: the output would overwrite the input; {advice}")
        if model := self.needed_by(file):
            raise ModelError(f"{file}: the model {model} needs this file; {advice}")

    def _needs(self, folder: Path) -> Iterator[tuple[Path, Path]]:
        """Each file that a model in this folder needs, with that model."""
        with suppress(OSError):  # a folder above ours may be closed to us
            for model in sorted(folder.iterdir()):
                if model.suffix.lower() in KINDS and self._stays(model):
                    yield from ((real_path(file), model) for file in _parts_of(model))
            for report in manifest.read_all(folder).values():
                models = [folder / name for name in report.models if _identity(folder / name)]
                if models and all(map(self._stays, models)):
                    yield from ((real_path(folder / name), models[0]) for name in report.files)

    def _stays(self, model: Path) -> bool:
        return not self._replaced & {model, real_path(model)}


def require_free_for_page(file: Path, inputs: Iterable[Path]) -> None:
    """Refuse a path that the user chose for a page, if a model or an input is there."""
    advice = "choose another name for the page"
    Guard(inputs).require(file, advice)
    real = real_path(file)
    if real.suffix.lower() in KINDS or real.name.endswith(manifest.REPORT_NAME):
        raise ModelError(f"{file}: stands for a model or its report; {advice}")


def write_page(file: Path, text: str) -> None:
    real = real_path(file)
    if real.is_file() and real.stat().st_nlink > 1:
        real.unlink()  # its other names keep their content
    real.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


def real_path(path: Path) -> Path:
    """As Path.resolve, which raises for a loop of links."""
    return Path(os.path.realpath(path))


def _parts_of(model: Path) -> Iterable[Path]:
    if model.name not in SAVED_MODEL_FILES:
        return ModelFile.of(model).data_files().values()
    parts = [model.with_name(name) for name in _SAVED_MODEL_PARTS]
    return [*parts, *(file for part in parts for file in part.rglob("*"))]


def _identity(file: Path) -> tuple[int, int] | None:
    """Device and inode, which see through every kind of link. None if there is no such file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino

"""What kind of model a path holds, and the way into that format's package."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

from annc_opt.errors import ModelError
from annc_opt.findings import Saved
from annc_opt.formats import exporting
from annc_opt.formats.folders import contents_of
from annc_opt.ir.model import Model
from annc_opt.output import manifest
from annc_opt.output.placement import DEFAULT_PLACEMENT, Placement
from annc_opt.output.versions import DraftFiles
from annc_opt.progress import Observer

Kind = Literal["onnx", "graphdef", "savedmodel"]

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
SAVED_MODEL_FOLDERS = ("assets", "variables")
KINDS: dict[str, Kind] = {".onnx": "onnx", ".pb": "graphdef", ".pbtxt": "graphdef"}

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# How a GraphDef starts: with a node, in binary or, maybe after comments, in text.
_GRAPH_START = {".pb": re.compile(rb"\A\n"), ".pbtxt": re.compile(rb"\bnode(_def)?\s*[:{<]")}
_GRAPH_START_BYTES = 1 << 16


@dataclass(frozen=True)
class ModelFile:
    """A model on disk."""

    kind: Kind
    entry: Path  # the file that a host opens first
    label: str | None = None  # for messages, where the path would mean nothing to the user

    @classmethod
    def of(cls, entry: Path) -> ModelFile:
        """The model that starts at this file, whose name is known to be a model's."""
        is_saved_model = entry.name in SAVED_MODEL_FILES
        return cls("savedmodel" if is_saved_model else KINDS[entry.suffix.lower()], entry)

    @property
    def path(self) -> Path:
        """What a host is given."""
        return self.entry.parent if self.kind == "savedmodel" else self.entry

    @property
    def name(self) -> str:
        return self.label or str(self.path)

    @property
    def host(self) -> str:
        return "ONNX Runtime" if self.kind == "onnx" else "TensorFlow"

    @property
    def package(self) -> str:
        return f"{__name__}.{'onnx' if self.kind == 'onnx' else 'tensorflow'}"

    def absolute(self) -> ModelFile:
        return ModelFile(self.kind, self.entry.absolute(), self.name)

    def require_same_host(self, other: ModelFile) -> None:
        if self.host != other.host:
            raise ModelError(f"{other.name}: runs in {other.host}, but {self.name} in {self.host}")

    def load(self) -> Model:
        model: Model = self.module().load(self.path)
        return model

    def data_files(self) -> dict[str, Path]:
        """The external data that an ONNX model names, by location, even if it cannot be loaded."""
        return self.module("io.reading").data_files(self.entry) if self.kind == "onnx" else {}

    def save_copy(
        self,
        model: Model,
        entry: Path,
        observer: Observer,
        placement: Placement = DEFAULT_PLACEMENT,
    ) -> tuple[ModelFile, Saved]:
        """Save what was loaded from here as the new file `entry`, and those that go with it."""
        observer.step("Writing the model")
        copy = ModelFile(self.kind, entry, f"{self.name}, once optimized")
        copy.path.parent.mkdir(parents=True, exist_ok=True)
        return copy, model.save(copy.path, observer.advance, placement)

    def tie_to_its_data(self, drafted: DraftFiles) -> None:
        """Rename what this drafted model refers to, wherever another version could read it."""
        if self.kind == "graphdef":
            return
        parts = (file for name in SAVED_MODEL_FOLDERS for file in (self.path / name).rglob("*"))
        if self.kind != "onnx" and all(map(drafted.may_keep_name, filter(Path.is_file, parts))):
            return  # so a SavedModel that is only copied needs no TensorFlow
        try:
            self.module("io.versions").tie_to_its_data(self.entry, drafted)
        except ModelError as error:
            raise ModelError(
                f"{drafted.place_of(self.path)}: cannot be replaced safely, so write to a new "
                f"folder: {str(error).replace(f'{self.path}/', '')}"
            ) from error

    def module(self, *part: str) -> ModuleType:
        """The format's package or a part of it. Only now is its framework imported."""
        try:
            if self.kind != "onnx":
                importlib.import_module("tensorflow")
        except ImportError as error:
            raise ModelError(
                f"{self.name}: reading it needs TensorFlow, which is not installed or is broken "
                f"({error}); run `pip install tensorflow`"
            ) from error
        return importlib.import_module(".".join((self.package, *part)))


def locate(path: Path) -> ModelFile:
    """The model at a path that -I or -O would take. Imports no framework."""
    entry = _entry_in(path) if path.is_dir() else path
    require_content(entry)
    suffix = entry.suffix.lower()
    if suffix in KINDS:
        return ModelFile.of(entry)
    cause = exporting.advice(entry) or "not a SavedModel, a GraphDef (.pb, .pbtxt) or an .onnx file"
    raise ModelError(f"{entry}: {cause}")


def locate_pair(original: Path, optimized: Path) -> tuple[ModelFile, ModelFile]:
    """Two models to compare. In a folder that several share, the second is the first's namesake."""
    source = locate(original)
    namesake = optimized / source.entry.name
    return source, locate(namesake if namesake.is_file() else optimized)


def require_content(file: Path) -> None:
    """Refuse a file that is missing, empty or a stand-in for the real one."""
    if not file.is_file():
        raise ModelError(f"{file}: {'not a regular file' if file.exists() else 'no such file'}")
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"{file}: {error.strerror}") from error
    if not start:
        raise ModelError(f"{file}: the file is empty")
    if start == _LFS_POINTER:
        raise ModelError(f"{file}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def is_plain_folder(path: Path) -> bool:
    """Whether it is a folder that holds models, and is not itself a SavedModel."""
    return path.is_dir() and not any((path / name).is_file() for name in SAVED_MODEL_FILES)


def models_in(folder: Path) -> list[ModelFile]:
    """The models in a folder, at any depth."""
    return models_among(folder, contents_of(folder))


def models_among(folder: Path, contents: Sequence[Path]) -> list[ModelFile]:
    """The models among a folder's contents. There is at least one."""
    sources: list[ModelFile] = []
    for path in contents:
        if sources and path.is_relative_to(sources[-1].path):
            continue  # a part of a SavedModel
        if path.is_dir():
            entries = [path / name for name in SAVED_MODEL_FILES if (path / name).is_file()]
            sources += [ModelFile("savedmodel", entry) for entry in entries[:1]]
        elif kind := KINDS.get(path.suffix.lower()):
            sources.append(ModelFile(kind, path))
    if not sources:
        cause = "no saved_model.pb, GraphDef or .onnx file in this folder"
        advice = exporting.advice_on_folder(folder, contents)
        raise ModelError(f"{folder}: {cause}{f'; {advice}' if advice else ''}")
    return [source for source in sources if not _is_other_protobuf(source)] or sources


def _is_other_protobuf(source: ModelFile) -> bool:
    """Settings and test data have a GraphDef's suffixes too, as Triton's config.pbtxt does."""
    if source.kind != "graphdef":
        return False
    with source.entry.open("rb") as stream:
        return not _GRAPH_START[source.entry.suffix.lower()].search(stream.read(_GRAPH_START_BYTES))


def _entry_in(folder: Path) -> Path:
    written = manifest.read(folder / manifest.REPORT_NAME)
    latest = written.models if written and len(written.models) == 1 else ()
    for name in (*latest, *SAVED_MODEL_FILES):
        if (folder / name).is_file():
            return folder / name
    models = [file for file in folder.iterdir() if file.suffix.lower() in KINDS]
    if len(models) == 1 and models[0].is_file():
        return models[0]
    first, *others = models_in(folder)
    if others:
        raise ModelError(f"{folder}: name one model in this folder, such as {first.path}")
    return first.entry

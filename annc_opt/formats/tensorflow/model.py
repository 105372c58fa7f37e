"""A loaded TensorFlow model."""

from __future__ import annotations

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from annc_opt.formats import SAVED_MODEL_FILES
from annc_opt.formats.folders import walk
from annc_opt.formats.tensorflow.analysis.find import Found, find
from annc_opt.formats.tensorflow.analysis.graph import GraphError
from annc_opt.formats.tensorflow.analysis.program import Program, Variables
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.rewrite import rewrite
from annc_opt.formats.tensorflow.edit.unpack import unpack
from annc_opt.formats.tensorflow.io import checkpoint, model_files, streaming
from annc_opt.formats.tensorflow.io.checkpoint import Checkpoint
from annc_opt.formats.tensorflow.legacy import compact
from annc_opt.output.placement import DEFAULT_PLACEMENT, Placement
from annc_opt.products import Decision, Finding, Model, ModelError, Progress, Saved, Stored, Tagged

# They describe the old graph. From the last, Keras 2 would rebuild layers around new weights.
_OUTDATED = (*SAVED_MODEL_FILES, model_files.FINGERPRINT, "keras_metadata.pb")


def load(path: Path) -> Model:
    """A SavedModel's folder, or a GraphDef."""
    return _open(path)


def product_sites(path: Path) -> dict[tuple[str, str], list[Finding]]:
    """The findings at each node, by the names of its function (if any) and of the node."""
    sites = defaultdict(list)
    for finding, site, _ in _open(path).found:
        sites[site].append(finding)
    return dict(sites)


def _open(path: Path) -> _SavedModel | _FrozenGraph:
    return _SavedModel(path) if path.is_dir() else _FrozenGraph(path)


class _Graphs:
    """What both kinds of model do alike."""

    files: Sequence[Path]

    def __init__(self, entry: Path, metas: Sequence[MetaGraphDef], variables: Variables) -> None:
        self._entry = entry
        self._variables = variables
        self._edit: Edit | None = None
        self._as_copy = Saved(max(compact.format_version(meta.graph_def) for meta in metas))
        with self._naming_file():
            for meta in metas:
                compact.expand(meta.graph_def)
            self._programs = [Program(meta, variables) for meta in metas]
        self._frames = [frame for program in self._programs for frame in program.frames]

    def find(self) -> list[Finding]:
        return [each.finding for each in self.found]

    def rewrite(self, decisions: Sequence[Decision]) -> list[Stored]:
        if not decisions:
            return []
        with self._naming_file():
            matches = {each.finding.name: each.matches for each in self.found}
            self._edit = Edit(self._programs, self._variables)
            return rewrite(self._edit, decisions, matches)

    def unpack(self) -> int:
        count = sum(isinstance(finding, Tagged) for finding in self.find())
        if count:
            with self._naming_file():
                self._edit = Edit(self._programs, self._variables)
                unpack(self._edit, self._frames)
        return count

    @cached_property
    def found(self) -> list[Found]:
        with self._naming_file():
            return find(self._frames)

    @contextlib.contextmanager
    def _naming_file(self) -> Iterator[None]:
        try:
            yield
        except GraphError as error:
            raise ModelError(f"{self._entry}: {error}") from error


class _FrozenGraph(_Graphs):
    def __init__(self, path: Path) -> None:
        self._meta = MetaGraphDef()
        model_files.read_graph_def(path, self._meta.graph_def)
        self.files = [path]
        super().__init__(path, [self._meta], Variables(None))

    def save(
        self, path: Path, progress: Progress, placement: Placement = DEFAULT_PLACEMENT
    ) -> Saved:
        if self._edit:
            meta, large = MetaGraphDef(), list[streaming.LargeConst]()
            with self._naming_file():
                self._edit.write_graphs([meta], None if model_files.is_text(path) else large)
                model_files.write_proto(path, meta.graph_def, sum(const.size for const in large))
                streaming.append(path, large)
        elif model_files.is_text(path) == model_files.is_text(self._entry):
            shutil.copyfile(self._entry, path)
        else:
            model_files.write_proto(path, model_files.read_graph_def(self._entry))
        progress(path.stat().st_size, path.stat().st_size)
        return Saved() if self._edit else self._as_copy


class _SavedModel(_Graphs):
    def __init__(self, folder: Path) -> None:
        binary, text = (folder / name for name in SAVED_MODEL_FILES)
        model_files.refuse_if_permuted(text)
        entry = binary if binary.exists() else text
        self._folder = folder
        self._saved = model_files.read_proto(entry, SavedModel(), "SavedModel")
        if not any(meta.graph_def.node for meta in self._saved.meta_graphs):
            raise ModelError(f"{entry}: not a SavedModel: it holds no graph")
        self.files = [path for path in walk(folder) if path.is_file()]
        self._checkpoint = Checkpoint(folder)
        super().__init__(entry, self._saved.meta_graphs, Variables(self._checkpoint))

    def save(
        self, path: Path, progress: Progress, placement: Placement = DEFAULT_PLACEMENT
    ) -> Saved:
        entries = self._edit.checkpoint_entries() if self._edit else None
        rewritten = {self._folder / name for name in _OUTDATED} if self._edit else set()
        if entries is None:
            self._checkpoint.check()
        else:
            rewritten.update(self._checkpoint.files)
        copied = [file for file in self.files if file not in rewritten]
        total = sum(f.stat().st_size for f in copied) + sum(each.nbytes for each in entries or ())
        advance = _counter(progress, total)

        for name in ("", "assets", "variables"):
            if (self._folder / name).is_dir():
                (path / name).mkdir(exist_ok=True)
        model_files.copy(copied, self._folder, path, advance)
        with self._naming_file():
            if entries is not None:
                checkpoint.write(path, entries, advance)
            if self._edit:
                self._write_graphs(self._edit, path)
        return Saved() if self._edit else self._as_copy

    def _write_graphs(self, edit: Edit, folder: Path) -> None:
        proto = SavedModel(saved_model_schema_version=self._saved.saved_model_schema_version)
        edit.write_graphs([proto.meta_graphs.add() for _ in self._programs])
        model_files.write_proto(folder / self._entry.name, proto)
        had_fingerprint = self._folder / model_files.FINGERPRINT in self.files
        if had_fingerprint and not model_files.is_text(self._entry):
            model_files.write_fingerprint(folder)


def _counter(progress: Progress, total: int) -> Callable[[int], None]:
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        progress(done, total)

    return advance

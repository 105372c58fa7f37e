"""A loaded TensorFlow model."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from annc_opt.errors import ModelError
from annc_opt.findings import Saved, Stored
from annc_opt.formats import SAVED_MODEL_FILES
from annc_opt.formats.folders import walk
from annc_opt.formats.tensorflow.analysis.graph import Frame, GraphError
from annc_opt.formats.tensorflow.analysis.meanings import meaning_of, rounds_activations
from annc_opt.formats.tensorflow.analysis.program import Program, Variables
from annc_opt.formats.tensorflow.analysis.view import Graph, Node
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.rewrite import rewrite
from annc_opt.formats.tensorflow.edit.unpack import unpack
from annc_opt.formats.tensorflow.io import checkpoint, model_files, streaming
from annc_opt.formats.tensorflow.io.checkpoint import Checkpoint
from annc_opt.formats.tensorflow.legacy import compact
from annc_opt.ir import View, ops
from annc_opt.ir.change import Change
from annc_opt.ir.model import Model
from annc_opt.output.placement import DEFAULT_PLACEMENT, Placement
from annc_opt.progress import Progress

# They describe the old graph. From the last, Keras 2 would rebuild layers around new weights.
_OUTDATED = (*SAVED_MODEL_FILES, model_files.FINGERPRINT, "keras_metadata.pb")


def load(path: Path) -> Model:
    """A SavedModel's folder, or a GraphDef."""
    return _SavedModel(path) if path.is_dir() else _FrozenGraph(path)


class _Graphs:
    """What both kinds of model do alike."""

    files: Sequence[Path]

    def __init__(self, entry: Path, metas: Sequence[MetaGraphDef], variables: Variables) -> None:
        self._entry = entry
        self._variables = variables
        self._edit: Edit | None = None
        self._version_as_read = max(compact.format_version(meta.graph_def) for meta in metas)
        with self._naming_file():
            for meta in metas:
                compact.expand(meta.graph_def)
            self._programs = [Program(meta, variables) for meta in metas]
        self._frames = [frame for program in self._programs for frame in program.frames]

    @property
    def least_version(self) -> int:
        return 1 if self._edit else self._version_as_read

    def widen(self, dequantizes: bool, is_final: bool = False) -> str | None:
        """TensorFlow rounds the result of each float16 op, so float32 would be another model."""
        return None

    @contextlib.contextmanager
    def viewed(self) -> Iterator[View]:
        with self._naming_file():
            by_frame: dict[Frame, Graph] = {}
            for frame in self._frames:
                by_frame[frame] = Graph(frame, meaning_of, by_frame)
            graphs = list(by_frame.values())
            nodes = [node for graph in graphs for node in graph.nodes]
            quantizer = next(filter(rounds_activations, nodes), None)
            yield View("tensorflow", graphs, nodes, quantizer=quantizer)

    def edit(self, change: Change) -> list[Stored]:
        if not change.replacements:
            return []
        with self._naming_file():
            self._edit = Edit(self._programs, self._variables)
            return rewrite(self._edit, change)

    def unpack(self) -> int:
        with self.viewed() as view:
            calls = cast(list[Node], [node for node in view.nodes if node.is_a(ops.TaggedCall)])
            if calls:
                self._edit = Edit(self._programs, self._variables)
                unpack(self._edit, self._frames, calls)
        return len({(call.site, call.expect(ops.TaggedCall).op) for call in calls})

    def release(self) -> None:
        self._edit, self._programs, self._frames = None, [], []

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
        return Saved()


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
        return Saved()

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

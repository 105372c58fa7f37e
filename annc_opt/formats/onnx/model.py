"""An ONNX model, as the pipeline sees it."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from annc_opt import sizes
from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.find import PRODUCT_OPS, Finder
from annc_opt.formats.onnx.analysis.index import Index
from annc_opt.formats.onnx.analysis.views import VIEWS
from annc_opt.formats.onnx.edit import functions, origins
from annc_opt.formats.onnx.edit.rewrite import Rewriter
from annc_opt.formats.onnx.edit.unpack import Unpacker
from annc_opt.formats.onnx.io import reading, writing
from annc_opt.formats.onnx.io.protos import Damage
from annc_opt.products import Decision, Finding, ModelError, Progress, Saved, Stored


class OnnxModel:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_changed = False
        self._size_limit = math.inf
        with self._naming_the_file():
            self._loaded = reading.read(path)
            proto = self._loaded.proto
            kept_functions = functions.inline(proto, PRODUCT_OPS, {"Constant", *VIEWS})
            self._index = Index(proto)
            self._constants = Constants(self._index, self._loaded.store)
            self._finder = Finder(self._index, self._constants, kept_functions)

    @property
    def files(self) -> Sequence[Path]:
        return [self._path, *self._loaded.data_files.values()]

    @property
    def floor(self) -> int:
        return origins.noted_floor(self._loaded.proto)

    def find(self) -> list[Finding]:
        with self._naming_the_file():
            return list(self._finder.findings)

    def rewrite(self, decisions: Sequence[Decision], floor: int = 0) -> list[Stored]:
        if not decisions:
            return []
        self._is_changed = True
        self.find()  # The decisions may come from another load of the same file.
        with self._naming_the_file():
            stored = Rewriter(self._index, self._constants, self._loaded.store).rewrite(
                [(self._finder.match(decision.product), decision.format) for decision in decisions]
            )
        origins.note_floor(self._loaded.proto, floor)
        self._size_limit = sizes.limit(self.files, stored)
        self._drop_analysis()
        return stored

    def unpack(self) -> int:
        with self._naming_the_file():
            count = Unpacker(self._index, self._constants, self._loaded.store).unpack()
        origins.note_floor(self._loaded.proto, 0)
        self._is_changed = count > 0
        return count

    def save(self, path: Path, progress: Progress) -> Saved:
        loaded = self._loaded
        with self._naming_the_file():
            if self._is_changed:
                external = bool(loaded.data_files)
                return writing.write(
                    loaded.proto, loaded.store, path, progress, external, self._size_limit
                )
            writing.copy(self._path, loaded.data_files, path, progress)
        return Saved()

    def _drop_analysis(self) -> None:
        """It is stale once the model is edited, and larger than the graph. It has cycles."""
        del self._index, self._constants, self._finder
        gc.collect()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise ModelError(f"{self._path}: {damage}") from None

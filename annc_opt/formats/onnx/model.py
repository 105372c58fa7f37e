"""An ONNX model, as the pipeline sees it."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.find import PRODUCT_OPS, Finder
from annc_opt.formats.onnx.analysis.index import Index
from annc_opt.formats.onnx.analysis.views import VIEWS
from annc_opt.formats.onnx.edit import functions
from annc_opt.formats.onnx.edit.rewrite import Rewriter
from annc_opt.formats.onnx.edit.unpack import Unpacker
from annc_opt.formats.onnx.io import reading, writing
from annc_opt.formats.onnx.io.protos import Damage
from annc_opt.output.placement import DEFAULT_PLACEMENT, Placement
from annc_opt.products import Decision, Finding, ModelError, Progress, Saved, Stored


class OnnxModel:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_changed = False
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

    def find(self) -> list[Finding]:
        with self._naming_the_file():
            return list(self._finder.findings)

    def rewrite(self, decisions: Sequence[Decision]) -> list[Stored]:
        if not decisions:
            return []
        self._is_changed = True
        self.find()  # The decisions may come from another load of the same file.
        with self._naming_the_file():
            stored = Rewriter(self._index, self._constants, self._loaded.store).rewrite(
                [(self._finder.match(decision.product), decision.format) for decision in decisions]
            )
        self._drop_analysis()
        return stored

    def unpack(self) -> int:
        with self._naming_the_file():
            count = Unpacker(self._index, self._constants, self._loaded.store).unpack()
        self._is_changed = count > 0
        return count

    def save(
        self, path: Path, progress: Progress, placement: Placement = DEFAULT_PLACEMENT
    ) -> Saved:
        with self._naming_the_file():
            return writing.save(self._loaded, self._is_changed, path, progress, placement)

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

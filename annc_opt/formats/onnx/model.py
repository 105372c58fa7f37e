"""An ONNX model, as the pipeline sees it."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from annc_opt.errors import ModelError
from annc_opt.findings import Saved, Skip, Stored
from annc_opt.formats.onnx import widen
from annc_opt.formats.onnx.analysis import constants
from annc_opt.formats.onnx.analysis.index import Index
from annc_opt.formats.onnx.analysis.meanings import meaning_of, products, quantizing, recurrent
from annc_opt.formats.onnx.edit import axis_names, functions
from annc_opt.formats.onnx.edit.rewrite import rewrite
from annc_opt.formats.onnx.edit.unpack import unpack
from annc_opt.formats.onnx.io import reading, writing
from annc_opt.formats.onnx.io.protos import Damage, all_nodes, op_of
from annc_opt.formats.onnx.ops import form
from annc_opt.ir import View, ops
from annc_opt.ir.change import Change
from annc_opt.output.placement import DEFAULT_PLACEMENT, Placement
from annc_opt.progress import Progress

_FIRST_ERF_OPSET = 9


class OnnxModel:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_changed = False
        self._widened_from: set[str] = set()  # the precisions that `widen` has looked for
        with self._naming_the_file():
            self._published = self._loaded = reading.read(path)
            self._kept_functions = functions.inline(self._loaded.proto)
            self._analyse(self._loaded.proto)

    def _analyse(self, proto: ModelProto) -> Index:
        self._index = Index(proto, meaning_of)
        calls = (node for node in self._index.nodes if node.proto.domain == form.DOMAIN)
        self._has_new_shapes = any(
            node.expect(ops.TaggedCall).op.kind in ("matmul", "chain") for node in calls
        )
        self._holders = constants.trace(self._index, self._loaded.store, self._has_new_shapes)
        return self._index

    def widen(self, dequantizes: bool, is_final: bool = False) -> str | None:
        steps = {"f16-weights": widen.from_float16}
        steps |= {"int8": widen.from_integers} if dequantizes else {}
        narrowest = None
        with self._naming_the_file():
            for precision in (each for each in steps if each not in self._widened_from):
                self._widened_from.add(precision)
                vars(self).pop("_view", None)
                if proto := steps[precision](self._index, self._analyse):
                    self._loaded, narrowest = replace(self._loaded, proto=proto), precision
                    self._analyse(proto)
        self._is_changed |= is_final and narrowest is not None
        return narrowest

    @property
    def files(self) -> Sequence[Path]:
        return [self._path, *self._loaded.data_files.values()]

    @property
    def least_version(self) -> int:
        return form.format_version(self._loaded.proto)

    @contextmanager
    def viewed(self) -> Iterator[View]:
        with self._naming_the_file():
            yield self._view

    @cached_property
    def _view(self) -> View:
        index = self._index
        lacks = {"batched transposed operand", *["gelu"] * (index.opset < _FIRST_ERF_OPSET)}
        hidden = [
            Skip(
                f"{function.name}/{node.name or node.op_type}",
                f"it is in the function {function.name}, which must stay whole: {reason}",
                site=(function.domain, function.name, function.overload, position),
            )
            for function, reason in self._kept_functions
            for position, node in enumerate(all_nodes(function.node))
            if op_of(node) in products.ROWS or op_of(node) in recurrent.ROWS
        ]
        quantizer = next(filter(quantizing.rounds_activations, index.nodes), None)
        graphs, has_new_shapes = index.scopes, self._has_new_shapes
        return View(
            "onnx",
            graphs,
            index.nodes,
            index.opset,
            lacks,
            hidden,
            has_new_shapes,
            quantizer,
            takes_quantized="int8" in self._widened_from,
        )

    def edit(self, change: Change) -> list[Stored]:
        if not change.replacements:
            return []
        self._is_changed = True
        with self._naming_the_file():
            proto = self._loaded.proto
            renamed = axis_names.to_be_parted(self._index, self._view)
            if self._loaded is not self._published:
                self._loaded.built_in.update(widen.built_in(proto))
            stored, built_in = rewrite(self._index, self._holders, self._loaded.store, change)
            self._loaded.built_in.update(built_in)
            axis_names.part(proto, renamed)
        del self._view, self._index, self._holders  # they are stale now, and larger than the graph
        return stored

    def unpack(self) -> int:
        with self._naming_the_file():
            count = unpack(self._index, self._loaded.store)
        self._is_changed = count > 0
        if count:  # a weight that has its name back can be overridden again
            self._loaded.built_in.clear()
        return count

    def release(self) -> None:
        self._loaded.store.clear()

    def save(
        self, path: Path, progress: Progress, placement: Placement = DEFAULT_PLACEMENT
    ) -> Saved:
        with self._naming_the_file():
            gc.collect()  # an edited model has let go of its view, which has cycles
            loaded = self._loaded if self._is_changed else self._published
            return writing.save(loaded, self._is_changed, path, progress, placement)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise ModelError(f"{self._path}: {damage}") from None

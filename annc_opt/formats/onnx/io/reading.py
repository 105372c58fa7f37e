"""Reads a model file, and checks where its external data lies."""

from __future__ import annotations

import mmap
import os.path
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from annc_opt.errors import ModelError
from annc_opt.formats import require_content
from annc_opt.formats.onnx.io import overrides
from annc_opt.formats.onnx.io.protos import Damage, all_nodes, copy_of, defined_names, nested_graphs
from annc_opt.formats.onnx.io.tensors import (
    WEIGHT_TYPES,
    FileRange,
    Store,
    all_tensors,
    stored_size,
)
from annc_opt.output.manifest import stays_inside

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
_LOCATION_KEY = b"\n\x08location"  # as protobuf encodes it


@dataclass(frozen=True)
class Loaded:
    path: Path
    proto: ModelProto
    store: Store
    data_files: dict[PurePath, Path]  # by their location, relative to the model
    built_in: set[str]  # the names of tensors that were packed or folded, which nobody may override


def read(path: Path) -> Loaded:
    proto = parse(path)
    built_in = overrides.remove_guard(proto)
    store, files = Store(), _DataFiles(path)
    for tensor, is_movable in all_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            store.attach(tensor, files.range_of(tensor))
        elif is_movable and tensor.data_type in WEIGHT_TYPES:
            store.detach(tensor)
    # A message frees nothing while it lives, so only a copy is rid of the detached data.
    return Loaded(path, copy_of(proto), store, files.found, built_in)


def data_files(path: Path) -> dict[str, Path]:
    """The data files that a model names, by location, however damaged the rest of it is."""
    try:
        require_content(path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            if view.find(_LOCATION_KEY) < 0:  # which spares parsing a large, self-contained model
                return {}
        tensors = [tensor for tensor, _ in all_tensors(parse(path))]
    except (Damage, ModelError, OSError):
        return {}
    locations = {
        os.path.normpath(entry.value)
        for tensor in tensors
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location" and isinstance(entry.value, str) and "\0" not in entry.value
    }
    files = _DataFiles(path)
    return {name: files.path_of(name) for name in sorted(locations) if stays_inside(name)}


def parse(path: Path) -> ModelProto:
    require_content(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise Damage("an ONNX file holds at most 2 GiB; export the model with external data")
    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise Damage("not an ONNX model, or one that is truncated or nested too deeply") from None
    # The opsets follow the graph, so a file that is cut between the two still parses.
    if not (proto.HasField("graph") and proto.ir_version > 0):
        raise Damage("not an ONNX model, or a truncated one: it has no graph")
    if proto.ir_version >= 3 and not proto.opset_import:
        raise Damage("a truncated or damaged ONNX model: it names no opset")
    for name in _identifiers(proto):
        if isinstance(name, bytes):
            raise Damage(f"the name {name!r} is not UTF-8")
    return proto


def _identifiers(model: ModelProto) -> Iterator[str | bytes]:
    """Every name in the model. protobuf gives bytes for one that is not UTF-8."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for graph in (model.graph, *nested_graphs(nodes)):
        yield from defined_names(graph)
    for function in model.functions:
        yield from (function.domain, function.name, *function.input, *function.output)
    for node in all_nodes(nodes):
        yield from (node.name, node.domain, node.op_type, *node.input, *node.output)
        yield from (found.name for found in node.attribute)


class _DataFiles:
    """Finds external data, which must lie in the model's folder or that of its link's target."""

    def __init__(self, model: Path) -> None:
        self.found: dict[PurePath, Path] = {}
        self._folders = [model.parent, model.resolve().parent]

    def range_of(self, tensor: TensorProto) -> FileRange:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, expected = entries.get("location"), stored_size(tensor)
        numbers = [entries.get(key) or "0" for key in ("offset", "length")]
        if not (
            isinstance(location, str)
            and location
            and "\0" not in location
            and all(len(text) < 20 and text.isascii() and text.isdigit() for text in numbers)
        ):
            raise Damage(f"the external data entry of {tensor.name!r} is damaged")
        offset, length = map(int, numbers)
        if length and expected is not None and length != expected:
            raise Damage(f"the external data of {tensor.name!r} does not match its shape")

        try:
            path = self._locate(location)
            available = path.stat().st_size
        except OSError as error:
            raise Damage(f"its external data {location[:200]!r}: {error.strerror}") from None
        size = expected if expected is not None else length or max(available - offset, 0)
        if offset + size > available:
            require_content(path)
            raise ModelError(
                f"{path}: the file is too short: it has {available} bytes, "
                f"and {tensor.name!r} ends at {offset + size}"
            )
        return FileRange(path, offset, size)

    def path_of(self, location: str | PurePath) -> Path:
        candidates = [folder / location for folder in self._folders]
        return next(filter(os.path.lexists, candidates), candidates[0])

    def _locate(self, location: str) -> Path:
        relative = PurePath(os.path.normpath(location))
        if relative not in self.found:
            path = self.path_of(relative)
            target = Path(os.path.realpath(path))
            is_confined = any(target.is_relative_to(folder.resolve()) for folder in self._folders)
            if not (stays_inside(relative) and is_confined):
                raise Damage(f"its external data {location!r} lies outside the model's folder")
            # A model whose external tensors are all empty has an empty data file.
            if not path.is_file() or path.stat().st_size:
                require_content(path)
            self.found[relative] = path
        return self.found[relative]

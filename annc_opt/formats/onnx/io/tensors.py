"""Tensor data, held apart from the graph.

A detached tensor is marked as external, with a blob's number for its location. That leaves a
graph which is cheap to copy, and data which is read or computed only when it is needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from annc_opt.errors import ModelError
from annc_opt.formats.onnx.io.protos import Damage, all_graphs, all_nodes, nested_graphs, op_of

Bytes = NDArray[np.uint8]

BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # which NumPy lacks
# The types that we compute with, as stored.
STORED_TYPES: dict[int, np.dtype[Any]] = {
    TensorProto.FLOAT: np.dtype("<f4"),
    TensorProto.DOUBLE: np.dtype("<f8"),
    TensorProto.FLOAT16: np.dtype("<f2"),
    TensorProto.BFLOAT16: BFLOAT16,
    TensorProto.BOOL: np.dtype("?"),
    TensorProto.INT8: np.dtype("i1"),
    TensorProto.UINT8: np.dtype("u1"),
    TensorProto.INT16: np.dtype("<i2"),
    TensorProto.UINT16: np.dtype("<u2"),
    TensorProto.INT32: np.dtype("<i4"),
    TensorProto.INT64: np.dtype("<i8"),
}
# The types of weights, with where each keeps data that is not raw, and as what.
_TYPED_FIELDS: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("float_data", "<f4"),
    TensorProto.DOUBLE: ("double_data", "<f8"),
    TensorProto.FLOAT16: ("int32_data", "<u2"),
    TensorProto.BFLOAT16: ("int32_data", "<u2"),
    TensorProto.INT8: ("int32_data", "i1"),
    TensorProto.UINT8: ("int32_data", "u1"),
}
WEIGHT_TYPES = frozenset(_TYPED_FIELDS)
_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items()} | {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
}

_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class FileRange:
    """Bytes in a file. They are read and never mapped, so they take memory only while in use."""

    path: Path
    offset: int
    size: int

    def read(self) -> Bytes:
        data = np.empty(self.size, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.data) != self.size:
                raise ModelError(f"{self.path}: the file shrank while it was being read")
        return data

    def chunks(self) -> Iterator[Bytes]:
        for start in range(0, self.size, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, self.size - start)
            yield FileRange(self.path, self.offset + start, size).read()


@dataclass(frozen=True, eq=False, slots=True)
class Computed:
    compute: Callable[[], NDArray[Any]]
    size: int

    def read(self) -> Bytes:
        return np.ascontiguousarray(self.compute()).reshape(-1).view(np.uint8)

    def chunks(self) -> Iterator[Bytes]:
        yield self.read()


Blob = FileRange | Computed


class Store:
    """The data of a model's detached tensors."""

    def __init__(self) -> None:
        self._blobs: list[Blob] = []

    def attach(self, tensor: TensorProto, blob: Blob) -> None:
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:]
        tensor.external_data.add(key="location", value=str(len(self._blobs)))
        self._blobs.append(blob)

    def clear(self) -> None:
        self._blobs.clear()

    def blob(self, tensor: TensorProto) -> Blob | None:
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        return self._blobs[int(tensor.external_data[0].value)]

    def detach(self, tensor: TensorProto) -> None:
        """Take over the data of an inline tensor of one of WEIGHT_TYPES."""
        field, stored = _TYPED_FIELDS[tensor.data_type]
        data: NDArray[Any]
        if tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            data = np.asarray(getattr(tensor, field)).astype(stored)
        if data.nbytes != stored_size(tensor):
            raise _wrong_size(tensor)
        tensor.ClearField("raw_data")
        del getattr(tensor, field)[:]
        self.attach(tensor, Computed(lambda: data, data.nbytes))

    def lazy(
        self, name: str, element: int, shape: tuple[int, ...], compute: Callable[[], NDArray[Any]]
    ) -> TensorProto:
        """A new tensor, whose values are computed when the model is saved."""
        tensor = TensorProto(name=name, data_type=element, dims=shape)
        self.attach(tensor, Computed(compute, math.prod(shape) * STORED_TYPES[element].itemsize))
        return tensor

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        """The values of a tensor of one of STORED_TYPES."""
        dtype = STORED_TYPES[tensor.data_type]
        if blob := self.blob(tensor):
            return blob.read().view(dtype).reshape(tensor.dims)
        try:
            values: NDArray[Any] = numpy_helper.to_array(tensor)
        except ValueError:
            raise _wrong_size(tensor) from None
        return values.view(dtype)


def widened(values: NDArray[Any]) -> NDArray[np.float32]:
    """The float32 values of bfloat16 ones."""
    bits: NDArray[np.uint32] = np.left_shift(values["bfloat16"], 16, dtype=np.uint32)
    return bits.view(np.float32)


def element_name(element: int) -> str:
    """NumPy's name for the type, or else ONNX's."""
    return _NAMES.get(element, "of an unknown type")


def element_named(name: str) -> int:
    return next(element for element, known in _NAMES.items() if known == name)


def stored_size(tensor: TensorProto) -> int | None:
    """The bytes of a tensor's data, or None for a type that we only pass through."""
    if any(size < 0 for size in tensor.dims):
        raise Damage(f"the tensor {tensor.name!r} has a negative size")
    stored = STORED_TYPES.get(tensor.data_type)
    return None if stored is None else math.prod(tensor.dims) * stored.itemsize


def all_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether any host would accept it as external data."""
    roots = [model.graph]
    for training in model.training_info:
        roots += [training.initialization, training.algorithm]
    bodies = [node for function in model.functions for node in function.node]
    graphs = [*(graph for root in roots for graph in all_graphs(root)), *nested_graphs(bodies)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from ((tensor, True) for tensor in graph.initializer)

    nodes = all_nodes([*(node for root in roots for node in root.node), *bodies])
    attributes = [(found, op_of(node) == "Constant") for node in nodes for found in node.attribute]
    attributes += [(found, False) for f in model.functions for found in f.attribute_proto]
    for found, is_constant in attributes:
        if found.HasField("t"):
            yield found.t, is_constant
        if found.HasField("sparse_tensor"):
            sparse.append(found.sparse_tensor)
        yield from ((tensor, False) for tensor in found.tensors)
        sparse += found.sparse_tensors
    for pair in sparse:
        yield from ((pair.values, False), (pair.indices, False))


def _wrong_size(tensor: TensorProto) -> Damage:
    return Damage(f"the data of the tensor {tensor.name!r} does not match its shape")

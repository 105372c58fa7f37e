"""Tells whether an ONNX model is ours from its outermost fields, without reading its graph."""

from __future__ import annotations

import enum
import mmap
import os
from collections.abc import Iterator

DOMAIN = "kpgemm"

# Field numbers of ModelProto, and a domain as an opset import and as a node spell it.
_OPSET_IMPORT, _FUNCTIONS = 8, 25
_IMPORTED_DOMAIN, _NODE_DOMAIN = b"\x0a\x06kpgemm", b"\x3a\x06kpgemm"
_INLINED_NAMES = (b"_inlfunc_PackedMatMul", b"_inlfunc_Call")
_VARINT, _LENGTH_DELIMITED = 0, 2
_MAX_FIELDS = 100_000


class Kind(enum.Enum):
    FOREIGN = enum.auto()
    OPTIMIZED = enum.auto()
    # ONNX Runtime drops the functions when it saves a session's model. It keeps the calls if
    # KPGEMM ran them, and inlines them if not.
    SAVED_WITH_CALLS = enum.auto()
    SAVED_INLINED = enum.auto()
    UNKNOWN = enum.auto()  # ONNX Runtime's own format, a pipe, or no model at all


def survey(model: object) -> tuple[Kind, int]:
    """The kind, and the count of local functions. `model` is a path, or the file's bytes."""
    try:
        if isinstance(model, bytes):
            return _classify(model)
        if isinstance(model, str | os.PathLike) and os.path.isfile(model):  # noqa: PTH113
            with (
                open(model, "rb") as file,  # noqa: PTH123
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                return _classify(data)
    except (OSError, ValueError, IndexError):
        pass  # The host will say what is wrong with it.
    return Kind.UNKNOWN, 0


def _classify(data: bytes | mmap.mmap) -> tuple[Kind, int]:
    if data[4:8] == b"ORTM":
        return Kind.UNKNOWN, 0
    imports_ours, functions = False, 0
    for number, start, end in _messages(data):
        imports_ours |= number == _OPSET_IMPORT and data.find(_IMPORTED_DOMAIN, start, end) >= 0
        functions += number == _FUNCTIONS
    if imports_ours and functions:
        return Kind.OPTIMIZED, functions
    if imports_ours and data.find(_NODE_DOMAIN) >= 0:
        return Kind.SAVED_WITH_CALLS, functions
    # A saved model imports every domain that its process knew, used or not.
    if imports_ours and any(data.find(prefix) >= 0 for prefix in _INLINED_NAMES):
        return Kind.SAVED_INLINED, functions
    return Kind.FOREIGN, functions


def _messages(data: bytes | mmap.mmap) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each outermost field that is a message or a string."""
    position = 0
    for _ in range(_MAX_FIELDS):
        if position == len(data):
            return
        key, position = _varint(data, position)
        value, position = _varint(data, position)
        if key & 7 == _LENGTH_DELIMITED and position + value <= len(data):
            yield key >> 3, position, position + value
            position += value
        elif key & 7 != _VARINT:
            break
    raise ValueError("not an ONNX model")


def _varint(data: bytes | mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("not an ONNX model")

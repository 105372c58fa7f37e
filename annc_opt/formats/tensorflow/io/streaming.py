"""Appends large Const nodes to a binary GraphDef, one weight at a time.

protobuf would copy each weight four times on its way to the file, and hold them all at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto

from annc_opt.ir.constant import Array

_LENGTH_DELIMITED = 2


@dataclass(frozen=True)
class LargeConst:
    node: NodeDef  # whose tensor has a type and a shape, but no content
    nbytes: int
    compute: Callable[[], Array]

    @property
    def size(self) -> int:
        return len(self.header) + self.nbytes

    @cached_property
    def header(self) -> bytes:
        """The bytes that make the weight after them one more node of the GraphDef.

        Each enclosing message is written with the field that leads to the weight last.
        """
        node = self.node
        others = {key: value for key, value in node.attr.items() if key != "value"}
        bare = NodeDef(
            name=node.name, op=node.op, input=node.input, device=node.device, attr=others
        )
        header = b""
        for message, field in (
            (node.attr["value"].tensor, TensorProto.TENSOR_CONTENT_FIELD_NUMBER),
            (AttrValue(), AttrValue.TENSOR_FIELD_NUMBER),
            (NodeDef.AttrEntry(key="value"), NodeDef.AttrEntry.VALUE_FIELD_NUMBER),
            (bare, NodeDef.ATTR_FIELD_NUMBER),
            (GraphDef(), GraphDef.NODE_FIELD_NUMBER),
        ):
            opening = _varint(field << 3 | _LENGTH_DELIMITED) + _varint(len(header) + self.nbytes)
            header = message.SerializeToString(deterministic=True) + opening + header
        return header


def append(path: Path, constants: Iterable[LargeConst]) -> None:
    with path.open("ab") as file:
        for const in constants:
            file.write(const.header)
            file.write(np.ascontiguousarray(const.compute()).reshape(-1).view(np.uint8).data)


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])

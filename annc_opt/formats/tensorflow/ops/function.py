"""Writes a new function of stock ops."""

from __future__ import annotations

from collections.abc import Mapping

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import Frame, Linked, Output
from annc_opt.formats.tensorflow.analysis.view import dtype_of
from annc_opt.formats.tensorflow.edit.builder import type_code
from annc_opt.formats.tensorflow.ops.algebra import TensorFlowAlgebra


class FunctionWriter(TensorFlowAlgebra):
    def __init__(self, name: str, types: Mapping[str, int]) -> None:
        super().__init__(Frame(None, [], Linked(NodeDef())), name)
        self.name, self._types = name, types
        self.parameters = {
            key: Output(Linked(NodeDef(name=key, op="_Arg", attr={"T": AttrValue(type=code)})))
            for key, code in types.items()
        }

    def finish(self, results: Mapping[str, Output]) -> FunctionDef:
        nodes = self._frame.nodes
        for position, node in enumerate(nodes):
            node.name = node.proto.name = f"{node.op}_{position}"
            node.proto.input.extend(map(_edge, node.inputs))
        outputs = [{"name": key, "type": type_code(dtype_of(e))} for key, e in results.items()]
        return FunctionDef(
            signature={
                "name": self.name,
                "input_arg": [{"name": key, "type": code} for key, code in self._types.items()],
                "output_arg": outputs,
            },
            node_def=[node.proto for node in nodes],
            ret={key: _edge(each) for key, each in results.items()},
        )


def _edge(output: Output) -> str:
    node, position, port = output
    return f"{node.name}:{port}:{position}" if port else node.name

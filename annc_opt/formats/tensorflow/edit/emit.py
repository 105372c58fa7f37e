"""Turns edited frames back into protos."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import Frame, Linked, Output, function_names
from annc_opt.formats.tensorflow.edit.builder import shape_proto, type_code
from annc_opt.formats.tensorflow.edit.supply import NewTensor
from annc_opt.formats.tensorflow.io.streaming import LargeConst
from annc_opt.names import Names

_LARGE_BYTES = 1 << 20
# They let TensorFlow swap a function for another with the signature that it used to have.
_STAND_INS = (
    "_implements",
    "api_implements",
    "api_preferred_device",
    "backward_function_name",
    "forward_function_name",
)


def settle_names(frame: Frame) -> None:
    nodes = [*frame.parameters, *frame.nodes]
    names = Names(node.name for node in nodes if node not in frame.added)
    for node in nodes:
        if node in frame.added:
            node.name = names.fresh(node.name)


def tensor_text(output: Output) -> str:
    """The name of a tensor as a main graph writes it."""
    return f"{output.node.name}:{output.position}" if output.position else output.node.name


def called_functions(protos: Iterable[NodeDef], library: Mapping[str, FunctionDef]) -> set[str]:
    """The functions of the library that these nodes can reach."""
    found: set[str] = set()
    pending = list(protos)
    for proto in pending:
        for name in (proto.op, *function_names(proto)):
            if name in library and name not in found:
                found.add(name)
                pending += library[name].node_def
    return found


class Emitter:
    """`contents` fills the new Const nodes; `library` has every function that has no frame.

    Given a list `aside`, the main graph's large new Const nodes go there instead, still empty.
    """

    def __init__(
        self,
        contents: Mapping[Linked, NewTensor],
        library: Mapping[str, FunctionDef],
        aside: list[LargeConst] | None,
    ) -> None:
        self._aside = aside
        self._contents = contents
        self._library = library
        self._names: dict[Frame, str] = {}

    def write(self, frames: Sequence[Frame], graph: GraphDef) -> None:
        """Write the first frame as the main graph, and each distinct other one as a function."""
        main, *called = frames
        by_function = defaultdict(list)
        for frame in sorted(called, key=lambda frame: (frame.height, not frame.is_entry)):
            by_function[frame.name].append(frame)
        names = Names(self._library)
        for name, variants in by_function.items():
            self._write_variants(name, variants, names, graph)
        self._write_nodes(main, graph.node)

        unframed = [n.proto for frame in frames for n in frame.nodes if not n.callees]
        for name in sorted(called_functions(unframed, self._library)):
            if name not in by_function:
                graph.library.function.append(self._library[name])

    def _write_variants(
        self, name: str, frames: Sequence[Frame], names: Names, graph: GraphDef
    ) -> None:
        written: dict[bytes, str] = {}
        for frame in frames:
            function = graph.library.function.add()
            self._write_function(frame, function)
            key = function.SerializeToString(deterministic=True) if len(frames) > 1 else b""
            if key in written:
                del graph.library.function[-1]
            else:
                function.signature.name = written[key] = names.fresh(name) if written else name
            self._names[frame] = written[key]

    def _write_function(self, frame: Frame, function: FunctionDef) -> None:
        function.CopyFrom(frame.function)
        for name in _STAND_INS:
            function.attr.pop(name, None)
        signature = function.signature
        for arg, parameter in zip(signature.input_arg, frame.parameters, strict=True):
            arg.name = parameter.name
        self._write_nodes(frame, function.node_def)
        for arg, result in zip(signature.output_arg, frame.exit.inputs, strict=True):
            function.ret[arg.name] = self._function_text(result)
        effects = (node.name for node in frame.exit.controls if node.op != "_Arg")
        signature.control_output[:] = dict.fromkeys(effects)
        function.control_ret.update({name: name for name in signature.control_output})

    def _write_nodes(self, frame: Frame, protos: Any) -> None:
        text = self._function_text if frame.function else tensor_text
        present = {node.name for node in frame.nodes}
        for node in frame.nodes:
            proto = protos.add()
            proto.CopyFrom(node.proto)
            proto.name = node.name
            controls = dict.fromkeys(f"^{each.name}" for each in node.controls)
            proto.input[:] = [*map(text, node.inputs), *controls]
            if node.callees:
                self._rename_callees(node, proto)
            else:
                proto.attr.pop("_gradient_op_type", None)
            _forget_colocation(proto, present)
            if tensor := self._contents.get(node):
                stored = proto.attr["value"].tensor
                stored.dtype = type_code(tensor.dtype)
                stored.tensor_shape.CopyFrom(shape_proto(tensor.shape))
                if self._aside is None or frame.function or tensor.nbytes < _LARGE_BYTES:
                    stored.tensor_content = tensor.compute().tobytes()
                else:
                    self._aside.append(LargeConst(protos.pop(), tensor.nbytes, tensor.compute))

    def _rename_callees(self, node: Linked, proto: NodeDef) -> None:
        names = {old: self._names[frame] for old, frame in node.callees.items()}
        proto.op = names.get(proto.op, proto.op)
        for value in proto.attr.values():
            for function in (value.func,) if value.HasField("func") else value.list.func:
                function.name = names.get(function.name, function.name)

    def _function_text(self, output: Output) -> str:
        node, position, port = output
        if node.op == "_Arg":
            return f"{node.name}:{position}" if position else node.name
        if (callee := node.callees.get(node.op)) and callee.function and node.kind:
            return f"{node.name}:{callee.function.signature.output_arg[position].name}:0"
        if callee:
            return f"{node.name}:{port}:{position - _first_of(port, callee)}"
        return f"{node.name}:{port}:{position}"


def _first_of(port: str, callee: Frame) -> int:
    assert callee.function
    ports = [arg.name for arg in callee.function.signature.output_arg]
    return ports.index(port) if port in ports else 0


def _forget_colocation(proto: NodeDef, present: Collection[str]) -> None:
    """Drop requests to be placed with a removed node, which would make the import fail."""
    if "_class" in proto.attr:
        groups = proto.attr["_class"].list.s
        groups[:] = [
            g for g in groups if g.decode(errors="replace").removeprefix("loc:@") in present
        ]
        if not groups:
            del proto.attr["_class"]

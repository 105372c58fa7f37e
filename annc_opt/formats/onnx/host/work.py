"""What each node of an ONNX model does in one run, from ONNX Runtime's profiler."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime

from annc_opt.formats import profiles
from annc_opt.formats.onnx.analysis.index import Index, Node
from annc_opt.formats.onnx.analysis.meanings import WORTH_INLINING
from annc_opt.formats.onnx.analysis.meanings.products import ROWS as PRODUCT_OPS
from annc_opt.formats.onnx.edit import functions
from annc_opt.formats.onnx.host.run import session_options
from annc_opt.formats.onnx.io import reading, writing
from annc_opt.formats.onnx.io.protos import attribute
from annc_opt.formats.onnx.ops import form
from annc_opt.formats.profiles import Shape
from annc_opt.output.placement import Placement
from annc_opt.sessions import Arrays, NodeProfile
from kpgemm.shared.ops.cached_attention import CachedAttention

# They give a tensor another shape, or describe it, without touching its values.
_FREE = ("Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze")
_CONTROL = ("If", "Loop", "Scan")  # their time is that of the nodes inside
_ATTENTION_WITH_WEIGHT = "com.microsoft.Attention"
_WEIGHT_POSITION = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "FusedConv": 1}


def profile(path: Path, signature: str, inputs: Arrays, is_timed: bool) -> list[NodeProfile]:
    # The profiler knows nodes by name only, so it runs a copy in which they have their findings'.
    loaded = reading.read(path)
    functions.inline(loaded.proto)
    nodes = {node.name: node for node in Index(loaded.proto).nodes}
    for name, node in nodes.items():
        node.proto.name = name
    with TemporaryDirectory(dir=".") as folder:
        copy = Path(folder, "model.onnx")
        writing.write(loaded, copy, lambda done, total: None, Placement(is_required=True))
        options = session_options(threads=1)
        if not is_timed:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(copy, options, providers=["CPUExecutionProvider"])
        with profiles.CpuClock() as clock:
            for _ in range(profiles.TIMED_RUNS if is_timed else 1):
                session.run(None, inputs)
        start_ns = session.get_profiling_start_time_ns()
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    for event in events:
        event["seconds"] = clock.seconds(start_ns + 1000 * event["ts"], 1000 * event["dur"])
    return profiles.fastest(_runs(events, nodes))


def _runs(
    events: Iterable[Any], nodes: Mapping[str, Node]
) -> Iterator[list[tuple[str, NodeProfile]]]:
    run: list[tuple[str, NodeProfile]] = []
    for event in events:
        name, is_kernel, _ = event["name"].rpartition("_kernel_time")
        if event["name"] == "model_run":
            yield run
            run = []
        elif is_kernel and event["args"]["op_name"] not in _CONTROL:
            run.append((name, _step(event, nodes.get(name))))


def _step(event: Any, node: Node | None) -> NodeProfile:
    details = event["args"]
    op = details["op_name"]
    if node and node.proto.op_type != op:  # the host has fused it with others
        node = None
    operands, results = (
        [shape for typed in details.get(key, ()) for shape in typed.values()]
        for key in ("input_type_shape", "output_type_shape")
    )
    result = results[0] if results else [0]
    outputs = 0 if op in _FREE else math.prod(result)
    depth = _depth(op, node, operands, result) if node and operands and outputs else 0
    attention = _attention_depth(node, operands, results) if node and operands and outputs else 0
    depth += attention
    is_ours = node is not None and node.proto.domain == form.DOMAIN
    if node and is_ours:
        op = form.read_tags(node.proto).kind.capitalize()
    is_conv = op in _WEIGHT_POSITION or op == "ConvTranspose"
    columns = result[1 if is_conv else -1] if result else 1
    read = outputs
    if depth:  # a weight that ONNX Runtime has prepacked is missing from the operands
        read = sum(map(math.prod, operands)) + (depth * columns if len(operands) == 1 else 0)
    is_product = node and (is_conv or depth or node.op in PRODUCT_OPS or is_ours)
    name = node.name if node and is_product else None
    step = NodeProfile(op, name, 1, event["seconds"], outputs, 4 * (read + outputs), depth, columns)
    shapes = operands[0] if operands else (), result
    return replace(step, attention_depth=attention, is_ours=is_ours, shapes=shapes)


def _depth(op: str, node: Node, operands: list[Shape], result: Shape) -> int:
    x = operands[0]
    if op in _WEIGHT_POSITION:
        return math.prod(_operand(node, operands, _WEIGHT_POSITION[op])[1:])
    if op == "ConvTranspose":
        return math.prod(x) * math.prod(_operand(node, operands, 1)[1:]) // math.prod(result)
    if op == "Einsum":
        return profiles.einsum_depth(attribute(node.proto, "equation", ""), operands)
    if op in ("LSTM", "GRU", "RNN"):
        return {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * (
            x[-1] + attribute(node.proto, "hidden_size", 0)
        )
    if node.op == _ATTENTION_WITH_WEIGHT:
        return 3 * x[-1]
    if node.op in PRODUCT_OPS or "MatMul" in op or "Gemm" in op:  # in any width, as MatMulNBits
        return x[-2] if attribute(node.proto, "transA", 0) else x[-1]
    return 0


def _attention_depth(node: Node, operands: list[Shape], results: list[Shape]) -> int:
    if node.proto.domain == form.DOMAIN:
        op = form.read_tags(node.proto)
        if isinstance(op, CachedAttention):
            return 2 * results[1][-2]
        return profiles.attention_depth(op, operands)
    if not node.op.endswith("Attention") or node.op not in WORTH_INLINING:
        return 0
    has_keys = node.op != _ATTENTION_WITH_WEIGHT and node.input(1)
    # A second output is the cache, which holds all the keys.
    keys = results[1] if any(node.outputs[1:2]) else operands[1 if has_keys else 0]
    return 2 * keys[-2]


def _operand(node: Node, operands: list[Shape], position: int) -> Shape:
    value = node.input(position)
    if value and value.initializer:
        return value.initializer.dims
    return operands[position] if position < len(operands) else ()

"""What each node of a TensorFlow model does in one run, from a session's step statistics."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from annc_opt import passes
from annc_opt.findings import Finding, Product
from annc_opt.formats import profiles
from annc_opt.formats.profiles import Shape
from annc_opt.formats.tensorflow.analysis.graph import attr, tensor_name
from annc_opt.formats.tensorflow.host import run
from annc_opt.formats.tensorflow.io import model_files
from annc_opt.formats.tensorflow.legacy import compact
from annc_opt.formats.tensorflow.model import load
from annc_opt.formats.tensorflow.ops.call import read_call
from annc_opt.sessions import Arrays, NodeProfile

# Inlining renames a node, but keeps its private attributes.
_SITE = "_annc_site"
_CONTROL = ("If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase")
# They pass a tensor on, or describe it, without touching its values.
_FREE = {
    *("Const", "Placeholder", "VarHandleOp", "VariableV2", "ReadVariableOp", "_Arg", "_Retval"),
    *("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "Shape", "StopGradient"),
    *("Enter", "Exit", "Merge", "Switch", "NextIteration", "LoopCond"),
}


def profile(path: Path, signature: str, inputs: Arrays, is_timed: bool) -> list[NodeProfile]:
    sites = {} if is_timed else _product_sites(path)
    session, signature_def = _open(path, signature, list(sites), is_timed)
    feeds = {name: inputs[key] for key, name in run.tensor_names(signature_def.inputs).items()}
    fetches = run.tensor_names(signature_def.outputs)
    options = tf.compat.v1.RunOptions(trace_level="SOFTWARE_TRACE", output_partition_graphs=True)
    options.inter_op_thread_pool = -1  # runs the ops on this thread, whose CPU time is noted
    findings, numbers = list(sites.values()), _numbers_by_name(session.graph)
    runs = [tf.compat.v1.RunMetadata() for _ in range(profiles.TIMED_RUNS if is_timed else 1)]
    with session, profiles.CpuClock() as clock:
        for metadata in runs:
            session.run(fetches, feeds, options=options, run_metadata=metadata)
            _mark_again(metadata, numbers)
    return profiles.fastest(_steps(metadata, findings, clock) for metadata in runs)


def _product_sites(path: Path) -> dict[Any, list[Finding]]:
    """The findings at each node, by the names of its function (if any) and of the node."""
    matches, sites = passes.match(load(path), passes.PACKING), defaultdict(list)
    for site, finding in zip(matches.sites, matches.findings, strict=True):
        sites[site].append(finding)
    return sites


def _open(
    path: Path, signature: str, sites: Sequence[tuple[str, str]], may_fuse: bool
) -> tuple[Any, Any]:
    """Load the model so that each of its nodes shows, and return the session and the signature."""
    config = run.session_config(threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = not may_fuse
    optimizer = config.graph_options.optimizer_options
    optimizer.opt_level, optimizer.do_function_inlining = optimizer.L0, True
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    if path.is_file():
        graph = model_files.read_graph_def(path)
        _prepare(graph, sites)
        return session, run.import_frozen(session, graph)
    loader = SavedModelLoader(str(path))
    meta_graph, signature_def = run.signature_defs(loader.saved_model.meta_graphs)[signature]
    _prepare(meta_graph.graph_def, sites)
    loader.load(session, meta_graph.meta_info_def.tags, clear_devices=True)
    return session, signature_def


def _prepare(graph: Any, sites: Sequence[tuple[str, str]]) -> None:
    """Mark the products and let every function be inlined. XLA would show no nodes."""
    compact.expand(graph)
    numbers = {site: number for number, site in enumerate(sites)}
    functions = graph.library.function
    bodies = {"": graph.node} | {
        function.signature.name: function.node_def for function in functions
    }
    owners = [*functions, *(node for nodes in bodies.values() for node in nodes)]
    for owner in owners:
        for key in ("_XlaMustCompile", "_noinline"):
            owner.attr.pop(key, None)
    for function, nodes in bodies.items():
        for node in nodes:
            if node.op in _CONTROL:
                node.attr["_lower_using_switch_merge"].b = True
            if (function, node.name) in numbers:
                node.attr[_SITE].i = numbers[function, node.name]


def _numbers_by_name(graph: Any) -> dict[str, int]:
    """The number of each marked node, also under the name of a BiasAdd that oneDNN may merge in."""
    proto, numbers = graph.as_graph_def(), dict[str, int]()
    for nodes in (proto.node, *(function.node_def for function in proto.library.function)):
        own = {node.name: node.attr[_SITE].i for node in nodes if _SITE in node.attr}
        added = ((e.name, e.input[0].partition(":")[0]) for e in nodes if e.op == "BiasAdd")
        numbers |= own | {name: own[source] for name, source in added if source in own}
    return numbers


def _mark_again(metadata: Any, numbers: Mapping[str, int]) -> None:
    """oneDNN's convolutions lose private attributes, so they are known by how their names end."""
    for node in (node for graph in metadata.partition_graphs for node in graph.node):
        if node.op.startswith("_Mkl") and "Conv" in node.op and _SITE not in node.attr:
            parts = node.name.split("/")
            endings = ("/".join(parts[at:]) for at in range(len(parts)))
            if name := next((ending for ending in endings if ending in numbers), None):
                node.attr[_SITE].i = numbers[name]


def _steps(
    metadata: Any, findings: Sequence[Sequence[Finding]], clock: profiles.CpuClock
) -> Iterator[tuple[str, NodeProfile]]:
    nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
    shapes: dict[tuple[str, int], Shape] = {}
    for device in metadata.step_stats.dev_stats:
        for stats in sorted(device.node_stats, key=lambda stats: stats.all_start_nanos):
            for output in stats.output:
                dims = output.tensor_description.shape.dim
                shapes[stats.node_name, output.slot] = [dim.size for dim in dims]
            node = nodes.get(stats.node_name)
            if node and (step := _step(node, stats, shapes, findings)):
                start, end = stats.op_start_rel_nanos, stats.op_end_rel_nanos
                seconds = clock.seconds(stats.all_start_nanos + start, end - start)
                yield node.name, replace(step, seconds=seconds)


def _step(
    node: Any,
    stats: Any,
    shapes: Mapping[tuple[str, int], Shape],
    findings: Sequence[Sequence[Finding]],
) -> NodeProfile | None:
    op = node.op.removeprefix("_Mkl").removeprefix("Native")
    if op in _FREE or not stats.output:  # which includes a branch that was not taken
        return None
    result = shapes[node.name, stats.output[0].slot]
    operands = [shapes.get(tensor_name(name), ()) for name in node.input if name[0] != "^"]
    outputs, columns = math.prod(result), result[-1] if result else 1
    depth = _depth(op, node, operands, result) if outputs and all(operands[:2]) else 0
    tagged = read_call(node)
    attention = profiles.attention_depth(tagged, operands) if outputs and all(operands[:1]) else 0
    depth += attention
    op = tagged.kind.capitalize() if tagged else op
    if "BackpropInput" in op:  # a transposed convolution takes its image last
        operands.reverse()
    read = sum(map(math.prod, operands[:2])) if depth else outputs
    name = None
    if _SITE in node.attr:
        name = _finding(findings[node.attr[_SITE].i], depth, operands).name
    step = NodeProfile(op, name, 1, 0.0, outputs, 4 * (read + outputs), depth, columns)
    ends = operands[0] if operands else (), result
    return replace(step, attention_depth=attention, is_ours=bool(tagged), shapes=ends)


def _finding(candidates: Sequence[Finding], depth: int, operands: Sequence[Shape]) -> Finding:
    """Pick a node's finding by its weight's shape, as its function may be called with several."""
    sizes = [math.prod(shape) for shape in operands]
    fitting = (
        found
        for found in candidates
        if isinstance(found, Product) and depth in found.shape and math.prod(found.shape) in sizes
    )
    return next(fitting, candidates[0])


def _depth(op: str, node: Any, operands: Sequence[Shape], result: Shape) -> int:
    if tagged := read_call(node):
        return int(tagged.format.k) if hasattr(tagged, "format") else 0
    if "MatMul" in op:
        is_flipped = attr(node, "transpose_a").b or attr(node, "adj_x").b
        return operands[0][-2 if is_flipped else -1]
    if op == "Einsum":
        return profiles.einsum_depth(attr(node, "equation").s.decode(), operands)
    if op in ("Conv", "Conv2D", "Conv3D"):
        return math.prod(operands[1][:-1])
    if op == "DepthwiseConv2dNative":
        return math.prod(operands[1][:-2])
    if op.startswith(("Conv2DBackpropInput", "Conv3DBackpropInput")):  # a transposed convolution
        return math.prod(operands[2]) * math.prod(operands[1][:-1]) // math.prod(result)
    return 0

"""The graph form of a tagged op. Released models depend on the op types and the tags.

A tagged node calls a local function, whose body unpacks and multiplies with stock ops. With our
library registered, a kernel of the same name takes its place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper

from annc_opt.formats.onnx.analysis.views import Shape
from annc_opt.formats.onnx.io.protos import (
    Damage,
    all_nodes,
    attribute,
    remove,
    versions,
)
from annc_opt.formats.onnx.ops.builder import Builder, Integers
from annc_opt.names import Names
from kpgemm._format import Format
from kpgemm._ops.matmul import Op

DOMAIN = "kpgemm"
MIN_OPSET = 7
MIN_IR_VERSION = 8  # for local functions
FORMAT_TAGS = ("rhs_format", "lhs_format")
_TAGS = (*FORMAT_TAGS, "spec")
_SPLITS = ("runs", "tail")

# Opsets before 13 have no bfloat16, so its bits are stored as uint16.
_ELEMENTS = {
    "float32": (TensorProto.FLOAT, ""),
    "float16": (TensorProto.FLOAT16, "F16"),
    "bfloat16": (TensorProto.UINT16, "Bf16"),
}


def element_of(stored: Format) -> int:
    return _ELEMENTS[stored.element][0]


def op_type(op: Op) -> str:
    """As in kpgemm/csrc/bindings/onnxruntime/tags.c."""
    flags = [flag.title() for flag in ("transposed", "bias", "residual") if getattr(op, flag)]
    operand = "Left" if op.format.is_left else _ELEMENTS[op.format.element][1]
    activation = (op.activation or "").title().replace("-", "")
    return "".join(["PackedMatMul", operand, *flags, activation])


def add_call(builder: Builder, op: Op, name: str, *inputs: str) -> str:
    tags = {op.format_tag: op.format.layout, "spec": op.spec}
    return builder.add(op_type(op), *inputs, domain=DOMAIN, name=name, **tags)


def read_tags(node: NodeProto) -> Op:
    layouts = {tag: layout for tag in FORMAT_TAGS if (layout := attribute(node, tag, ""))}
    try:
        op = Op.parse("".join(layouts.values()), attribute(node, "spec", ""))
    except ValueError as error:
        raise Damage(f"the packed product {node.name!r} cannot be read: {error}") from None
    arguments = [bool(name) for name in (*node.input, *node.output)]
    if (
        list(layouts) != [op.format_tag]
        or node.op_type != op_type(op)
        or len(node.output) != 1
        or arguments != [True] * (3 + op.bias + op.residual)
    ):
        raise Damage(f"the packed product {node.name!r} does not match its tags")
    return op


def define_functions(model: ModelProto) -> None:
    """Give the model the bodies that its tagged nodes call, and no others."""
    calls = defaultdict(list)
    bodies = (node for function in model.functions for node in function.node)
    for node in all_nodes((*model.graph.node, *bodies)):
        if node.domain == DOMAIN:
            calls[node.op_type].append(node)
    opset = versions(model.opset_import).get("", MIN_OPSET)
    remove(model.functions, lambda function: function.domain == DOMAIN)
    remove(model.opset_import, lambda entry: entry.domain == DOMAIN)
    model.functions.extend(_define(nodes, opset) for nodes in calls.values())
    if calls:
        model.opset_import.add(domain=DOMAIN, version=1)


def _define(calls: Sequence[NodeProto], opset: int) -> FunctionProto:
    """A body that is only as general as its calls need: a host keeps a copy of the weight for
    each step that it folds. Sizes on which the calls differ become their attributes."""
    distinct: dict[Op, Op] = {}  # equal calls share one, to save memory
    ops = [distinct.setdefault(op, op) for op in map(read_tags, calls)]
    formats = {op.format for op in distinct}
    unpacking = _Unpacking(formats)
    sizes = {stored: unpacking.sizes(stored) for stored in formats}
    first = sizes[ops[0].format]
    varying = [key for key in first if any(other[key] != first[key] for other in sizes.values())]

    body = Builder(opset, Names().fresh)
    for call, op in zip(calls, ops, strict=True):
        remove(call.attribute, lambda found: found.name not in _TAGS)
        for key in varying:
            values = sizes[op.format][key]
            is_list = key in _SPLITS and not body.axes_are_inputs
            call.attribute.append(
                helper.make_attribute(key, values if is_list else body.integer_tensor(values))
            )

    op = ops[0]
    addends = [name for name in ("bias", "residual") if getattr(op, name)]
    parameters = {key: key if key in varying else values for key, values in first.items()}
    weight = unpacking.add(body, _widen(body, "packed", op.format.element), parameters)
    body.product(op, "x", weight, *addends)
    return helper.make_function(
        DOMAIN,
        op_type(op),
        ["x", "packed", *addends],
        ["y"],
        body.finish("y"),
        [helper.make_opsetid("", opset)],
        [op.format_tag, "spec", *varying],
    )


class _Unpacking:
    """The stock ops that turn a flat weight in any of these formats into the plain one."""

    def __init__(self, formats: Collection[Format]) -> None:
        self._widths = sorted({r.width for f in formats for r in f.panel_runs()}, reverse=True)
        self._has_tail = any(stored.matrix_size > stored.k * stored.n for stored in formats)
        self._is_stacked = any(stored.stack for stored in formats)
        self._is_left = any(stored.is_left for stored in formats)

    def sizes(self, stored: Format) -> dict[str, Shape]:
        """What the ops need to know of one weight. A width that it lacks is an empty run."""
        matrices, values = (math.prod(stored.stack),) * self._is_stacked, stored.k * stored.n
        sizes: dict[str, Shape] = {}
        if self._has_tail:
            sizes["tail"] = (values, stored.matrix_size - values)
        if self._has_tail and self._is_stacked:
            sizes["matrices"] = (*matrices, -1)
        if len(self._widths) == 1:
            sizes["panels"] = (*matrices, -1, stored.k, *self._widths)
        else:
            columns = {run.width: run.panels * run.width for run in stored.panel_runs()}
            sizes["rows"] = (*matrices, -1, stored.k)
            sizes["runs"] = tuple(columns.get(width, 0) for width in self._widths)
        if len(self._widths) == 1 or self._is_stacked:
            sizes["shape"] = stored.shape
        return sizes

    def add(self, body: Builder, flat: str, sizes: Mapping[str, Integers]) -> str:
        """If any weight is a stack, each step has one more axis in front, for the matrices."""
        axis, same = int(self._is_stacked), (0,) * self._is_stacked
        # From (panels, k, width), bring the panels next to their rows or columns.
        order = (*same, *(axis + each for each in ((0, 2, 1) if self._is_left else (1, 0, 2))))
        if "matrices" in sizes:
            flat = body.reshape(flat, sizes["matrices"])
        if "tail" in sizes:
            flat, _ = body.split(flat, axis, sizes["tail"], 2)
        if "panels" in sizes:
            plain = body.transpose(body.reshape(flat, sizes["panels"]), order)
        else:
            # Cut into rows of k values, a run hands k on to its Reshape, where 0 keeps a size.
            rows, parts = body.reshape(flat, sizes["rows"]), []
            runs = body.split(rows, axis, sizes["runs"], len(self._widths))
            for width, run in zip(self._widths, runs, strict=True):
                part = body.transpose(body.reshape(run, (*same, -1, 0, width)), order)
                parts.append(body.reshape(part, sizes["rows"] if self._is_left else (*same, 0, -1)))
            plain = body.add("Concat", *parts, axis=axis + (not self._is_left))
        return body.reshape(plain, sizes["shape"]) if "shape" in sizes else plain


def _widen(body: Builder, packed: str, element: str) -> str:
    if element == "float32":
        return packed
    if element == "float16":
        return body.add("Cast", packed, to=TensorProto.FLOAT)
    return body.add("Gather", _bfloat16_table(body), body.add("Cast", packed, to=TensorProto.INT32))


def _bfloat16_table(body: Builder) -> str:
    """The value of every bit pattern, as first + step * fraction for each sign and exponent."""
    first = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
    step = np.ldexp(1.0, np.maximum(np.arange(256), 1) - 134)
    step[255] = np.finfo(np.float32).min  # overflows against infinity, which makes the NaNs
    firsts, steps = (body.floats(np.concatenate([half, -half])[:, None]) for half in (first, step))
    table = body.add("Add", firsts, body.add("Mul", steps, body.floats(np.arange(128))))
    return body.reshape(table, (-1,))

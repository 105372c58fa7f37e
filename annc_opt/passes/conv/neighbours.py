"""TensorFlow's images are channels-last already, but it is slow at some ops between convolutions.

before:  conv(x * sigmoid(mean(x)))              max_pool(conv(x))
after:   call(formula(x, sigmoid(pool(x))))      pool(call(x))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from annc_opt.ir import Call, Copy, Graph, Node, Replacement, Term, Value, ops
from annc_opt.ir.symbolic.known import Unknowable
from annc_opt.ir.walks import reached
from annc_opt.passes.conv import formulas
from annc_opt.passes.conv.channels_last.step import Images, Inlined, RegionOp
from annc_opt.passes.conv.formulas import Apply, Expression, Pointwise
from annc_opt.passes.conv.layer import Layer
from annc_opt.passes.conv.merging import Merged
from annc_opt.passes.guesses import Guesses
from annc_opt.passes.matmul.fused import reshape_end
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.resize import WHOLE_MODES, Resize
from kpgemm.shared.ops.tags import compiled

LEAST_SIZE = 1 << 14  # of an image on which a call saves more than it costs
_MOST_FACTOR = 16
_REDUCTIONS = {"Mean": "average", "Max": "max"}
# Past these lie a model's head or its transformer, which the other passes look after.
_PRODUCTS = (ops.Multiplying, ops.TaggedCall)


def find(
    graph: Graph, layers: Sequence[Layer], images: Images, sizes: Guesses
) -> Iterator[Replacement]:
    """Replacements for the pools after these layers, and the arithmetic that leads to either."""

    def size(value: Value) -> int:
        return math.prod(sizes.shape(value))

    def is_worth(node: Node, value: Value | None) -> bool:
        is_image = value and value.dtype == "float32" and (value.rank or 0) > 2
        is_large = value and is_image and not value.is_fixed and size(value) >= LEAST_SIZE
        return bool(is_large and images.are_free(node))

    after = set(reached((layer.result for layer in layers), _onward))
    ends = [layer.x for layer in layers]
    for node in (each for each in graph.nodes if not after.isdisjoint(each.operands[:1])):
        x = node.operands[0]
        if node.result and is_worth(node, x) and (term := _window(node, x, images)):
            images.context.claim([node])
            ends.append(x)
            yield Replacement([node], {node.result: term}, ())

    before, steps = set(reached(ends, _backward)), list[RegionOp]()
    for node in (e for e in graph.nodes if e.result in before and is_worth(e, e.result)):
        spelled = (
            formulas.spelled_activation(x, x.rank or 0, images.view, images.context)
            for x in node.operands
        )
        found = next(filter(None, spelled), None) or formulas.of_node(node, images.view)
        if found and images.are_free(*found.nodes) and not _is_residual(node):
            images.context.claim(found.nodes)
            steps.append(_step(found))
    yield from _formulas(steps, size)


def _onward(value: Value) -> list[Value]:
    readers = (e for e in value.readers if e.graph is value.graph and not e.is_a(*_PRODUCTS))
    return [each for node in readers for each in node.outputs if each]


def _backward(value: Value) -> list[Value]:
    node = value.producer
    return list(filter(None, node.inputs)) if node and not node.is_a(*_PRODUCTS) else []


def _is_residual(node: Node) -> bool:
    """Whether it is a sum that a product may add for nothing."""

    def sole_sources(value: Value) -> list[Value]:
        maker = value.producer if value.sole_reader else None
        return list(maker.operands) if maker and maker.is_a(ops.Elementwise, ops.Reshape) else []

    makers = (each.producer for each in reached(node.operands, sole_sources))
    return node.is_a(ops.Add) and any(each and each.is_a(ops.Multiplying) for each in makers)


def _step(found: Pointwise) -> RegionOp:
    inputs, result = list(dict.fromkeys(found.operands)), found.nodes[-1].result
    assert result

    def express(*terms: Expression) -> Apply:
        return found.on(dict(zip(inputs, terms, strict=True)).__getitem__)

    return RegionOp(found.nodes, inputs, [result], None, inlined=Inlined(express))


def _formulas(steps: Sequence[RegionOp], size: Callable[[Value], int]) -> Iterator[Replacement]:
    nodes = {node for step in steps for node in step.nodes}
    merged = Merged(steps, lambda x: not x.is_output and nodes.issuperset(x.readers), size)
    for step in steps:
        results = merged.terms(step, {value: value for value in step.inputs})
        # The host is as fast at one op, unless that has to repeat an operand.
        repeats = any(1 < size(value) < size(step.outputs[0]) for value in step.inputs)
        if results and (repeats or len(merged.nodes(step)) > 1):
            yield Replacement(merged.nodes(step), results, ())


def _window(node: Node, x: Value, images: Images) -> Term | None:
    try:
        match node.meaning:
            case ops.Pooling(op=op):
                compiled(op.tags)
                return Call(node.name, op, [x])
            case ops.Resizing() as resizing:
                return _enlarged(node, resizing, images)
            case ops.Reduce(axes=Value(integers=axes)) if axes and node.op in _REDUCTIONS:
                return _reduced(node, x, axes)
    except (Unknowable, ValueError):
        pass
    return None


def _enlarged(node: Node, op: ops.Resizing, images: Images) -> Term | None:
    """By whole factors."""
    known, mode = images.shapes.of(node.graph), WHOLE_MODES.get((op.mode, op.mapping))
    sides = zip(known.shape(op.operands[0])[1:-1], known.sizes(op.target), strict=True)
    factors = [
        next((k for k in range(1, _MOST_FACTOR + 1) if known.same([old * k], [new])), 0)
        for old, new in sides
    ]
    is_whole = len(factors) == 2 and all(factors)
    return Call(node.name, Resize(mode, tuple(factors)), op.operands) if mode and is_whole else None


def _reduced(node: Node, x: Value, listed: Sequence[int]) -> Term | None:
    """Over the whole image, and maybe over the channels of each group, as in Keras's group norm.

    The host's op stays for the one pixel that is left, and so deals with the result's axes.
    """
    shape = x.shape or ()
    axes = {axis % len(shape) for axis in listed}
    sides = 2 if len(shape) > 3 and 2 in axes else 1
    channels, rank = shape[1 + sides :], len(shape)
    if not axes.issuperset(range(1, 1 + sides)) or len(channels) > 2:
        return None
    name, op = f"{node.name}/pool", Pool(_REDUCTIONS[node.op], None)
    if len(channels) == 1:
        pixel: Term = Call(name, op, [x])
    elif all(channels):
        groups = tuple(filter(None, channels))
        image = reshape_end(x, 2, (math.prod(groups),), rank)
        pixel = reshape_end(Call(name, op, [image]), 1, groups, rank - 1)
    else:
        return None
    return Copy(node, [pixel, *node.inputs[1:]])

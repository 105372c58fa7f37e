"""The shape that each kind of op gives, and the equations that it needs to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from annc_opt.ir import Meaning, Value, ops
from annc_opt.ir.symbolic import contraction, indexing, items, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed, from_front
from annc_opt.ir.symbolic.sizes import Shape, Size
from kpgemm.shared.ops.matmul import Op

# None is a size with no formula.
Partial = Sequence[Size | None]
Require = Callable[[Size, Size], None]


def broadcast(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    return tuple(
        sizes.broadcast(shape[axis] for shape in shapes if len(shape) >= -axis)
        for axis in range(-max(map(len, shapes), default=0), 0)
    )


def padded(shape: Shape, rank: int) -> Shape:
    """With the leading axes of size 1 that broadcasting would add."""
    return (1,) * (rank - len(shape)) + shape


def reduced_axes(op: ops.Reduce, known: Known) -> set[int]:
    rank = len(known.shape(op.operands[0]))
    if op.axes is None:
        return set(range(rank))
    if not (given := known.integers(op.axes)):
        raise Unknowable  # no axes means all of them to some hosts, and none to others
    return {from_front(axis, rank) for axis in given}


def permutation(op: ops.Transpose, known: Known) -> tuple[int, ...]:
    if len(op.perm) != len(known.shape(op.operands[0])):
        raise Unknowable
    return op.perm


def shape_of(value: Value, known: Known, require: Require) -> Partial:
    node = value.producer
    assert node
    is_first = value is node.outputs[0]
    match op := node.meaning:
        case ops.Gather():
            shape, positions = map(known.shape, op.operands)
            axis = from_front(known.integers(op.axis)[0], len(shape))
            return *shape[:axis], *positions, *shape[axis + 1 :]
        case ops.Indexing():
            return _block(value, op, known)
        case ops.Normalization() if is_first or value is op.total:
            return known.shape(op.operands[0])
        case ops.Embedding():
            table, ids = map(known.shape, op.operands)
            return ids[:1] if list(node.outputs).index(value) == 1 else (*ids, table[-1])
        case ops.Recurrence(obstacle=None):
            return _recurrence(op, known, require)[0 if is_first else 1 :]
        case _ if not is_first:
            raise Unknowable
        case ops.Reshape():
            return _reshape(op, known, require)
        case ops.Concat():
            return _concat(op, known, require)
        case ops.TaggedCall():
            return _call(op, known, require)
        case ops.Convolution(is_channels_first=True, operands=[x, weight, *_]):
            return _convolved(op, x, known.shape(weight), known)
        case ops.QuantizedMatMul():
            return *known.shape(op.operands[0])[:-1], op.n
        case ops.QuantizedEmbedding():
            return *known.shape(op.operands[1]), op.width
        case ops.Multiplying():
            found = contraction.contraction(node, known)
            if isinstance(op, ops.MatMul):  # an einsum may broadcast the axis that it sums
                require(*(each.size("k") for each in found.operands))
            return found.shape
    return _without_equations(op, known)


def _without_equations(op: Meaning, known: Known) -> Partial:
    match op:
        case ops.Elementwise():
            return broadcast(map(known.shape, op.operands))
        case ops.SizeOf():
            return ()
        case ops.ShapeOf():
            return [len(items.measured(op, known))]
        case ops.Fill():
            return known.shape(op.like) if op.like else _natural(known.sizes(op.shape))
        case ops.Range():
            return _range(op, known)
        case ops.GatherElements():
            return known.shape(op.operands[1])
    shape = known.shape(op.operands[0]) if op.operands else None
    match op:
        case _ if shape is None:
            raise Unknowable
        case ops.SameShape() | ops.Clip() | ops.LeakyRelu() | ops.HardSigmoid() | ops.HardSwish():
            return shape
        case ops.Resizing(is_channels_first=False):
            return shape[0], *_natural(known.sizes(op.target)), shape[-1]
        case ops.Pooling(is_channels_first=False):
            return shape[0], *[None] * (len(shape) - 2), shape[-1]
        case ops.Resizing(is_scaled=False):
            return _natural(known.sizes(op.target))
        case ops.Pooling() | ops.Upsample():
            return *shape[:2], *[None] * (len(shape) - 2)
        case ops.Pad() if len(op.pads) == 2 * len(shape):
            sides = zip(shape, op.pads, op.pads[len(shape) :], strict=False)
            return [None if before or after else size for size, before, after in sides]
        case ops.Convolution():
            return shape[0], *[None] * (len(shape) - 1)
        case ops.Transpose():
            return [shape[axis] for axis in permutation(op, known)]
        case ops.Flatten():
            return sizes.product(shape[: op.axis]), sizes.product(shape[op.axis :])
        case ops.Squeeze():
            return _squeezed(shape, known.integers(op.axes))
        case ops.Unsqueeze():
            return _unsqueezed(shape, known.integers(op.axes))
        case ops.Stack():
            axis = from_front(op.axis, len(shape) + 1)
            return *shape[:axis], len(op.operands), *shape[axis:]
        case ops.Expand():
            return _natural(broadcast([shape, known.sizes(op.shape)]))
        case ops.Tile():
            pairs = zip(shape, known.sizes(op.times), strict=True)
            return _natural(tuple(size * times for size, times in pairs))
        case ops.Reduce():
            axes = reduced_axes(op, known)
            kept = (1 if axis in axes else size for axis, size in enumerate(shape))
            return [size for axis, size in enumerate(kept) if op.keeps_axes or axis not in axes]
        case ops.GatherNd():
            *leading, depth = known.shape(op.operands[1])
            return *leading, *shape[op.batch_axes + fixed(depth) :]
        case ops.HostAttention():
            return _attention(op, shape[:-1], known)
        case ops.CachingAttention() if min(op.heads, op.kv_heads) > 0:
            held = op.heads + (2 * op.kv_heads if len(op.parts) == 1 else 0)
            return *shape[:-1], known.equations.quotient(shape[-1] * op.heads, held)
    raise Unknowable


def _convolved(op: ops.Convolution, x: Value, weight: Shape, known: Known) -> Partial:
    """The filter alone tells the rank and the channels."""
    is_transposed = isinstance(op, ops.TransposedConvolution)
    filters = weight[1] * (op.groups or 1) if is_transposed else weight[0]
    return known.shape(x)[0] if known.has_shape(x) else None, filters, *[None] * (len(weight) - 2)


def _natural(given: Shape) -> Partial:
    return [size if sizes.is_natural(size) else None for size in given]


def _reshape(op: ops.Reshape, known: Known, require: Require) -> Partial:
    x, wanted = op.operands[0], list(known.sizes(op.operands[1]))
    if op.zero_copies:
        wanted = [known.shape(x)[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    result = list(_natural(tuple(wanted)))
    rest = sizes.product(size for size in result if size is not None)
    if not known.has_shape(x) or rest == 0 or result.count(None) > wanted.count(-1):
        return result
    count = sizes.product(known.shape(x))
    if -1 in wanted:
        result[wanted.index(-1)] = sizes.ratio(count, rest)
    else:
        require(rest, count)
    return result


def _concat(op: ops.Concat, known: Known, require: Require) -> Partial:
    shapes = [known.shape(each) for each in op.operands]
    # ONNX Runtime passes over an operand without elements, whatever its shape.
    shapes = [shape for shape in shapes if 0 not in shape] or shapes
    axis = from_front(op.axis, len(shapes[-1]))
    result = []
    for position, found in enumerate(zip(*shapes, strict=True)):
        for size in found if position != axis else ():
            require(found[-1], size)
        numbers = [size for size in found if isinstance(size, int)]
        result.append(sizes.total(found) if position == axis else [*numbers, found[-1]][0])
    return result


def _call(call: ops.TaggedCall, known: Known, require: Require) -> Partial:
    op, (x, *others) = call.op, call.operands
    if not isinstance(op, Op) or op.format.is_left or op.format.stack or op.transposed:
        raise Unknowable
    shape = known.shape(x)
    require(op.format.k, shape[-1])
    return broadcast([(*shape[:-1], op.format.n), *map(known.shape, others[-1:] * op.residual)])


def _recurrence(op: ops.Recurrence, known: Known, require: Require) -> Shape:
    """The shape of the first output. A final state lacks its first axis."""
    steps, batch, _ = known.shape(op.operands[0])
    for value, axis in ((op.lengths, 0), (op.initial_h, 1), (op.initial_c, 1)):
        if value and known.has_shape(value):
            require(batch, known.shape(value)[axis])
    return steps, 2 if op.direction == "bidirectional" else 1, batch, op.units


def _squeezed(shape: Shape, axes: Sequence[int]) -> Partial:
    if not axes:
        return [size for size in map(fixed, shape) if size != 1]
    dropped = {from_front(axis, len(shape)) for axis in axes}
    return [size for axis, size in enumerate(shape) if axis not in dropped]


def _unsqueezed(shape: Shape, axes: Sequence[int]) -> Partial:
    result = list(shape)
    for axis in sorted({from_front(axis, len(shape) + len(axes)) for axis in axes}):
        result.insert(axis, 1)
    return result


def _range(op: ops.Range, known: Known) -> Partial:
    try:
        (start,), (stop,), (step,) = map(known.sizes, op.operands)
    except Unknowable:
        return [None]
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return [len(range(start, stop, step))]
    return _natural((stop - start,)) if step == 1 else [None]


def _block(value: Value, op: ops.Indexing, known: Known) -> Partial:
    shape, block = known.shape(op.operands[0]), indexing.block_of(value, known)
    counts = {**dict(enumerate(shape)), **{axis: cut.length for axis, cut in block.cuts.items()}}
    return [1 if axis is None else counts[axis] for axis in block.axes]


def _attention(op: ops.HostAttention, leading: Shape, known: Known) -> Partial:
    if op.weight:
        return *leading, (op.widths or [fixed(known.shape(op.weight)[1]) // 3])[-1]
    if not op.value:
        raise Unknowable
    values = known.shape(op.value)
    if len(leading) == 3:
        return *leading, values[-1]
    kv_heads = 1 if len(values) == 4 else op.kv_heads
    return *leading, known.equations.quotient(values[-1] * op.heads, kv_heads)

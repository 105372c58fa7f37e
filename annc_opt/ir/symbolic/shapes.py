"""The shape that each kind of op gives, and the equations that it needs to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from annc_opt.ir import Node, Value
from annc_opt.ir.symbolic import contraction, indexing, items, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed, from_front
from annc_opt.ir.symbolic.sizes import Shape, Size
from kpgemm._ops.matmul import Op

# None is a size with no formula.
Partial = Sequence[Size | None]
Require = Callable[[Size, Size], None]

ELEMENTWISE = frozenset(
    (
        *items.ON_NUMBERS,
        *("elementwise", "square", "squared_difference", "erf", "erfc"),
        *("relu", "sigmoid", "tanh", "gelu", "swish"),
    )
)
_LIKE_FIRST = (
    "softmax",
    "triangle",
    "cumsum",
    "dropout",
    "batch_norm",
    "bias_gelu",
    "alias",
    "like_first",
)
_REDUCTIONS = ("mean", "sum", "product", "largest", "reduce")


def broadcast(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    return tuple(
        sizes.broadcast(shape[axis] for shape in shapes if len(shape) >= -axis)
        for axis in range(-max(map(len, shapes), default=0), 0)
    )


def padded(shape: Shape, rank: int) -> Shape:
    """With the leading axes of size 1 that broadcasting would add."""
    return (1,) * (rank - len(shape)) + shape


def reduced_axes(node: Node, known: Known) -> set[int]:
    rank, axes = len(known.shape(node.operands[0])), node.attrs["axes"]
    if axes is None:
        return set(range(rank))
    if not (given := known.integers(axes)):
        raise Unknowable  # no axes means all of them to some hosts, and none to others
    return {from_front(axis, rank) for axis in given}


def permutation(node: Node, known: Known) -> tuple[int, ...]:
    order: tuple[int, ...] = node.attrs["perm"]
    if len(order) != len(known.shape(node.operands[0])):
        raise Unknowable
    return order


def added_axes(node: Node, known: Known) -> set[int]:
    """Where an `unsqueeze` op's result has its new axes."""
    axes = known.integers(node.attrs["axes"])
    return {from_front(axis, len(known.shape(node.operands[0])) + len(axes)) for axis in axes}


def shape_of(value: Value, known: Known, require: Require) -> Partial:
    node = value.producer
    assert node
    if node.kind in _OF_ANY_OUTPUT:
        return _OF_ANY_OUTPUT[node.kind](value, node, known)
    if value is not node.outputs[0]:
        raise Unknowable
    if node.kind in ELEMENTWISE:
        return broadcast(map(known.shape, node.operands))
    if node.kind in _LIKE_FIRST:
        return known.shape(node.operands[0])
    if node.kind in _WITH_EQUATIONS:
        return _WITH_EQUATIONS[node.kind](node, known, require)
    if node.kind in _PLAIN:
        return _PLAIN[node.kind](node, known)
    raise Unknowable


def _natural(given: Shape) -> Partial:
    return [size if sizes.is_natural(size) else None for size in given]


def _reshape(node: Node, known: Known, require: Require) -> Partial:
    x, wanted = node.operands[0], list(known.sizes(node.operands[1]))
    if node.attrs.get("zero_copies"):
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


def _concat(node: Node, known: Known, require: Require) -> Partial:
    shapes = [known.shape(each) for each in node.operands]
    # ONNX Runtime passes over an operand without elements, whatever its shape.
    shapes = [shape for shape in shapes if 0 not in shape] or shapes
    axis = from_front(node.attrs["axis"], len(shapes[-1]))
    result = []
    for position, found in enumerate(zip(*shapes, strict=True)):
        for size in found if position != axis else ():
            require(found[-1], size)
        numbers = [size for size in found if isinstance(size, int)]
        result.append(sizes.total(found) if position == axis else [*numbers, found[-1]][0])
    return result


def _contraction(node: Node, known: Known, require: Require) -> Partial:
    found = contraction.contraction(node, known)
    if node.kind == "matmul":  # an einsum may broadcast the axis that it sums
        require(*(each.size("k") for each in found.operands))
    return found.shape


def _call(node: Node, known: Known, require: Require) -> Partial:
    op, (x, *others) = node.attrs["op"], node.operands
    if not isinstance(op, Op) or op.format.is_left or op.format.stack or op.transposed:
        raise Unknowable
    shape = known.shape(x)
    require(op.format.k, shape[-1])
    return broadcast([(*shape[:-1], op.format.n), *map(known.shape, others[-1:] * op.residual)])


def _conv(node: Node, known: Known) -> Partial:
    batch, *others = known.shape(node.operands[0])
    return batch, *[None] * len(others)


def _transpose(node: Node, known: Known) -> Partial:
    shape = known.shape(node.operands[0])
    return [shape[axis] for axis in permutation(node, known)]


def _flatten(node: Node, known: Known) -> Partial:
    shape, axis = known.shape(node.operands[0]), node.attrs["axis"]
    return sizes.product(shape[:axis]), sizes.product(shape[axis:])


def _squeeze(node: Node, known: Known) -> Partial:
    shape = known.shape(node.operands[0])
    if not (axes := known.integers(node.attrs["axes"] or ())):
        return [size for size in map(fixed, shape) if size != 1]
    dropped = {from_front(axis, len(shape)) for axis in axes}
    return [size for axis, size in enumerate(shape) if axis not in dropped]


def _unsqueeze(node: Node, known: Known) -> Partial:
    shape = list(known.shape(node.operands[0]))
    for axis in sorted(added_axes(node, known)):
        shape.insert(axis, 1)
    return shape


def _stack(node: Node, known: Known) -> Partial:
    shape = known.shape(node.operands[0])
    axis = from_front(node.attrs["axis"], len(shape) + 1)
    return *shape[:axis], len(node.operands), *shape[axis:]


def _expand(node: Node, known: Known) -> Partial:
    wanted = known.sizes(node.attrs["shape"])
    return _natural(broadcast([known.shape(node.operands[0]), wanted]))


def _tile(node: Node, known: Known) -> Partial:
    pairs = zip(known.shape(node.operands[0]), known.sizes(node.attrs["times"]), strict=True)
    return _natural(tuple(size * times for size, times in pairs))


def _fill(node: Node, known: Known) -> Partial:
    like = node.attrs.get("like")
    return known.shape(like) if like else _natural(known.sizes(node.attrs["shape"]))


def _range(node: Node, known: Known) -> Partial:
    try:
        (start,), (stop,), (step,) = map(known.sizes, node.operands)
    except Unknowable:
        return [None]
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return [len(range(start, stop, step))]
    return _natural((stop - start,)) if step == 1 else [None]


def _reduce(node: Node, known: Known) -> Partial:
    shape, axes = known.shape(node.operands[0]), reduced_axes(node, known)
    if node.attrs["keeps_axes"]:
        return [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _gather_nd(node: Node, known: Known) -> Partial:
    shape, (*leading, depth) = map(known.shape, node.operands)
    return *leading, *shape[node.attrs["batch_axes"] + fixed(depth) :]


def _gather(value: Value, node: Node, known: Known) -> Partial:
    shape, positions = map(known.shape, node.operands)
    axis = from_front(known.integers(node.attrs["axis"])[0], len(shape))
    return *shape[:axis], *positions, *shape[axis + 1 :]


def _block(value: Value, node: Node, known: Known) -> Partial:
    shape, block = known.shape(node.operands[0]), indexing.block_of(value, known)
    counts = {**dict(enumerate(shape)), **{axis: cut.length for axis, cut in block.cuts.items()}}
    return [1 if axis is None else counts[axis] for axis in block.axes]


def _norm(value: Value, node: Node, known: Known) -> Partial:
    if value not in (node.outputs[0], node.attrs.get("sum")):
        raise Unknowable
    return known.shape(node.operands[0])


def _attention(node: Node, known: Known) -> Partial:
    *leading, _ = known.shape(node.operands[0])
    attrs = node.attrs
    if attrs["weight"]:
        return *leading, (attrs["widths"] or [fixed(known.shape(attrs["weight"])[1]) // 3])[-1]
    if not attrs["value"]:
        raise Unknowable
    values = known.shape(attrs["value"])
    if len(leading) == 3:
        return *leading, values[-1]
    kv_heads = 1 if len(values) == 4 else attrs["kv_heads"]
    return *leading, known.equations.quotient(values[-1] * attrs["heads"], kv_heads)


def _embedding(value: Value, node: Node, known: Known) -> Partial:
    """ONNX Runtime's op, whose second output counts the tokens of each sequence."""
    table, ids = map(known.shape, node.operands)
    return ids[:1] if list(node.outputs).index(value) == 1 else (*ids, table[-1])


_WITH_EQUATIONS: dict[str, Callable[[Node, Known, Require], Partial]] = {
    "reshape": _reshape,
    "concat": _concat,
    "call": _call,
    **dict.fromkeys(contraction.KINDS, _contraction),
}
_PLAIN: dict[str, Callable[[Node, Known], Partial]] = {
    "shape": lambda node, known: [len(items.measured(node, known))],
    "size": lambda node, known: (),
    "conv": _conv,
    "transpose": _transpose,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "stack": _stack,
    "expand": _expand,
    "tile": _tile,
    "fill": _fill,
    "range": _range,
    "attention": _attention,
    "gather_nd": _gather_nd,
    "gather_elements": lambda node, known: known.shape(node.operands[1]),
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
_OF_ANY_OUTPUT: dict[str, Callable[[Value, Node, Known], Partial]] = {
    **dict.fromkeys(indexing.KINDS, _block),
    "gather": _gather,
    "norm": _norm,
    "embedding": _embedding,
}
KINDS = frozenset((*ELEMENTWISE, *_LIKE_FIRST, *_WITH_EQUATIONS, *_PLAIN, *_OF_ANY_OUTPUT))

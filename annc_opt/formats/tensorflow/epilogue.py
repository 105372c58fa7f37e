"""What follows a product and can go into its call, or be folded into its weight."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from annc_opt.formats.tensorflow.activations import find_activation
from annc_opt.formats.tensorflow.constants import (
    ARITHMETIC_OPS,
    FLOAT32,
    Constant,
    Shape,
    compute,
    literal,
)
from annc_opt.formats.tensorflow.contraction import Contraction
from annc_opt.formats.tensorflow.graph import Frame, Node, Output

_MAX_STEPS = 16
# A larger or smaller scale could take a weight out of range although the product stays in it.
_SCALE_RANGE = (2.0**-30, 2.0**30)
_BATCH_NORM_OPS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_ONE = literal(np.float32(1))


@dataclass(frozen=True)
class Epilogue:
    """activation(product * scale + bias + residual), then the Reshapes found on the way."""

    nodes: tuple[Node, ...]  # all that it replaces, from the product to the result
    rank: int  # of the result, at the least
    features: Shape | None  # the last axes of the result, where they hold just the n features
    reshapes: tuple[Node, ...] = ()
    scale: Constant | None = None  # shaped (n,)
    shift: Constant | None = None  # the bias, shaped (n,), where it is constant
    bias: Output | None = None  # the bias, where the graph already holds it
    operands: tuple[Output, ...] = ()  # the inputs that scale and shift came by
    residual: Output | None = None
    activation: str | None = None

    @property
    def has_bias(self) -> bool:
        return bool(self.bias or self.shift)


class Fuser:
    """Finds the epilogues of one frame. No node goes to two of them."""

    def __init__(self, frame: Frame) -> None:
        self._in_function = frame.function is not None
        self._consumers = _readers(frame)
        self._claimed: set[Node] = set()

    def epilogue(self, node: Node, product: Contraction, fold_scales: bool) -> Epilogue:
        def may_fuse(other: Node) -> bool:
            return other not in self._claimed and other.proto.device == node.proto.device

        features = (product.n, 1) if product.is_left else (product.n,)
        best = state = Epilogue(
            (node,), product.rank, features if product.split is None else product.split
        )
        for _ in range(_MAX_STEPS):
            readers = self._consumers[state.nodes[-1]]
            if len(readers) != 1 or not may_fuse(readers[0]):
                break
            after = self._step(state, readers[0], product, fold_scales)
            if after is None:
                break
            state = replace(after, nodes=(*state.nodes, readers[0]))
            if readers[0].op not in ("Reshape", "Identity"):
                best = state
        if found := find_activation(state.nodes[-1], self._consumers, may_fuse):
            best = replace(state, activation=found[0], nodes=(*state.nodes, *found[1]))
        self._claimed.update(best.nodes)
        return best

    def _step(
        self, state: Epilogue, node: Node, product: Contraction, fold_scales: bool
    ) -> Epilogue | None:
        at = next((i for i, each in enumerate(node.inputs) if each.node is state.nodes[-1]), None)
        others = [each for i, each in enumerate(node.inputs) if i != at]
        if at is None:
            return None
        # In a main graph, an Identity is how a tensor is given a name to be fetched by.
        if node.op == "Identity" and self._in_function:
            return state
        if node.op == "Reshape" and at == 0 and len(others) == 1:
            return None if state.residual else _reshaped(state, node, product)
        if node.op in _BATCH_NORM_OPS and not self._only_first_output_is_read(node):
            return None
        try:
            folded = _affine(state, node, at, others)
            if folded and (folded.scale is state.scale or (fold_scales and _is_tame(folded.scale))):
                _ = folded.scale and scaled_weight(product, folded.scale).swap_last_axes()
                return folded
        except ValueError:
            pass
        return _added(state, node, at, others, product)

    def _only_first_output_is_read(self, node: Node) -> bool:
        edges = (each for reader in self._consumers[node] for each in reader.inputs)
        return all(not e.position and e.port in ("", "y") for e in edges if e.node is node)


def scaled_weight(product: Contraction, scale: Constant | None) -> Constant:
    if scale is None:
        return product.weight
    return compute("Mul", product.weight, scale.reshape((-1, 1)) if product.is_left else scale)


def is_computed(constant: Constant) -> bool:
    return any(step.op in ARITHMETIC_OPS for step in constant.steps())


def gradient_only_inputs(node: Node, consumers: Mapping[Node, Sequence[Node]]) -> range:
    """tf.custom_gradient hands the function's inputs to an IdentityN, after its results."""
    if node.op != "IdentityN" or "_gradient_op_type" not in node.proto.attr:
        return range(0)
    read = [e.position for reader in consumers[node] for e in reader.inputs if e.node is node]
    return range(max(read, default=0) + 1, len(node.inputs))


def _readers(frame: Frame) -> dict[Node, list[Node]]:
    consumers = frame.consumers()
    for node in frame.nodes:
        for at in gradient_only_inputs(node, consumers):
            consumers[node.inputs[at].node].remove(node)
    for node, readers in consumers.items():
        consumers[node] = [each for each in readers if each.role is node.role or each is frame.exit]
    return consumers


def _reshaped(state: Epilogue, node: Node, product: Contraction) -> Epilogue:
    """Whatever is done to each element or each feature can be done before a Reshape."""
    sizes = _last_sizes(node.inputs[1])
    tails = (tuple(sizes[at:]) for at in reversed(range(len(sizes))))
    features = next((t for t in tails if min(t) > 0 and math.prod(t) == product.n), None)
    return replace(
        state,
        rank=len(sizes),
        features=None if product.is_left else features,
        reshapes=(*state.reshapes, node),
    )


def _last_sizes(shape: Output) -> list[int]:
    """As many of a shape's last entries as are certain to exist; -1 for an unknown one."""

    def sizes(output: Output) -> list[int] | None:
        value = output.constant
        return value.evaluate().ravel().tolist() if value and not value.sources else None

    if (whole := sizes(shape)) is not None:
        return whole
    if shape.node.op == "Pack" and not shape.node.values:
        return [size for each in shape.node.inputs for size in sizes(each) or [-1]]
    if shape.node.op == "ConcatV2" and len(shape.node.inputs) > 1 and not shape.node.values:
        return sizes(shape.node.inputs[-2]) or []
    return []


def _affine(state: Epilogue, node: Node, at: int, others: Sequence[Output]) -> Epilogue | None:
    """The state after a node that scales or shifts each feature by a constant."""
    terms = _scale_and_shift(node, at, [each.constant for each in others])
    if terms is None or state.features is None or (state.bias and not state.shift):
        return None
    factor, offset = (term and _per_feature(term, state.features, state.rank) for term in terms)
    if factor and state.residual:
        return None
    scale, shift = state.scale, state.shift
    if factor:
        scale = compute("Mul", scale, factor) if scale else factor
        shift = shift and compute("Mul", shift, factor)
    if offset:
        shift = compute("AddV2", shift, offset) if shift else offset
    # A bias that is added just as it is stored needs no folding.
    given = others[0].constant if len(others) == 1 and not state.shift else None
    is_stored = shift and given and given is terms[1] and given.size == shift.size
    bias = others[0] if is_stored and given and not is_computed(given) else None
    return replace(state, scale=scale, shift=shift, bias=bias, operands=(*state.operands, *others))


def _scale_and_shift(
    node: Node, at: int, others: Sequence[Constant | None]
) -> tuple[Constant | None, Constant | None] | None:
    constants = [each for each in others if each and each.dtype == FLOAT32]
    if len(constants) < len(others) or node.attr("data_format").s not in (b"", b"NHWC"):
        return None
    match node.op, at, constants:
        case ("Add" | "AddV2", _, [c]) | ("BiasAdd", 0, [c]):
            return None, c
        case "Sub", 0, [c]:
            return None, compute("Neg", c)
        case "Sub", 1, [c]:
            return compute("Neg", _ONE), c
        case "Mul", _, [c]:
            return c, None
        case "RealDiv", 0, [c]:
            return compute("Reciprocal", c), None
        case op, 0, [gamma, beta, mean, variance] if op in _BATCH_NORM_OPS:
            attrs = node.proto.attr
            if "is_training" not in attrs or attrs["is_training"].b:
                return None
            epsilon = literal(np.float32(attrs["epsilon"].f if "epsilon" in attrs else 1e-4))
            factor = compute("Mul", compute("Rsqrt", compute("AddV2", variance, epsilon)), gamma)
            return factor, compute("Sub", beta, compute("Mul", mean, factor))
    return None


def _per_feature(value: Constant, features: Shape, rank: int) -> Constant:
    """One number for each feature. ValueError if the value varies otherwise, or adds axes."""
    extra = max(len(value.shape) - len(features), 0)
    if len(value.shape) > rank or any(size != 1 for size in value.shape[:extra]):
        raise ValueError("not one number for each feature")
    shape = value.shape[extra:]
    if np.broadcast_shapes(shape, features) != features:
        raise ValueError("not one number for each feature")
    if value.size < math.prod(features):
        value = value.reshape(shape).broadcast(features)
    return value.reshape((-1,))


def _is_tame(scale: Constant | None) -> bool:
    magnitudes = np.abs(scale.evaluate()) if scale else np.ones(1)
    low, high = _SCALE_RANGE
    return bool(np.all((magnitudes == 0) | ((low <= magnitudes) & (magnitudes <= high))))


def _added(
    state: Epilogue, node: Node, at: int, others: Sequence[Output], product: Contraction
) -> Epilogue | None:
    """The state after adding a value that is not folded."""
    if len(others) != 1:
        return None
    ends_in_n = state.features == (product.n,) and not product.is_left
    if node.op == "BiasAdd" and at == 0 and node.attr("data_format").s in (b"", b"NHWC"):
        # BiasAdd demands as many values as there are features, unless a residual widened them.
        fits = ends_in_n and not state.has_bias and not (state.residual and product.n == 1)
        return replace(state, bias=others[0]) if fits else None
    if node.op not in ("Add", "AddV2", "AddN") or state.residual or product.split is not None:
        return None
    # The residual has the final shape, so x must be able to take that shape instead.
    can_reshape_x = ends_in_n and not product.transposed and not product.stack
    if state.reshapes and not (can_reshape_x and len(state.reshapes) == 1):
        return None
    return replace(state, residual=others[0])

"""The nodes around a product that can go into its call, or be folded into its weight."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from annc_opt.formats.tensorflow.analysis.activations import find_activation
from annc_opt.formats.tensorflow.analysis.affine import (
    BATCH_NORM_OPS,
    UNCHANGED,
    Affine,
    affine,
    has_features_last,
)
from annc_opt.formats.tensorflow.analysis.constants import (
    Constant,
    Shape,
    compute,
    vector_times_matrix,
)
from annc_opt.formats.tensorflow.analysis.contraction import Contraction
from annc_opt.formats.tensorflow.analysis.graph import Frame, Node, Output, Role

_MAX_STEPS = 16
# A shift of x that is folded cancels after the sum instead of before it, which costs accuracy.
_MAX_INPUT_SHIFT = 4.0


@dataclass(frozen=True)
class Fusion:
    """activation(x @ weight + bias + residual), then the Reshapes found on the way."""

    nodes: tuple[Node, ...]  # all that it replaces, the result last
    x: Output
    weight: Constant  # with the scales folded in
    rank: int  # of the result, at the least
    features: Shape | None  # the last axes of the result, where they hold just the n features
    reshapes: tuple[Node, ...] = ()
    before: Affine = UNCHANGED  # what was done to x
    after: Affine = UNCHANGED  # its shift is the whole bias, where that is constant
    bias: Output | None = None  # the bias, where the graph already holds it
    residual: Output | None = None
    activation: str | None = None

    @property
    def has_bias(self) -> bool:
        return bool(self.bias or self.after.shift)

    @property
    def folded_bias(self) -> Constant | None:
        return None if self.bias else self.after.shift


class Fuser:
    """Finds the fusions of one frame, in the order of its products. No node goes to two."""

    def __init__(self, frame: Frame) -> None:
        self._in_function = frame.function is not None
        self._consumers = _readers(frame)
        self._claimed: set[Node] = set()

    def fuse(self, node: Node, product: Contraction, fold_scales: bool) -> Fusion:
        state = Fusion((node,), product.x, product.weight, product.rank, product.features)
        if fold_scales and product.takes_rows:
            with contextlib.suppress(ValueError):
                state = self._with_input_folded(node, product, state)
        if product.y_order:
            self._claimed.update(state.nodes)
            return state

        best = state
        for _ in range(_MAX_STEPS):
            readers = self._consumers[state.nodes[-1]]
            if len(readers) != 1 or not self._may_fuse(readers[0], node):
                break
            after = self._step(state, readers[0], product, fold_scales)
            if after is None:
                break
            state = replace(after, nodes=(*state.nodes, readers[0]))
            if readers[0].op not in ("Reshape", "Identity"):
                best = state
        found = find_activation(state.nodes[-1], self._consumers, lambda n: self._may_fuse(n, node))
        if found:
            best = replace(state, activation=found[0], nodes=(*state.nodes, *found[1]))
        self._claimed.update(best.nodes)
        return best

    def _may_fuse(self, node: Node, product: Node) -> bool:
        return node not in self._claimed and node.proto.device == product.proto.device

    def _passes_through(self, node: Node) -> bool:
        """In a main graph, an Identity is how a tensor gets a name to be fetched by."""
        return node.op == "Identity" and self._in_function and len(node.inputs) == 1

    def _with_input_folded(self, node: Node, product: Contraction, state: Fusion) -> Fusion:
        """(x * scale + shift) @ w is x @ (scale * w) + shift @ w."""
        x, nodes, before = product.x, [node], UNCHANGED
        for _ in range(_MAX_STEPS):
            maker = x.node
            variable = [at for at, each in enumerate(maker.inputs) if not each.constant]
            is_private = self._consumers[maker] == nodes[:1] and self._may_fuse(maker, node)
            if not is_private or len(variable) != 1 or maker.op in BATCH_NORM_OPS:
                break
            try:
                step = UNCHANGED if self._passes_through(maker) else affine(maker, variable[0])
                before = UNCHANGED.then(step.per_feature((product.k,), 1)).then(before)
            except ValueError:
                break
            x, nodes = maker.inputs[variable[0]], [maker, *nodes]
        # The constants may have been what widened x to k features.
        if not before.scale or _last_size(x) != product.k:
            return state
        if before.shift and not np.abs(before.shift.evaluate()).max() <= _MAX_INPUT_SHIFT:
            return state
        return replace(
            state,
            nodes=tuple(nodes),
            x=x,
            weight=compute("Mul", product.weight, before.scale.reshape((-1, 1))),
            before=before,
            after=Affine(shift=before.shift and vector_times_matrix(before.shift, product.weight)),
        )

    def _step(
        self, state: Fusion, node: Node, product: Contraction, fold_scales: bool
    ) -> Fusion | None:
        at = next((i for i, each in enumerate(node.inputs) if each.node is state.nodes[-1]), None)
        if at is None or (node.op in BATCH_NORM_OPS and not self._only_first_output_is_read(node)):
            return None
        if self._passes_through(node):
            return state
        if node.op == "Reshape" and at == 0 and len(node.inputs) == 2:
            return None if state.residual else _reshaped(state, node, product)
        with contextlib.suppress(ValueError):
            return _folded(state, node, at, product, fold_scales)
        return _added(state, node, at, product) if len(node.inputs) == 2 else None

    def _only_first_output_is_read(self, node: Node) -> bool:
        edges = (each for reader in self._consumers[node] for each in reader.inputs)
        return all(not e.position and e.port in ("", "y") for e in edges if e.node is node)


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
        consumers[node] = [each for each in readers if each.role is not Role.IDLE]
    return consumers


def _folded(state: Fusion, node: Node, at: int, product: Contraction, fold_scales: bool) -> Fusion:
    """The state after a node that scales or shifts each feature; ValueError for any other."""
    given = affine(node, at)
    is_barred = given.scale and (state.residual or not fold_scales)
    if is_barred or state.features is None or (state.bias and not state.after.shift):
        raise ValueError("it cannot be folded here")
    step = given.per_feature(state.features, state.rank)
    weight = state.weight
    if step.scale:
        weight = compute("Mul", weight, step.scale.reshape((-1, 1) if product.is_left else (-1,)))
    # A bias that is added just as it is stored needs no folding.
    shift = None if state.after.shift else given.shift
    is_stored = shift and shift.size == product.n and not shift.is_computed
    bias = node.inputs[1 - at] if is_stored else None
    return replace(state, weight=weight, after=state.after.then(step), bias=bias)


def _added(state: Fusion, node: Node, at: int, product: Contraction) -> Fusion | None:
    """The state after adding a value that is not folded."""
    other = node.inputs[1 - at]
    ends_in_n = state.features == (product.n,) and not product.is_left
    if node.op == "BiasAdd" and at == 0 and has_features_last(node):
        # BiasAdd demands as many values as there are features, unless a residual widened them.
        fits = ends_in_n and not state.has_bias and not (state.residual and product.n == 1)
        return replace(state, bias=other) if fits else None
    if node.op not in ("Add", "AddV2", "AddN") or state.residual or product.split is not None:
        return None
    # The residual has the final shape, so x must be able to take that shape instead.
    can_reshape_x = ends_in_n and not product.transposed and not product.stack
    if state.reshapes and not (can_reshape_x and len(state.reshapes) == 1):
        return None
    return replace(state, residual=other)


def _reshaped(state: Fusion, node: Node, product: Contraction) -> Fusion:
    """Whatever is done to each element or each feature can be done before a Reshape."""
    sizes = _last_entries(node.inputs[1])
    tails = (tuple(sizes[at:]) for at in reversed(range(len(sizes))))
    features = next((t for t in tails if min(t) > 0 and math.prod(t) == product.n), None)
    return replace(
        state,
        rank=len(sizes),
        features=None if product.is_left else features,
        reshapes=(*state.reshapes, node),
    )


def _last_entries(shape: Output) -> list[int]:
    """As many of a shape's last entries as are certain to exist; -1 for an unknown one."""

    def entries(output: Output) -> list[int] | None:
        value = output.constant
        return value.evaluate().ravel().tolist() if value and not value.sources else None

    if (whole := entries(shape)) is not None:
        return whole
    if shape.node.op == "Pack":
        return [size for each in shape.node.inputs for size in entries(each) or [-1]]
    if shape.node.op == "ConcatV2" and len(shape.node.inputs) > 1:
        return entries(shape.node.inputs[-2]) or []
    return []


def _last_size(x: Output) -> int | None:
    """Of the tensor's last axis, as TensorFlow noted it when it wrote the graph."""
    shapes = x.node.attr("_output_shapes").list.shape
    is_noted = len(shapes) == 1 and shapes[0].dim
    return int(shapes[0].dim[-1].size) if is_noted else None

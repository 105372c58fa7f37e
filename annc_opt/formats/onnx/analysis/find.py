"""Finds every matrix product, and decides whether it is safe to pack."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from onnx import FunctionProto, TensorProto

from annc_opt.formats.onnx.analysis import einsum
from annc_opt.formats.onnx.analysis.constants import QUANTIZED, Constants, Opaque, not_float32
from annc_opt.formats.onnx.analysis.einsum import UNKNOWN_RANK, Moves
from annc_opt.formats.onnx.analysis.epilogue import CONSTANT_SCALE, Fused, Fuser, Geometry
from annc_opt.formats.onnx.analysis.index import Index, Node, Value
from annc_opt.formats.onnx.analysis.views import Constant, Shape
from annc_opt.formats.onnx.edit import origins
from annc_opt.formats.onnx.io.protos import (
    Damage,
    all_nodes,
    attribute,
    last_change,
    op_of,
)
from annc_opt.formats.onnx.ops import form
from annc_opt.names import Names
from annc_opt.products import Finding, Product, Skip, Tagged

_NEWEST_OPSET = 29  # that we have read the definitions of
_GEMM_ANY_RANK_OPSET = 29
_PACKABLE = ("MatMul", "Gemm", "Einsum")
_RECURRENT = "the products inside a recurrent op belong to the host's own kernel"
_HOST_FUSED = "ONNX Runtime's optimizer has already fused it; pack the model before that step"
_OTHER_PRODUCTS = {
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _RECURRENT),
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul"), QUANTIZED),
    **{
        f"com.microsoft.{op}": QUANTIZED
        for op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits", "QGemm")
    },
    **{f"com.microsoft.{op}": _HOST_FUSED for op in ("Attention", "FusedGemm", "FusedMatMul")},
}
PRODUCT_OPS = frozenset((*_PACKABLE, *_OTHER_PRODUCTS))


@dataclass(frozen=True, slots=True)
class Match:
    """What it takes to rewrite a product."""

    product: Product
    x: Value
    before: Moves
    fused: Fused
    # Stock nodes follow the tagged one for these, so that the weight keeps its bits.
    after: Moves = field(default_factory=Moves)
    dropped_axis: int | None = None  # a vector is packed as a matrix
    alpha: float = 1.0
    addend: Value | None = None
    beta: float = 1.0


class Finder:
    def __init__(
        self,
        index: Index,
        constants: Constants,
        kept_functions: Iterable[tuple[FunctionProto, str]],
    ) -> None:
        self._index = index
        self._constants = constants
        self._fuser = Fuser(constants, index.opset)
        self._kept_functions = kept_functions
        self._matches: dict[str, Match] = {}

    def match(self, product: Product) -> Match:
        """Of a product that is among the findings."""
        return self._matches[product.name]

    @cached_property
    def findings(self) -> list[Finding]:
        findings = [found for node in self._index.nodes if (found := self._examine(node))]
        names = Names(finding.name for finding in findings)
        for function, reason in self._kept_functions:
            findings += [
                Skip(
                    names.fresh(f"{function.name}/{node.name or node.op_type}"),
                    f"it is in the function {function.name}, which must stay whole: {reason}",
                )
                for node in all_nodes(function.node)
                if op_of(node) in PRODUCT_OPS
            ]
        return findings

    def _examine(self, node: Node) -> Finding | None:
        if node.proto.domain == form.DOMAIN:
            op = form.read_tags(node.proto)
            return Tagged(node.name, (origins.weight_name(node.proto.input[1]),), op)
        if node.op in _OTHER_PRODUCTS:
            return Skip(node.name, _OTHER_PRODUCTS[node.op])
        if node.op not in _PACKABLE:
            return None
        if any(found.name in form.FORMAT_TAGS for found in node.proto.attribute):
            raise Damage(f"another tool has permuted the weight of {node.name!r}; use the original")
        match = self._match(node)
        if isinstance(match, str):
            return Skip(node.name, match)
        self._matches[node.name] = match
        return match.product

    def _match(self, node: Node) -> Match | str:
        """Gives the reason where there is no match."""
        if node.op == "Einsum" and len(node.inputs) != 2:
            return einsum.NO_PRODUCT
        a, b, result = node.input(0), node.input(1), node.result
        if not (a and b and result) or len(node.inputs) > (3 if node.op == "Gemm" else 2):
            raise Damage(f"the {node.op} node {node.name!r} has the wrong inputs or outputs")
        if self._constants.is_fixed(a) and self._constants.is_fixed(b):
            return "both operands are constant, so the host computes it once, at load"
        is_left = self._constants.is_fixed(a) or self._constants.origin(b) is None
        x, operand = (b, a) if is_left else (a, b)
        weight = self._constants.origin(operand)
        if not isinstance(weight, Constant):
            return weight.reason if isinstance(weight, Opaque) else "neither operand is constant"
        if reason := self._obstacle(node, weight):
            return reason

        fused = Fused(weight, [node], result)
        if any(step.kind == "scale" for step in weight.steps):
            fused.folded.append(CONSTANT_SCALE)
        plan = self._plan_einsum if node.op == "Einsum" else self._plan
        return plan(node, x, fused, is_left, fold=self._constants.is_private(operand))

    def _obstacle(self, node: Node, weight: Constant) -> str | None:
        opset = self._index.opset
        if opset < form.MIN_OPSET:
            return f"the model's opset is {opset}; {form.MIN_OPSET} or later is needed"
        if opset > _NEWEST_OPSET and last_change(node.proto, opset) > _NEWEST_OPSET:
            return f"{node.op} may mean something new in opset {opset}; upgrade annc-opt and onnx"
        if self._index.model.training_info:
            return "the model has a training graph, which may update its weights"
        if weight.element != TensorProto.FLOAT:
            return not_float32(weight.element)
        if weight.source.element in (TensorProto.INT8, TensorProto.UINT8):
            return QUANTIZED
        if not weight.size or not weight.shape:
            return "its weight is empty or a scalar"
        return None

    def _plan(self, node: Node, x: Value, fused: Fused, is_left: bool, fold: bool) -> Match | str:
        """A MatMul is a Gemm with no attributes and no addend."""
        is_matrix = node.op == "Gemm" and (is_left or self._index.opset < _GEMM_ANY_RANK_OPSET)

        def x_rank() -> int | None:
            return 2 if is_matrix else self._constants.shapes.rank(x)

        flips = [attribute(node.proto, name, 0) for name in ("transA", "transB")]
        flips_x, flips_weight = reversed(flips) if is_left else flips
        if flips_weight:
            fused.weight = fused.weight.transposed(_swapping_last_axes(len(fused.weight.shape)))
        is_vector = len(fused.weight.shape) == 1
        # Opset 11 brought negative axes.
        needs_rank = flips_x or (is_vector and (is_left or self._index.opset < 11))
        rank = x_rank() if needs_rank and (is_matrix or not self._constants.is_packed) else None
        if needs_rank and not rank:
            return UNKNOWN_RANK

        dropped_axis = None
        alpha, beta = attribute(node.proto, "alpha", 1.0), attribute(node.proto, "beta", 1.0)
        addend = node.input(2) if beta else None
        if is_vector:
            dropped_axis = max(rank - (2 if is_left else 1), 0) if rank else -1
            fused.weight = fused.weight.reshaped((1, -1) if is_left else (-1, 1))
        elif alpha == 1 and (beta == 1 or not addend):
            self._fuser.extend(fused, Geometry(is_left, fused.weight.shape, x_rank), addend, fold)
            addend = None
        x_axes = _swapping_last_axes(rank) if flips_x and rank else ()
        product = self._product(node, fused, is_left)
        return Match(product, x, Moves(x_axes), fused, Moves(), dropped_axis, alpha, addend, beta)

    def _plan_einsum(
        self, node: Node, x: Value, fused: Fused, is_first: bool, fold: bool
    ) -> Match | str:
        equation, sizes = attribute(node.proto, "equation", ""), self._constants.shapes.sizes(x)
        lowered = einsum.lower(equation, fused.weight, is_first, sizes)
        if isinstance(lowered, str):
            return lowered
        if self._constants.is_packed and isinstance(
            blind := einsum.lower(equation, fused.weight, is_first, None), str
        ):
            return blind
        fused.weight = lowered.weight
        if lowered.after == Moves():
            geometry = Geometry(lowered.is_left, fused.weight.shape, lambda: lowered.rank)
            self._fuser.extend(fused, geometry, None, fold)
        product = self._product(node, fused, lowered.is_left)
        return Match(product, x, lowered.before, fused, lowered.after)

    def _product(self, node: Node, fused: Fused, is_left: bool) -> Product:
        return Product(
            node.name,
            (self._constants.name_of(fused.weight),),
            is_left,
            fused.weight.shape,
            partial(_largest_magnitude, fused.weight),
            bias=fused.bias is not None,
            residual=fused.residual is not None,
            activation=fused.activation,
            folded=tuple(dict.fromkeys(fused.folded)),
            folding_rounds=fused.folding_rounds,
        )


def _largest_magnitude(weight: Constant) -> float:
    values = weight.read()
    return float(np.maximum(values.max(), -values.min()))


def _swapping_last_axes(rank: int) -> Shape:
    axes = range(rank)
    return (*axes[:-2], *reversed(axes[-2:]))

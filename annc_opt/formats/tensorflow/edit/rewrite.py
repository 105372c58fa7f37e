"""Replaces products with tagged calls on packed weights."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from annc_opt.formats.tensorflow.analysis.constants import FLOAT32, Constant, Source
from annc_opt.formats.tensorflow.analysis.dataflow import Use
from annc_opt.formats.tensorflow.analysis.find import Match, main_source
from annc_opt.formats.tensorflow.analysis.graph import Node, Output
from annc_opt.formats.tensorflow.edit.builder import Builder, numpy_dtype, type_code
from annc_opt.formats.tensorflow.edit.editor import Edit
from annc_opt.formats.tensorflow.edit.origin import Origin
from annc_opt.formats.tensorflow.edit.supply import NewTensor
from annc_opt.formats.tensorflow.ops.body import reference_function
from annc_opt.formats.tensorflow.ops.call import STEM, call_nodes
from annc_opt.products import Decision, Stored
from kpgemm import _packing
from kpgemm._format import Format
from kpgemm._ops.matmul import Op

PACKED_SUFFIX = "/packed"


def rewrite(
    edit: Edit, decisions: Sequence[Decision], matches: Mapping[str, Sequence[Match]]
) -> list[Stored]:
    rewriter = _Rewriter(edit)
    for decision in decisions:
        for match in matches[decision.product.name]:
            rewriter.replace(decision.product.name, match, decision.format)
    edit.finish()
    return rewriter.stored()


class _Rewriter:
    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._weights: dict[tuple[Constant, Format], NewTensor] = {}
        self._biases: dict[Constant, NewTensor] = {}
        self._unscaled: dict[NewTensor, Sequence[Source]] = {}  # the sources but for the scales
        self._ops: set[Op] = set()
        # For each packed weight: its products' names, their calls and the stock ops of those.
        self._calls: dict[NewTensor, list[tuple[str, Node, str]]] = defaultdict(list)

    def replace(self, name: str, match: Match, stored: Format) -> None:
        product, fusion, device = match.product, match.fusion, match.node.proto.device
        builder = Builder(match.frame, match.node.name, device, fusion.x.node, mark=f"{STEM}_")
        op = Op(
            stored,
            product.transposed,
            fusion.has_bias,
            bool(fusion.residual),
            fusion.activation,
        )
        if op not in self._ops:
            self._ops.add(op)
            function = reference_function(op)
            self._edit.functions[function.signature.name] = function

        x, stock_op, reshapes = fusion.x, product.stock_op, fusion.reshapes
        x = builder.transpose(x, product.x_order)
        if product.merged_axes > 1:
            x = builder.reshape_end(x, product.merged_axes, (product.k,))
        if fusion.residual and reshapes:
            [reshape], reshapes, stock_op = reshapes, (), "Einsum"
            code = reshape.attr("Tshape").type or type_code(np.int32)
            x = builder.reshape_like(x, reshape.inputs[1], code, 1, (product.k,))
        weight = self._weight(match, stored)
        inputs = {"x": x, "weight": self._edit.request(match.frame, product.via, weight)}
        if fusion.has_bias:
            inputs["bias"] = self._bias(match, builder)
        if fusion.residual:
            inputs["residual"] = fusion.residual

        protos = call_nodes(STEM, op, list(inputs), in_function=False, device=device)
        result = builder.adopt(protos, inputs)
        call = result.node
        inside = set(fusion.nodes)
        call.controls += [c for node in fusion.nodes for c in node.controls if c not in inside]
        self._calls[weight].append((name, call, stock_op))

        if product.split is not None:
            result = builder.reshape_end(result, 1, product.split)
        result = builder.transpose(result, product.y_order)
        for reshape in reshapes:
            result = builder.add("Reshape", result, reshape.inputs[1], **reshape.proto.attr)
        self._edit.replace(match.frame, fusion.nodes, result)

    def stored(self) -> list[Stored]:
        """Also notes on each call how to undo it, which depends on what else the model keeps."""
        result = []
        spent: Counter[Source] = Counter()
        earlier: dict[Source, str] = {}
        for (weight, stored), tensor in self._weights.items():
            source, parts, calls = tensor.anchors[0], self._unscaled[tensor], self._calls[tensor]
            products = tuple(dict.fromkeys(name for name, _, _ in calls))
            spent[source] += weight.size
            reason = None
            if kept := [self._edit.kept[s] for s in parts if s in self._edit.kept]:
                reason = _needed_by(kept[0])
            elif source in earlier and spent[source] > sum(s.value.size for s in parts):
                reason = f"{earlier[source]} needs it in another form"
            earlier.setdefault(source, products[0])
            for _, call, stock_op in calls:
                Origin.of(weight, stock_op, copy=reason is not None).write(call)
            if reason is None and source.dtype.itemsize < stored.dtype.itemsize:
                reason = f"it was stored as {source.dtype.name}, and the product takes float32"
            result.append(Stored(source.name, stored, products, reason))
        return result

    def _weight(self, match: Match, stored: Format) -> NewTensor:
        weight, source = match.fusion.weight, match.source
        if (weight, stored) not in self._weights:
            dtype = numpy_dtype(stored.element)
            self._weights[weight, stored] = NewTensor(
                name=_base_name(source) + PACKED_SUFFIX,
                shape=(stored.size,),
                dtype=dtype,
                compute=lambda: _packing.pack(weight.evaluate(), stored).view(dtype),
                anchors=[source],
                made_from=weight.sources,
                is_packed=True,
            )
            self._unscaled[self._weights[weight, stored]] = match.product.weight.sources
        return self._weights[weight, stored]

    def _bias(self, match: Match, builder: Builder) -> Output:
        fusion = match.fusion
        if fusion.bias:
            value = fusion.bias.constant
            is_flat = value is None or len(value.shape) == 1
            return fusion.bias if is_flat else builder.reshape(fusion.bias, [match.product.n])
        bias = fusion.folded_bias
        assert bias
        if not bias.sources:
            return builder.constant(bias.evaluate(), FLOAT32)
        if bias not in self._biases:
            anchor = main_source(bias)
            name = f"{_base_name(anchor)}/folded"
            self._biases[bias] = NewTensor(
                name, bias.shape, FLOAT32, bias.evaluate, [anchor], bias.sources
            )
        tensor = self._biases[bias]
        operands = (each for node in fusion.nodes for each in node.inputs)
        return self._edit.request(match.frame, next(filter(tensor.comes_by, operands)), tensor)


def _base_name(source: Source) -> str:
    """A variable that only the object graph knows may have any name."""
    name = source.slot.key if source.slot and source.slot.part else source.name
    return re.sub(r"^[^A-Za-z0-9.]|[^\w./-]", "w", name, flags=re.ASCII)


def _needed_by(use: Use) -> str:
    return f"{use.node.name} ({use.node.op}) also reads it" if use.node else "it is also an output"

"""Writes the expressions of a change as ONNX nodes and initializers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from onnx import NodeProto, helper

from annc_opt import ir
from annc_opt.findings import Stored
from annc_opt.formats.onnx.analysis.constants import Holders
from annc_opt.formats.onnx.analysis.index import Index, Node
from annc_opt.formats.onnx.edit import scales
from annc_opt.formats.onnx.edit.editor import Editor
from annc_opt.formats.onnx.io.protos import assign, remove
from annc_opt.formats.onnx.io.tensors import Store, element_named
from annc_opt.formats.onnx.ops import form, origins
from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from annc_opt.ir import Call, Constant, Copy, Packed, Part, Stock, Term, tables
from annc_opt.ir.change import Change, Liveness, Weight
from annc_opt.ir.constant import FLOAT32, type_name
from annc_opt.ir.recipe import operands_of
from annc_opt.ir.walks import ordered, reached
from kpgemm.shared import packing


def rewrite(
    index: Index, holders: Holders, store: Store, change: Change
) -> tuple[list[Stored], set[str]]:
    """Returns the packed weights, and the names of the tensors that were built into something."""
    change = scales.keep_added_axes(change, index.opset)
    live = change.liveness(lambda node: not cast(Node, node).inner)
    editor = Editor(index)
    writer = _Writer(editor, store, change, live.results)
    for replacement in change.replacements:
        scope = (*replacement.findings, *replacement.nodes)[0].name
        for value in filter(live.results.__contains__, replacement.results):
            builder = OnnxAlgebra(index.opset, editor.names_under(scope))
            writer.write(value, live.results[value], builder)
    stored = change.account(live.terms, lambda source: _needed_by(holders[source], live))
    built_in = _built_in(holders, live)
    _rename_namesakes(index, live, editor)
    editor.apply(live.dead, live.unread, live.results)
    index.model.ir_version = max(index.model.ir_version, form.MIN_IR_VERSION)
    form.define_functions(index.model)
    return list(stored.values()), built_in


def _built_in(holders: Holders, live: Liveness) -> set[str]:
    """The stored tensors whose values went into a new tensor, or into a tag."""
    constants = (term.weight if isinstance(term, Packed) else term for term in live.terms)
    copied = {source for each in constants if isinstance(each, Constant) for source in each.sources}
    passed_on = set(live.terms)

    def lost_a_reader(value: ir.Value) -> bool:
        """Exporters store weights as initializers, and a formula's numbers as Constant nodes."""
        is_initializer = not value.producer
        return is_initializer and value not in passed_on and not live.dead.isdisjoint(value.readers)

    return {
        value.name
        for source, values in holders.items()
        for value in values
        if source.dtype.kind not in "iub" and (source in copied or lost_a_reader(value))
    }


def _rename_namesakes(index: Index, live: Liveness, editor: Editor) -> None:
    """A call takes the name of a node that it replaces. If that has to stay, it gives way."""
    taken = {term.name for term in live.terms if isinstance(term, Call)}
    for node in index.nodes:
        if node.proto.name in taken and node not in live.dead:
            node.proto.name = editor.names.fresh(f"{node.name}/kept")


class _Writer:
    def __init__(
        self, editor: Editor, store: Store, change: Change, results: Mapping[ir.Value, Term]
    ) -> None:
        self._editor = editor
        self._store = store
        self._change = change
        # A call's outputs take their old names at once, since a host may copy for an Identity.
        self._output_names = {
            (new.whole, new.position): old.name
            for old, new in results.items()
            if isinstance(new, Part) and isinstance(new.whole, Call)
        }
        self._initializers: dict[Weight | Constant, str] = {}
        self._written: dict[ir.Graph, dict[Term, Sequence[str]]] = defaultdict(dict)

    def write(self, old: ir.Value, new: Term, builder: OnnxAlgebra) -> None:
        """Write what is still missing of the expression, and give its result the old name."""
        assert old.producer
        written = self._written[old.graph]
        for term in ordered([new], lambda term: () if term in written else operands_of(term)):
            if term not in written:
                written[term] = self._term(term, builder, written)
        if written[new][0] == old.name:
            self._editor.insert(old.producer, builder.nodes)
            return
        is_last = builder.nodes and list(builder.nodes[-1].output) == list(written[new])
        if is_last and len(written[new]) == 1 and not isinstance(new, Part):
            written[new] = [old.name]
        else:
            builder.add("Identity", written[new][0])
        self._editor.insert(old.producer, builder.finish(old.name))

    def _term(
        self, term: Term, builder: OnnxAlgebra, written: dict[Term, Sequence[str]]
    ) -> Sequence[str]:
        """The names of its outputs."""
        operands = [written[each][0] for each in operands_of(term)]
        match term:
            case ir.Value():
                return [term.name]
            case Constant():
                return [self._constant(term, builder)]
            case Packed():
                return [self._packed(self._change.weight_of(term))]
            case Stock():
                return [builder.stock(term.kind, operands, term.attrs)]
            case Call():
                form.add_call(builder, self._change.op_of(term), term.name, *operands)
                call = builder.nodes[-1]
                for position, name in enumerate(call.output):
                    call.output[position] = self._output_names.get((term, position), name)
                return list(call.output)
            case Part():
                return [written[term.whole][term.position]]
            case Copy():
                inputs = ["" if each is None else written[each][0] for each in term.operands]
                builder.nodes.append(self._copy(term, inputs))
                return list(builder.nodes[-1].output)

    def _constant(self, constant: Constant, builder: OnnxAlgebra) -> str:
        if constant.dtype == FLOAT32 and constant.sources and constant.fits_float16:
            return builder.cast(self._constant(constant.cast("float16"), builder), "float32")
        element = element_named(type_name(constant.dtype))
        if constant.sources:
            if constant not in self._initializers:
                hint = tables.stored_name(constant) or f"{constant.main_source.name}/folded"
                name = self._editor.names.fresh(hint)
                tensor = self._store.lazy(name, element, constant.shape, constant.evaluate)
                self._initializers[constant] = self._editor.add_initializer(tensor)
            return self._initializers[constant]
        return builder.constant(constant.evaluate(), constant.dtype)

    def _packed(self, key: Weight) -> str:
        weight, stored = key
        if key not in self._initializers:
            tensor = self._store.lazy(
                self._editor.names.fresh(origins.packed_name(weight, stored.layout)),
                element_named(stored.dtype.name),  # bfloat16 is uint16, which every opset has
                (stored.size,),
                lambda: packing.pack(weight.evaluate(), stored),
            )
            origins.write_note(tensor, weight, stored)
            self._initializers[key] = self._editor.add_initializer(tensor)
        return self._initializers[key]

    def _copy(self, term: Copy, inputs: Sequence[str]) -> NodeProto:
        node, fresh = NodeProto(), self._editor.names.fresh
        node.CopyFrom(cast(Node, term.node).proto)
        assign(node.input, inputs)
        assign(node.output, [name and fresh(name) for name in node.output])
        node.ClearField("name")  # the original may stay, and names must differ
        remove(node.attribute, lambda found: found.name in term.attrs)
        node.attribute.extend(helper.make_attribute(*pair) for pair in term.attrs.items())
        return node


def _needed_by(holders: Sequence[ir.Value], live: Liveness) -> str | None:
    """Who still needs a stored tensor, behind any nodes that only rearrange it."""

    def readers(value: ir.Value) -> list[ir.Node]:
        return [reader for reader in value.readers if reader not in live.dead]

    def rearranged(value: ir.Value) -> list[ir.Value]:
        results = (reader.result for reader in readers(value))
        return [each for each in results if each and each.constant]

    reason = None
    for value in reached((value for value in holders if value not in live.unread), rearranged):
        if value.is_output:
            return "it is also an output"
        for reader in readers(value):
            reason = f"{reader.op} {reader.name} also reads it"
    return reason

"""A While that walks along sequences, which TensorFlow spells with counters and tensor lists."""

from __future__ import annotations

from collections.abc import Iterator

from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.graph import Output
from annc_opt.formats.tensorflow.analysis.view import Graph, Node
from annc_opt.ir import Meaning, Value, ops
from annc_opt.ir.ops import UNKNOWN


class _Unclear(Exception):
    """Why the loop is no plain walk, in the user's terms."""


def scan(node: Node) -> Meaning:
    """For a While whose functions the analysis has followed."""
    body, test = (
        node.graph.siblings[node.linked.callees[node.attribute(name).name]]
        for name in ("body", "cond")
    )
    carried = list(_carried(node, body))
    has_state = any(each.before.dtype == "float32" and not each.is_unchanged for each in carried)
    if not (has_state and any(each.op == "TensorListGetItem" for each in body.nodes)):
        return UNKNOWN
    try:
        return _Loop(carried, body, test).as_scan()
    except _Unclear as unclear:
        return ops.Scan(body=body, obstacle=str(unclear))


class _Loop:
    def __init__(self, carried: list[ops.Carried], body: Graph, test: Graph) -> None:
        self._carried, self._body, self._test = carried, body, test
        self._unchanged = {each.before: each.initial for each in carried if each.is_unchanged}
        self._counters = {each.before for each in carried if _counts(each)}

    def as_scan(self) -> ops.Scan:
        if not all(map(_only_computes, (*self._body.nodes, *self._test.nodes))):
            raise _Unclear("its step calls a function, draws random numbers or has an effect")
        read = (each for each in self._carried if each.final and each.before.dtype == "variant")
        return ops.Scan(
            body=self._body,
            bounds=list(self._bounds()),
            carried=[each for each in self._carried if each.before.dtype != "variant"],
            items=dict(self._items()),
            collected=[self._collected(each) for each in read],
        )

    def _bounds(self) -> Iterator[Value]:
        """The condition must be `counter < bound`, or several of those joined by "and"."""
        tested = dict(zip(_parameters(self._test), self._carried, strict=True))
        results = [self._test.value_of(each) for each in self._test.frame.exit.inputs]
        joined = _inputs(results[0], "LogicalAnd", 2) if len(results) == 1 else None
        for condition in joined or results:
            compared = [each.unaliased for each in _inputs(condition, "Less", 2) or ()]
            counter, bound = compared or (None, None)
            if not (bound and counter in tested and tested[counter].before in self._counters):
                raise _Unclear("it does not count its steps one by one, from 0 up to a bound")
            if bound in tested and not tested[bound].is_unchanged:
                raise _Unclear("its bound changes while it runs")
            yield tested[bound].initial if bound in tested else bound

    def _items(self) -> Iterator[tuple[Value, ops.Items]]:
        for item in (node.result for node in self._body.nodes if node.result):
            held, index, _ = _inputs(item, "TensorListGetItem", 3) or (None, None, None)
            given = self._unchanged.get(held.unaliased) if held else None
            made_of = given and _inputs(given, "TensorListFromTensor", 2)
            if made_of and index and index.unaliased in self._counters:
                yield item, ops.Items(made_of[0], made_of[1].integers)

    def _collected(self, held: ops.Carried) -> ops.Collected:
        assert held.final
        reserved = _inputs(held.initial, "TensorListReserve", 2)
        before, index, item = _inputs(held.after, "TensorListSetItem", 3) or (None, None, None)
        final = held.final
        if (reader := final.sole_reader) and reader.is_a(ops.Identity):  # as in a main graph
            final = reader.result or final
        stacks = [each.result for each in final.readers if each.op == "TensorListStack"]
        is_only_stacked = len(stacks) == len(final.readers) and not final.is_output
        is_refilled = before and before.unaliased is held.before
        if reserved and index and item and is_refilled and is_only_stacked:
            is_last = index.scalar == 0
            if is_last or index.unaliased in self._counters:
                return ops.Collected(item, reserved[1], is_last, list(filter(None, stacks)))
        raise _Unclear("it does not simply stack the outputs of its steps")


def _carried(node: Node, body: Graph) -> Iterator[ops.Carried]:
    shapes = node.attribute("output_shapes", ())
    rows = zip(node.inputs, _parameters(body), body.frame.exit.inputs, strict=True)
    for at, (initial, before, after) in enumerate(rows):
        final = node.outputs[at] if at < len(node.outputs) else None
        is_read = final and (final.readers or final.is_output)
        shape = shapes[at] if at < len(shapes) else None
        yield ops.Carried(initial, before, body.value_of(after), final if is_read else None, shape)


def _parameters(function: Graph) -> list[Value]:
    return [function.value_of(Output(each)) for each in function.frame.parameters]


def _counts(carried: ops.Carried) -> bool:
    """Whether it is the number of steps that are done."""
    before, step = _inputs(carried.after, "AddV2", 2) or (None, None)
    adds_one = before and step and before.unaliased is carried.before and step.scalar == 1
    return bool(adds_one) and carried.initial.scalar == 0


def _inputs(value: Value, op: str, count: int) -> list[Value] | None:
    """Those of the node that makes the value, if it is of this op. Identities are passed over."""
    node = value.unaliased.producer
    if node and node.op == op and len(node.inputs) == count:
        return [each for each in node.inputs if each]
    return None


def _only_computes(node: Node) -> bool:
    definition = op_def_registry.get(node.op)
    if definition is None or node.linked.callees:
        return False
    return not definition.is_stateful or node.op == "ReadVariableOp"

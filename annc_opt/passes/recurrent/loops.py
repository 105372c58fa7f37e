"""A loop that runs an LSTM's or a GRU's cell along a sequence, as Keras exports one.

before:  for t in range(steps):  state = where(mask[t], cell(x[t], state), state);  y[t] = ...
after:   all = call(x, packed w, packed r, bias, state, mask);  y, state = parts of all

A layer that goes backwards reverses x before its loop, and a bidirectional one has two loops.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from annc_opt.findings import Skip
from annc_opt.ir import Constant, Node, Replacement, Stock, Term, Value, View, ops
from annc_opt.ir.constant import Source
from annc_opt.ir.walks import reached
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.recurrent import layers
from annc_opt.passes.recurrent.cells import Cell, cells
from annc_opt.passes.recurrent.formulas import Applied, Formula, Formulas, fill_of, shaped_like
from kpgemm.shared.ops.recurrent import Recurrent

_NO_CELL = "its step is not just an LSTM or a GRU with sigmoid and tanh, and no dropout"
_NO_LOOP = "it is in no While loop along a sequence; its loop may be unrolled or lowered"


@dataclass(frozen=True)
class _Layer:
    """What a loop is proved to compute."""

    cell: Cell
    x: Value
    states: Sequence[ops.Carried]  # h, and in an LSTM c
    mask: Value | None  # the step's item of it


def products(loop: ops.Scan) -> list[Node]:
    return [node for node in loop.body.nodes if node.is_a(ops.Multiplying, ops.TaggedCall)]


def replacement(node: Node, loop: ops.Scan, view: View, context: Context) -> Replacement:
    _check_products(loop, context)
    if loop.obstacle:
        raise Refusal(loop.obstacle)
    step = Formulas(loop.body)
    layer = next(_layers(loop, step), None)
    if layer is None:
        raise Refusal(_NO_CELL)
    if len(loop.collected) > 1 or any(e.final and e not in layer.states for e in loop.carried):
        raise Refusal("it gives more than its outputs and its final states")
    outputs = next(iter(loop.collected), None)
    steps = _steps(loop, layer.x, outputs)
    hidden = _hidden_output(layer, step(outputs.item), loop, step) if outputs else "zeros"
    try:
        (w, r), bias = layer.cell.weights, layer.cell.bias
    except ValueError:
        raise Refusal(layers.TOO_MANY_STEPS) from None

    op = Recurrent(
        layer.cell.kind,
        "forward",
        w.shape[0],
        layer.cell.units,
        bias=bool(bias),
        initial_h=True,
        initial_c=len(layer.states) == 2,
        keras=True,
        last=not outputs or outputs.is_last,
        mask=hidden if layer.mask else None,
    )
    # Like the loop, this ignores any further steps, and fails if there are too few.
    x = layer.x if steps is None else Stock("corner", (layer.x,), {"shape": (steps, -1, -1)})
    given = [state.initial for state in layer.states]
    given += [loop.items[layer.mask].sequence] if layer.mask else []
    operands = (x, *filter(None, [bias]), *given)
    call, rows = layers.call(node, op, [each.swap_last_axes() for each in (w, r)], operands, view)

    count = len(layer.states)
    results: dict[Value, Term] = {
        state.final: Stock("item", (call,), {"index": at - count})
        for at, state in enumerate(layer.states)
        if state.final
    }
    for stack in outputs.stacks if outputs else ():
        results[stack] = Stock("slice", (call,), {"axis": 0, "start": 0, "stop": -count})
    if not results:
        raise Refusal("nothing reads its results")
    trial = _trial_step(node, {*w.sources, *r.sources}, [layer.x, *given])
    return Replacement([node, *loop.body.nodes, *trial], results, rows)


def outside_loops(view: View) -> Iterator[Skip]:
    """A row for each cell that no loop runs, so that the report says why it is not fused."""
    scans = filter(None, (node.means(ops.Scan) for node in view.nodes))
    inputs = (value for loop in scans for node in products(loop) for value in node.inputs if value)
    known = {source for value in inputs for source in value.sources}
    for graph in view.graphs:
        step = Formulas(graph) if any(node.is_a(ops.Tanh) for node in graph.nodes) else None
        for node in graph.nodes:
            cell = next(cells(step(node.result)), None) if step and node.result else None
            if cell and not known.issuperset(cell.gates[0].r.sources):
                known.update((*cell.gates[0].w.sources, *cell.gates[0].r.sources))
                yield Skip(node.name, _NO_LOOP, Recurrent.kind, node.site)


def _check_products(loop: ops.Scan, context: Context) -> None:
    """Give the reasons that tell the user more than a mismatch of the cell would."""
    for node in products(loop):
        if node.is_a(ops.TaggedCall):
            raise Refusal("an earlier run has packed its products one by one")
        weights = (source.name for each in node.operands for source in each.sources)
        blocked = node.operands[1].why_not_constant if node.operands else None
        if reason := node.meaning.obstacle or blocked or context.excluded(node.name, *weights):
            raise Refusal(reason)


def _layers(loop: ops.Scan, step: Formulas) -> Iterator[_Layer]:
    """Each cell on a sequence's items whose states the loop carries, all under one mask or none."""
    carried: dict[Formula, ops.Carried] = {each.before: each for each in loop.carried}
    for h in loop.carried:
        mask, new_h = _update(h, loop, step)
        for cell in cells(new_h):
            states = [carried[each] for each in cell.before if each in carried]
            updates = [_update(each, loop, step) for each in states]
            # A state of another shape would be broadcast along the units.
            is_whole = all(each.shape and each.shape[1:] == (cell.units,) for each in states)
            is_carried = is_whole and updates == [(mask, new) for new in cell.after]
            if is_carried and isinstance(cell.x, Value) and cell.x in loop.items:
                yield _Layer(cell, loop.items[cell.x].sequence, states, mask)


def _update(state: ops.Carried, loop: ops.Scan, step: Formulas) -> tuple[Value | None, Formula]:
    """The mask that tells which sequences update the state, if there is one, and the new value."""
    match formula := step(state.after):
        case Applied("where", [Value() as mask, new, old]) if old is state.before:
            shape = loop.items[mask].shape if mask in loop.items else None
            if shape and shape[1:] == (1,):
                return mask, new
    return None, formula


def _hidden_output(layer: _Layer, output: Formula, loop: ops.Scan, step: Formulas) -> str | None:
    """Prove that a step's output is its new h, and say what it is where the mask hides the step."""
    new_h = layer.cell.after[0]
    match output:
        case _ if output is new_h and not layer.mask:
            return None
        case Applied("where", [mask, new, other]) if mask is layer.mask and new is new_h:
            held = next((each for each in loop.carried if each.before is other), None)
            if _is_zeros(held.initial if held else other, layer):
                if not held or held.is_unchanged:
                    return "zeros"
                if _update(held, loop, step) == (mask, new_h):
                    return "previous"
    raise Refusal("its output is not its cell's, or zeros or the previous one where it is masked")


def _is_zeros(value: Formula, layer: _Layer) -> bool:
    """Whether it is all zeros, in a shape that cannot make a step's output larger."""
    shape = layer.states[0].shape
    constant = value.constant if isinstance(value, Value) else value
    if isinstance(constant, Constant):
        return constant.shape in ((), shape) and not constant.evaluate().any()
    fill = fill_of(value, 0) if isinstance(value, Value) and not value.is_output else None
    if not fill or not (like := shaped_like(fill)):
        return bool(fill and isinstance(fill.shape, Value) and fill.shape.integers == shape)
    # Keras takes the shape from a trial of the cell on the first item.
    outer = Formulas(layer.x.graph)
    initial = [outer(state.initial) for state in layer.states]
    return outer(like) in initial or any(
        (cell.units, list(cell.before)) == (layer.cell.units, initial)
        and isinstance(cell.x, Value)
        and _first_item_of(cell.x) is _shape_source(layer.x)
        for cell in cells(outer(like))
    )


def _steps(loop: ops.Scan, x: Value, outputs: ops.Collected | None) -> int | None:
    """The fixed number of steps, or None if the loop takes as many as x has."""
    sizes = [*loop.bounds, *([outputs.size] if outputs and not outputs.is_last else [])]
    has_room = not (outputs and outputs.is_last) or outputs.size.scalar == 1
    numbers = {_number(each, x) for each in sizes}
    if has_room and numbers == {"all"}:
        return None
    if x.shape and x.shape[0]:
        numbers = {x.shape[0] if each == "all" else each for each in numbers}
    if has_room and len(numbers) == 1 and isinstance(steps := numbers.pop(), int) and steps > 0:
        return steps
    raise Refusal("it may take another number of steps than its input or its output has")


def _number(size: Value, x: Value) -> float | str | None:
    """A size's fixed value, "all" if it is the length of x, or None if it is neither."""
    while size.producer and size.producer.is_a(ops.Reduce, ops.Identity) and not size.is_output:
        size = size.producer.operands[0]  # of a scalar, as this must turn out to be
    if size.scalar is not None or size.is_output:
        return size.scalar
    sizes = _first_item_of(size)
    measuring = sizes.producer if sizes else None
    if measuring and measuring.is_a(ops.ShapeOf):
        return "all" if _shape_source(measuring.operands[0]) is _shape_source(x) else None
    return None


def _first_item_of(value: Value) -> Value | None:
    """If the value is `whole[0]`, gives the source of that whole's shape."""
    match value.producer and value.producer.meaning:
        case ops.StridedSlice(shrink_axis_mask=1, ellipsis_mask=0, new_axis_mask=0) as op:
            if (op.starts.integers, op.steps.integers) == ((0,), (1,)):
                return _shape_source(op.operands[0])
    return None


def _shape_source(value: Value) -> Value:
    """The earliest value that is known to have this one's shape, such as x before its reversal."""
    while (
        value.producer and value.producer.is_a(ops.SameShape, ops.Identity) and not value.is_output
    ):
        value = value.producer.operands[0]
    return value


def _trial_step(loop: Node, weights: set[Source], needed: Collection[Value]) -> list[Node]:
    """Keras runs the cell once before its loop, only to learn the shapes.

    Those nodes must go with the loop, or the model would hold the weights twice.
    """

    def results(node: Node) -> list[Value]:
        return [each for each in node.outputs if each]

    def readers(node: Node) -> list[Node]:
        return [reader for value in results(node) for reader in value.readers]

    nodes = loop.graph.nodes
    multiplying = (node for node in nodes if node.is_a(ops.MatMul))
    own = (n for n in multiplying if any(weights.intersection(e.sources) for e in n.operands))
    later = set(reached(own, lambda node: () if node.is_a(ops.Unknown) else readers(node)))
    going = {loop: None}
    for node in (each for each in reversed(nodes) if each in later and not each.is_a(ops.Unknown)):
        is_needed = any(value.is_output or value in needed for value in results(node))
        if not is_needed and all(reader in going for reader in readers(node)):
            going[node] = None
    return list(going)[1:]

"""Follows the scores from the product of queries and keys to the product with the values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from annc_opt.ir import Node, Value, ops
from annc_opt.ir.symbolic import contraction, shapes, sizes
from annc_opt.ir.symbolic.contraction import Contraction, Operand
from annc_opt.ir.symbolic.known import Known, from_front
from annc_opt.passes.context import Refusal
from annc_opt.passes.transformer import leading, steps, walking
from annc_opt.passes.transformer.masks import Masks
from annc_opt.passes.transformer.steps import ScoreChange, Stage
from annc_opt.passes.transformer.walking import describe
from kpgemm.shared.ops.attention import Softmax, Step

# The kinds of op that a search passes through. Not all of their uses can be fused.
_BETWEEN = (ops.Clip, ops.Elementwise, ops.Reshaping, ops.Transpose, ops.Dropout)
_DROPOUT_DEPTH = 5
_OTHER_AXIS = "its softmax is not over the keys alone"
_DROPOUT = "its dropout is on, or can be switched on"


def find_path(softmax: Node) -> list[Value] | None:
    """The values from the first product's result to the second's, if this looks like attention."""
    before, after = _back_to_product(softmax.operands[0]), _on_to_product(softmax)
    return [*before, *after] if before and after else None


def _is_product_of_activations(node: Node) -> bool:
    return node.is_a(ops.Multiplying) and any(not each.is_fixed for each in node.operands[1:2])


def _back_to_product(scores: Value) -> list[Value] | None:
    """A breadth-first search, since either operand of a sum may be the scores."""
    paths, seen = [[scores]], {scores}
    for path in paths:
        node = path[0].producer
        if node is None or node.graph is not scores.graph or len(seen) > 8 * walking.MAX_WALK:
            continue
        if _is_product_of_activations(node):
            return path
        if node.is_a(*_BETWEEN):
            operands = node.operands if node.is_a(ops.Elementwise) else node.operands[:1]
            paths += [
                [each, *path] for each in operands[node.is_a(ops.Where) :] if each not in seen
            ]
            seen.update(operands)
    return None


def _on_to_product(softmax: Node) -> list[Value] | None:
    paths = [[first] for first in softmax.outputs[:1] if first]
    seen = {softmax}
    for path in paths:
        for node in path[-1].readers:
            result = node.outputs[0] if node.outputs else None
            if node in seen or node.graph is not softmax.graph or not result:
                continue
            if _is_product_of_activations(node):
                return [*path, result]
            if node.is_a(*_BETWEEN) and len(seen) < walking.MAX_WALK:
                paths.append([*path, result])
            seen.add(node)
    return None


@dataclass
class Scores:
    """Everything from the first product to the second."""

    first: Contraction
    query: Operand
    key: Operand
    start: Stage
    stage: Stage  # the latest
    scale: float
    changes: list[ScoreChange] = field(default_factory=list)
    softmax: Softmax = "plain"
    nodes: list[Node] = field(default_factory=list)


class Follower:
    """Takes the path one node at a time. `known` learns what the fused op will check as it runs."""

    def __init__(self, path: list[Value], softmax: Node, known: Known, masks: Masks) -> None:
        self._path = path[:-1]
        self._softmax = softmax
        self._known = known
        self._masks = masks
        self._nodes = [value.producer for value in path if value.producer]
        self._last_selection: tuple[Value, bool, int] | None = None
        self._scores = self._start()

    def follow(self) -> Scores:
        is_normalized, wrapping = False, self._wrapping()
        for x, result, node in zip(self._path, self._path[1:], self._nodes[1:], strict=False):
            if node is self._softmax:
                self._check_softmax(is_flattened=bool(wrapping))
                is_normalized = True
            elif node not in wrapping and not self._only_moves(node, result):
                (self._after_softmax if is_normalized else self._before_softmax)(node, x)
        self._check_privacy()
        self._scores.nodes = self._nodes
        return self._scores

    def _start(self) -> Scores:
        node = self._nodes[0]
        if not contraction.only_multiplies(node):
            raise Refusal(f"{describe(node)} does more than multiply the queries and keys")
        first = contraction.contraction(node, self._known)
        keys = first.labels[self._key_axis()]
        owners = [each for each in first.operands if keys in each.labels]
        if len(owners) != 1:
            raise Refusal(_OTHER_AXIS)
        [key] = owners
        query = first.operands[key is first.operands[0]]
        own = [label for label in first.labels if label not in key.labels]
        if not own or len(first.summed) != 1:
            raise Refusal(f"{describe(node)} is not a product of queries and keys")
        last = [first.labels.index(label) for label in (own[-1], keys)]
        order = (*(axis for axis in range(len(first.labels)) if axis not in last), *last)
        stage = Stage(first.shape, order, first.shape[order[-2]])
        return Scores(first, query, key, stage, stage, contraction.factor(node))

    def _key_axis(self) -> int:
        """The axis of the first product that the softmax is over, counted from the end."""
        rank = len(self._known.shape(self._softmax.operands[0]))
        axis = from_front(self._softmax.expect(ops.Softmax).axis, rank) - rank
        for node in reversed(self._nodes[: self._nodes.index(self._softmax)]):
            if transpose := node.means(ops.Transpose):
                order = shapes.permutation(transpose, self._known)
                axis = order[from_front(axis, len(order))] - len(order)
        rank = len(self._known.shape(self._path[0]))
        return from_front(axis, rank) - rank

    def _wrapping(self) -> list[Node]:
        """The reshapes to a matrix and back that ONNX's version converter puts around a softmax."""
        at, known = self._nodes.index(self._softmax), self._known
        before, after = self._nodes[at - 1], self._nodes[at + 1]
        if not (before.is_a(ops.Reshaping) and after.is_a(ops.Reshaping)):
            return []
        given, flat, _, restored = map(known.shape, self._path[at - 2 : at + 2])
        is_over_rows = len(flat) == 2 and self._softmax.expect(ops.Softmax).axis in (-1, 1)
        is_undone = known.same(given[-1:], flat[-1:]) and known.same(given, restored)
        return [before, after] if is_over_rows and is_undone else []

    def _check_softmax(self, is_flattened: bool) -> None:
        stage, op = self._scores.stage, self._softmax.expect(ops.Softmax)
        axis = from_front(-1 if is_flattened else op.axis, len(stage.shape))
        later = stage.shape[axis + 1 :] if op.with_later_axes else ()
        if axis != stage.order[-1] or sizes.product(later) != 1:
            raise Refusal(_OTHER_AXIS)

    def _only_moves(self, node: Node, result: Value) -> bool:
        scores, known = self._scores, self._known
        shape, order, queries = scores.stage
        if walking.is_no_op(node, known):
            return True
        if transpose := node.means(ops.Transpose):
            moves = shapes.permutation(transpose, known)
            moved = tuple(shape[axis] for axis in moves)
            scores.stage = Stage(moved, tuple(map(moves.index, order)), queries)
        elif node.is_a(ops.Reshaping):
            new = known.shape(result)
            if list(order) != sorted(order) or not known.same(new[-2:], shape[-2:]):
                raise Refusal(f"{describe(node)} may mix its queries or keys with other axes")
            scores.stage = Stage(new, tuple(range(len(new))), queries)
        return node.is_a(ops.Transpose, ops.Reshaping)

    def _before_softmax(self, node: Node, x: Value) -> None:
        scores, known = self._scores, self._known
        others = [each for each in node.operands if each is not x]
        scaled, number = walking.scaling(node, known), walking.with_number(node, known)
        if len(others) != len(node.operands) - 1:
            raise self._stopped(node)
        if scaled and scaled[0] is x and not scores.changes:
            scores.scale *= scaled[1]
        elif scaled and scaled[0] is x:
            scores.changes.append(ScoreChange(Step("times", scaled[1]), scores.stage))
        elif node.is_a(ops.Tanh):
            scores.changes.append(ScoreChange(Step("cap", 1.0), scores.stage))
        elif node.is_a(ops.Maximum) and number and math.isfinite(number[1]):
            scores.changes.append(ScoreChange(Step("floor", number[1]), scores.stage))
        elif (clip := node.means(ops.Clip)) and -math.inf < clip.low <= clip.high < math.inf:
            bounds = Step("floor", clip.low), Step("ceiling", clip.high)
            scores.changes += [ScoreChange(step, scores.stage) for step in bounds]
        elif node.is_a(ops.Add):
            stage = self._meeting(others[0])
            changes = steps.adding(others[0], stage, self._masks, known, not scores.changes)
            self._masked(changes, others[0], stage)
        elif node.is_a(ops.Sub) and node.operands[0] is x:
            stage = self._meeting(others[0])
            self._masked(steps.subtracting(others[0], stage, self._masks, known), others[0], stage)
        elif (found := self._selection(node, x)) and not math.isnan(found[2]):
            stage = self._meeting(found[0])
            changes = steps.selecting(*found, stage, self._masks, known)
            self._masked(changes, found[0], stage)
            self._last_selection = walking.plain(found[0], known), found[1], len(changes)
            return
        else:
            raise self._stopped(node)
        self._last_selection = None

    def _after_softmax(self, node: Node, x: Value) -> None:
        scores, known = self._scores, self._known
        found = self._selection(node, x) or self._times_flags(node, x)
        if not found or found[2] != 0:
            raise self._stopped(node)
        condition, keeps_true, _ = found
        test = walking.made_by(condition, known, ops.IsNan)
        if (
            test
            and not keeps_true
            and test.operands[0] is x
            and len(known.shape(x)) == len(scores.stage.shape)
        ):
            scores.softmax = "nan-to-zero"
            self._nodes.append(test)
            return
        # Keras hides the same scores again, which gives a row with no keys zeros.
        *selected, count = self._last_selection or (None, None, 0)
        if selected != [walking.plain(condition, known), keeps_true] or self._has_moved():
            raise self._stopped(node)
        for position in range(len(scores.changes) - count, len(scores.changes)):
            change = scores.changes[position]
            if not math.isfinite(change.step.value):
                raise self._stopped(node)
            scores.changes[position] = replace(change, step=replace(change.step, zeroes=True))

    def _has_moved(self) -> bool:
        """Whether the scores have other axes now than at the last change."""
        last = self._scores.changes[-1].stage if self._scores.changes else self._scores.stage
        return last.order != self._scores.stage.order or (
            not self._known.same(last.shape[1:], self._scores.stage.shape[1:])
        )

    def _selection(self, node: Node, x: Value) -> tuple[Value, bool, float] | None:
        """For a Where between the scores and a number: its condition, which case keeps the
        scores, and the number."""
        if not node.is_a(ops.Where) or x not in node.operands[1:]:
            return None
        condition, if_true, if_false = node.operands
        other = if_false if if_true is x else if_true
        fill = self._masks.number(other)
        stage = self._scores.stage
        grown = shapes.broadcast([stage.shape, self._known.shape(condition)])
        if fill is None or not self._known.same(
            shapes.broadcast([grown, self._known.shape(other)]), grown
        ):
            return None
        return condition, if_true is x, fill

    def _times_flags(self, node: Node, x: Value) -> tuple[Value, bool, float] | None:
        others = [each for each in node.operands if each is not x] if node.is_a(ops.Mul) else []
        cast = walking.made_by(others[0], self._known, ops.Cast) if others else None
        return (cast.operands[0], True, 0.0) if cast else None

    def _meeting(self, mask: Value) -> Stage:
        return self._scores.stage.with_rank(len(self._known.shape(mask)))

    def _masked(self, changes: list[ScoreChange], mask: Value, stage: Stage) -> None:
        """A mask may add sequences or rows to the scores. The op fails rather than let it add
        keys or heads, so on the runs that give an answer the scores have as many as before."""
        equations = self._known.equations
        grown = shapes.broadcast([stage.shape, self._known.shape(mask)])
        for axis in stage.order[1:-2]:
            leading.assume_heads(stage.shape[axis], grown[axis], self._known)
        equations.learn(stage.keys, grown[stage.order[-1]])
        self._scores.stage = stage._replace(shape=tuple(map(equations.simplify, grown)))
        self._scores.changes += changes

    def _check_privacy(self) -> None:
        inside = set(self._nodes)
        for value in self._path:
            if value.is_output:
                raise Refusal("its scores are also an output")
            for reader in walking.data_readers(value):
                if reader not in inside:
                    raise Refusal(f"{describe(reader)} also reads its scores")
        for test in (node for node in inside if node.is_a(ops.IsNan)):
            if not (test.result and walking.only_reader(test.result)):
                raise Refusal(f"{describe(test)} also reads its scores")

    def _stopped(self, node: Node) -> Refusal:
        if node.is_a(ops.Dropout) or _leads_to_dropout(node):
            return Refusal(_DROPOUT)
        return Refusal(f"its scores go through {describe(node)}, which the fused op cannot do")


def _leads_to_dropout(node: Node) -> bool:
    """TensorFlow spells dropout as a product, then a choice that random numbers make."""
    found = {node, *(reader for value in node.outputs if value for reader in value.readers)}
    for _ in range(_DROPOUT_DEPTH):
        inputs = [value for each in found for value in each.inputs if value]
        found.update(value.producer for value in inputs if value.producer)
    return any("Random" in each.op for each in found)

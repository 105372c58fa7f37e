"""The masks and biases of a host's attention op, as steps of ours."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from annc_opt.ir import Node, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.ir.symbolic.sizes import Size
from annc_opt.passes.context import Refusal
from annc_opt.passes.transformer.scope import Scope
from annc_opt.passes.transformer.steps import ScoreChange, Stage, adding, selecting
from annc_opt.passes.transformer.terms import Tensor, integers
from kpgemm.shared.ops.attention import Step, StepKind

_LOWEST = float(np.finfo(np.float32).min)
_LOST_IN_LOWEST = 1e30  # adding less than this to the lowest float changes nothing


def changes_of(node: Node, stage: Stage, past: Size, scope: Scope) -> list[ScoreChange]:
    """`past` is the number of keys that come from a cache."""
    op = node.expect(ops.HostAttention)
    return (_standard if op.is_standard else _of_runtime)(node, stage, past, scope)


def _standard(node: Node, stage: Stage, past: Size, scope: Scope) -> list[ScoreChange]:
    op, changes = node.expect(ops.HostAttention), []
    if op.softcap:
        changes.append(ScoreChange(Step("cap", op.softcap), stage))
    if op.mask:
        changes += _standard_mask(node, op.mask, stage, scope)
    if op.is_causal or op.has_window:
        edge = Step(_causal(stage, past, scope), -math.inf, adds=True)
        if (after := 0 if op.is_causal else op.keys_after) >= 0:
            changes.append(ScoreChange(replace(edge, shift=after), stage))
        if op.keys_before >= 0:
            older = replace(edge, opposite=True, shift=-op.keys_before - 1)
            changes.append(ScoreChange(older, stage))
    return changes


def _standard_mask(node: Node, mask: Value, stage: Stage, scope: Scope) -> list[ScoreChange]:
    known, follows_schema = scope.known, node.expect(ops.HostAttention).follows_schema
    is_bool = known.dtype(mask) == "bool"
    scope.require_float32([] if is_bool else [mask])
    if follows_schema and not known.same(known.shape(mask)[-1:], (stage.keys,)):
        step = Step("keep", -math.inf, adds=True) if is_bool else Step("bias")
        filling = literal(np.False_ if is_bool else np.float32(-np.inf))
        return [ScoreChange(step, stage, _lengthened(mask, filling, node, stage, scope))]
    if is_bool:
        found = selecting(mask, True, -math.inf, stage, scope.masks, known)
        return [replace(each, step=replace(each.step, adds=True)) for each in found]
    found = adding(mask, stage, scope.masks, known)
    return found if follows_schema else [_lowest_as_hidden(each, scope) for each in found]


def _lengthened(mask: Value, filling: Term, node: Node, stage: Stage, scope: Scope) -> Tensor:
    """The schema hides the keys that a mask has no column for, even if it has just one column."""
    terms, (*leading, _) = scope.terms, scope.known.shape(mask) or (1,)
    keys = terms.sizes((stage.keys,), node, terms.of(node.operands[0]))
    columns = terms.stock("slice", terms.stock("long_shape", mask), axis=0, start=-1, stop=None)
    missing = terms.stock("add", keys, terms.stock("mul", columns, integers(-1)))
    pads = terms.stock("concat", integers(*[0] * (2 * len(leading) + 1)), missing, axis=0)
    return Tensor(terms.stock("pad", mask, pads, filling), (*leading, stage.keys))


def _lowest_as_hidden(change: ScoreChange, scope: Scope) -> ScoreChange:
    """ONNX Runtime's kernel gives zeros for a row whose bias is all -inf or the lowest float."""
    if change.step.kind != "bias" or not change.given:
        value = -math.inf if change.step.value == _LOWEST else change.step.value
        return replace(change, step=replace(change.step, value=value))
    stock, bias = scope.terms.stock, change.given.term
    is_lowest = stock("less", bias, literal(np.nextafter(np.float32(_LOWEST), np.float32(0))))
    term = stock("where", is_lowest, literal(np.float32(-np.inf)), bias)
    return replace(change, given=replace(change.given, term=term))


def _causal(stage: Stage, past: Size, scope: Scope) -> StepKind:
    """The op's query i sees the keys up to i + past."""
    if scope.known.equations.same(stage.queries + past, stage.keys):
        return "causal-end"
    if past == 0:
        return "causal"
    raise Refusal("it is causal, and may have more new keys than queries, or fewer")


def _of_runtime(node: Node, stage: Stage, past: Size, scope: Scope) -> list[ScoreChange]:
    """The op adds its bias to the scores, and then one mask that holds padding and causality."""
    op = node.expect(ops.HostAttention)
    bias, filling = op.mask, op.padding_value
    changes = adding(bias, stage, scope.masks, scope.known) if bias else []
    if op.padding:
        seen = Tensor(_unpadded(node, op.padding, stage, scope), ())
        changes.append(ScoreChange(Step("keep", filling, adds=True), stage, seen))
    if op.is_causal:
        # ONNX Runtime's versions differ on where the diagonal lies for other lengths.
        if _causal(stage, past, scope) != "causal-end":
            raise Refusal("it is causal, and may have more keys than queries, or fewer")
        # A later key that is also padding must come out as if it were only later.
        if bias and op.padding and not abs(filling) < _LOST_IN_LOWEST:
            raise Refusal("it is causal, and has both a bias and a very large mask_filter_value")
        changes.append(ScoreChange(Step("causal-end", _LOWEST, adds=bool(bias)), stage))
    return changes


def _unpadded(node: Node, padding: Value, stage: Stage, scope: Scope) -> Term:
    """True for the keys that count, from a flag for each key or from each sequence's length."""
    stock, rank = scope.terms.stock, len(scope.known.shape(padding))
    has_weight = node.expect(ops.HostAttention).weight
    padding64 = stock("cast", padding, to="int64")
    last_size = stock("slice", stock("long_shape", padding), axis=0, start=-1, stop=None)
    if rank == 2 and has_weight:  # this op ignores a mask with a single column
        padding64 = stock("where", stock("equal", last_size, integers(1)), integers(1), padding64)
    if rank in (2, 3):
        flags = stock("less", literal(np.int64(0)), padding64)
        return stock("unsqueeze", flags, axes=(1, 2) if rank == 2 else (1,))
    if rank != 1:
        raise Refusal(f"its padding mask has {rank} axes")

    scope.require_opset(11)  # for Range

    def counting(size: Size) -> Term:
        near = scope.terms.of(node.operands[0])
        return stock("range", stock("squeeze", scope.terms.sizes((size,), node, near), axis=0))

    def entries(table: Term, positions: Term) -> Term:
        return stock("unsqueeze", stock("gather", table, positions), axes=(1, 2, 3))

    keys, rows = counting(stage.keys), counting(stage.shape[0])
    before_end = stock("less", keys, entries(padding64, rows))
    if not has_weight:
        return before_end
    # The sequences' starts follow their ends only in a list of exactly twice the batch size.
    batch = scope.terms.sizes(stage.shape[:1], node, scope.terms.of(node.operands[0]))
    has_starts = stock("equal", last_size, stock("add", batch, batch))
    table = stock("where", has_starts, padding64, integers(0))
    starts = entries(stock("concat", table, table, axis=0), stock("add", rows, batch))
    return stock("and", before_end, stock("less", starts, stock("add", keys, integers(1))))

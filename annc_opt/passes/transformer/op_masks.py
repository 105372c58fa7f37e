"""The masks and biases of a host's attention op, as steps of ours."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from annc_opt.ir import Node, Term, Value
from annc_opt.ir.constant import literal
from annc_opt.ir.symbolic.sizes import Size
from annc_opt.passes.transformer.scope import Scope
from annc_opt.passes.transformer.steps import Change, Stage, adding, selecting
from annc_opt.passes.transformer.terms import Tensor, integers
from annc_opt.passes.transformer.walking import Refusal
from kpgemm._ops.attention import Step, StepKind

_LOWEST = float(np.finfo(np.float32).min)


def changes_of(node: Node, stage: Stage, past: Size, scope: Scope) -> list[Change]:
    """`past` is the number of keys that come from a cache."""
    return (_standard if node.attrs["is_standard"] else _of_runtime)(node, stage, past, scope)


def _standard(node: Node, stage: Stage, past: Size, scope: Scope) -> list[Change]:
    attrs, known, changes = node.attrs, scope.known, []
    if attrs["softcap"] > 0:
        changes.append(Change(Step("cap", attrs["softcap"]), stage))
    if (mask := attrs["mask"]) and known.dtype(mask) == "bool":
        found = selecting(mask, True, -math.inf, stage, scope.masks, known)
        changes += [replace(each, step=replace(each.step, adds=True)) for each in found]
    elif mask:
        scope.require_float32([mask])
        changes += [
            _lowest_as_hidden(each, scope) for each in adding(mask, stage, scope.masks, known)
        ]
    if attrs["is_causal"]:
        changes.append(Change(Step(_causal(stage, past, scope), -math.inf, adds=True), stage))
    return changes


def _lowest_as_hidden(change: Change, scope: Scope) -> Change:
    """ONNX Runtime gives zeros for a row whose bias is all -inf or the lowest float."""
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


def _of_runtime(node: Node, stage: Stage, past: Size, scope: Scope) -> list[Change]:
    attrs, changes = node.attrs, []
    if attrs["padding"]:
        seen = Tensor(_unpadded(node, attrs["padding"], stage, scope), ())
        changes.append(Change(Step("keep", attrs["padding_value"], adds=True), stage, seen))
    if attrs["is_causal"]:
        # ONNX Runtime's versions differ on where the diagonal lies for other lengths.
        if _causal(stage, past, scope) != "causal-end":
            raise Refusal("it is causal, and may have more keys than queries, or fewer")
        changes.append(Change(Step("causal-end", _LOWEST), stage))
    if attrs["mask"]:
        changes += adding(attrs["mask"], stage, scope.masks, scope.known)
    return changes


def _unpadded(node: Node, padding: Value, stage: Stage, scope: Scope) -> Term:
    """True for the keys that count, from a flag for each key or from each sequence's length."""
    stock, rank = scope.terms.stock, len(scope.known.shape(padding))
    padding64 = stock("cast", padding, to="int64")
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

    batch = stage.shape[0]
    keys, rows = counting(stage.keys), counting(batch)
    before_end = stock("less", keys, entries(padding64, rows))
    if not node.attrs["weight"]:
        return before_end
    # The sequences' starts may follow their ends. Zeros are put there for when they do not.
    table = stock("concat", padding64, stock("mul", padding64, integers(0)), axis=0)
    later = stock("add", rows, scope.terms.sizes((batch,), node, scope.terms.of(node.operands[0])))
    return stock(
        "and", before_end, stock("less", entries(table, later), stock("add", keys, integers(1)))
    )

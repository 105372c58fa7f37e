"""Compares the weights and constants of two models directly.

No set of inputs shows every weight: a gate may be closed, a unit dead, a table's row never looked
up, or a lossy model's limit wider than one layer's share of the output.

A tensor that the optimized model keeps must equal its namesake. One that it made must be what the
recorded formula, or today's passes, make of the original's tensors.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from annc_opt import passes
from annc_opt.check import folds, tables
from annc_opt.check.provenance import Provenance
from annc_opt.ir import Array, Call, Constant, Node, Packed, Replacement, Shape, Value, View, ops
from annc_opt.ir.constant import Source, literal
from annc_opt.ir.model import Model
from annc_opt.ir.recipe import terms_of
from kpgemm.shared import packing
from kpgemm.shared.format import Format
from kpgemm.shared.ops.chain import layers_of

# Both editors put this in the name of a tensor that they compute.
_FOLDED = "/folded"
# In TensorFlow, a call that does not take the name of an old node has this after its op's.
CALL_SUFFIX = re.compile(r"/kpgemm(_\d+)?$")
# Folding in another order may round otherwise, and so may another release's packing.
_FOLDING_ERROR, _PACKING_SLACK = 1e-6, 1.25
_SKETCH_SIDE, _CHUNK_VALUES = 8, 2**18
_NEAREST = 3  # the candidates that are compared in full

_Namesakes = dict[tuple[str, Shape, str], set[Source]]


class _Made(NamedTuple):
    """A tensor of the optimized model that the original has no namesake for."""

    name: str  # of the call that reads it, or else its own
    layer: int  # of that call
    value: Constant
    format: Format | None = None  # if it is packed

    @property
    def plain(self) -> Constant:
        if not (stored := self.format):
            return self.value
        return self.value.apply(packing.unpack, stored, shape=stored.shape, dtype=np.float32)


@dataclass
class OpNames:
    """The names under which the report and --exclude know the ops of each call."""

    _by_call: dict[tuple[str, int], dict[str, None]] = field(default_factory=dict)

    def of(self, call: str, layer: int) -> list[str]:
        call = CALL_SUFFIX.sub("", call)
        return list(self._by_call.get((call, layer), [f"{call}[{layer}]" if layer else call]))

    def learn(self, replacements: Sequence[Replacement]) -> None:
        # In TensorFlow, a call is named after the last node that it replaces.
        results = (pair for each in replacements for pair in each.results.items())
        last_nodes = {new: old.producer.name for old, new in results if old.producer}
        for call in (term for term in terms_of(replacements) if isinstance(term, Call)):
            layers = [each.product.name for each in call.operands if isinstance(each, Packed)]
            for name in {call.name, last_nodes.get(call, call.name)}:
                for layer, op in enumerate(layers or [call.name]):
                    self._by_call.setdefault((name, layer), {})[op] = None


def differing(original: Model, optimized: Model, made: Provenance) -> tuple[list[str], OpNames]:
    """Name the optimized model's ops and tensors whose values are not the original's."""
    with original.viewed() as before, optimized.viewed() as after:
        originals, stored = _stored(before), _stored(after)
        wrong = tables.differing(before, after)
        expected = _Expected(made, originals, {name for name, _, _ in stored})
        for each in _held(before):
            expected.add("", each.plain)
        kept = {source for key in stored.keys() & originals.keys() for source in stored[key]}
        changed = {
            source
            for source in kept
            if not any(_are_identical(source.value, e.value) for e in originals[_key(source)])
        }
        # A folded variable takes the name of the one that it replaces.
        heirs = {source for source in changed if source.slot}
        kept -= heirs
        held = [each for each in _held(after, heirs) if kept.isdisjoint(each.value.sources)]
        changed -= {source for each in held for source in each.value.sources}
        for selection in _selections(after, made):
            if held:
                exclude = made.exclude if selection == tuple(made.passes) else ()
                matches = passes.match(original, selection, exclude, made.precision)
                expected.learn(matches.replacements)
                held = [each for each in held if not expected.explains(each)]
    changed |= heirs.intersection(source for each in held for source in each.value.sources)
    held = [each for each in held if heirs.isdisjoint(each.value.sources)]
    wrong += (expected.names.of(e.name, e.layer)[0] for e in held if expected.contradicts(e))
    return list(dict.fromkeys([*wrong, *sorted(each.name for each in changed)])), expected.names


def _selections(after: View, made: Provenance) -> Iterable[tuple[str, ...]]:
    """The passes that may have made the model, the likeliest first. Each folds in its own way."""
    calls = (node.means(ops.TaggedCall) for node in after.nodes)
    is_fused = any(call.op.kind != "matmul" for call in calls if call)
    every = tuple(passes.PASSES)
    likeliest = tuple(made.passes) or (every if is_fused else passes.DEFAULT)
    return dict.fromkeys([likeliest, every, *((name,) for name in every)])


class _Expected:
    """The tensors that a sound model may hold. It reads each only if that is needed."""

    def __init__(self, made: Provenance, originals: _Namesakes, still_stored: set[str]) -> None:
        self.names = OpNames()
        self._has_record = made.folds is not None
        self._still_stored = still_stored
        self._by_shape: dict[Shape, dict[str, dict[Constant, None]]] = defaultdict(dict)
        self._sketch = cache(_sketch)
        tensors = {(s.name, s.shape): s.value for each in originals.values() for s in each}
        for op, formula in made.folds or ():
            if value := folds.read(formula, tensors):
                self.add(op, value)

    def add(self, op: str, value: Constant) -> None:
        self._by_shape[value.shape].setdefault(op, {})[value] = None

    def learn(self, replacements: Sequence[Replacement]) -> None:
        self.names.learn(replacements)
        for call in (term for term in terms_of(replacements) if isinstance(term, Call)):
            if numbers := _numbers_in(call.op):
                self.add(call.name, numbers)
        for op, value in folds.made_by(replacements):
            for form in (value,) if self._has_record else self._less_folded(value):
                self.add(op, form)

    def explains(self, held: _Made) -> bool:
        plain = held.plain
        pool = (value for values in self._by_shape[plain.shape].values() for value in values)
        candidates = list(dict.fromkeys(self._own(held) or pool))
        if len(candidates) > _NEAREST:
            sketch = self._sketch(plain)
            candidates.sort(key=lambda each: float(np.linalg.norm(self._sketch(each) - sketch)))
        return any(_holds(held, candidate) for candidate in candidates[:_NEAREST])

    def contradicts(self, held: _Made) -> bool:
        """Whether a tensor that is not explained is wrong, and not just made in an unknown way."""
        is_recorded = self._has_record and bool(held.value.sources)
        return bool(self._own(held) or (is_recorded and self._by_shape[held.plain.shape]))

    def _own(self, held: _Made) -> list[Constant]:
        """The candidates for its own op, so that two weights which changed places are found."""
        by_op = self._by_shape[held.plain.shape]
        return [each for op in self.names.of(held.name, held.layer) for each in by_op.get(op, ())]

    def _less_folded(self, value: Constant) -> Iterator[Constant]:
        """An earlier release may have folded less. The model then still holds what it left out."""
        yield value
        for step in value.steps():
            left_out = {source.name for source in value.sources if source not in step.sources}
            if step.shape == value.shape and left_out and left_out <= self._still_stored:
                yield step


def _held(view: View, heirs: Collection[Source] = ()) -> Iterator[_Made]:
    """Yield the packed weights, the folded tensors, and the numbers in the calls' tags."""
    for node in view.nodes:
        if not (call := node.means(ops.TaggedCall)):
            yield from _folded(node.inputs, None, 0, heirs)
            continue
        if numbers := _numbers_in(call.op):
            yield _Made(node.name, 0, numbers)
        for layer, (op, own) in enumerate(layers_of(call.op)):
            operands = list(node.operands[own])
            if "weight" in op.inputs and (flat := operands.pop(0).constant):
                fitting = (op.format.size,), op.format.dtype.itemsize
                if (flat.shape, flat.dtype.itemsize) == fitting:
                    yield _Made(node.name, layer, flat, op.format)
            yield from _folded(operands, node, layer, heirs)
        yield from _folded(
            node.operands[own.stop :], node, layer, heirs
        )  # a recurrent layer's bias


def _folded(
    values: Iterable[Value | None], call: Node | None, layer: int, heirs: Collection[Source]
) -> Iterator[_Made]:
    for source in (source for value in filter(None, values) for source in value.sources):
        if _FOLDED in source.name or source in heirs:
            yield _Made(call.name if call else source.name, layer, source.value)


def _numbers_in(op: Any) -> Constant | None:
    """The constants that an op without weights holds in its tag, such as a scale or an epsilon."""
    if not is_dataclass(op) or hasattr(op, "format"):
        return None
    numbers = [value for each in fields(op) if isinstance(value := getattr(op, each.name), float)]
    # The shape keeps them apart from the op's tensors.
    return literal(np.array(numbers).reshape(-1, 1, 1, 1, 1, 1)) if numbers else None


def _stored(view: View) -> _Namesakes:
    found = defaultdict(set)
    for node in view.nodes:
        for source in (source for value in filter(None, node.inputs) for source in value.sources):
            if source.dtype.kind in "fiubV":
                found[_key(source)].add(source)
    return dict(found)


def _key(source: Source) -> tuple[str, Shape, str]:
    return source.name, source.shape, source.dtype.str


def _are_identical(first: Constant, second: Constant) -> bool:
    return np.array_equal(_bytes(first.evaluate()), _bytes(second.evaluate()))


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _holds(held: _Made, expected: Constant) -> bool:
    """Whether the tensor is as near to the expected one as its format allows."""
    wanted, rounding = expected.evaluate(), 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        if stored := held.format:
            try:
                packed = packing.pack(wanted.astype(np.float32, copy=False), stored)
            except OverflowError:
                return False
            if np.array_equal(_bytes(packed), _bytes(held.value.evaluate())):
                return True
            error = np.nan_to_num(np.abs(packing.unpack(packed, stored) - wanted))
            rounding = _PACKING_SLACK * error.max(axis=-2, keepdims=True)
        is_near = np.isclose(held.plain.evaluate(), wanted, _FOLDING_ERROR, rounding, True)
    return bool(is_near.all())


def _sketch(constant: Constant) -> Array:
    """Project a tensor on a few fixed random directions, which keeps distances roughly intact."""
    matrix = constant.evaluate().reshape(-1, max(constant.shape[-1:], default=1) or 1)
    random = np.random.default_rng(0)
    right = random.standard_normal((matrix.shape[1], _SKETCH_SIDE))
    total = np.zeros((_SKETCH_SIDE, _SKETCH_SIDE))
    step = max(1, _CHUNK_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = matrix[start : start + step].astype(np.float64)
        rows[~np.isfinite(rows)] = 0
        total += random.standard_normal((_SKETCH_SIDE, len(rows))) @ (rows @ right)
    return total.ravel()

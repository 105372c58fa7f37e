"""Compares the weights of two models directly.

No set of inputs shows every weight: a gate may be closed, a unit dead, a table's row never looked
up, or a lossy model's limit wider than one layer's share of the output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from annc_opt import passes
from annc_opt.check.limits import DEFAULT_RTOL
from annc_opt.ir import Constant, Shape, View, ops
from annc_opt.ir.constant import Source
from annc_opt.ir.model import Model
from kpgemm import _packing
from kpgemm._format import VERSION, Format
from kpgemm._ops.chain import layers_of

_SKETCH_SIDE = 8
_CHUNK_VALUES = 2**18
_LEAST_VALUES = 16

Sketch = NDArray[np.float64]


class _Packed(NamedTuple):
    name: str  # of the op that holds it
    plain: Constant
    format: Format

    @property
    def precision(self) -> str:
        return self.format.precision


def differing(original: Model, optimized: Model) -> dict[str, bool]:
    """Name the optimized model's ops and tensors whose values are not the original's.

    With each comes whether it is surely wrong. In the formats of earlier releases, a weight may
    differ only because their passes folded other things into it.
    """
    with original.viewed() as before, optimized.viewed() as after:
        packed = _differing_packed(original, before, after)
        plain = dict.fromkeys(_differing_plain(before, after), False)
    return {each.name: each.format.version > VERSION for each in packed} | plain


def _differing_packed(original: Model, before: View, after: View) -> list[_Packed]:
    """Look for each packed weight among those that the passes would make of the original."""
    known = _Catalog(each.plain for each in _packed(before))
    unexplained = list(_packed(after))
    # We do not know which passes made the model, and each merges and folds in its own way.
    is_fused = any(
        node.expect(ops.TaggedCall).op.kind != "matmul"
        for node in after.nodes
        if node.is_a(ops.TaggedCall)
    )
    likeliest = [passes.ALL] if is_fused else passes.DEFAULT
    for name in dict.fromkeys([*likeliest, passes.ALL, *passes.PASSES]):
        if unexplained:
            known.add(passes.match(original, [name]).packed_weights)
            unexplained = [e for e in unexplained if not known.has(e.plain, e.precision)]
    return [each for each in unexplained if known.has_shape(each.plain.shape)]


def _differing_plain(before: View, after: View) -> Iterator[str]:
    """Compare the tensors that are stored as they were, such as embedding tables, by name."""
    originals = _stored(before)
    for key, sources in _stored(after).items():
        if key in originals:
            namesakes = _Catalog(source.value for source in originals[key])
            yield from (each.name for each in sources if not namesakes.has(each.value, "f32"))


def _packed(view: View) -> Iterator[_Packed]:
    for node in view.nodes:
        for op, own in (
            layers_of(node.expect(ops.TaggedCall).op) if node.is_a(ops.TaggedCall) else ()
        ):
            if "weight" not in op.inputs:
                continue
            flat, stored = node.operands[own][0].constant, op.format
            fitting = (stored.size,), stored.dtype.itemsize
            if flat and (flat.shape, flat.dtype.itemsize) == fitting:
                plain = flat.apply(_packing.unpack, stored, shape=stored.shape, dtype=np.float32)
                yield _Packed(node.name, plain, stored)


def _stored(view: View) -> dict[tuple[str, Shape, str], set[Source]]:
    """Group the model's tensors by name and type, but for small ones, which a rewrite may add."""
    found = defaultdict(set)
    for node in view.nodes:
        for value in filter(None, node.inputs):
            for source in value.sources:
                if source.value.size >= _LEAST_VALUES and source.dtype.kind in "fiu":
                    found[source.name, source.shape, source.dtype.str].add(source)
    return dict(found)


class _Catalog:
    """A set of tensors that can be searched by value. It reads each once, and only if needed."""

    def __init__(self, constants: Iterable[Constant]) -> None:
        self._by_shape: dict[Shape, dict[Constant, None]] = defaultdict(dict)
        self._stacked: dict[Shape, Sketch] = {}
        self._sketch = cache(_sketch)
        self.add(constants)

    def add(self, constants: Iterable[Constant]) -> None:
        self._stacked.clear()
        for constant in constants:
            self._by_shape[constant.shape][constant] = None

    def has_shape(self, shape: Shape) -> bool:
        return shape in self._by_shape

    def has(self, constant: Constant, precision: str) -> bool:
        """Whether a member differs from this tensor by no more than the precision's rounding."""
        shape = constant.shape
        if not self.has_shape(shape):
            return False
        if shape not in self._stacked:
            self._stacked[shape] = np.stack([self._sketch(each) for each in self._by_shape[shape]])
        members = self._stacked[shape]
        distances = np.linalg.norm(members - self._sketch(constant), axis=1)
        limits = DEFAULT_RTOL[precision] / 4 * np.linalg.norm(members, axis=1)
        return bool((distances <= limits).any())


def _sketch(constant: Constant) -> Sketch:
    """Project a tensor on a few fixed random directions, which keeps distances roughly intact."""
    matrix = constant.evaluate().reshape(-1, constant.shape[-1])
    random = np.random.default_rng(0)
    right = random.standard_normal((matrix.shape[1], _SKETCH_SIDE))
    total = np.zeros((_SKETCH_SIDE, _SKETCH_SIDE))
    step = max(1, _CHUNK_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = matrix[start : start + step].astype(np.float64)
        rows[~np.isfinite(rows)] = 0
        total += random.standard_normal((_SKETCH_SIDE, len(rows))) @ (rows @ right)
    return total.ravel()

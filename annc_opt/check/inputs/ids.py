"""Ids from the whole range of a model's embedding tables.

The graph shows which inputs reach a table. On the way there may be casts, offsets and slices, so
for the range we ask the model which ids it takes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from annc_opt.check.host import LimitError
from annc_opt.check.inputs.specs import Specs
from annc_opt.check.inputs.values import has_known_role
from annc_opt.ir import Sizes, View
from annc_opt.sessions import Arrays

# The columns of a narrow input may each have a table of their own.
_MAX_COLUMNS = 256
# In place of a bound: the model takes any value, as it does where ids are hashed or clipped.
_UNBOUNDED = 0


@dataclass(frozen=True)
class IdRanges:
    table_sizes: Sequence[int]
    # By input: the first id that the model refuses, for all columns or for each.
    bounds: Mapping[str, NDArray[np.int64]]

    def variants(self, feed: Arrays, seed: int, with_unbounded: bool) -> list[Arrays]:
        """Give the request with ids from their whole range and, in case that is refused, as it is.

        Integers without a bound may be plain numbers, which large values would saturate. They
        change only `with_unbounded`, and not in every request.
        """
        spread = self._spread(feed, seed, with_unbounded and seed > 1)
        return [feed] if all(spread[name] is feed[name] for name in feed) else [spread, feed]

    def _spread(self, feed: Arrays, seed: int, with_unbounded: bool) -> Arrays:
        random, spread = np.random.default_rng(seed), dict(feed)
        for name, bounds in self.bounds.items():
            array = feed[name]
            ends = np.broadcast_to(bounds, array.shape)
            if with_unbounded and array.dtype.kind != "f":
                sizes = np.minimum(self.table_sizes, _largest(array.dtype))
                ends = np.where(ends == _UNBOUNDED, random.choice(sizes, array.shape), ends)
            if (ends == _UNBOUNDED).all():
                continue
            ids = random.integers(np.maximum(ends, 1))
            if not seed:  # a table's last row is the likeliest to be lost
                ids.flat[: bounds.size] = ends.flat[: bounds.size] - 1
            spread[name] = np.where(ends == _UNBOUNDED, array, ids).astype(array.dtype)
        return spread


def table_sizes(view: View) -> list[int]:
    """Count the rows of each stored tensor in which the model looks up ids."""
    tables: dict[object, Sizes] = {}
    for node in view.nodes:
        if "EmbedLayerNormalization" in node.op:
            looked_up = node.inputs[2:5]
        else:
            looked_up = node.inputs[:1] if "Gather" in node.op else ()
        for value in filter(None, looked_up):
            if value.constant:
                tables[value.sources] = value.constant.shape
            elif value.sources:
                tables[value.sources] = value.sources[0].shape
            elif value.why_not_constant:  # such as a quantized table
                tables[value] = value.shape or ()
    return [shape[0] for shape in tables.values() if shape and shape[0]]


def find_ranges(
    specs: Specs, feed: Arrays, table_sizes: Sequence[int], accepts: Callable[[Arrays], bool]
) -> IdRanges:
    """Find the range of ids in each input of `specs`, by varying a request that the model takes."""
    bounds = {}
    for name, spec in specs.items():
        array = feed[name]
        # Keras gives an input the type float32 unless it is told otherwise, also for ids.
        may_be_ids = array.dtype.kind in "iu" or (array.dtype.kind == "f" and array.ndim <= 2)
        if may_be_ids and array.ndim and array.size and not has_known_role(name):
            declared = spec.shape or ()
            columns = declared[-1] if len(declared) > 1 and isinstance(declared[-1], int) else 1
            probe = _IdSearch(feed, name, table_sizes, accepts)
            with suppress(LimitError):  # the input is a size too, so it must stay small
                bounds[name] = np.array(probe.bounds(columns if columns <= _MAX_COLUMNS else 1))
    return IdRanges(table_sizes, bounds)


@dataclass(frozen=True)
class _IdSearch:
    feed: Arrays
    name: str
    table_sizes: Sequence[int]
    accepts: Callable[[Arrays], bool]

    def bounds(self, columns: int) -> list[int]:
        shared = self._bound(slice(None), 1)
        if shared == _UNBOUNDED or columns == 1:
            return [shared]
        return [
            self._bound(column, shared) if self._takes(column, shared) else shared
            for column in range(columns)
        ]

    def _bound(self, column: int | slice, least: int) -> int:
        """Find the first id that is refused. It is usually a table's size, so try those first."""
        # A table may be stored in parts, and ids may be offset.
        beyond = min(2 * sum(self.table_sizes), _largest(self.feed[self.name].dtype))
        if self._takes(column, beyond):
            return _UNBOUNDED

        def first_refused(ids: Sequence[int]) -> int:
            index = bisect_left(ids, True, key=lambda id: not self._takes(column, id))
            return ids[index] if index < len(ids) else beyond

        end = first_refused(sorted({size for size in self.table_sizes if least <= size < beyond}))
        return end if self._takes(column, end - 1) else first_refused(range(least, end))

    def _takes(self, column: int | slice, id: int) -> bool:
        varied = self.feed[self.name].copy()
        varied[..., column] = id
        return self.accepts({**self.feed, self.name: varied})


def _largest(dtype: np.dtype[Any]) -> int:
    """The largest id that a type holds exactly."""
    return 2 ** int(np.finfo(dtype).nmant) if dtype.kind == "f" else min(np.iinfo(dtype).max, 2**62)

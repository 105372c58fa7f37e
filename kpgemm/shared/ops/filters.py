"""The stock ops that turn the matrices of a stored form back into a plain filter."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kpgemm.shared.format import Format
from kpgemm.shared.forms import STRIP
from kpgemm.shared.ops.weights import Pauses, V

if TYPE_CHECKING:
    from kpgemm.shared.ops.algebra import Algebra


def restored(ops: Algebra[V], stored: Format, matrices: V, pause: Pauses[V]) -> V:
    """The filter's values in their plain order, in a shape that starts with the taps."""
    form = stored.form
    assert form
    groups, depth, terms = form.groups, stored.matrices.k, form.terms
    width = form.width(stored.n)
    runs = [run for run in (width - width % STRIP, width % STRIP) if run]
    pieces = [matrices]
    if len(runs) > 1:
        pieces = [*ops.split(pieces[0], 2, tuple(terms * run for run in runs))]
    parts = []
    for run, piece in zip(runs, pieces, strict=True):
        strips = pause.reshape(piece, (groups, depth, -1, terms, min(run, STRIP)))
        moved = ops.transpose(strips, (3, 1, 0, 2, 4))
        parts.append(pause.reshape(moved, (terms, depth, groups, run)))
    points = ops.concat(*parts, axis=3) if len(parts) > 1 else parts[0]
    if groups * width > stored.n:
        points = ops.corner(points, (terms, depth, groups, stored.n // groups))
    if (inverse := form.inverse) is None:
        return points
    return ops.matmul(ops.floats(inverse), pause.reshape(points, (terms, -1)))

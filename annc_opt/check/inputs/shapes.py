"""Sizes for a model's dynamic axes. A signature does not say which are valid, so we try several."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from annc_opt.check.inputs import decoder, media
from annc_opt.check.inputs.specs import MAX_VALUES, Shape, Shapes, Specs, count_values
from kpgemm.shared.format import Format

_MAX_FALLBACK_VALUES = 2**23
_SMALLEST_IMAGES = (64, 224)
_SOUND_LENGTHS = (3000, 16_000)


@dataclass(frozen=True)
class Sizes:
    """The sizes wanted for one request."""

    batch: int  # a dynamic first axis
    length: int  # tokens, and any other dynamic axis
    step: tuple[int, int] | None = None  # a decoder's cached and new tokens; by default, its first
    image: Shape = (224, 224)
    samples: int = 16_000  # of sound
    is_padded: bool = False  # masks leave out some tokens
    budget: int | None = None  # the batch shrinks, down to two rows, to stay within as many values
    is_modest: bool = False  # integers stay below 2, since one of them may be a count

    def smaller(self) -> Sizes:
        """A small request of the same kind, for a model in which this one takes too much."""
        step = self.step and (min(self.step[0], 3), min(self.step[1], 2))
        return Sizes(1, min(self.length, 3), step, (32, 32), 2_000, is_modest=True)


def widths(formats: Iterable[Format]) -> list[int]:
    """Give the depths of the first few weights, which a dynamic axis may have to match."""
    return list(dict.fromkeys(stored.k for stored in formats))[:4]


def candidates(specs: Specs, wanted: Sizes, widths: Sequence[int]) -> Iterator[Shapes]:
    """Yield shapes for all inputs, the likeliest first, and none twice."""
    tried = []
    for pinned, sizes, last, limit in _plans(specs, wanted, widths):
        shapes = _resolve(specs, pinned, sizes, last)
        if sizes.budget and (count := count_values(shapes)) > sizes.budget:
            batch = min(sizes.batch, max(2, sizes.batch * sizes.budget // count))
            shapes = _resolve(specs, pinned, replace(sizes, batch=batch), last)
        if shapes not in tried and count_values(shapes) <= limit:
            tried.append(shapes)
            yield shapes


# The sizes of some inputs, with -1 for the batch; the sizes for the others, and for their last
# axis if that differs; and the most values that such a request may hold.
_Plan = tuple[Shapes, Sizes, int | None, int]
_BATCH = -1


def _plans(specs: Specs, wanted: Sizes, widths: Sequence[int]) -> Iterator[_Plan]:
    for pinned in _decoder_steps(specs, wanted) or _media(specs, wanted):
        yield pinned, wanted, None, MAX_VALUES
    yield {}, wanted, None, MAX_VALUES

    for width in widths:
        yield {}, wanted, width, _MAX_FALLBACK_VALUES
    for length in (wanted.batch, *_SMALLEST_IMAGES):
        yield {}, replace(wanted, length=length), None, _MAX_FALLBACK_VALUES
    for width in widths:
        yield {}, replace(wanted, batch=width), None, _MAX_FALLBACK_VALUES
    # As many tokens would take gigabytes of attention scores.
    if all(spec.dtype.kind == "f" and len(spec.shape or ()) < 4 for spec in specs.values()):
        for length in _SOUND_LENGTHS:
            yield {}, wanted, length, _MAX_FALLBACK_VALUES


def _decoder_steps(specs: Specs, wanted: Sizes) -> list[Shapes]:
    if not decoder.caches(specs):
        return []
    past, new = wanted.step or (0, wanted.length)
    # Many exports take only one token once the cache is filled.
    return [decoder.step_shapes(specs, _BATCH, count, past, wanted.length) for count in (new, 1)]


def _media(specs: Specs, wanted: Sizes) -> list[Shapes]:
    options = {
        name: found
        for name, spec in specs.items()
        if (found := media.options(name, spec, wanted.image, wanted.samples))
    }
    return [
        {name: (_BATCH, *found[min(index, len(found) - 1)]) for name, found in options.items()}
        for index in range(max(map(len, options.values()), default=0))
    ]


def _resolve(specs: Specs, pinned: Shapes, sizes: Sizes, last: int | None) -> Shapes:
    """Fill in the dynamic axes. Axes with the same name get the same size, unless it is pinned."""
    leading = (spec.shape[0] for spec in specs.values() if spec.shape and len(spec.shape) > 1)
    named = {axis: sizes.batch for axis in leading if isinstance(axis, str)}
    shapes = {}
    for name, spec in sorted(specs.items(), key=lambda item: (item[0] not in pinned, item[0])):
        axes = spec.shape
        if axes is None:
            axes = {"b": (), "O": (None,)}.get(spec.dtype.kind, (None, None))
        shape = []
        for index, axis in enumerate(axes):
            size = sizes.length if index else sizes.batch
            if name in pinned:
                size = sizes.batch if pinned[name][index] == _BATCH else pinned[name][index]
            elif last and index == len(axes) - 1:
                size = last
            if isinstance(axis, str):
                shared = named.setdefault(axis, size)
                size = size if name in pinned else shared
            shape.append(axis if isinstance(axis, int) else size)
        shapes[name] = tuple(shape)
    return dict(sorted(shapes.items()))

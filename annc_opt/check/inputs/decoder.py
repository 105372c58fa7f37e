"""The input shapes of a decoder with a key/value cache.

A step takes `new` tokens after `past` cached ones, and its mask covers both. What comes from an
encoder has a third length. Exporters name these axes freely, and often wrongly, so the role of an
axis is taken from the name of its input.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from annc_opt.check.inputs.specs import Shapes, Specs, dynamic_axes
from annc_opt.sessions import Arrays, TensorSpec

POSITIONS = re.compile(r"pos(ition)?_ids|cache_position", re.I)
MASK = re.compile(r"mask", re.I)
USES_CACHE = re.compile(r"use_(cache|past)", re.I)
_CACHE = re.compile(r"past|cache|(^|[\W_])kv", re.I)
FROM_ENCODER = re.compile(r"encoder|cross|memory", re.I)
_LENGTH = re.compile(r"past|seq|len", re.I)


def caches(specs: Specs) -> dict[str, int]:
    """Find the inputs that hold cached keys and values, each with the axis that counts tokens."""
    axes = {
        name: axis
        for name, spec in specs.items()
        if spec.dtype.kind == "f"
        and len(spec.shape or ()) >= 3
        and "mask" not in name.lower()
        and (axis := _length_axis(spec)) is not None
    }
    named = [name for name in axes if _CACHE.search(f"{name} {specs[name].shape}")]
    if not named and any(spec.dtype.kind == "i" for spec in specs.values()):
        alike = Counter(specs[name] for name in axes)
        named = [name for name in axes if alike[specs[name]] > 1 and _has_heads(specs[name])]
    return {name: axes[name] for name in named}


def past_length(specs: Specs, shapes: Shapes) -> int | None:
    """Count the tokens in the cache of a request. None if the model has no cache."""
    own = (item for item in caches(specs).items() if not FROM_ENCODER.search(item[0]))
    return next((shapes[name][axis] for name, axis in own), None)


def token_axes(specs: Specs) -> dict[str, int]:
    """Find the inputs that describe the new tokens, each with the axis that counts them."""
    cached = caches(specs)
    axes = {
        name: len(spec.shape) - 1 if POSITIONS.search(name) else _length_axis(spec)
        for name, spec in specs.items()
        if spec.shape and not (name in cached or MASK.search(name) or is_source(specs, name))
    }
    return {name: axis for name, axis in axes.items() if axis is not None}


def is_source(specs: Specs, name: str) -> bool:
    """Whether an input belongs to the encoder's side, and so has a length of its own."""
    has_encoder = {"input_ids", "decoder_input_ids"} <= specs.keys()
    if FROM_ENCODER.search(name) or not has_encoder:
        return bool(FROM_ENCODER.search(name))
    return not (name in caches(specs) or "decoder" in name or POSITIONS.search(name))


def step_of(specs: Specs, feed: Arrays) -> tuple[int, int] | None:
    """The cached and the new tokens of a request. None if the model has no cache."""
    past = past_length(specs, {name: array.shape for name, array in feed.items()})
    new = next((feed[name].shape[axis] for name, axis in token_axes(specs).items()), 1)
    return None if past is None else (past, new)


def missing_steps(specs: Specs, feeds: Iterable[Arrays]) -> list[str]:
    """Warn of each kind of step that a decoder serves, and that is not among these requests."""
    steps = [step for feed in feeds if (step := step_of(specs, feed))]
    is_run = {
        "first step": any(past == 0 for past, _ in steps),
        "one-token step": any(past > 0 and new == 1 for past, new in steps),
    }
    return [
        f"the decoder refused every {kind} that we made, so none was run; pass one with --inputs"
        for kind in is_run
        if steps and not is_run[kind]
    ]


def head_axes(spec: TensorSpec, length_axis: int) -> list[int]:
    """The dynamic axes of a cache that count neither its tokens nor its batch."""
    rank = len(spec.shape or ())
    # (..., batch, heads, tokens, size), with the tokens anywhere
    others = [index for index in range(rank) if index != length_axis][1:][-2:]
    return [index for index in others if index in dynamic_axes(spec)]


def step_shapes(specs: Specs, batch: int, new: int, past: int, source: int) -> Shapes:
    """Give the shapes for one step. Inputs that play no known part in it are left out."""
    cached = caches(specs)
    # A length that one input fixes holds for the others too.
    for name, spec in specs.items():
        length = spec.shape[1] if spec.shape and len(spec.shape) > 1 else None
        if isinstance(length, int) and re.search("input_ids|inputs_embeds|hidden_states", name):
            new, source = (new, length) if is_source(specs, name) else (length, source)

    shapes = {}
    for name, spec in specs.items():
        if not spec.shape:
            continue
        last = _length_axis(spec)
        if is_source(specs, name):
            lengths = {last: source}
        elif name in cached:
            lengths = {last: past}
        elif POSITIONS.search(name):
            lengths = {len(spec.shape) - 1: new}
        else:
            lengths = {last: past + new if "mask" in name.lower() else new}
        first = next((index for index in dynamic_axes(spec) if index not in lengths), None)
        shapes[name] = tuple(
            axis if isinstance(axis, int) else lengths.get(index, batch if index == first else new)
            for index, axis in enumerate(spec.shape)
        )
    return shapes


def _length_axis(spec: TensorSpec) -> int | None:
    """The last dynamic axis that is named like a length, or else the last that is no batch."""
    names = {index: str((spec.shape or ())[index]) for index in dynamic_axes(spec)}
    named = [index for index, name in names.items() if _LENGTH.search(name)]
    others = [index for index, name in names.items() if index and "batch" not in name.lower()]
    if len(spec.shape or ()) == 4 and {2, 3} <= set(others) and spec.dtype.kind == "f":
        others.remove(3)  # (batch, heads, tokens, size)
    return max(named or others, default=None)


def _has_heads(spec: TensorSpec) -> bool:
    """Whether the shape is (batch, heads, tokens, size), as that of a cache with any name is."""
    return len(spec.shape or ()) == 4 and dynamic_axes(spec) in ([2], [0, 2])

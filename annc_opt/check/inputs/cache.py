"""A decoder's cache: the size of its heads, and keys and values of the model's own making.

Trained decoders rest much of their attention on the first token. With a random cache that anchor
is missing, and they amplify rounding twenty times over: a sound model would fail its check.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np

from annc_opt.check.inputs import decoder
from annc_opt.check.inputs.shapes import Sizes
from annc_opt.check.inputs.specs import Specs, dynamic_axes
from annc_opt.check.inputs.values import guesses
from annc_opt.sessions import Arrays

# Runs the model, and gives None if it refuses the inputs.
Run = Callable[[Arrays], Arrays | None]

_TRIES = 12  # each kind of value, for all the tokens at once and for one
# What differs between the names of a cache's input and its output.
_DIRECTION = re.compile(r"past|present|key_values|new|next|out(put)?|in(put)?|[\W_]", re.I)

_USUAL_HEAD_SIZES = (64, 128, 32, 96, 80, 256, 16, 48, 112, 160, 192, 8, 4)
_LARGEST_HEAD_SIZE, _MOST_HEADS = 512, 64


def with_head_sizes(specs: Specs, run: Run) -> Specs:
    """Fix the count and the size of a cache's heads, where the signature leaves them open.

    They are those with which the model takes one token after a filled cache.
    """
    free = {n: decoder.head_axes(specs[n], axis) for n, axis in decoder.caches(specs).items()}
    choices = {
        1: product(dict.fromkeys((*_USUAL_HEAD_SIZES, *range(_LARGEST_HEAD_SIZE, 0, -1)))),
        2: ((heads, size) for size in _USUAL_HEAD_SIZES for heads in range(_MOST_HEADS, 0, -1)),
    }
    step = Sizes(1, 3, step=(2, 1), is_modest=True)
    for sizes in choices.get(max(map(len, free.values()), default=0), ()):
        fixed = dict(specs)
        for name, axes in free.items():
            known = dict(zip(axes[::-1], sizes[::-1], strict=False))
            shape = tuple(known.get(at, axis) for at, axis in enumerate(specs[name].shape or ()))
            fixed[name] = replace(specs[name], shape=shape)
        if any(run(feed) is not None for feed in islice(guesses(fixed, step, (), seed=0), 1)):
            return fixed
    return specs


def other_steps(specs: Specs, feed: Arrays, outputs: Arrays) -> Iterator[Arrays]:
    """From a request and its outputs, make a first step and a one-token step, unless it is one."""
    past, new = decoder.step_of(specs, feed) or (0, 0)
    if past and new:
        own = {n: a for n, a in decoder.caches(specs).items() if not decoder.is_source(specs, n)}
        empty = {name: np.take(feed[name], range(0), axis) for name, axis in own.items()}
        yield _one_token(specs, {**feed, **empty}, is_first=True)
    if new and (past == 0 or new > 1):
        yield _one_token(specs, {**feed, **_next_cache(specs, feed, outputs)}, is_first=False)


def _one_token(specs: Specs, feed: Arrays, is_first: bool) -> Arrays:
    """Repeat the last token of a request whose cache has just been emptied or extended."""
    step = dict(feed)
    for name, axis in decoder.token_axes(specs).items():
        step[name] = np.take(feed[name], [-1], axis)
        if decoder.POSITIONS.search(name):
            step[name] = np.zeros_like(step[name]) if is_first else step[name] + 1
    for name, array in feed.items():
        if decoder.USES_CACHE.search(name):
            step[name] = np.full_like(array, not is_first)
        elif decoder.MASK.search(name) and array.ndim == 2 and not decoder.is_source(specs, name):
            ones = np.ones_like(array[:, :1])
            step[name] = ones if is_first else np.concatenate([array, ones], axis=1)
    return step


def filled(specs: Specs, feed: Arrays, sizes: Sizes, run: Run) -> Arrays:
    """Replace a request's random cache with what the model makes of as many random tokens.

    The request stays as it is if it has no cache, or the model cannot start from an empty one.
    """
    wanted = _length(specs, feed)
    if not wanted:
        return feed
    name, axis = next(iter(decoder.caches(specs).items()))
    batch = next((feed[name].shape[i] for i in dynamic_axes(specs[name]) if i != axis), 1)
    cache: Arrays = {}
    length = 0
    while length < wanted:  # one step, unless the model takes a token at a time
        step = replace(
            sizes, batch=batch, step=(length, wanted - length), is_padded=False, budget=None
        )
        requests = ({**guess, **cache} for guess in guesses(specs, step, (), seed=length))
        outputs = next(filter(None, map(run, islice(requests, _TRIES))), {})
        cache = _next_cache(specs, feed, outputs)
        before, length = length, _length(specs, {**feed, **cache})
        if not cache or length <= before:
            return feed
    return {**feed, **{name: new for name, new in cache.items() if new.shape == feed[name].shape}}


def _length(specs: Specs, feed: Arrays) -> int:
    return decoder.past_length(specs, {name: array.shape for name, array in feed.items()}) or 0


def _next_cache(specs: Specs, feed: Arrays, outputs: Arrays) -> Arrays:
    """Pair each cache input with an output: the one named like it, or else the next in order."""
    unused, cache = dict(outputs), {}
    for name, axis in decoder.caches(specs).items():
        shape, key = feed[name].shape, _DIRECTION.sub("", name)
        fitting = [
            output
            for output, array in unused.items()
            if array.dtype == feed[name].dtype
            if (array.shape[:axis], array.shape[axis + 1 :]) == (shape[:axis], shape[axis + 1 :])
            if array.ndim == len(shape)
        ]
        named = [output for output in fitting if _DIRECTION.sub("", output) == key]
        # An export for later steps alone takes the encoder's keys, but does not return them.
        if found := named or ([] if decoder.FROM_ENCODER.search(name) else fitting):
            cache[name] = unused.pop(found[0])
    return cache

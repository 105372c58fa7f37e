"""Fills a decoder's cache with keys and values of its own making.

Trained decoders rest much of their attention on the first token. With a random cache that anchor
is missing, and they amplify rounding twenty times over: a sound model would fail its check.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from annc_opt.check.inputs import decoder
from annc_opt.check.inputs.shapes import Sizes
from annc_opt.check.inputs.specs import Specs, dynamic_axes
from annc_opt.check.inputs.values import guesses
from annc_opt.products import Arrays

# Runs the model, and gives None if it refuses the inputs.
Run = Callable[[Arrays], Arrays | None]

_TRIES = 12  # each kind of value, for all the tokens at once and for one
# What differs between the names of a cache's input and its output.
_DIRECTION = re.compile(r"past|present|key_values|new|next|out(put)?|in(put)?|[\W_]", re.I)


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

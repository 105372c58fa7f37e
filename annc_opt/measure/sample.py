"""Requests that a model accepts, to time it or to look inside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from annc_opt.check import inputs
from annc_opt.check.host import HostError, LimitError, RemoteSession
from annc_opt.check.inputs import Sizes, cache, decoder
from annc_opt.check.requests import from_given
from annc_opt.errors import ModelError
from annc_opt.options import OptionError
from annc_opt.sessions import Arrays

DEFAULT_LENGTH = 16


@dataclass(frozen=True)
class SampleOptions:
    inputs: Path | None = None
    signature: str | None = None
    length: int | None = None  # of the dynamic axes after the first


@dataclass(frozen=True)
class Sample:
    signature: str
    inputs: Arrays
    batch: int  # the model's own where it is fixed
    transferred_bytes: int  # of the inputs and the outputs
    cached_tokens: int | None = None  # for a decoder with a cache; 0 in its first step

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self.inputs.items()}


def samples(
    session: RemoteSession, options: SampleOptions, batch: int | None, widths: Sequence[int]
) -> Iterator[Sample]:
    """Yield one request or, for a decoder with a cache, its first step and a later one.

    Without a batch size, the user's inputs stay as they are.
    """
    signatures = session.signatures
    if options.signature is not None:
        if options.signature not in signatures:
            raise OptionError(f"--signature must be one of {', '.join(signatures)}")
        signatures = {options.signature: signatures[options.signature]}
    given = inputs.read(options.inputs, signatures) if options.inputs else {}
    signature = min(given or signatures, key=lambda name: not name.endswith("serving_default"))
    specs = signatures[signature]
    if feed := given.get(signature):
        feed = inputs.with_batch(feed, specs, batch) if batch else feed
        for request in from_given(session, signature, feed):
            yield _run(session, signature, request.feed)
        return

    objections: list[str] = []

    def attempt(feed: Arrays) -> Sample | None:
        try:
            return _run(session, signature, feed)
        except LimitError:
            raise
        except HostError as error:
            objections.append(error.cause)
            return None

    specs = cache.with_head_sizes(specs, lambda feed: feed if attempt(feed) else None)
    first = Sizes(batch or 1, options.length or DEFAULT_LENGTH)
    if options.length:
        first = replace(first, image=(options.length,) * 2, samples=options.length)
    later = [replace(first, step=(first.length, 1))] if decoder.caches(specs) else []

    def taken(sizes: Sizes) -> Sample | None:
        return next(filter(None, map(attempt, inputs.guesses(specs, sizes, widths, seed=1))), None)

    objections.clear()
    is_found = False
    for sizes in (first, *later):
        try:
            found = taken(sizes)
        except LimitError:
            if options.length or sizes.batch > 1:  # the caller chose these sizes
                raise
            found = taken(sizes.smaller())
        if found:
            is_found = True
            yield found
    if not is_found:
        cause = inputs.cannot_generate(signature, next(iter(objections), None))
        raise ModelError(f"{session.source.name}: {cause}")


def _run(session: RemoteSession, signature: str, feed: Arrays) -> Sample:
    specs = session.signatures[signature]
    outputs = session.run(signature, feed)
    cached = decoder.past_length(specs, {name: array.shape for name, array in feed.items()})
    # A decoder's list of positions has a dynamic first axis too.
    batched = [name for name in inputs.batch_inputs(specs) if not decoder.POSITIONS.search(name)]
    rows = next((len(feed[name]) for name in batched or feed if feed[name].ndim), 1)
    transferred = sum(array.nbytes for array in (*feed.values(), *outputs.values()))
    return Sample(signature, feed, max(rows, 1), transferred, cached)

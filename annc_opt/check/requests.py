"""Finds the requests that a check runs: the user's own, or made-up ones that the original takes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from annc_opt.check import inputs
from annc_opt.check.compare import is_finite
from annc_opt.check.host import HostError, LimitError, RemoteSession
from annc_opt.check.inputs import Sizes, cache, decoder, ids
from annc_opt.report import Report
from annc_opt.sessions import Arrays

_BUDGET = 2**19
# One row, a part of a tile, and several tiles with an edge. A decoder takes its first step, then
# one token after a filled cache, then several.
SIZES = (
    Sizes(1, 5, is_padded=True, budget=_BUDGET),
    Sizes(3, 16, (16, 1), image=(64, 96), samples=8_000, is_padded=True, budget=_BUDGET),
    Sizes(19, 7, (9, 7), image=(75, 53), samples=4_321, is_padded=True, budget=_BUDGET),
)
# Some outputs hold infinities by design, so we do not insist.
_TRIES_FOR_FINITE = 4
_MOST_GROWTH = 8


@dataclass(frozen=True)
class Request:
    signature: str
    feed: Arrays
    origin: str  # "given", "derived" from a given one, or "generated"

    def describe(self) -> Report:
        shapes = {name: list(array.shape) for name, array in self.feed.items()}
        return {"signature": self.signature, "inputs": self.origin, "shapes": shapes}


@dataclass(frozen=True)
class Hints:
    """What the model's graph says about its inputs."""

    widths: Sequence[int]  # that its products sum over
    table_sizes: Sequence[int]  # the rows of its embedding tables
    plain_inputs: Collection[str]  # those that never reach a table
    # A lossy model may fail on a huge value for an input that turns out to be a plain number.
    is_lossy: bool


@dataclass
class Requests:
    found: list[Request] = field(default_factory=list)
    unfed: list[str] = field(default_factory=list)  # a message for each signature without any
    warnings: list[str] = field(default_factory=list)


def find(original: RemoteSession, given: Mapping[str, Arrays], hints: Hints) -> Requests:
    """Find requests for every signature."""
    requests = Requests()
    for signature, specs in original.signatures.items():
        if signature in given:
            found = list(from_given(original, signature, given[signature]))
        else:
            generator = _Generator(original, signature, hints)
            found = [Request(signature, feed, "generated") for feed in generator.feeds()]
            if not found:
                requests.unfed.append(inputs.cannot_generate(signature, generator.objection))
        requests.found += found
        if found:
            requests.warnings += decoder.missing_steps(specs, [each.feed for each in found])
    return requests


def from_given(session: RemoteSession, signature: str, feed: Arrays) -> Iterator[Request]:
    """Yield the user's request and, for a decoder, the kinds of step that it is not."""
    yield Request(signature, feed, "given")
    specs = session.signatures[signature]
    if decoder.caches(specs):
        for step in cache.other_steps(specs, feed, session.run(signature, feed)):
            with suppress(HostError):
                session.run(signature, step)
                yield Request(signature, step, "derived")


class _Generator:
    """Makes up requests for one signature, and asks the original whether they are valid."""

    def __init__(self, original: RemoteSession, signature: str, hints: Hints) -> None:
        self.objection: str | None = None  # the most telling reason why a request was refused
        self._original, self._signature, self._hints = original, signature, hints
        self._specs = original.signatures[signature]
        self._ranges = None if hints.table_sizes else ids.IdRanges((), {})
        self._is_frugal = True  # until even a small request needs more than that

    def feeds(self) -> Iterator[Arrays]:
        with suppress(LimitError):
            self._specs = cache.with_head_sizes(self._specs, self._try)
        for seed, sizes in enumerate(SIZES):
            try:
                yield from self._within_limits(sizes, seed)
            except LimitError as error:
                self.objection = error.cause
                return

    def _within_limits(self, sizes: Sizes, seed: int) -> list[Arrays]:
        for attempt in (sizes, sizes.smaller()) if self._is_frugal else ():
            with suppress(LimitError):
                return self._taken(attempt, seed)
        self._is_frugal = False
        return self._taken(sizes.smaller(), seed)

    def _taken(self, sizes: Sizes, seed: int) -> list[Arrays]:
        """Guess until the original takes a request, and again while an output is not finite."""
        taken: list[Arrays] = []
        for guess in inputs.guesses(self._specs, sizes, self._hints.widths, seed):
            guess = cache.filled(self._specs, guess, sizes, self._try)
            for feed in self._with_ids(guess, seed):
                if (outputs := self._try(feed)) is not None:
                    taken.append(feed)
                    if all(map(is_finite, outputs.values())) or len(taken) == _TRIES_FOR_FINITE:
                        return taken
                    break
        return taken

    def _with_ids(self, guess: Arrays, seed: int) -> list[Arrays]:
        hints = self._hints
        if self._ranges is None:
            if (usual := self._try(guess)) is None:
                return []
            probed = {name: s for name, s in self._specs.items() if name not in hints.plain_inputs}
            accepts = partial(self._takes_as_ids, usual)
            self._ranges = ids.find_ranges(probed, guess, hints.table_sizes, accepts)
        return self._ranges.variants(guess, seed, not hints.is_lossy)

    def _takes_as_ids(self, usual: Arrays, feed: Arrays) -> bool:
        """Ids may change the length of an output, such as speech, but only a size multiplies it."""
        outputs = self._try(feed)
        return outputs is not None and all(
            name in outputs and outputs[name].size <= _MOST_GROWTH * max(array.size, 1)
            for name, array in usual.items()
        )

    def _try(self, feed: Arrays) -> Arrays | None:
        """Run the original. None if it refuses the inputs."""
        try:
            return self._original.run(self._signature, feed, self._is_frugal)
        except LimitError:
            raise
        except HostError as error:
            self.objection = self.objection or error.cause
            return None

"""Runs an original and an optimized model on the same inputs, and keeps what they give."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from annc_opt.check import inputs
from annc_opt.check.compare import Difference, Pair, difference, is_finite
from annc_opt.check.host import HostError, RemoteSession
from annc_opt.check.inputs import Sizes, cache, ids
from annc_opt.check.routing import Traced
from annc_opt.products import Arrays
from annc_opt.progress import Observer
from annc_opt.report import Report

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


@dataclass(frozen=True)
class Hints:
    """What the model's graph says about its inputs."""

    widths: Sequence[int]  # that its products sum over
    table_sizes: Sequence[int]  # the rows of its embedding tables
    # A lossy model may fail on a huge value for an input that turns out to be a plain number.
    is_lossy: bool


@dataclass
class Record:
    """What one output was in each run of one session, beside the original's."""

    pairs: list[Pair] = field(default_factory=list)
    refusal: str | None = None  # the host's first error

    def difference(self) -> Difference:
        if self.refusal:
            return Difference(fault=f"cannot be computed: {self.refusal}")
        return difference(*self.pairs)


@dataclass
class Trial:
    """The three sessions see the same calls in the same order, so their state stays in step."""

    original: RemoteSession
    routed: RemoteSession  # the optimized model on KPGEMM
    stock: RemoteSession  # and without it
    hints: Hints
    runs: list[Report] = field(default_factory=list)
    # By signature and output: the record of `routed`, and that of `stock`.
    records: dict[tuple[str, str], tuple[Record, Record]] = field(
        default_factory=lambda: defaultdict(lambda: (Record(), Record()))
    )
    trace: list[Traced] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)  # a message for each signature that differs
    unfed: list[str] = field(default_factory=list)  # and for each that takes none of our inputs
    _latest: dict[str, tuple[Arrays, Arrays]] = field(default_factory=dict)
    _reruns: dict[str, tuple[Arrays, Arrays]] = field(default_factory=dict)

    def run(self, given: Mapping[str, Arrays], observer: Observer) -> None:
        """Run every signature, on the user's inputs where there are some."""
        observer.step("Comparing outputs")
        for done, (signature, specs) in enumerate(self.original.signatures.items()):
            observer.advance(done, len(self.original.signatures))
            own = self.routed.signatures.get(signature)
            if own is None or own.keys() != specs.keys():
                self.mismatched.append(f"signature {signature} is missing or takes other inputs")
            elif feed := given.get(signature):
                self._record(signature, feed, self.original.run(signature, feed), "given")
            else:
                self._run_generated(signature)

    def unsteadiness(self, signature: str, output: str, rtol: float, atol: float) -> str | None:
        """Say why even right products could not reproduce an output, if the original shows that."""
        _, expected = self._latest[signature]
        if output not in expected:
            return None
        again, nudged = self._rerun(signature)
        if difference((expected[output], again.get(output))).relative > 0:
            return "gives another answer on each run"
        moved = difference((expected[output], nudged.get(output)))
        if moved.fault or moved.is_within(rtol, atol):
            return None
        return f"moves by {moved.relative:.2g} when its inputs change in their last bit"

    def _run_generated(self, signature: str) -> None:
        specs = self.original.signatures[signature]
        objections: list[str] = []
        ranges = None if self.hints.table_sizes else ids.IdRanges((), {})
        for seed, sizes in enumerate(SIZES):
            accepted = 0
            for guess in inputs.guesses(specs, sizes, self.hints.widths, seed):
                guess = cache.filled(specs, guess, sizes, partial(self._probe, signature))
                if ranges is None and (outputs := self._probe(signature, guess)) is not None:
                    accepts = partial(self._accepts, signature, outputs)
                    ranges = ids.find_ranges(specs, guess, self.hints.table_sizes, accepts)
                feeds = ranges.variants(guess, seed, not self.hints.is_lossy) if ranges else [guess]
                expected = self._record_first_taken(signature, feeds, objections)
                if expected is not None:
                    accepted += 1
                    if all(map(is_finite, expected.values())) or accepted == _TRIES_FOR_FINITE:
                        break
        if signature not in self._latest:
            self.unfed.append(inputs.cannot_generate(signature, next(iter(objections), None)))

    def _record_first_taken(
        self, signature: str, feeds: Sequence[Arrays], objections: list[str]
    ) -> Arrays | None:
        for feed in feeds:
            try:
                expected = self.original.run(signature, feed)
            except HostError as error:
                objections.append(error.cause)
            else:
                self._record(signature, feed, expected, "generated")
                return expected
        return None

    def _record(self, signature: str, feed: Arrays, expected: Arrays, origin: str) -> None:
        self.routed.host.take_trace()  # what ran in loading or probing proves nothing
        for side, session in enumerate((self.routed, self.stock)):
            try:
                actual, refusal = session.run(signature, feed), None
            except HostError as error:
                actual, refusal = {}, error.cause
            for name, value in expected.items():
                record = self.records[signature, name][side]
                record.pairs.append((value, actual.get(name)))
                record.refusal = record.refusal or refusal
        self.trace += ((signature, call) for call in self.routed.host.take_trace())
        shapes = {name: list(array.shape) for name, array in feed.items()}
        self.runs.append({"signature": signature, "inputs": origin, "shapes": shapes})
        self._latest[signature] = feed, expected

    def _accepts(self, signature: str, usual: Arrays, feed: Arrays) -> bool:
        """Whether the model takes these values as ids. A size would change an output's shape."""
        outputs = self._probe(signature, feed)
        return outputs is not None and all(
            name in outputs and outputs[name].shape == array.shape for name, array in usual.items()
        )

    def _probe(self, signature: str, feed: Arrays) -> Arrays | None:
        """Run the original without comparing. None if it refuses the inputs."""
        try:
            outputs = self.original.run(signature, feed)
        except HostError:
            return None
        if self.original.source.kind != "onnx":  # only TensorFlow has variables to keep in step
            for session in (self.routed, self.stock):
                with suppress(HostError):
                    session.run(signature, feed)
        return outputs

    def _rerun(self, signature: str) -> tuple[Arrays, Arrays]:
        """Run the original again on its latest inputs, and on those changed in their last bit."""
        if signature not in self._reruns:
            feed, _ = self._latest[signature]
            again = self.original.run(signature, feed)
            try:
                nudged = self.original.run(signature, inputs.nudged(feed))
            except HostError:
                nudged = {}
            self._reruns[signature] = again, nudged
        return self._reruns[signature]

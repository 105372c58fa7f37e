"""Runs models on the same requests, one model at a time, so that only one is ever in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from annc_opt.check.compare import Array, Difference, Pair, difference
from annc_opt.check.host import Host, HostError, RemoteSession
from annc_opt.check.requests import Request
from annc_opt.check.routing import Traced
from annc_opt.formats import ModelFile
from annc_opt.formats.probes import Probe
from annc_opt.sessions import Arrays

Output = tuple[str, str]  # a signature, and the name of one of its outputs


@dataclass
class Answers:
    """What one model gave for each request."""

    outputs: list[Arrays] = field(default_factory=list)  # empty where the host refused
    refusals: dict[str, str] = field(default_factory=dict)  # the first error of each signature
    trace: list[Traced] = field(default_factory=list)


class Trial:
    """Each model is loaded anew and sees the same calls in the same order.

    So their variables stay in step, and with one seed they draw the same random numbers.
    """

    def __init__(
        self, stock: Host, original: ModelFile, requests: Sequence[Request], is_random: bool
    ) -> None:
        self.stock, self.original, self.requests = stock, original, requests
        self._seeded = Probe() if is_random else None
        with stock.open(original, probe=self._seeded) as session:
            self.expected = [session.run(each.signature, each.feed) for each in requests]
        self.runs_of: dict[Output, list[int]] = defaultdict(list)
        for run, (request, outputs) in enumerate(zip(requests, self.expected, strict=True)):
            for name in outputs:
                self.runs_of[request.signature, name].append(run)

    def answers(self, host: Host, source: ModelFile, probe: Probe | None = None) -> Answers:
        answers = Answers()
        with host.open(source, probe=probe or self._seeded) as session:
            host.take_trace()  # what ran in loading proves nothing
            for request in self.requests:
                answers.outputs.append(_outputs(session, request, answers.refusals))
                answers.trace += ((request.signature, call) for call in host.take_trace())
        return answers

    def expected_of(self, output: Output) -> list[Array]:
        return [self.expected[run][output[1]] for run in self.runs_of[output]]

    def pairs(self, output: Output, answers: Answers) -> list[Pair]:
        actual = (answers.outputs[run].get(output[1]) for run in self.runs_of[output])
        return list(zip(self.expected_of(output), actual, strict=True))

    def difference(self, output: Output, answers: Answers) -> Difference:
        if refusal := answers.refusals.get(output[0]):
            return Difference(fault=f"cannot be computed: {refusal}")
        return difference(*self.pairs(output, answers))


def _outputs(session: RemoteSession, request: Request, refusals: dict[str, str]) -> Arrays:
    specs = session.signatures.get(request.signature)
    if specs is None or specs.keys() != request.feed.keys():
        refusals[request.signature] = "its signature is missing, or takes other inputs"
        return {}
    try:
        return session.run(request.signature, request.feed)
    except HostError as error:
        refusals.setdefault(request.signature, error.cause)
        return {}

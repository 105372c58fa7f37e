"""Compares our ops one by one: each is given the original's values, and must give the original's.

An error then stays where it arises. That shows which op is to blame for a wrong output, and can
prove a model whose later stages would blow up any rounding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from annc_opt.check.compare import Difference, difference
from annc_opt.check.host import Host
from annc_opt.check.limits import Limit
from annc_opt.check.requests import Request
from annc_opt.check.trial import Answers, Trial
from annc_opt.check.weights import OpNames
from annc_opt.formats import ModelFile
from annc_opt.formats.probes import Probe, Tap, tap_number
from annc_opt.ir import Node, Value, View
from annc_opt.ir.ops import TaggedCall, Unknown
from kpgemm.shared.ops.chain import layers_of

# About as much as two sound float32 products differ.
_ROUNDING = 2.0**-20


@dataclass(frozen=True)
class CommonValue:
    """A value that both models compute."""

    ops: Sequence[str]  # ours that lie between it and the checkpoints before it
    original: Tap
    optimized: Tap


@dataclass(frozen=True)
class Departure:
    ops: Sequence[str]  # empty for the stock ops between our last ones and an output
    error: float
    excess: str | None  # how it is past the limit, if it is


@dataclass
class Comparison:
    departures: list[Departure] = field(default_factory=list)  # in the order of their runs
    obstacle: str | None = None  # why there are none

    @property
    def first_failure(self) -> Departure | None:
        return next((each for each in self.departures if each.excess), None)

    @property
    def worst(self) -> Departure | None:
        ours = (each for each in self.departures if each.ops)
        return max(ours, key=lambda each: each.error, default=None)


def checkpoints(before: View, after: View, names: OpNames) -> list[CommonValue]:
    """Find the first values after each of our ops that the original has too.

    An op's own result is not always one: it may hold merged products, or have its axes in another
    order. A rewrite keeps the names of the values that it replaces, so we pair them by name.
    """
    theirs, ours = _namesakes(before), _namesakes(after)
    found: dict[str, dict[str, None]] = defaultdict(dict)
    pending: dict[Value, list[str]] = {}
    for node in _outer_nodes(after):
        ops = [op for value in filter(None, node.inputs) for op in pending.get(value, ())]
        ops = list(dict.fromkeys([*ops, *_ops_in(node, names)]))
        for value in filter(None, node.outputs) if ops and node.op != "Shape" else ():
            if _can_tap(theirs[value.name], ours[value.name], after.format):
                found[value.name].update(dict.fromkeys(ops))
            else:
                pending[value] = ops
    return [
        CommonValue(list(ops), _tap(name, theirs[name]), _tap(name, ours[name]))
        for name, ops in found.items()
    ]


def compare(
    trial: Trial,
    points: Sequence[CommonValue],
    hosts: Sequence[Host],
    optimized: ModelFile,
    limit_of: Callable[[str, Difference], Limit],
) -> Comparison:
    """Run the optimized model in each host, with the original's values at every checkpoint."""
    reading = Probe([each.original for each in points])
    replacing = Probe([each.optimized for each in points], replaces=True)
    comparison = Comparison()

    def departures(request: Request) -> Iterator[Departure]:
        expected = original.run(request.signature, request.feed)
        tapped = {key: value for key, value in expected.items() if tap_number(key) is not None}
        actual = session.run(request.signature, {**request.feed, **tapped})
        for key in (*tapped, *(name for name in expected if name not in tapped)):
            number = tap_number(key)
            if number is None or key in actual:  # a host may skip a node that it does not need
                found = difference((expected[key], actual.get(key)))
                excess = found.excess(limit_of(request.signature, found))
                yield Departure(
                    () if number is None else points[number].ops, found.relative, excess
                )

    for host in hosts:
        with (
            trial.stock.open(trial.original, probe=reading) as original,
            host.open(optimized, probe=replacing) as session,
        ):
            for request in trial.requests:
                comparison.departures += departures(request)
                if comparison.first_failure:
                    return comparison
    return comparison


def rounded_otherwise(trial: Trial, points: Sequence[CommonValue]) -> Answers:
    """What the original gives if the results of our ops change in their last bits."""
    # The signs alternate, or the changes would add up.
    taps = [replace(p.original, scale=1 + (-1) ** n * _ROUNDING) for n, p in enumerate(points)]
    return trial.answers(trial.stock, trial.original, Probe(taps))


def with_wrong_results(trial: Trial, points: Sequence[CommonValue]) -> Answers:
    """What the original gives if the results of our ops are grossly wrong."""
    taps = [replace(each.original, scale=-1.5, shift=1.0) for each in points]
    return trial.answers(trial.stock, trial.original, Probe(taps))


def _outer_nodes(view: View) -> Iterator[Node]:
    """A value inside an ONNX branch or loop cannot be made an output of the model."""
    nested = {graph for node in view.nodes for graph in node.inner}
    return (node for graph in view.graphs if graph not in nested for node in graph.nodes)


def _namesakes(view: View) -> dict[str, list[Value]]:
    found = defaultdict(list)
    for node in _outer_nodes(view):
        for value in filter(None, node.outputs):
            found[value.name].append(value)
    return found


def _ops_in(node: Node, names: OpNames) -> Iterator[str]:
    if call := node.means(TaggedCall):
        for layer, _ in enumerate(layers_of(call.op)):
            yield from names.of(node.name, layer)
    for graph in node.inner:
        for each in graph.nodes:
            yield from _ops_in(each, names)


def _can_tap(theirs: Sequence[Value], ours: Sequence[Value], model_format: str) -> bool:
    values = (*theirs, *ours)
    if not theirs or any(value.is_fixed for value in values):
        return False
    makers = [value.producer for value in values if value.producer]
    if model_format == "tensorflow" and any(e.is_a(Unknown) or not e.result for e in makers):
        return False  # a tap takes the place of a whole node, which must be a plain one
    types = {value.dtype for value in values} | {"float32" for e in makers if e.is_a(TaggedCall)}
    return types - {None} == {"float32"}


def _tap(name: str, values: Sequence[Value]) -> Tap:
    return Tap(name, {value.producer.site for value in values if value.producer})

"""--precision auto: finds each product's fastest mode that keeps the outputs within a budget."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high
from tempfile import TemporaryDirectory
from typing import NamedTuple

from annc_opt import cost, passes, plan
from annc_opt.check import inputs, routing
from annc_opt.check.compare import difference
from annc_opt.check.host import STOCK, TRACED, started
from annc_opt.check.limits import BY_EXACTNESS
from annc_opt.check.requests import from_given
from annc_opt.check.trial import Trial
from annc_opt.check.weights import CALL_SUFFIX
from annc_opt.errors import ModelError
from annc_opt.findings import Finding, Fusion, Product
from annc_opt.formats import ModelFile
from annc_opt.options import Options
from annc_opt.progress import Observer
from annc_opt.report import Report
from annc_opt.trace import TracedCall
from kpgemm.shared.format import PRECISIONS, Format

# A mode must beat the one before it by this factor to be worth its error.
_WORTHWHILE = 1.02
_LOSSY_MODES = [mode for mode in BY_EXACTNESS[1:] if mode in PRECISIONS]

Precisions = Mapping[str, str]


@dataclass
class Group:
    """Products that share a weight, and so a mode; or one attention."""

    names: list[str]
    costs: dict[str, float]  # the estimated seconds in each mode that it can take
    mode: str = "f32"
    reason: str = "no lossy mode is faster for it on this CPU"  # why it is f32, if it is
    offered: float = math.inf  # the cost of the last mode that was tried

    def saving(self, mode: str) -> float:
        """Give the time that a mode saves: none if a more exact one, tried before, is as fast."""
        cost, current = self.costs.get(mode, math.inf), self.costs[self.mode]
        return current - cost if cost * _WORTHWHILE < min(current, self.offered) else 0.0


class _Candidate(NamedTuple):
    draft: ModelFile
    error: float
    trace: list[routing.Traced]


@dataclass
class _Reach:
    """Where the user's inputs go in the model."""

    rows: dict[tuple[int, int] | str, list[int]]  # of each call, by its k and n and by its name
    unread: set[str]  # the weights of products that never run, whose error we cannot measure
    attention: dict[str, bool]  # for each call's name, whether it ran on several queries
    attention_calls: list[TracedCall]  # those that did


@dataclass
class Search:
    """A greedy search over the groups' modes.

    It keeps a choice only after running the whole model with it, so `error` is never an estimate.
    """

    groups: list[Group]
    tolerance: float
    error: float
    trials: int = 1
    most_trials: int = 1  # that the whole search can still come to

    @property
    def precisions(self) -> dict[str, str]:
        return {name: group.mode for group in self.groups for name in group.names}

    def run(self, measure: Callable[[Precisions], float]) -> None:
        """Offer the modes from the most exact to the least. `measure` gives a choice's error."""
        for at, mode in enumerate(_LOSSY_MODES):
            later = (sum(bool(g.saving(m)) for g in self.groups) for m in _LOSSY_MODES[at + 1 :])
            self._offer(mode, measure, later_trials=sum(map(_most_trials, later)))

    def _offer(self, mode: str, measure: Callable[[Precisions], float], later_trials: int) -> None:
        """Try all groups at once, and halve a set that fails, the most rewarding set first."""
        savings = {
            i: saving for i, group in enumerate(self.groups) if (saving := group.saving(mode))
        }
        for index in savings:
            self.groups[index].offered = self.groups[index].costs[mode]
        waiting = [(0.0, sorted(savings, key=savings.__getitem__))] if savings else []
        self.most_trials = self.trials + _most_trials(len(savings)) + later_trials
        for _ in range(_most_trials(len(savings))):
            if not waiting:
                break
            _, indices = heapq.heappop(waiting)
            groups = [self.groups[index] for index in indices]
            self.trials += 1
            error = measure(self.precisions | {n: mode for group in groups for n in group.names})
            if error <= self.tolerance:
                self.error = error
                for group in groups:
                    group.mode = mode
                continue
            for group in groups:
                group.reason = f"{mode} would exceed the tolerance"
            if middle := len(indices) // 2:
                for half in (indices[:middle], indices[middle:]):
                    heapq.heappush(waiting, (-sum(savings[index] for index in half), half))

    def explain(self, report: Report) -> None:
        """Add the search's outcome to the report."""
        report["auto"] = {"trials": self.trials, "error": self.error}
        reasons = {n: g.reason for g in self.groups if g.mode == "f32" for n in g.names}
        for row in (*report["products"], *report["fusions"]):
            if row["status"] in ("packed", "fused") and "precision" in row:
                row["precision_reason"] = reasons.get(row["name"])


def _most_trials(groups: int) -> int:
    """Enough for one mode to try eight groups one by one, or to single out two among many."""
    return min(4 * groups.bit_length(), max(2 * groups - 1, 0))


def tune(
    source: ModelFile, findings: Sequence[Finding], options: Options, observer: Observer
) -> Search | None:
    """Choose the modes by trying them on the user's inputs. None if there is nothing to choose."""
    assert options.tolerance is not None
    products = [each for each in findings if isinstance(each, Product)]
    attention = [e for e in findings if isinstance(e, Fusion) and e.kind == "attention"]
    if not products and not attention:
        return None
    with _measuring(source, options, observer) as candidate:
        observer.step("Trying precisions: trial 1, in float32")
        with candidate(defaultdict(lambda: "f32")) as (copy, error, trace):
            reach = _reach(copy, trace)
        if not error <= options.tolerance:
            raise ModelError(
                f"{source.name}: float32 alone differs by {error:.2g} on these inputs; "
                "raise --tolerance"
            )
        groups = [_group(members, reach) for members in plan.sharing_groups(products)]
        groups += [_attention_group(each, reach) for each in attention]
        search = Search(groups, options.tolerance, error)

        def measure(precisions: Precisions) -> float:
            observer.step(
                f"Trying precisions: trial {search.trials} of at most {search.most_trials}"
            )
            observer.advance(search.trials - 1, search.most_trials)
            with candidate(precisions) as measured:
                return measured.error

        search.run(measure)
    return search


def _reach(draft: ModelFile, trace: Sequence[routing.Traced]) -> _Reach:
    rows: dict[tuple[int, int] | str, list[int]] = defaultdict(list)
    for _, call in trace:
        rows[call.k, call.n].append(call.m)
        for name in routing.node_names(call):
            rows[CALL_SUFFIX.sub("", name)].append(call.m)
    tagged, _ = passes.survey(draft.load())
    idle = set(routing.not_run(tagged, trace, draft.kind != "onnx"))
    read = {weight for op in tagged if op.name not in idle for weight in op.weights}
    unread = {weight for op in tagged for weight in op.weights} - read
    # A lone query runs in float32, and so shows no mode's error.
    tiled = [each for each in trace if each[1].layout == "attention"]
    untried = routing.not_run(tagged, tiled, draft.kind != "onnx")
    attention = {op.name: op.name not in untried for op in tagged if op.kind.endswith("attention")}
    return _Reach(dict(rows), unread, attention, [call for _, call in tiled])


def _group(members: Sequence[Product], reach: _Reach) -> Group:
    """Estimate what these products cost in each mode that they can take."""
    rows = reach.rows
    names = [product.name for product in members]
    formats = [plan.format_of(product, 16, "f32") for product in members]
    # A recurrent layer's two products have one line in the trace, with the sizes of neither.
    keys = {p: p.within or (f.k, f.n) for p, f in zip(members, formats, strict=True)}
    reached = [(product, median_high(rows[key])) for product, key in keys.items() if key in rows]
    if not reached or all(reach.unread.intersection(each.weights) for each in members):
        return Group(names, {"f32": 0.0}, reason="these inputs do not reach it")
    obstacles = {mode: plan.obstacle(members, mode) for mode in PRECISIONS}
    costs = {
        mode: sum(_seconds(product, mode, m) for product, m in reached)
        for mode in PRECISIONS
        if not obstacles[mode]
    }
    if len(costs) == 1:
        return Group(names, costs, reason=next(filter(None, obstacles.values())))
    return Group(names, costs)


def _attention_group(fusion: Fusion, reach: _Reach) -> Group:
    calls = [call for call in reach.attention_calls if call.k == fusion.details["head_size"]]
    # A call is named after its fusion, or within it. One that took another name could be any.
    own = [ran for name, ran in reach.attention.items() if f"{name}/".startswith(f"{fusion.name}/")]
    if not calls or not all(own or reach.attention.values()):
        reason = "these inputs do not reach it with more than a few queries"
        return Group([fusion.name], {"f32": 0.0}, reason=reason)
    call = sorted(calls, key=lambda each: each.m * each.n)[len(calls) // 2]
    length = min(call.n, call.m / fusion.details["heads"])
    flops = 4 * call.m * call.k * call.n
    costs = {mode: cost.Core().attention(flops, mode, length) for mode in fusion.precisions}
    return Group([fusion.name], costs)


def _seconds(product: Product, mode: str, rows: int) -> float:
    """With this CPU's kernels but usual rates, since noise must not change the output."""
    core, stored = cost.Core(), plan.format_of(product, 16, mode)
    if not product.op:
        return core.product(Format("kn16", stored.k, stored.n, mode), rows)
    guessed = core.convolution(product.op.stored_as(stored), product.sides)
    return guessed * rows / math.prod(product.sides)


@contextmanager
def _measuring(
    source: ModelFile, options: Options, observer: Observer
) -> Iterator[Callable[[Precisions], AbstractContextManager[_Candidate]]]:
    """Yield a function that writes a candidate model and runs it with and without KPGEMM."""
    assert options.checking.inputs is not None
    observer.step("Running the original")
    with started(source, STOCK) as stock, started(source, TRACED) as traced:
        with stock.open(source) as original:
            given = inputs.read(options.checking.inputs, original.signatures)
            found = [each for pair in given.items() for each in from_given(original, *pair)]
        trial = Trial(stock, source, found, _is_random(source))

        @contextmanager
        def candidate(precisions: Precisions) -> Iterator[_Candidate]:
            with TemporaryDirectory(prefix="annc-opt-") as folder:
                entry = Path(folder, "draft", source.entry.name)
                copy = _write(source, options, precisions, entry)
                routed, plain = trial.answers(traced, copy), trial.answers(stock, copy)
                for refusal in (*routed.refusals.values(), *plain.refusals.values()):
                    raise ModelError(f"{copy.name}: {copy.host} cannot run it: {refusal}")
                errors = (
                    difference(pair).relative
                    for side in (routed, plain)
                    for output in trial.runs_of
                    for pair in trial.pairs(output, side)
                )
                yield _Candidate(copy, max(errors, default=0.0), routed.trace)

        yield candidate


def _is_random(source: ModelFile) -> bool:
    with source.load().viewed() as view:
        return bool(source.module("host.probes").traits(source.path, view).is_random)


def _write(source: ModelFile, options: Options, precisions: Precisions, entry: Path) -> ModelFile:
    model = source.load()
    matches = passes.match(model, options.passes, options.exclude, options.precision)
    model.edit(matches.change(plan.decide(matches.findings, options.panel_width, precisions)))
    return source.save_copy(model, entry, Observer())[0]

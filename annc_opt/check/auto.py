"""--precision auto: the fastest mode for each product that keeps the outputs within a budget."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high
from tempfile import TemporaryDirectory

from annc_opt import passes, plan
from annc_opt.check import inputs
from annc_opt.check.compare import Difference, difference
from annc_opt.check.host import STOCK, TRACED, started
from annc_opt.formats import Source
from annc_opt.options import Options
from annc_opt.products import ModelError, Product
from annc_opt.progress import Observer
from annc_opt.report import Report
from annc_opt.trace import Call
from kpgemm import _runtime
from kpgemm._format import PRECISIONS

# A mode must beat the one before it by this factor to be worth its error.
_WORTHWHILE = 1.02
# With fewer rows, a product's time goes on reading the weight and no longer falls.
_BANDWIDTH_ROWS = 8

Precisions = Mapping[str, str]


@dataclass
class Group:
    """Products that share a weight, and so a mode."""

    names: list[str]
    costs: dict[str, float]  # relative time in each mode that it can take
    mode: str = "f32"
    reason: str = "no lossy mode is faster for it on this CPU"  # why it is f32, if it is
    offered: float = math.inf  # the cost of the last mode that was tried

    def saving(self, mode: str) -> float:
        """Nothing where a more exact mode, tried before, is as fast."""
        cost, current = self.costs.get(mode, math.inf), self.costs[self.mode]
        return current - cost if cost * _WORTHWHILE < min(current, self.offered) else 0.0


@dataclass
class Search:
    """Every state that it keeps was measured as a whole, so the error is never an estimate."""

    groups: list[Group]
    tolerance: float
    error: float
    trials: int = 1

    @property
    def precisions(self) -> dict[str, str]:
        return {name: group.mode for group in self.groups for name in group.names}

    def run(self, measure: Callable[[Precisions], float]) -> None:
        """Modes go from the most exact, which buys the most speed for its error, to the least."""
        for mode in PRECISIONS[1:]:
            self._offer(mode, measure)

    def _offer(self, mode: str, measure: Callable[[Precisions], float]) -> None:
        """Try all groups at once, and halve a set that fails, the most rewarding set first."""
        savings = {
            i: saving for i, group in enumerate(self.groups) if (saving := group.saving(mode))
        }
        for index in savings:
            self.groups[index].offered = self.groups[index].costs[mode]
        waiting = [(0.0, sorted(savings, key=savings.__getitem__))] if savings else []
        # Enough to try eight groups one by one, or to single out two among any number.
        for _ in range(4 * len(savings).bit_length()):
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
        report["auto"] = {"trials": self.trials, "error": self.error}
        reasons = {n: g.reason for g in self.groups if g.mode == "f32" for n in g.names}
        for product in report["products"]:
            if product["status"] == "packed":
                product["precision_reason"] = reasons.get(product["name"])


def tune(
    source: Source, products: Sequence[Product], options: Options, observer: Observer
) -> Search | None:
    assert options.tolerance is not None
    if not products:
        return None
    with _measuring(source, products, options, observer) as measure:
        error, calls = measure(defaultdict(lambda: "f32"))
        if not error <= options.tolerance:
            raise ModelError(
                f"{source.name}: float32 alone differs by {error:.2g} on these inputs; "
                "raise --tolerance"
            )
        rows = defaultdict(list)
        for call in calls:
            rows[call.k, call.n].append(call.m)
        groups = [_group(members, rows) for members in plan.sharing_groups(products)]
        search = Search(groups, options.tolerance, error)
        search.run(lambda precisions: measure(precisions)[0])
    return search


def _group(members: Sequence[Product], rows: Mapping[tuple[int, int], list[int]]) -> Group:
    names = [product.name for product in members]
    formats = [plan.format_of(product, 16, "f32") for product in members]
    shapes = [(median_high(rows[f.k, f.n]), f.k, f.n) for f in formats if (f.k, f.n) in rows]
    if not shapes:
        return Group(names, {"f32": 0.0}, reason="these inputs do not reach it")
    obstacles = {mode: plan.obstacle(members, mode) for mode in PRECISIONS}
    costs = {
        mode: sum(
            max(m, _BANDWIDTH_ROWS) * k * n / _runtime.speedup(mode, m, k, n) for m, k, n in shapes
        )
        for mode in PRECISIONS
        if not obstacles[mode]
    }
    if len(costs) == 1:
        return Group(names, costs, reason=next(filter(None, obstacles.values())))
    return Group(names, costs)


@contextmanager
def _measuring(
    source: Source, products: Sequence[Product], options: Options, observer: Observer
) -> Iterator[Callable[[Precisions], tuple[float, list[Call]]]]:
    """Gives a function that builds a candidate model and runs it with and without KPGEMM."""
    assert options.checking.inputs is not None
    observer.step("Running the original")
    with started(source, STOCK) as stock, started(source, TRACED) as traced:
        original = stock.open(source)
        feeds = inputs.read(options.checking.inputs, original.signatures)
        expected = {signature: original.run(signature, feed) for signature, feed in feeds.items()}
        original.close()

        def measure(precisions: Precisions) -> tuple[float, list[Call]]:
            observer.step("Trying precisions")
            model = source.load()
            matches = passes.match(model, options.passes, options.exclude)
            model.edit(matches.change(plan.decide(products, options.panel, precisions).decisions))
            differences = [Difference()]
            with TemporaryDirectory(prefix="annc-opt-") as folder:
                copy, _ = source.save_copy(
                    model, Path(folder, "draft", source.entry.name), Observer()
                )
                for host in (traced, stock):
                    session = host.open(copy)
                    for signature, feed in feeds.items():
                        actual = session.run(signature, feed)
                        outputs = expected[signature].items()
                        differences += (difference((e, actual.get(n))) for n, e in outputs)
                    session.close()
            return max(found.relative for found in differences), traced.take_trace()

        yield measure

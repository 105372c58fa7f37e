"""What the passes found in a model: the report's rows, and the replacements behind them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from annc_opt.findings import Finding, Fusion, Product, Skip, Table, Tagged
from annc_opt.ir import Node, Replacement, View, ops
from annc_opt.ir.change import Change, Plan
from annc_opt.passes import hidden
from annc_opt.passes.context import Context


@dataclass
class Matches:
    findings: list[Finding]  # in the order of their nodes, with unique names
    sites: list[Hashable]  # for each finding, where its node is stored
    unmatched: list[str]  # the --exclude globs that matched nothing
    _replacements: list[Replacement]
    _names: dict[int, str]  # by the identity of each finding as its pass made it
    arithmetic_share: float | None = None

    @classmethod
    def of(cls, view: View, context: Context, found: Sequence[Replacement | Finding]) -> Matches:
        findings, sites, names = [], [], dict[int, str]()
        taken: Counter[str] = Counter()
        for (site, _), group in _grouped(view, context, found).items():
            name = group[0].name
            taken[name] += 1
            name += f"#{taken[name]}" if taken[name] > 1 else ""
            findings.append(_merged(group, name))
            sites.append(site)
            names.update((id(member), name) for member in group)

        # Only now are the names known under which the user sees the findings.
        reasons = {
            each.name: reason
            for each in findings
            if (reason := context.excluded(each.name, *getattr(each, "weights", ())))
        }
        replacements, dropped = [], dict[str, str]()
        for item in (item for item in found if isinstance(item, Replacement)):
            own = [names[id(each)] for each in item.findings]
            if reason := next(filter(None, map(reasons.get, own)), None):
                dropped.update(dict.fromkeys(own, reason))
            else:
                replacements.append(item)
        findings = [
            Skip(each.name, dropped[each.name], each.kind)
            if each.name in dropped and isinstance(each, Product | Fusion | Table)
            else each
            for each in findings
        ]
        unmatched = [glob for glob in context.exclude if glob not in context.used_globs]
        return cls(findings, sites, unmatched, replacements, names)

    @property
    def products(self) -> list[Product]:
        return [finding for finding in self.findings if isinstance(finding, Product)]

    @property
    def taken(self) -> set[Node]:
        return {node for replacement in self._replacements for node in replacement.nodes}

    @property
    def replacements(self) -> Sequence[Replacement]:
        return self._replacements

    def change(self, plan: Plan) -> Change:
        """Hands the replacements over, since they keep the whole view in memory."""
        replacements, self._replacements, names = self._replacements, [], self._names
        return Change(replacements, plan, lambda finding: names[id(finding)])


def _grouped(
    view: View, context: Context, found: Sequence[Replacement | Finding]
) -> dict[tuple[Hashable, Finding], list[Finding]]:
    """Findings that differ only in their weights are one row, if they are of one stored node.

    That happens where a function is called with several weights, or a graph has several tag sets.
    """
    positions: dict[Hashable, int] = {}
    for position, node in enumerate(view.nodes):
        positions.setdefault(node.site, position)
        positions.setdefault(node.name, position)
    placed = list(_placed(view, context, found))
    placed.sort(key=lambda pair: positions.get(pair[1], positions.get(pair[0].name, np.inf)))
    groups = defaultdict(list)
    for finding, site in placed:
        alike = finding
        if isinstance(alike, Product):
            alike = replace(alike, weights=())
        elif isinstance(alike, Tagged):
            alike = Tagged(alike.name, (), alike.op)
        groups[site, alike].append(finding)
    return groups


def _placed(
    view: View, context: Context, found: Sequence[Replacement | Finding]
) -> Iterator[tuple[Finding, Hashable]]:
    """Each finding with its site, those of earlier runs and of hidden products included."""
    for item in found:
        if isinstance(item, Replacement):
            sites = {node.name: node.site for node in item.nodes}
            for each in item.findings:
                name = getattr(each, "within", None) or each.name
                yield each, sites.get(name, name)
        else:
            yield item, isinstance(item, Skip) and item.site
    for node in view.nodes:
        if node.is_a(ops.TaggedCall) and not context.is_claimed(node):
            yield from ((tagged, node.site) for tagged in _tagged(node))
        elif skip := hidden.finding(node):
            yield skip, node.site
    yield from ((skip, skip.site) for skip in view.hidden)


def _tagged(call: Node) -> Iterator[Tagged]:
    """Each product of a chain or a recurrent layer has a row, as it had when it was packed."""
    meaning = call.expect(ops.TaggedCall)
    op, weights = meaning.op, meaning.weights
    if not hasattr(op, "layers"):
        yield Tagged(call.name, weights, op)
        return
    for at, layer in enumerate(op.layers):
        yield Tagged(f"{call.name}[{at}]", weights[at : at + 1], layer, within=call.name)


def _merged(group: Sequence[Finding], name: str) -> Finding:
    first = group[0]
    if len(group) > 1 and isinstance(first, Product | Tagged):
        weights = dict.fromkeys(w for each in group for w in getattr(each, "weights", ()))
        first = replace(first, weights=tuple(weights))
    if len(group) > 1 and isinstance(first, Product):
        values = (read for each in group if isinstance(each, Product) for read in each.values)
        first = replace(first, values=tuple(values))
    return first if first.name == name else replace(first, name=name)

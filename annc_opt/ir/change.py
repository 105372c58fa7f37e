"""All that is to change in a model, and the bookkeeping that every format's editor needs for it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from annc_opt.findings import Fusion, Product, Stored
from annc_opt.ir.constant import Constant, Source, type_name
from annc_opt.ir.graph import Node, Value
from annc_opt.ir.recipe import Call, Packed, Replacement, Term, operands_of, terms_of
from annc_opt.ir.walks import ordered
from kpgemm.shared.format import VERSION, Format

Weight = tuple[Constant, Format]


class Liveness(NamedTuple):
    results: dict[Value, Term]  # the replaced values that are still read
    terms: list[Term]  # all that those need, each after its operands
    dead: set[Node]
    unread: set[Value]  # they had readers, and now have none


@dataclass(frozen=True)
class Plan:
    """How each new call computes, by the name of its Product or Fusion."""

    precisions: dict[str, str] = field(default_factory=dict)
    formats: dict[str, Format] = field(default_factory=dict)  # of each product's weight
    # Why a call is more exact than the precision that was asked for.
    kept_exact: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    replacements: Sequence[Replacement]
    plan: Plan
    name_of: Callable[[Product | Fusion], str]  # the unique name that the plan knows it by

    def weight_of(self, packed: Packed) -> Weight:
        """Products for which this is equal share one stored tensor."""
        return packed.weight, self.plan.formats[self.name_of(packed.product)]

    def op_of(self, call: Call) -> Any:
        """The call's op, in the precision that the plan gives it."""
        if call.fusion:
            precision = self.plan.precisions[self.name_of(call.fusion)]
            return call.op if precision == "f32" else replace(call.op, precision=precision)
        formats = [self.weight_of(each)[1] for each in call.operands if isinstance(each, Packed)]
        return call.op(*formats) if formats else call.op

    def format_version(self) -> int:
        """The oldest that has every new call."""
        calls = (term for term in terms_of(self.replacements) if isinstance(term, Call))
        return max((self.op_of(call).version for call in calls), default=VERSION)

    def liveness(self, may_remove: Callable[[Node], bool]) -> Liveness:
        """Count each value's readers after the change, and follow the counts that fall to zero."""
        results = {old: new for each in self.replacements for old, new in each.results.items()}
        terms = ordered(results.values(), operands_of)
        gained = Counter(operand for term in terms for operand in operands_of(term))
        gained.update(results.values())
        dead: set[Node] = set()
        unused: set[Term] = set()
        replaced = set(results)
        released: list[Term] = []

        def remove_if_unused(node: Node | None) -> None:
            outputs = filter(None, node.outputs) if node else ()
            is_needed = any(each not in replaced and is_read(each) for each in outputs)
            if node and node not in dead and not is_needed and may_remove(node):
                dead.add(node)
                released.extend(filter(None, node.inputs))

        def is_read(term: Term) -> bool:
            if isinstance(term, Value):
                return term.is_output or len(term.readers) + gained[term] > 0
            return gained[term] > 0

        for value in results:
            remove_if_unused(value.producer)
        for replacement in self.replacements:  # which may take nodes that nothing ever read
            for node in replacement.nodes:
                remove_if_unused(node)
        for term in released:  # which grows
            gained[term] -= 1
            if not is_read(term):
                unused.add(term)
                released.extend(operands_of(term))
                if isinstance(term, Value):
                    released.extend([results.pop(term)] if term in results else ())
                    remove_if_unused(term.producer)
        unread = {term for term in unused if isinstance(term, Value)}
        return Liveness(results, [term for term in terms if term not in unused], dead, unread)

    def account(
        self, terms: Sequence[Term], needed_by: Callable[[Source], str | None]
    ) -> Mapping[Weight, Stored]:
        """The packed weights among these terms, and why any of them adds to the model's size.

        `needed_by` says who still needs a tensor as it was stored, if anyone does.
        """
        users = defaultdict(list)
        for term in terms:
            if isinstance(term, Packed):
                users[self.weight_of(term)].append(self.name_of(term.product))
        spent: Counter[Source] = Counter()
        first_user: dict[Source, str] = {}
        result = {}
        for (weight, stored), names in users.items():
            source, parts = weight.main_source, weight.bulk_sources
            spent[source] += weight.size
            reason = next(filter(None, map(needed_by, parts)), None)
            has_room = spent[source] <= sum(part.value.size for part in parts)
            if not reason and source in first_user and not has_room:
                reason = f"{first_user[source]} needs it in another form"
            if not reason and source.dtype.itemsize < stored.dtype.itemsize:
                name = type_name(source.dtype)
                reason = f"it was stored as {name}, and the product takes {stored.element}"
            first_user.setdefault(source, names[0])
            products = tuple(dict.fromkeys(names))
            result[weight, stored] = Stored(source.name, stored, products, reason)
        return result

"""What the sizes of a graph must satisfy for it to run at all.

Exporters take a batch size from one input and use it to reshape another, so little can be proved
from the formulas alone. But a Concat or a product fails unless certain sizes agree, and a graph
that fails has no answer to preserve.
"""

from __future__ import annotations

import itertools

from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.sizes import Atom, Broadcast, Formula, FreeSize, Least, Size, Sum

_MAX_COMPLEXITY = 200
_MAX_IDENTITIES = 16
_MAX_FACTORS = 4
_MAX_DEPTH = 32
_REBUILD = {Sum: sizes.total, Broadcast: sizes.broadcast, Least: sizes.least}


class Equations:
    """Cancelling a size from both sides takes it not to be 0, so these hold for full tensors."""

    def __init__(self, known: Equations | None = None) -> None:
        self._solved: dict[Atom, Size] = dict(known._solved) if known else {}
        # Pairs of a size and another that is known to be 1 or the same.
        self.covers: set[tuple[Size, Size]] = set(known.covers) if known else set()
        # Formulas that equal 1, and that no single atom can be solved from: b * l / (b' * l').
        self._identities: list[Size] = list(known._identities) if known else []
        self._results: dict[Formula, Size] = {}

    def simplify(self, size: Size) -> Size:
        size = self._substituted(size, 0)
        for identity in self._identities:
            if _divisors(size):
                one = self._substituted(identity, 0) or 1
                size = min(size, size * one, sizes.ratio(size, one), key=_divisors)
        return size

    def same(self, a: Size, b: Size) -> bool:
        a, b = self.simplify(a), self.simplify(b)
        return a == b or (b != 0 and self.simplify(sizes.ratio(a, b)) == 1)

    def quotient(self, size: Size, divisor: Size) -> Size | None:
        """size / divisor, if that is always whole."""
        result = self.simplify(sizes.ratio(size, divisor)) if divisor != 0 else None
        return result if result is not None and sizes.is_whole(result) else None

    def is_quotient(self, size: Size) -> bool:
        """Whether it is an unknown that stands for a quotient of other sizes."""
        return sizes.atom_of(size) in {
            atom for one in self._identities for atom in sizes.atoms(one)
        }

    def learn(self, a: Size, b: Size) -> None:
        """Note that the two are equal. Where there is a choice, b is written in terms of a."""
        a, b = _without_common_terms(self.simplify(a), self.simplify(b))
        if a == b or 0 in (a, b) or sizes.complexity(a * b) > _MAX_COMPLEXITY:
            return
        one = self.simplify(sizes.ratio(b, a))
        if isinstance(one, int) or not one.powers:
            return
        if unchanged := _broadcasts_that_grew_nothing(one):
            self._solved.update(unchanged)
            self.covers.update(
                (size, part) for atom, size in unchanged.items() for part in _members(atom)
            )
        elif solved := _solve(one):
            self._solved.update(solved)
        elif len(self._identities) < _MAX_IDENTITIES:
            self._identities.append(one)
        self._results.clear()

    def _substituted(self, size: Size, depth: int) -> Size:
        if isinstance(size, int) or depth > _MAX_DEPTH:
            return size
        if size not in self._results:
            result = sizes.join(size.factor, frozenset())
            for atom, exponent in size.powers:
                value = sizes.product([self._value_of(atom, depth + 1)] * abs(exponent))
                result = result * value if exponent > 0 else sizes.ratio(result, value or 1)
            self._results[size] = result
        return self._results[size]

    def _value_of(self, atom: Atom, depth: int) -> Size:
        if atom in self._solved:
            return self._substituted(self._solved[atom], depth)
        if isinstance(atom, FreeSize):
            return sizes.of(atom)
        parts = [self._substituted(part, depth) for part in atom.parts]
        if isinstance(atom, Broadcast):
            parts = self._uncovered({member for part in parts for member in sizes.members(part)})
        rebuilt = _REBUILD[type(atom)](parts)
        return rebuilt if rebuilt == sizes.of(atom) else self._substituted(rebuilt, depth)

    def _uncovered(self, parts: set[Size]) -> list[Size]:
        for part in list(parts):
            if any((other, part) in self.covers for other in parts - {part}):
                parts.remove(part)
        return list(parts)


def _divisors(size: Size) -> int:
    return sum(-exponent for _, exponent in sizes.split(size)[1] if exponent < 0)


def _members(atom: Atom) -> frozenset[Size]:
    return sizes.members(sizes.of(atom))


def _without_common_terms(a: Size, b: Size) -> tuple[Size, Size]:
    """Turns past + length = past' + length into past = past'."""
    terms = sorted(sizes.terms(a - b), key=sizes.is_natural)
    if len(terms) == 2 and sizes.is_natural(terms[1]) and not sizes.is_natural(terms[0]):
        return terms[1], terms[0] * -1
    return a, b


def _solve(one: Formula) -> dict[Atom, Size]:
    """An atom that `one` = 1 gives as a whole multiple of others, the simplest first."""
    ranked = sorted(one.powers, key=lambda p: (sizes.complexity(sizes.of(p[0])), -p[1]))
    for atom, exponent in ranked:
        value = sizes.ratio(sizes.of(atom), one) if exponent > 0 else sizes.of(atom) * one
        is_size = sizes.is_whole(value) and sizes.is_natural(value)
        if abs(exponent) == 1 and is_size and atom not in sizes.atoms(value):
            return {atom: value}
    return {}


def _broadcasts_that_grew_nothing(one: Formula) -> dict[Atom, Size]:
    """Solves broadcast(a, ...) * broadcast(b, ...) = a * b, where neither can have shrunk."""
    above = [atom for atom, exponent in one.powers for _ in range(exponent)]
    below = [atom for atom, exponent in one.powers for _ in range(-exponent)]
    if one.factor != 1 or len(above) != len(below) or len(above) > _MAX_FACTORS:
        return {}
    for grown, given in (above, below), (below, above):
        for order in itertools.permutations(map(sizes.of, given)):
            pairs = list(zip(grown, order, strict=True))
            if all(sizes.members(size) < _members(atom) for atom, size in pairs):
                return dict(pairs)
    return {}

"""Sizes that are known only as formulas, such as 12 * batch or past + length.

A size is an int, or a number times powers of atoms. Formulas are kept in one normal form, so two
sizes that compare equal are the same on every run. Sizes that compare unequal may still be.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TypeAlias


@dataclass(frozen=True)
class FreeSize:
    """The length of one axis, about which nothing is known."""

    key: Hashable


@dataclass(frozen=True)
class Sum:
    parts: frozenset[Size]


@dataclass(frozen=True)
class Broadcast:
    """What these sizes broadcast to: each of them is either that or 1."""

    parts: frozenset[Size]


@dataclass(frozen=True)
class Least:
    parts: frozenset[Size]


Atom: TypeAlias = FreeSize | Sum | Broadcast | Least
Powers: TypeAlias = frozenset[tuple[Atom, int]]


@dataclass(frozen=True)
class Formula:
    """`factor` times the powers. Negative powers come from the -1 of a Reshape."""

    factor: Fraction
    powers: Powers

    def __mul__(self, other: Size) -> Size:
        factor, powers = split(other)
        exponents = dict(self.powers)
        for atom, exponent in powers:
            exponents[atom] = exponents.get(atom, 0) + exponent
        return join(self.factor * factor, frozenset(p for p in exponents.items() if p[1]))

    def __add__(self, other: Size) -> Size:
        return total([self, other])

    def __sub__(self, other: Size) -> Size:
        return total([self, other * -1])

    def __rsub__(self, other: Size) -> Size:
        return total([self * -1, other])

    __rmul__ = __mul__
    __radd__ = __add__

    @cached_property
    def complexity(self) -> int:
        """Roughly how long it is when written out."""
        return sum(
            abs(exponent) + sum(map(complexity, () if isinstance(atom, FreeSize) else atom.parts))
            for atom, exponent in self.powers
        )


Size: TypeAlias = int | Formula
Shape: TypeAlias = tuple[Size, ...]


def split(size: Size) -> tuple[Fraction, Powers]:
    return (Fraction(size), frozenset()) if isinstance(size, int) else (size.factor, size.powers)


def join(factor: Fraction, powers: Powers) -> Size:
    if not factor or (not powers and factor.denominator == 1):
        return int(factor)
    return Formula(factor, powers)


def of(atom: Atom) -> Formula:
    return Formula(Fraction(1), frozenset([(atom, 1)]))


def atom_of(size: Size) -> Atom | None:
    """The atom, if the size is nothing more than that."""
    if isinstance(size, int) or size.factor != 1 or len(size.powers) != 1:
        return None
    [(atom, exponent)] = size.powers
    return atom if exponent == 1 else None


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom in the size's formula, at any depth."""
    for atom, _ in split(size)[1]:
        yield atom
        for part in () if isinstance(atom, FreeSize) else atom.parts:
            yield from atoms(part)


def complexity(size: Size) -> int:
    return 0 if isinstance(size, int) else size.complexity


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ratio(size: Size, divisor: Size) -> Size:
    """The exact quotient, which need not be whole."""
    factor, powers = split(divisor)
    return Formula(1 / factor, frozenset((atom, -exponent) for atom, exponent in powers)) * size


def is_whole(size: Size) -> bool:
    """Whether its form alone shows that it is an integer."""
    factor, powers = split(size)
    return factor.denominator == 1 and all(exponent > 0 for _, exponent in powers)


def is_natural(size: Size) -> bool:
    """Whether it is never negative."""
    factor, powers = split(size)
    sums = (atom for atom, _ in powers if isinstance(atom, Sum | Least))
    return factor >= 0 and all(is_natural(part) for atom in sums for part in atom.parts)


def total(sizes: Iterable[Size]) -> Size:
    factors: dict[Powers, Fraction] = defaultdict(Fraction)
    for size in sizes:
        for factor, powers in map(split, terms(size)):
            factors[powers] += factor
    found = {powers: factor for powers, factor in factors.items() if factor}
    if len(found) <= 1:
        return next((join(factor, powers) for powers, factor in found.items()), 0)
    common = math.gcd(*(factor.numerator for factor in found.values()))
    parts = frozenset(join(factor / common, powers) for powers, factor in found.items())
    return of(Sum(parts)) * common


def terms(size: Size) -> Iterator[Size]:
    """The sizes that were added to give this one."""
    factor, powers = split(size)
    atom = atom_of(join(Fraction(1), powers))
    if isinstance(atom, Sum):
        yield from (part * join(factor, frozenset()) for part in atom.parts)
    else:
        yield size


def members(size: Size) -> frozenset[Size]:
    """The sizes that were broadcast to give this one."""
    atom = atom_of(size)
    return atom.parts if isinstance(atom, Broadcast) else frozenset([size])


def broadcast(sizes: Iterable[Size]) -> Size:
    """What the sizes broadcast to, on the runs where they do."""
    parts = {part for size in sizes for part in members(size)} - {1}
    if fixed := [part for part in parts if isinstance(part, int)]:
        return max(fixed)
    if multiples := [part for part in parts if is_whole(part) and split(part)[0] > 1]:
        return min(multiples, key=hash)  # none of them can be 1, so they are all equal
    parts = {part for part in parts if not _is_clipped_from(part, parts)}
    return of(Broadcast(frozenset(parts))) if len(parts) > 1 else next(iter(parts), 1)


def _is_clipped_from(size: Size, others: set[Size]) -> bool:
    """Whether it is min(another, a positive number), as where a table of positions is sliced."""
    atom = atom_of(size)
    if not isinstance(atom, Least):
        return False
    free = [part for part in atom.parts if not (isinstance(part, int) and part > 0)]
    return len(free) == 1 and members(free[0]) <= others


def least(sizes: Iterable[Size]) -> Size:
    kept: list[Size] = []
    for size in sizes:
        if not any(is_natural(size - other) for other in kept):
            kept = [other for other in kept if not is_natural(other - size)] + [size]
    return kept[0] if len(kept) == 1 else of(Least(frozenset(kept)))

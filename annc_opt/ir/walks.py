"""The two walks that every graph needs. Neither recurses, so no graph is too deep."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from graphlib import CycleError
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reached(roots: Iterable[T], onward: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and everything that they lead to, once each, the nearest first."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for item in found:
        for following in onward(item):
            if following not in seen:
                seen.add(following)
                found.append(following)
    return found


def ordered(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Each item after all that it needs, and otherwise in the given order.

    Raises CycleError, whose argument is an item on the cycle.
    """
    is_done: dict[T, bool] = {}
    result = []
    for root in roots:
        path = [] if root in is_done else [(root, iter(needs(root)))]
        while path:
            item, pending = path[-1]
            is_done[item] = False
            needed = next(pending, None)
            if needed is None:
                is_done[item] = True
                result.append(path.pop()[0])
            elif needed not in is_done:
                path.append((needed, iter(needs(needed))))
            elif not is_done[needed]:
                raise CycleError(needed)
    return result

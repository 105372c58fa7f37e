"""Names for what a rewrite adds to a model."""

from collections import Counter
from collections.abc import Iterable


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._tries[hint] += 1
            name = f"{hint}_{self._tries[hint] + 1}"
        self._taken.add(name)
        return name

"""How long work tells the command line where it is."""

from collections.abc import Callable

# Called with the bytes written so far and their total.
Progress = Callable[[int, int], None]


class Observer:
    """Ignores everything; the command line's subclass draws a progress bar."""

    def subject(self, name: str) -> None:
        """The next steps are about this model of a folder, or about none if it is empty."""

    def step(self, description: str) -> None:
        """A new step has begun."""

    def advance(self, done: int, total: int) -> None:
        """So much of the current step is done."""

"""What a pass knows beside the view: what the user asked for, and which nodes are taken."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from annc_opt.ir import Node
from kpgemm.shared.format import PRECISIONS


class Refusal(Exception):
    """Why a pass leaves a near miss alone. The message goes into the report."""


@dataclass(frozen=True)
class Context:
    passes: Collection[str]
    exclude: Sequence[str] = ()
    precision: str = "f32"
    has_every_pass: bool = False  # as under `all`, which promises that no model gets slower
    obstacle: str | None = None  # why nothing in this model may change
    used_globs: set[str] = field(default_factory=set)
    _claimed: set[Node] = field(default_factory=set)

    @property
    def measures_errors(self) -> bool:
        """Whether `auto` will choose each precision."""
        return self.precision not in PRECISIONS

    def is_free(self, node: Node) -> bool:
        """Whether a replacement may take this node."""
        return not (self.is_claimed(node) or node.meaning.obstacle)

    def is_claimed(self, node: Node) -> bool:
        return node in self._claimed

    def claim(self, nodes: Iterable[Node]) -> None:
        self._claimed.update(nodes)

    def fork(self) -> Context:
        """A copy whose claims bind nobody else, for a pass that matches before it commits."""
        return replace(self, _claimed=set(self._claimed))

    def excluded(self, *names: str) -> str | None:
        """The reason to leave an op alone: --exclude matches one of these names, its own or a
        weight's, or the whole model must stay as it is."""
        # A name pasted from the table must match itself even if it holds brackets.
        globs = [g for g in self.exclude if any(n == g or fnmatchcase(n, g) for n in names)]
        self.used_globs.update(globs)
        return f"excluded by --exclude {globs[0]}" if globs else self.obstacle

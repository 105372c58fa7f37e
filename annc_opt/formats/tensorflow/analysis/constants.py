"""What the analysis can know about a tensor before the model runs."""

from __future__ import annotations

from dataclasses import dataclass

from annc_opt.ir.constant import Constant, Source


@dataclass(frozen=True)
class Handle:
    """A variable itself, through which it can be written. Any op can read a reference."""

    source: Source
    is_reference: bool = False

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Blocked:
    """A tensor that looks like a weight but cannot be packed, with the reason."""

    reason: str


# None is any other tensor.
Value = Constant | Handle | Blocked | None


def sources_of(value: Value) -> tuple[Source, ...]:
    return value.sources if isinstance(value, Constant | Handle) else ()

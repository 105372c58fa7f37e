"""How the check looks inside a running model. Each format's `host.probes` module has

`traits(path: Path, view: View) -> Traits` and
`open_probed(path: Path, folder: Path, probe: Probe) -> Session`, which may write in `folder`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

# Every node that draws random numbers gets this seed. One seed for all needs no pairing of nodes.
SEED = 1
_TAP = "annc-tap:"


@dataclass(frozen=True)
class Traits:
    """What a model's graph says about how it must be run."""

    is_random: bool
    plain_inputs: Collection[str]  # those whose values never choose a row of a table


@dataclass(frozen=True)
class Tap:
    """A float32 value inside a model. Its readers get `value * scale + shift`."""

    name: str
    sites: Collection[Hashable]  # of the nodes that give it: TensorFlow's functions repeat names
    scale: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True)
class Probe:
    """Changes to a copy of a model: its random draws are seeded, and its taps become outputs.

    With `replaces`, each run is given another model's tapped values too, and goes on with those.
    """

    taps: Sequence[Tap] = ()
    replaces: bool = False


def tap_key(number: int, occurrence: int = 0) -> str:
    """The name of a tapped value among a run's inputs and outputs. In a loop it occurs often."""
    return f"{_TAP}{number}:{occurrence}"


def tap_number(key: str) -> int | None:
    """The position of a tap in its probe, or None for an ordinary input or output."""
    return int(key.split(":")[1]) if key.startswith(_TAP) else None

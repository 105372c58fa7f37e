"""The options of an optimization, checked once for the command line and for Python."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path

from annc_opt.formats import KINDS
from annc_opt.output.manifest import REPORT_NAME
from annc_opt.output.placement import Placement
from annc_opt.passes import ALL, DEFAULT, PASSES
from kpgemm.shared.format import PRECISIONS

PASS_NAMES = (*PASSES, ALL)
PANELS = (4, 16)
AUTO = "auto"


class OptionError(ValueError):
    """Options that make no sense, alone or together."""


@dataclass(frozen=True)
class CheckOptions:
    """A limit left as None takes the default of the model's least exact precision."""

    inputs: Path | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        _require_non_negative("--rtol", self.rtol)
        _require_non_negative("--atol", self.atol)


@dataclass(frozen=True)
class Options:
    passes: tuple[str, ...] = DEFAULT
    panel: int | None = None  # left to `panel_width`
    precision: str = "f32"
    tolerance: float | None = None
    exclude: tuple[str, ...] = ()
    check: bool = False
    checking: CheckOptions = field(default_factory=CheckOptions)
    dry_run: bool = False
    force: bool = False
    single_file: bool = False
    data_file: str | None = None
    bundle_runtime: bool = False

    def __post_init__(self) -> None:
        if not self.passes or not set(self.passes) <= set(PASS_NAMES):
            unknown = [name for name in self.passes if name not in PASS_NAMES]
            fault = f"there is no pass {unknown[0]!r}" if unknown else "name a pass"
            raise OptionError(f"{fault}; the passes are {', '.join(PASS_NAMES)}")
        if self.panel not in (*PANELS, None):
            raise OptionError(f"--panel must be 4 or 16, not {self.panel!r}")
        if self.precision not in (*PRECISIONS, AUTO):
            choices = ", ".join((*PRECISIONS, AUTO))
            raise OptionError(f"--precision must be one of {choices}, not {self.precision!r}")
        if self.data_file is not None:
            if self.single_file:
                raise OptionError("--single-file leaves no data file for --data-file to name")
            _require_data_file_name(self.data_file)
        _require_non_negative("--tolerance", self.tolerance)
        if self.precision != AUTO:
            if self.tolerance is not None:
                raise OptionError("--tolerance is for --precision auto; --check takes --rtol")
        elif self.checking.inputs is None:
            raise OptionError("--precision auto measures on real inputs: add --inputs FILE.npz")
        elif self.tolerance is None:
            raise OptionError("--precision auto needs an error budget: add --tolerance, e.g. 1e-3")

    @property
    def panel_width(self) -> int:
        """16 is faster, but layout_matmul alone writes ANNC's layout."""
        return self.panel or (4 if set(self.passes) == set(DEFAULT) else 16)

    @property
    def placement(self) -> Placement:
        is_required = self.single_file or self.data_file is not None
        return Placement(self.single_file, self.data_file, is_required)

    @property
    def runs_check(self) -> bool:
        """Inputs or limits ask for a check too: to ignore them would look like a pass."""
        return self.check or self.checking != CheckOptions()


def _require_non_negative(option: str, value: float | None) -> None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise OptionError(f"{option} must be a finite number, zero or more, not {value}")


def _require_data_file_name(name: str) -> None:
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        raise OptionError(f"--data-file takes a plain file name, with no folder, not {name!r}")
    if name.lower().endswith((*KINDS, REPORT_NAME)):
        raise OptionError(f"--data-file {name} is the name of a model or a report")

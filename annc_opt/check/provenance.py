"""How an optimized model was made, as the report that was written with it says."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from annc_opt.formats import ModelFile
from annc_opt.output import manifest
from annc_opt.report import Report

# In the output of a folder, the report may lie this many folders above a model.
_MOST_LEVELS = 6


@dataclass(frozen=True)
class Provenance:
    """Empty for a model whose report is gone."""

    passes: Sequence[str] = ()
    exclude: Sequence[str] = ()
    precision: str = "f32"
    tolerance: float | None = None
    folds: Sequence[tuple[str, str]] | None = None  # each op and formula; earlier releases had none

    @classmethod
    def of(cls, report: Report, model: str | None = None) -> Provenance:
        """`model` picks the rows of one model from the report of a folder."""
        options, folds = report["options"], None
        if "folds" in report:
            own = (row for row in report["folds"] if row.get("model", model) == model)
            folds = [(str(row["op"]), str(row["formula"])) for row in own]
        tolerance = options["tolerance"]
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError("not a tolerance")
        passes, exclude = ([str(each) for each in options[key]] for key in ("passes", "exclude"))
        return cls(passes, exclude, str(options["precision"]), tolerance, folds)

    @classmethod
    def find(cls, source: ModelFile) -> Provenance:
        """Read the report that lists this very file, if there is one."""
        entry = source.entry.absolute()
        for folder in entry.parents[:_MOST_LEVELS]:
            name = entry.relative_to(folder).as_posix()
            for report, listed in manifest.read_all(folder).items():
                if name in listed.models and manifest.matches(entry, listed.files[name]):
                    return cls._read(folder / report, name)
        return cls()

    @classmethod
    def _read(cls, report: Path, model: str) -> Provenance:
        try:
            return cls.of(json.loads(report.read_bytes()), model)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return cls()  # such as the report of `unpack`

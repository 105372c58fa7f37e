"""What each format provides."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from annc_opt.findings import Saved, Stored
from annc_opt.ir.change import Change
from annc_opt.ir.graph import View
from annc_opt.output.placement import DEFAULT_PLACEMENT, Placement
from annc_opt.progress import Progress


class Model(Protocol):
    """A loaded model. Each format's package has `load(path: Path) -> Model`."""

    @property
    def files(self) -> Sequence[Path]:
        """Every file that the model is read from."""

    @property
    def least_version(self) -> int:
        """The format version that the graph's own form needs, whichever ops it holds."""

    def widen(self, dequantizes: bool, is_final: bool = False) -> str | None:
        """Make a float16 model, or with `dequantizes` a quantized one too, compute in float32.

        If that changed it, return the precision that is most like the type that it had. Unless
        `is_final`, the model is still saved as it was read if no edit follows.
        """

    def viewed(self) -> AbstractContextManager[View]:
        """Damage that comes to light while the view is in use is raised as a ModelError."""

    def edit(self, change: Change) -> list[Stored]:
        """Apply a change, once. Large weights are read and packed only by `save`."""

    def unpack(self) -> int:
        """Turn every tagged call back into stock ops, and count them."""

    def release(self) -> None:
        """Free the weights that are held in memory. The model cannot be used afterwards."""

    def save(
        self, path: Path, progress: Progress, placement: Placement = DEFAULT_PLACEMENT
    ) -> Saved:
        """Write the model: a SavedModel as the folder `path`, any other as the file `path` with
        its data beside it. An unchanged model is copied byte for byte."""

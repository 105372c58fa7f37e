"""Builds the XLA extension, and installs it only once it has run a model."""

from __future__ import annotations

from pathlib import Path

from annc_opt.doctor.trial import try_host
from annc_opt.progress import Observer
from kpgemm.shared import xla


def build_extension(observer: Observer) -> tuple[Path, bool]:
    """Where the extension is, and whether it had to be compiled."""
    observer.step("Looking at TensorFlow")
    paths = xla.extension_paths()
    for path in paths:
        if path.exists() and try_host("xla", KPGEMM_XLA_DIR=str(path.parent)).reached:
            return path, False
    with xla.draft_of(paths) as (draft, path):
        observer.step("Compiling, which takes about a minute")
        xla.compile_extension(draft)
        observer.step("Trying it on a tiny model")
        trial = try_host("xla", KPGEMM_XLA_DIR=str(draft.parent))
        if not trial.reached:
            cause = trial.error or trial.warning or "XLA did not call it; see `annc-opt doctor`"
            raise xla.BuildError(f"the extension does not work with this TensorFlow: {cause}")
    return path, True

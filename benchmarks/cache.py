"""Files that are slow to make, and that several suites or runs need."""

import hashlib
import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

# Exported models do not depend on our code, so they stay from one `make bench` to the next.
EXPORTS = Path(os.environ.get("BENCHMARK_EXPORTS", "build/exports"))
# Names the folder for optimized models, which lasts for one `make bench` only.
DERIVED_VARIABLE = "BENCHMARK_DERIVED"


def derived(model: Path, *words: object) -> Path:
    """The path for what is made from this model in this way. It may exist already."""
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    folder = Path(os.environ.get(DERIVED_VARIABLE) or _own_folder().name)
    return folder / f"{'-'.join([digest, *map(str, words)])}.onnx"


@cache
def _own_folder() -> TemporaryDirectory:
    """For a suite that is run alone. Nothing is reused after our code may have changed."""
    return TemporaryDirectory()

"""Files that are slow to make, and that several suites or runs need."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

# Exported models do not depend on our code, so they stay from one `make bench` to the next.
EXPORTS = Path(os.environ.get("BENCHMARK_EXPORTS", "build/exports"))
# Names the folder for optimized models, which lasts for one `make bench` only.
DERIVED_VARIABLE = "BENCHMARK_DERIVED"


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """The path of a file among the exports. If it is missing, `write` makes it first.

    It appears last, after any files beside it, so a run that is stopped leaves no half of one.
    """
    path = EXPORTS / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, path.name))
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                file.replace(path.with_name(file.name))
    return path


@cache
def digest(model: Path) -> str:
    """A short name for the contents of a file, or of a SavedModel's folder. It is read once."""
    files = sorted(model.rglob("*")) if model.is_dir() else [model]
    hashes = hashlib.sha256()
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hashes)
    return hashes.hexdigest()[:16]


def derived(name: str) -> Path:
    """The path for a file that our code makes. An earlier suite of this run may have made it."""
    return Path(os.environ.get(DERIVED_VARIABLE) or _own_folder().name, name)


@cache
def _own_folder() -> TemporaryDirectory:
    """For use outside a run. Nothing is reused after our code may have changed."""
    return TemporaryDirectory()

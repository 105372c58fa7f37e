"""Keeps the versions of an output apart, so that no graph is ever read with another's weights.

A host opens a graph first and its weights later, by name, and we may publish in between. So a name
that one version's weights had is never given to other weights: a replacement takes names from its
content. A load of the old graph then finds its own weights or fails. Each format's `io/versions.py`
renames what its graphs refer to.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from annc_opt.output import manifest
from annc_opt.output.manifest import FileEntry

_HASHING_THREADS = 4


class DraftFiles:
    """The files of a draft, beside those of the same names in the folder where it will go."""

    def __init__(self, folder: Path, target: Path, known: Mapping[Path, FileEntry]) -> None:
        self.folder = folder
        self._target = target
        self._entries = dict(known)
        self._published: dict[Path, bool] = {}
        self.is_replacement = False
        self.moved: dict[Path, Path] = {}

    def describe(self, file: Path) -> FileEntry:
        if file not in self._entries:
            self._entries[file] = manifest.describe(file)
        return self._entries[file]

    def listing(self) -> dict[str, FileEntry]:
        """Every file's size and checksum, by its name within the draft."""
        files = sorted(filter(Path.is_file, self.folder.rglob("*")))
        names = (file.relative_to(self.folder).as_posix() for file in files)
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return dict(zip(names, pool.map(self.describe, files), strict=True))

    def place_of(self, file: Path) -> Path:
        return self._target / file.relative_to(self.folder)

    def is_published(self, file: Path) -> bool:
        """Whether its place already holds the same bytes."""
        if file not in self._published:
            self._published[file] = manifest.matches(self.place_of(file), self.describe(file))
        return self._published[file]

    def may_keep_name(self, file: Path) -> bool:
        """A name that is free in a replacement may still be one that an earlier version had."""
        is_new = not (self.is_replacement or os.path.lexists(self.place_of(file)))
        return is_new or self.is_published(file)

    def stamp(self, files: Iterable[Path]) -> str:
        """A short name for the content of these files."""
        checksums = "".join(self.describe(file)["sha256"] for file in sorted(files))
        return hashlib.sha256(checksums.encode()).hexdigest()[:16]

    def move(self, file: Path, to: Path) -> None:
        self._entries[to] = self.describe(file)
        to.parent.mkdir(parents=True, exist_ok=True)
        self.moved[file] = file.replace(to)

    def forget(self, *files: Path) -> None:
        """These files have been written again."""
        for file in files:
            self._entries.pop(file, None)
            self._published.pop(file, None)

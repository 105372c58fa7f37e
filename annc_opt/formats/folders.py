"""Lists what a folder holds, as a program that loads a model from it would see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from annc_opt.output.manifest import REPORT_NAME
from annc_opt.products import ModelError


def walk(folder: Path, skips: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Every file and folder below this one, in order, but for our own reports.

    It follows symbolic links, as in a Hugging Face cache, but never round a loop of them.
    """

    def below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name.endswith(REPORT_NAME) or skips(path):
                continue
            if path.is_file():
                yield path
            elif path.is_dir():
                real = path.resolve()
                if not any(each.is_relative_to(real) for each in above):
                    yield path
                    yield from below(path, (*above, real))
            elif not path.exists():
                raise ModelError(f"{path}: a link to a file that is missing")

    return below(folder, (folder.resolve(),))


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".")

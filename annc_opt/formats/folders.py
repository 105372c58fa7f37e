"""Lists what a folder holds, as a program that loads a model from it would see it."""

from __future__ import annotations

import os.path
from collections.abc import Callable, Iterator
from pathlib import Path

from annc_opt.errors import ModelError
from annc_opt.output import manifest
from annc_opt.output.manifest import REPORT_NAME, Manifest


def walk(folder: Path, skips: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Every file and folder below this one, in order, but for our reports and drafts.

    It follows symbolic links, as in a Hugging Face cache, but never round a loop of them.
    """

    def below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name.endswith(REPORT_NAME) or manifest.is_scratch(path) or skips(path):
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


def contents_of(folder: Path, output: Path | None = None) -> list[Path]:
    """What an input folder holds, without hidden names and the outputs that were made from it.

    `output` is the real path of one more folder to leave out.
    """
    outputs = set(_outputs_in(folder, folder))

    def skips(path: Path) -> bool:
        if path.name.startswith("."):
            return True
        if path.is_dir():
            outputs.update([path] if path.resolve() == output else _outputs_in(path, folder))
        return path in outputs

    found = list(walk(folder, skips))
    # A folder that only leads to outputs was made for them.
    leading = {parent for path in outputs for parent in path.parents}
    holding = {parent for path in found if path not in leading for parent in path.parents}
    return [path for path in found if path in holding or path not in leading]


def _outputs_in(folder: Path, input: Path) -> Iterator[Path]:
    """The folder itself if it mirrors a part of `input`, or else our files in it."""
    for report in manifest.read_all(folder).values():
        if _was_made_from(input, folder.relative_to(input), report):
            yield from [folder] if report.is_of_folder else map(folder.joinpath, report.files)


def _was_made_from(input: Path, place: Path, report: Manifest) -> bool:
    """Whether the output at `input / place` says so, or has its original in a folder above it.

    Any other is a model in its own right, as in a repository where some are optimized.
    """
    says_so = report.place_in_input is not None and any(
        place.relative_to(above) == Path(report.place_in_input) for above in (place, *place.parents)
    )
    originals = (input / above / name for above in place.parents for name in report.models)
    return says_so or any(map(os.path.isfile, originals))

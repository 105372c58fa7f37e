"""Replaces several files in one step, so that a kill leaves all the old ones or all the new."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from annc_opt.output.manifest import LOCK_NAME, SWITCH_NAME

_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


def by_links(draft: Path, target: Path, models: Sequence[str], others: Sequence[str]) -> bool:
    """Give `target` the draft's version of these files; one that the draft lacks is removed.

    Each file first becomes a link to its own content, through the one link `current`. That is
    turned to the new content, and the links become files again. False on a file system without
    links.
    """
    switch, names = target / SWITCH_NAME, (*models, *others)
    try:
        try:
            switch.mkdir()
            (switch / "current").symlink_to("old")
            for name in names:
                if (target / name).is_file():
                    os.link((target / name).resolve(), with_parent(switch / "old" / name))
        except OSError as error:
            if error.errno in _NO_LINKS:
                return False
            raise
        for name in names:
            if (draft / name).is_file():
                (draft / name).rename(with_parent(switch / "new" / name))
        # Models go first: ONNX Runtime follows a link to data only beside the model's real path.
        for name in names:
            _point(with_parent(target / name), _link_text(name), switch)
        flush(target)
        _point(switch / "current", "new", switch)
        flush(switch)
    finally:
        _settle(target)
    return True


def _settle(target: Path) -> None:
    """Turn the links that `by_links` made back into files, also after a run that was killed."""
    switch = target / SWITCH_NAME
    if not switch.is_dir():
        return
    current = switch / ("new" if _points(switch / "current", "new") else "old")
    names = {
        file.relative_to(side).as_posix()
        for side in (switch / "old", switch / "new")
        for file in side.rglob("*")
    }
    # Models go last, for the same reason that they went first.
    for name in sorted(names, key=lambda name: name.lower().endswith(".onnx")):
        if _points(target / name, _link_text(name)):
            if (current / name).exists():
                (current / name).replace(target / name)
            else:
                (target / name).unlink()
    flush(target)
    shutil.rmtree(switch)


def recover(folder: Path) -> None:
    """Clear up after a run that was killed in `by_links`. Otherwise this writes nothing."""
    if (folder / SWITCH_NAME).exists():
        with locked(folder):
            pass


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other runs that publish in this folder, and find it with no link of ours.

    The lock is on a file, since our caller may hold one on the folder, as `flock OUT ...` does.
    """
    lock = folder / LOCK_NAME
    while True:
        with lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The run before us removed the file that we waited on.
            if not (lock.exists() and os.path.samestat(os.fstat(file.fileno()), lock.stat())):
                continue
            try:
                _settle(folder)
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


@contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """A full disk may show only now, and a rename must not reach the disk before the data."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


def with_parent(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _link_text(name: str) -> str:
    return "../" * name.count("/") + f"{SWITCH_NAME}/current/{name}"


def _point(path: Path, text: str, scratch: Path) -> None:
    """Make `path` a link in one step, whatever it was."""
    (scratch / "link").symlink_to(text)
    (scratch / "link").replace(path)


def _points(path: Path, text: str) -> bool:
    return path.is_symlink() and path.readlink() == Path(text)

"""Builds the XLA extension for the installed TensorFlow, which is imported only when needed."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from kpgemm.shared.runtime import library_dir
from kpgemm.tensorflow import plugin_path


class BuildError(Exception):
    """The message is one line that names the cause."""


def extension_paths() -> list[Path]:
    """Where the plugin looks for this TensorFlow's extension, in order."""
    if not find_spec("tensorflow"):
        raise BuildError("TensorFlow is not installed: pip install tensorflow")
    import tensorflow as tf

    path_at = ctypes.CDLL(str(plugin_path())).kpgemm_xla_path
    path_at.argtypes, path_at.restype = [ctypes.c_size_t], ctypes.c_char_p
    paths = list(itertools.takewhile(bool, map(path_at, itertools.count())))
    if not paths:
        raise BuildError(
            f"the XLA extension needs a pip wheel of TensorFlow 2.20 or later, and this is "
            f"{tf.__version__}; without XLA, models reach KPGEMM as they are"
        )
    return [Path(os.fsdecode(path)).resolve() for path in paths]


@contextmanager
def draft_of(paths: list[Path]) -> Iterator[tuple[Path, Path]]:
    """A file to write, and the first writable one of `paths`, which on success it replaces."""
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix=".build-", dir=path.parent)
        except OSError:
            continue
        with folder:
            draft = Path(folder.name, path.name)
            yield draft, path
            draft.replace(path)
        return
    folders = " or ".join(str(path.parent) for path in paths)
    raise BuildError(f"cannot write to {folders}; set KPGEMM_XLA_DIR to a folder that you can")


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise BuildError(f"no C++ compiler: {command[0]} was not found; install g++, or set CXX")
    return command


def compile_flags() -> list[str]:
    import tensorflow as tf

    headers = Path(tf.sysconfig.get_include())
    folders = [headers, headers / "external/highwayhash", headers / "external/farmhash_archive/src"]
    sources = library_dir() / "xla-source"
    return [
        "-std=c++17",
        "-DNDEBUG",  # as in the wheel, where it changes the layout of classes
        *(flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")),
        *(f"-isystem{folder}" for folder in folders),
        f"-I{sources}",
        f"-I{sources / 'include'}",
    ]


def compile_extension(output: Path) -> None:
    import tensorflow as tf

    command = [
        *_compiler(),
        *compile_flags(),
        *("-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-s", "-w"),
        str(library_dir() / "xla-source/bindings/xla/extension.cc"),
        *tf.sysconfig.get_link_flags(),
        "-l:libtensorflow_cc.so.2",
        *("-o", str(output)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        cause = re.search(r".*\berror\b.*", result.stderr)
        raise BuildError(
            f"{command[0]} could not build the extension for TensorFlow {tf.__version__}: "
            + (cause[0] if cause else f"exit status {result.returncode}")
        )

"""What the tests of several parts share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from annc_opt.trace import TracedCall, parse_trace

__all__ = ["ROUTED", "TracedCall", "annc_opt_command", "minilm", "parse_trace", "python", "tree"]

ROUTED = {"ANNC_FLAGS": "--layout-matmul", "KPGEMM_VERBOSE": "1"}


def python(*args, env=None, cwd=None):
    """Run a fresh interpreter on the installed package, with `env` added to ours."""
    return subprocess.run(
        [sys.executable, "-P", *map(str, args)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )


def annc_opt_command(*args, **options):
    return python("-m", "annc_opt", *args, **options)


def tree(folder):
    """The content of every file under a folder, by relative name."""
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def minilm(file="onnx/model.onnx"):
    """A file of Xenova/all-MiniLM-L6-v2 from the Hugging Face cache; skips the test without it."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", file, local_files_only=True))
    except FileNotFoundError:
        pytest.skip("Xenova/all-MiniLM-L6-v2 is not in the Hugging Face cache")

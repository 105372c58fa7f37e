"""The TensorFlow plugin. It needs no call: `import tensorflow` loads it."""

from pathlib import Path

from kpgemm.shared.runtime import library_dir

__all__ = ["plugin_path"]


def plugin_path() -> Path:
    """The library that `import tensorflow` loads, and that a C program gives to TF_LoadLibrary."""
    return library_dir() / "libkpgemm_tensorflow.so"

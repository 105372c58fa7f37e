"""KPGEMM in ONNX Runtime, for programs that would rather not rely on ANNC_FLAGS."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kpgemm.shared.runtime import library_dir

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

__all__ = ["library_path", "register"]


def library_path() -> Path:
    """The custom-op library, for servers that load it themselves."""
    return Path(library_dir(), "libkpgemm_onnxruntime.so")


def register(session_options: SessionOptions) -> None:
    """Run tagged products on KPGEMM in sessions made with these options. Safe to call again."""
    session_options.register_custom_ops_library(str(library_path()))

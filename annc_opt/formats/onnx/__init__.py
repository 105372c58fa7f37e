"""ONNX models. docs/reference/format.md describes the graph form."""

from __future__ import annotations

from pathlib import Path

from annc_opt.ir.model import Model


def load(path: Path) -> Model:
    # Importing onnx is slow, and a process that only runs a model does not need it.
    from annc_opt.formats.onnx.model import OnnxModel

    return OnnxModel(path)

"""ONNX models. docs/onnx.md describes the graph form."""

from annc_opt.formats.onnx.model import load

__all__ = ["load"]

"""The step before the passes: a model in a smaller type becomes one that computes in float32.

Its weights stay as they are stored, and stock ops widen them. The passes see through those ops, and
the host folds the ones that remain as it loads the model, so the file does not grow.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import ModelProto, TensorProto

from annc_opt.formats.onnx.analysis.index import Index
from annc_opt.formats.onnx.edit import functions
from annc_opt.formats.onnx.io.protos import all_nodes, copy_of
from annc_opt.formats.onnx.widen import clips, float16, quantized, splicing

# Builds the index of a model, with its constants traced.
Analyse = Callable[[ModelProto], Index]

_NARROW = (TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8)


def from_float16(index: Index, analyse: Analyse) -> ModelProto | None:
    """A copy of the model, or None if it does not compute in float16 or must go on doing so."""
    if not float16.is_needed(index):
        return None
    model = copy_of(index.model)
    functions.inline(model, every=True)
    if not float16.is_possible(model):
        return None
    float16.widen(analyse(model))
    splicing.tidy(model)
    return model


def from_integers(index: Index, analyse: Analyse) -> ModelProto | None:
    """A copy of the model, or None if it has no quantized op that we know."""
    if not quantized.is_needed(index):
        return None
    model = copy_of(index.model)
    steps = quantized.dequantize(analyse(model))
    splicing.tidy(model)
    clips.simplify(analyse(model), steps)
    splicing.tidy(model)
    return model


def built_in(model: ModelProto) -> set[str]:
    """The narrow tensors that a Cast reads. The host folds it, and so would ignore an override."""
    cast = {node.input[0] for node in all_nodes(model.graph.node) if node.op_type == "Cast"}
    return cast.intersection(e.name for e in model.graph.initializer if e.data_type in _NARROW)

"""Refuses SessionOptions.add_initializer for a weight that an optimized model would not replace.

A model's own guard names the weight only if KPGEMM is on, and the models of release 0.1 have none.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import onnx


def check_overrides(model: bytes | str | os.PathLike[str], names: set[str]) -> None:
    if isinstance(model, bytes):
        proto = onnx.load_from_string(model)
    else:
        proto = onnx.load(model, "protobuf", load_external_data=False)
    stored = set(_constant_names(proto.graph))
    packed = {weight for name in stored for weight in _packed_weights(name)}
    guards = (node for node in proto.graph.node if node.domain == "kpgemm.guard")
    stored.difference_update(name for node in guards for name in node.input)
    for name in sorted(names):
        if name in packed:
            cause = "annc-opt has packed that weight"
        elif name not in stored:
            cause = "the model has no such weight, or annc-opt has merged it into another"
        else:
            continue
        raise ValueError(
            f"add_initializer({name!r}) would not take effect: {cause}. To replace a weight, "
            "optimize the original model with --exclude for the product that uses it"
        )


def _packed_weights(tensor: str) -> list[str]:
    """A packed tensor is named WEIGHT:LAYOUT, or WEIGHT+WEIGHT:LAYOUT if it merges several."""
    weights, _, layout = tensor.rpartition(":")
    # Exporters from TensorFlow end plain names in ":0".
    return [] if layout.isdigit() else [weights, *weights.split("+")]


def _constant_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (tensor.name for tensor in graph.initializer)
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from node.output
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _constant_names(attribute.g)

"""ONNX's LSTM and GRU."""

from __future__ import annotations

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.analysis.meanings.basic import Row
from annc_opt.ir import Meaning, ops
from kpgemm.shared.ops.recurrent import DIRECTIONS

_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh")}
_MOST_INPUTS_AND_OUTPUTS = {"LSTM": (8, 3), "GRU": (6, 2)}
_PEEPHOLES = 7


def _recurrence(node: Node) -> Meaning:
    is_linear = node.attribute("linear_before_reset", 0)
    return ops.Recurrence(
        tuple(filter(None, node.inputs)),
        cell="lstm" if node.op == "LSTM" else "gru-linear" if is_linear else "gru",
        direction=node.attribute("direction", "forward"),
        units=node.attribute("hidden_size", 0),
        bias=node.input(3),
        lengths=node.input(4),
        initial_h=node.input(5),
        initial_c=node.input(6),
        obstacle=_obstacle(node),
    )


def _obstacle(node: Node) -> str | None:
    inputs, outputs = _MOST_INPUTS_AND_OUTPUTS[node.op]
    if (
        len(node.inputs) > inputs
        or len(node.outputs) > outputs
        or not all(map(node.input, (0, 1, 2)))
    ):
        return "it has the wrong inputs or outputs"
    if (direction := node.attribute("direction", "forward")) not in DIRECTIONS:
        return "its direction is unknown"
    if node.attribute("hidden_size", 0) < 1:
        return "it does not give its hidden_size"
    usual = _ACTIVATIONS[node.op] * (2 if direction == "bidirectional" else 1)
    named = node.attribute("activations")
    # ONNX Runtime reads these names in any case.
    if named and (not isinstance(named, tuple) or tuple(str(e).lower() for e in named) != usual):
        return "it has other activations than sigmoid and tanh"
    if node.input(_PEEPHOLES):
        return "it has peepholes, which our op does not have"
    return None


ROWS: dict[str, Row] = dict.fromkeys(_ACTIVATIONS, _recurrence)

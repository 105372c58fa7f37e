"""Softmax, dropout, norms and attention, with the forms that ONNX Runtime's optimizer writes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.meanings.basic import Row, on_first, on_inputs
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN

_ONE_AXIS_OPSET = 13  # before it, Softmax is over its axis and all later ones
# From here on ONNX Runtime has no kernel for Attention, and runs the schema's own formula.
_SPELLED_ATTENTION_OPSET = 25


def _softmax(node: Node) -> Meaning:
    is_old = node.opset < _ONE_AXIS_OPSET
    axis = node.attribute("axis", 1 if is_old else -1)
    return on_inputs(node, 1, ops.Softmax(axis=axis, with_later_axes=is_old))


def _norm(node: Node, centered: bool) -> Meaning:
    op = ops.Normalization(
        axis=node.attribute("axis", -1),
        epsilon=node.attribute("epsilon", 1e-5),
        centered=centered,
        scale=node.input(1),
        bias=node.input(2),
    )
    return on_first(node, op)


def _skip_norm(node: Node, centered: bool) -> Meaning:
    """norm(x + skip + skip_bias). Only the centered one has a bias afterwards."""
    op = ops.Normalization(
        epsilon=node.attribute("epsilon", 1e-12),
        centered=centered,
        skip=node.input(1),
        scale=node.input(2),
        bias=node.input(3) if centered else None,
        skip_bias=node.input(3 + centered),
        total=node.outputs[3] if len(node.outputs) > 3 else None,
    )
    return on_first(node, op)


def _embedding(node: Node) -> Meaning:
    ids, table = node.input(0), node.input(2)
    return ops.Embedding((table, ids)) if ids and table else UNKNOWN


def _unsupported(node: Node, inputs: int, outputs: int) -> str | None:
    """Why the op must stay, if it uses more inputs or outputs than these."""
    if any(node.inputs[inputs:]):
        return (
            "it keeps its cache in a buffer of fixed length, or has inputs that the fused op lacks"
        )
    if any(each.readers or each.is_output for each in node.outputs[outputs:] if each):
        return "its scores are also an output"
    return None


def older_host(first: tuple[int, int], what: str) -> str | None:
    """The fused op follows ONNX Runtime from this release on. An older one keeps its own op."""
    import onnxruntime

    installed = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if installed >= first:
        return None
    return (
        f"ONNX Runtime before {first[0]}.{first[1]}, as installed here, has its own way with {what}"
    )


def _against_bias(node: Node, padding: Value | None) -> str | None:
    """Large masks round the scores, so the order in which they are added shows in hidden rows."""
    if not node.input(5):
        return None
    return older_host((1, 29), "a mask beside a bias") if padding else older_host((1, 20), "a bias")


def _checked(
    node: Node, op: ops.HostAttention, obstacle: str | None, *past: Value | None
) -> Meaning:
    """The op on the node's queries, with what else keeps any form of attention from being fused."""
    present = node.outputs[1:3]
    if not (op.weight or (op.key and op.value)):
        obstacle = "its queries, keys and values are interleaved in one input"
    if any(past) and not all(past):
        obstacle = "it has past keys or past values, but not both"
    elif any(past) and sum(map(bool, present)) < len(past):
        obstacle = "it reads a cache without giving the longer one"
    return on_first(
        node, replace(op, obstacle=obstacle, past=[*filter(None, past)], present=present)
    )


def _standard_attention(node: Node) -> Meaning:
    op = ops.HostAttention(
        heads=node.attribute("q_num_heads", 0),
        kv_heads=node.attribute("kv_num_heads", 0),
        scale=node.attribute("scale", 0.0),
        is_causal=bool(node.attribute("is_causal", 0)),
        key=node.input(1),
        value=node.input(2),
        mask=node.input(3),
        is_standard=True,
        follows_schema=node.opset >= _SPELLED_ATTENTION_OPSET,
        softcap=node.attribute("softcap", 0.0),
        keys_before=node.attribute("left_window_size", -1),
        keys_after=node.attribute("right_window_size", -1),
    )
    obstacle = _unsupported(node, 6, 3)
    if node.attribute("scale", 1.0) <= 0 or op.softcap < 0:
        obstacle = "its scale or its soft cap is not positive"
    if op.mask or op.is_causal or op.has_window:
        obstacle = obstacle or older_host((1, 32 if op.follows_schema else 28), "hidden keys")
    return _checked(node, op, obstacle, node.input(4), node.input(5))


def _of_runtime(node: Node) -> ops.HostAttention:
    """What ONNX Runtime's own attention ops have in common."""
    return ops.HostAttention(
        heads=node.attribute("num_heads", 0),
        kv_heads=node.attribute("num_heads", 0),
        scale=node.attribute("scale", 0.0),
        is_causal=bool(node.attribute("unidirectional", 0)),
        padding_value=node.attribute("mask_filter_value", -10000.0),
        mask=node.input(5),
    )


def _attention_with_weight(node: Node) -> Meaning:
    weight, bias, padding, past = map(node.input, (1, 2, 3, 4))
    widths = node.attribute("qkv_hidden_sizes", ())
    op = replace(_of_runtime(node), weight=weight, widths=widths, bias=bias, padding=padding)
    obstacle = _unsupported(node, 6, 2) or _against_bias(node, padding)
    return _checked(node, op, obstacle, past)


def _multi_head_attention(node: Node) -> Meaning:
    key, value, bias, padding, *past = map(node.input, (1, 2, 3, 4, 6, 7))
    op = replace(_of_runtime(node), key=key, value=value, bias=bias, padding=padding)
    obstacle = _unsupported(node, 8, 3) or _against_bias(node, padding)
    if padding and not obstacle:
        obstacle = older_host((1, 21), "padding")
    return _checked(node, op, obstacle, *past)


def _grouped_attention(node: Node) -> Meaning:
    parts, past, lengths, tables = (
        [*filter(None, node.inputs[start:stop])] for start, stop in ((0, 3), (3, 5), (5, 7), (7, 9))
    )
    is_rotary, window = node.attribute("do_rotary", 0), node.attribute("local_window_size", -1)
    op = ops.CachingAttention(
        heads=node.attribute("num_heads", 0),
        kv_heads=node.attribute("kv_num_heads", 0),
        scale=node.attribute("scale", 0.0),
        softcap=node.attribute("softcap", 0.0),
        window=max(window, 0),
        is_interleaved=bool(node.attribute("rotary_interleaved", 0)),
        parts=parts,
        past=past,
        lengths=lengths,
        tables=tables if is_rotary else (),
    )
    obstacle = _unsupported(node, len(node.inputs), 3) or older_host((1, 28), "padding and windows")
    if any(node.inputs[9:]):
        obstacle = "it takes positions, a bias, head sinks or another input that our op lacks"
    elif len(parts) == 2 or len(past) == 1 or len(lengths) != 2 or (is_rotary and len(tables) != 2):
        obstacle = "some of its inputs are missing"
    elif min(op.heads, op.kv_heads) < 1 or window == 0:
        obstacle = "it has no heads, or an empty window"
    return on_first(node, replace(op, obstacle=obstacle))


def _rotation(node: Node, positions: int, tables: int) -> Meaning:
    """The two ops differ in where these inputs are."""
    op = ops.Rotation(
        heads=node.attribute("num_heads", 0),
        rotated=node.attribute("rotary_embedding_dim", 0),
        is_interleaved=bool(node.attribute("interleaved", 0)),
        tables=[*filter(None, node.inputs[tables : tables + 2])],
        positions=node.input(positions),
    )
    is_plain = node.attribute("scale", 1.0) == 1 and len(op.tables) == 2 and not node.inputs[4:]
    obstacle = None if is_plain else "it has a scale, or other inputs than our op"
    return on_first(node, replace(op, obstacle=obstacle))


_FUSED: dict[str, Row] = {
    "Softmax": _softmax,
    "LayerNormalization": partial(_norm, centered=True),
    "RMSNormalization": partial(_norm, centered=False),
    "SimplifiedLayerNormalization": partial(_norm, centered=False),
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, centered=True),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, centered=False),
    "Attention": _standard_attention,
    "com.microsoft.Attention": _attention_with_weight,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.GroupQueryAttention": _grouped_attention,
}
WORTH_INLINING = tuple(_FUSED)
ROWS: dict[str, Row] = {
    **_FUSED,
    "RotaryEmbedding": partial(_rotation, positions=3, tables=1),
    "com.microsoft.RotaryEmbedding": partial(_rotation, positions=1, tables=2),
    "Dropout": lambda node: on_first(node, ops.Dropout(rate=node.input(1), training=node.input(2))),
    "com.microsoft.EmbedLayerNormalization": _embedding,
}

"""Softmax, dropout, norms and attention, with the forms that ONNX Runtime's optimizer writes."""

from __future__ import annotations

from functools import partial
from typing import Any

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.meanings.basic import Row, meaning
from annc_opt.formats.onnx.analysis.meanings.sizes import on_first
from annc_opt.ir import Meaning
from annc_opt.ir.graph import UNKNOWN

_ONE_AXIS_OPSET = 13  # before it, Softmax is over its axis and all later ones
# From here on ONNX Runtime has no kernel for Attention, and runs the schema's own formula.
_SPELLED_ATTENTION_OPSET = 25


def _softmax(node: Node) -> Meaning:
    is_old = node.opset < _ONE_AXIS_OPSET
    axis = node.attribute("axis", 1 if is_old else -1)
    return meaning("softmax", node, 1, axis=axis, with_later_axes=is_old)


def _norm(node: Node, centered: bool) -> Meaning:
    return on_first(
        "norm",
        node,
        axis=node.attribute("axis", -1),
        epsilon=node.attribute("epsilon", 1e-5),
        centered=centered,
        scale=node.input(1),
        bias=node.input(2),
    )


def _skip_norm(node: Node, centered: bool) -> Meaning:
    """norm(x + skip + skip_bias). Only the centered one has a bias afterwards."""
    return on_first(
        "norm",
        node,
        axis=-1,
        epsilon=node.attribute("epsilon", 1e-12),
        centered=centered,
        skip=node.input(1),
        scale=node.input(2),
        bias=node.input(3) if centered else None,
        skip_bias=node.input(3 + centered),
        sum=node.outputs[3] if len(node.outputs) > 3 else None,
    )


def _embedding(node: Node) -> Meaning:
    ids, table = node.input(0), node.input(2)
    return Meaning("embedding", (table, ids)) if ids and table else UNKNOWN


def _unsupported(node: Node, inputs: int, outputs: int) -> str | None:
    """Why the op must stay, if it uses more inputs or outputs than these."""
    if any(node.inputs[inputs:]):
        return (
            "it keeps its cache in a buffer of fixed length, or has inputs that the fused op lacks"
        )
    if any(each.readers or each.is_output for each in node.outputs[outputs:] if each):
        return "its scores are also an output"
    return None


def _older_host(first: tuple[int, int], what: str) -> str | None:
    """The fused op follows ONNX Runtime from this release on. An older one keeps its own op."""
    import onnxruntime

    installed = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if installed >= first:
        return None
    return (
        f"ONNX Runtime before {first[0]}.{first[1]}, as installed here, has its own way with {what}"
    )


def _attention(node: Node, obstacle: str | None, **given: Any) -> Meaning:
    heads = node.attribute("num_heads", 0)
    attrs = {
        **dict.fromkeys(("key", "value", "weight", "widths", "bias", "mask", "padding")),
        "heads": heads,
        "kv_heads": heads,
        "scale": node.attribute("scale", 0.0),  # 0 stands for 1 / sqrt(size)
        "is_standard": False,
        "is_causal": node.attribute("unidirectional", 0),
        "padding_value": node.attribute("mask_filter_value", -10000.0),
        "past": (),
        "present": node.outputs[1:3],
        **given,
    }
    if not (attrs["weight"] or (attrs["key"] and attrs["value"])):
        obstacle = "its queries, keys and values are interleaved in one input"
    if any(attrs["past"]) and not all(attrs["past"]):
        obstacle = "it has past keys or past values, but not both"
    if any(attrs["past"]) and sum(map(bool, attrs["present"])) < len(attrs["past"]):
        obstacle = "it reads a cache without giving the longer one"
    attrs["past"] = tuple(filter(None, attrs["past"]))
    return on_first("attention", node, **attrs)._replace(obstacle=obstacle)


def _standard_attention(node: Node) -> Meaning:
    obstacle = _unsupported(node, 6, 3)
    if node.attribute("scale", 1.0) <= 0 or node.attribute("softcap", 0.0) < 0:
        obstacle = "its scale or its soft cap is not positive"
    follows_schema = node.opset >= _SPELLED_ATTENTION_OPSET
    if node.input(3) or node.attribute("is_causal", 0):
        obstacle = obstacle or _older_host((1, 32) if follows_schema else (1, 28), "hidden keys")
    return _attention(
        node,
        obstacle,
        key=node.input(1),
        value=node.input(2),
        mask=node.input(3),
        past=(node.input(4), node.input(5)),
        heads=node.attribute("q_num_heads", 0),
        kv_heads=node.attribute("kv_num_heads", 0),
        is_standard=True,
        follows_schema=follows_schema,
        is_causal=node.attribute("is_causal", 0),
        softcap=node.attribute("softcap", 0.0),
    )


def _against_bias(node: Node, padding: Value | None) -> str | None:
    """Large masks round the scores, so the order in which they are added shows in hidden rows."""
    return _older_host((1, 29), "a mask beside a bias") if padding and node.input(5) else None


def _attention_with_weight(node: Node) -> Meaning:
    return _attention(
        node,
        _unsupported(node, 6, 2) or _against_bias(node, padding=node.input(3)),
        weight=node.input(1),
        widths=node.attribute("qkv_hidden_sizes", ()),
        bias=node.input(2),
        padding=node.input(3),
        past=(node.input(4),),
        mask=node.input(5),
    )


def _multi_head_attention(node: Node) -> Meaning:
    obstacle = _unsupported(node, 8, 3) or _against_bias(node, padding=node.input(4))
    return _attention(
        node,
        obstacle or (_older_host((1, 21), "padding") if node.input(4) else None),
        key=node.input(1),
        value=node.input(2),
        bias=node.input(3),
        padding=node.input(4),
        mask=node.input(5),
        past=(node.input(6), node.input(7)),
    )


def _grouped_attention(node: Node) -> Meaning:
    obstacle = "it takes each sequence's length, and may write its cache in place"
    kv_heads = node.attribute("kv_num_heads", 0)
    found = _attention(node, None, key=node.input(1), value=node.input(2), kv_heads=kv_heads)
    return found._replace(obstacle=obstacle)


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
    "Dropout": lambda node: on_first("dropout", node, rate=node.input(1), training=node.input(2)),
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "RotaryEmbedding": partial(on_first, "like_first"),
    "com.microsoft.RotaryEmbedding": partial(on_first, "like_first"),
}

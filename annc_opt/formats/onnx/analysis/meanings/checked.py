"""The attributes that we have checked, for ops that can gain more without a new opset.

ONNX Runtime adds attributes to its own ops from one release to the next, so a node with any other
is left alone. Some of ONNX's ops are listed too, since ours have only some of their attributes.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from onnx import TensorProto

from annc_opt.formats.onnx.analysis.index import Node

_ANY = None  # every value of the attribute
_SWITCH = (0, 1)
_PRODUCT = {"alpha": _ANY, "transA": _ANY, "transB": _ANY}
_NORM = {"axis": _ANY, "epsilon": _ANY, "stash_type": _ANY}
_ATTENTION = {
    **dict.fromkeys(("num_heads", "scale", "mask_filter_value"), _ANY),
    "unidirectional": _SWITCH,
}
_ROTARY = {"interleaved": _SWITCH, "num_heads": _ANY, "rotary_embedding_dim": _ANY}
_RECURRENT = {
    # Sigmoid and tanh, the only activations that we take, ignore an alpha and a beta.
    **dict.fromkeys(("activations", "activation_alpha", "activation_beta"), _ANY),
    **dict.fromkeys(("direction", "hidden_size"), _ANY),
    "layout": (0,),  # ONNX Runtime has no other, so no stock body could run
}
_CHECKED: Mapping[str, Mapping[str, Container[object] | None]] = {
    "Attention": {
        **dict.fromkeys(("q_num_heads", "kv_num_heads", "scale", "softcap"), _ANY),
        "qk_matmul_output_mode": _ANY,
        "is_causal": _SWITCH,
        **dict.fromkeys(("left_window_size", "right_window_size"), range(-1, 2**30)),
        "softmax_precision": (TensorProto.FLOAT,),
    },
    "LSTM": {**_RECURRENT, "input_forget": (0,)},
    "GRU": {**_RECURRENT, "linear_before_reset": _SWITCH},
    "RotaryEmbedding": _ROTARY,
    "com.microsoft.RotaryEmbedding": {**_ROTARY, "scale": _ANY, "is_packed_batching": (0,)},
    "SimplifiedLayerNormalization": _NORM,
    "com.microsoft.Attention": {
        **_ATTENTION,
        "qkv_hidden_sizes": _ANY,
        **dict.fromkeys(("do_rotary", "rotary_embedding_dim", "past_present_share_buffer"), (0,)),
    },
    "com.microsoft.MultiHeadAttention": _ATTENTION,
    "com.microsoft.GroupQueryAttention": {
        **dict.fromkeys(("num_heads", "kv_num_heads", "scale", "softcap"), _ANY),
        **dict.fromkeys(("do_rotary", "rotary_interleaved"), _SWITCH),
        **dict.fromkeys(("qk_output", "sliding_window_cache"), (0,)),
        "local_window_size": range(-1, 2**31),
        "smooth_softmax": (-1, 0),
        "causal": (1,),
    },
    "com.microsoft.SkipLayerNormalization": {"epsilon": _ANY},
    "com.microsoft.SkipSimplifiedLayerNormalization": {"epsilon": _ANY},
    "com.microsoft.FusedMatMul": {**_PRODUCT, "transBatchA": _ANY, "transBatchB": _ANY},
    "com.microsoft.FusedGemm": {
        **_PRODUCT,
        **dict.fromkeys(("beta", "activation", "activation_alpha", "activation_beta"), _ANY),
        "activation_gamma": _ANY,
    },
    "com.microsoft.QuickGelu": {"alpha": _ANY},
    "com.microsoft.Gelu": {},
    "com.microsoft.BiasGelu": {},
    "com.microsoft.FastGelu": {},
}


def unchecked_attribute(node: Node) -> str | None:
    """The reason to leave the node alone, if it has an attribute or a value that is not listed."""
    if (checked := _CHECKED.get(node.op)) is None:
        return None
    for found in node.proto.attribute:
        values = checked.get(found.name, ())
        if values is not _ANY and (found.type != found.INT or found.i not in values):
            return f"it sets {found.name} in a way that our op does not have"
    return None

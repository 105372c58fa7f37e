"""The ONNX models of the suite `sequences` that no exporter writes for us."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the type of the published weights)
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from safetensors.numpy import load_file

from benchmarks import exports, models
from benchmarks.builders import OnnxBuilder

DECODER_REPOSITORY = exports.PUBLISHED["smollm2"][0]


def _floats(name: str, shape: list | tuple) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def save_attention(shape: tuple[int, ...], path: Path) -> Path:
    """Attention with no projections, on `q`, `k` and `v` of (batch, heads, tokens, depth)."""
    b = OnnxBuilder(use_gemm=False)
    scores = b.scale(b.matmul("q", b.transpose("k", [0, 1, 3, 2])), shape[-1] ** -0.5)
    y = b.matmul(b.softmax(scores), "v")
    return models.save_graph(b, [_floats(name, shape) for name in "qkv"], [y], path)


def save_recurrent(kind: str, units: int, path: Path) -> Path:
    """One LSTM or GRU as PyTorch exports it, on an `x` of (steps, batch, units)."""
    b, rows = OnnxBuilder(use_gemm=False), units * {"LSTM": 4, "GRU": 3}[kind]
    weights = (b.normal((1, rows, units), units**-0.5) for _ in range(2))
    form = {"linear_before_reset": 1} if kind == "GRU" else {}
    y = b.op(kind, "x", *weights, b.normal((1, 2 * rows), 0.1), hidden_size=units, **form)
    return models.save_graph(b, [_floats("x", ["steps", "batch", units])], [y], path)


def save_grouped_decoder(path: Path) -> None:
    """SmolLM2 with its published weights, on GroupQueryAttention with built-in rotary."""
    config = json.loads(Path(hf_hub_download(DECODER_REPOSITORY, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(DECODER_REPOSITORY, "model.safetensors"))
    heads, cached_heads = config["num_attention_heads"], config["num_key_value_heads"]
    depth = config["hidden_size"] // heads
    b = OnnxBuilder(use_gemm=False)

    def weight(name: str) -> np.ndarray:
        return weights[f"model.{name}.weight"].astype(np.float32)

    def normalized(x: str, name: str) -> str:
        epsilon = config["rms_norm_eps"]
        return b.op("SimplifiedLayerNormalization", x, weight(name), epsilon=epsilon, axis=-1)

    def projected(x: str, name: str) -> str:
        return b.matmul(x, weight(f"{name}_proj").T)

    lengths = b.op("ReduceSum", "attention_mask", [1])
    last_positions = b.op("Cast", b.sub(lengths, 1), to=TensorProto.INT32)
    total = b.op("Cast", b.gather(b.shape("attention_mask"), 1), to=TensorProto.INT32)
    speeds = config["rope_theta"] ** -np.linspace(0, 1, depth // 2, endpoint=False)
    angles = np.outer(np.arange(config["max_position_embeddings"]), speeds)
    rotary = [b.constant(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", axis])
        for name, axis in (("input_ids", "tokens"), ("attention_mask", "total"))
    ]
    caches = []
    x = b.gather(weight("embed_tokens"), "input_ids")
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        past, present = (
            [f"{when}.{index}.{part}" for part in ("key", "value")]
            for when in ("past_key_values", "present")
        )
        inputs += [_floats(name, ["batch", cached_heads, "past", depth]) for name in past]
        caches += [_floats(name, ["batch", cached_heads, "kept", depth]) for name in present]
        y = normalized(x, f"{layer}.input_layernorm")
        y = b.op(
            "GroupQueryAttention",
            *(projected(y, f"{layer}.self_attn.{part}") for part in "qkv"),
            *(*past, last_positions, total, *rotary),
            domain="com.microsoft",
            num_heads=heads,
            kv_num_heads=cached_heads,
            do_rotary=1,
        )
        b.nodes[-1].output.extend(present)
        x = b.add(x, projected(y, f"{layer}.self_attn.o"))
        y = normalized(x, f"{layer}.post_attention_layernorm")
        gate = projected(y, f"{layer}.mlp.gate")
        y = b.mul(b.mul(gate, b.sigmoid(gate)), projected(y, f"{layer}.mlp.up"))
        x = b.add(x, projected(y, f"{layer}.mlp.down"))
    logits = b.matmul(normalized(x, "norm"), weight("embed_tokens").T)

    outputs = [_floats(logits, ["batch", "tokens", config["vocab_size"]]), *caches]
    graph = helper.make_graph(b.nodes, "decoder", inputs, outputs, b.initializers)
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)

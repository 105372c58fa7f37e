"""SmolLM2 in the form in which decoders are published for ONNX Runtime, and requests for it."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the type of the published weights)
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from safetensors.numpy import load_file

from benchmarks import cache, exports, samples
from benchmarks.builders import OnnxBuilder, floats
from benchmarks.hosts import Feeds, ort_session

REPOSITORY = exports.PUBLISHED["smollm2"][0]
PROMPT_TOKENS = 1024


def model() -> Path:
    return cache.kept("smollm2-grouped.onnx", _save)


def request(ids: np.ndarray, total: int, room: int) -> Feeds:
    """The last `ids` of `total` tokens, on an empty cache with room for `room` tokens."""
    config = _config()
    depth = config["hidden_size"] // config["num_attention_heads"]
    shape = (1, config["num_key_value_heads"], room, depth)
    caches = {
        f"past_key_values.{layer}.{part}": np.zeros(shape, np.float32)
        for layer in range(config["num_hidden_layers"])
        for part in ("key", "value")
    }
    return {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **caches}


def prompt() -> Feeds:
    return request(_text()[:, :-1], PROMPT_TOKENS, PROMPT_TOKENS + 1)


def next_token() -> Feeds:
    """Every contestant starts from the cache that the original fills from the prompt."""

    def save(path: Path) -> None:
        feeds = request(_text()[:, -1:], PROMPT_TOKENS + 1, PROMPT_TOKENS + 1)
        _, *caches = ort_session(model()).run(None, prompt())
        np.savez(path, **feeds | dict(zip(list(feeds)[2:], caches, strict=True)))

    return dict(np.load(cache.kept("smollm2-next-token.npz", save)))


def _text() -> np.ndarray:
    return samples.passages(REPOSITORY, 1, PROMPT_TOKENS + 1)[0]


def _config() -> dict:
    return json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())


def _save(path: Path) -> None:
    """The published weights, on GroupQueryAttention with built-in rotary."""
    config = _config()
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    heads, cached_heads = config["num_attention_heads"], config["num_key_value_heads"]
    depth = config["hidden_size"] // heads
    b = OnnxBuilder()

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
        inputs += [floats(name, ["batch", cached_heads, "past", depth]) for name in past]
        caches += [floats(name, ["batch", cached_heads, "kept", depth]) for name in present]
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

    outputs = [floats(logits, ["batch", "tokens", config["vocab_size"]]), *caches]
    graph = helper.make_graph(b.nodes, "decoder", inputs, outputs, b.initializers)
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)

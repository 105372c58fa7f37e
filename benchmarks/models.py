"""The benchmark's models as files, and inputs for them."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

from benchmarks import cache, convnets, exports, networks
from benchmarks.builders import OnnxBuilder, TensorFlowBuilder

MINILM = "MiniLM"
MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCHES, TOKENS = (1, 4, 16, 64, 512), (16, 128)


def _takes_rows(name: str) -> bool:
    return name in networks.RANKERS or name in networks.MLPS


def sizes(name: str) -> tuple[int, ...]:
    """The batch sizes of a ranker, or the token counts of an encoder."""
    return BATCHES if _takes_rows(name) else TOKENS


def _input_shapes(name: str, size: int | None) -> dict[str, tuple[int | None, ...]]:
    if name == MINILM:
        return dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (1, size))
    if name in networks.MLPS:
        return {"numbers": (size, int(name.partition("-")[0]))}
    if name in networks.RANKERS:
        return {
            "ids": (size, networks.CATEGORICAL_FEATURES),
            "numbers": (size, networks.NUMERIC_FEATURES),
        }
    return {"ids": (1, size)}


def inputs(name: str, size: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(size)
    makers = {
        "numbers": lambda shape: random.standard_normal(shape, np.float32),
        "attention_mask": lambda shape: np.ones(shape, np.int64),
        "token_type_ids": lambda shape: np.zeros(shape, np.int64),
    }
    return {
        key: makers.get(key, lambda shape: random.integers(0, networks.VOCABULARY, shape))(shape)
        for key, shape in _input_shapes(name, size).items()
    }


def encoder_feeds(ids: np.ndarray) -> dict[str, np.ndarray]:
    """A request for BERT or MiniLM, with no padding."""
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def save_graph(builder: OnnxBuilder, graph_inputs: list, outputs: list[str], path: Path) -> Path:
    results = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
    ]
    graph = helper.make_graph(builder.nodes, "graph", graph_inputs, results, builder.initializers)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


def save_onnx(name: str, path: Path) -> Path:
    if name == MINILM:
        return Path(shutil.copy(hf_hub_download(MINILM_REPOSITORY, "onnx/model.onnx"), path))
    graph_inputs = [
        helper.make_tensor_value_info(
            key,
            onnx.TensorProto.FLOAT if key == "numbers" else onnx.TensorProto.INT64,
            [length or "size" for length in shape],
        )
        for key, shape in _input_shapes(name, None).items()
    ]
    builder = OnnxBuilder(use_gemm=_takes_rows(name))
    output = networks.NETWORKS[name](builder, *(value.name for value in graph_inputs))
    return save_graph(builder, graph_inputs, [output], path)


def exported(name: str) -> Path:
    """A published transformer or a convolutional network, which is exported only once."""
    if name not in convnets.TORCH_MODELS:
        return exports.export(name, cache.EXPORTS)
    return cache.kept(f"{name}.onnx", partial(convnets.save, name))


def save_tensorflow(name: str, path: Path, *, frozen: bool = False, xla: bool = False) -> Path:
    """A SavedModel whose weights are variables, or constants if `frozen`."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    specs = [
        tf.TensorSpec(shape, tf.float32 if key == "numbers" else tf.int64, key)
        for key, shape in _input_shapes(name, None).items()
    ]
    variables: list = []

    def network(*tensors):
        return networks.NETWORKS[name](TensorFlowBuilder(tf, variables), *tensors)

    function = tf.function(network, jit_compile=xla, autograph=False).get_concrete_function(*specs)
    module = tf.Module()
    if frozen:
        function = convert_variables_to_constants_v2(function)
    else:
        module.weights = variables
    tf.saved_model.save(module, str(path), signatures=function)
    return path

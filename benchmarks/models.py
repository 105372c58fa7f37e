"""The benchmarks' models as files. Each is made once, and kept with the exports."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks import cache, convnets, exports, networks, samples
from benchmarks.builders import OnnxBuilder, TensorFlowBuilder
from benchmarks.hosts import Feeds


def exported(name: str) -> Path:
    """A model of exports.py or of convnets/, or MiniLM as it is published."""
    if name == "minilm":
        file = hf_hub_download(samples.MINILM_REPOSITORY, "onnx/model.onnx")
        return cache.kept("minilm.onnx", partial(shutil.copyfile, file))
    if name not in convnets.INPUT_SHAPES:
        return exports.export(name, cache.EXPORTS)
    file = f"{name}.onnx" if name in convnets.TORCH_MODELS else name
    return cache.kept(file, partial(convnets.save, name))


def ranker_requests(name: str, batches: tuple[int, ...]) -> dict[str, Feeds]:
    """Random rows for a ranker or an MLP, under each request's title."""
    return {f"{name}, batch {rows}": _rows(name, rows) for rows in batches}


def _rows(name: str, rows: int) -> Feeds:
    random = np.random.default_rng(rows)
    if name in networks.MLPS:
        return {"numbers": random.standard_normal((rows, int(name.split("-")[0])), np.float32)}
    return {
        "ids": random.integers(0, networks.VOCABULARY, (rows, networks.CATEGORICAL_FEATURES)),
        "numbers": random.standard_normal((rows, networks.NUMERIC_FEATURES), np.float32),
    }


def onnx_ranker(name: str) -> Path:
    def save(path: Path) -> None:
        builder, example = OnnxBuilder(), _rows(name, 1)
        inputs = [
            onnx.helper.make_tensor_value_info(
                key, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), ["rows", value.shape[1]]
            )
            for key, value in example.items()
        ]
        builder.save(inputs, networks.NETWORKS[name](builder, *example), path)

    return cache.kept(f"rankers/{name}.onnx", save)


def tensorflow_ranker(name: str, form: str) -> Path:
    """A SavedModel. Its weights are "variables", or "frozen", or variables compiled by "xla"."""
    return cache.kept(f"rankers/{name}-{form}", partial(_save_tensorflow, name, form))


def _save_tensorflow(name: str, form: str, path: Path) -> None:
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    specs = [
        tf.TensorSpec((None, value.shape[1]), value.dtype, key)
        for key, value in _rows(name, 1).items()
    ]
    variables: list = []

    def network(*tensors):
        return networks.NETWORKS[name](TensorFlowBuilder(tf, variables), *tensors)

    traced = tf.function(network, jit_compile=form == "xla", autograph=False)
    function, module = traced.get_concrete_function(*specs), tf.Module()
    if form == "frozen":
        function = convert_variables_to_constants_v2(function)
    else:
        module.weights = variables
    tf.saved_model.save(module, str(path), signatures=function)

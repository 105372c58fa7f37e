"""Makes the smaller forms of a float32 model with ONNX Runtime's own tools, as publishers do."""

from contextlib import chdir
from functools import partial
from types import SimpleNamespace

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

# Without this, the quantizers stop at ops of ONNX Runtime's own, whose types they cannot infer.
_TYPES = {"DefaultTensorType": onnx.TensorProto.FLOAT}


def float16(source, path, **options):
    model = convert_float_to_float16(onnx.load(source), **options)
    onnx.save(model, path)
    return path


def dynamic(source, path, **options):
    """Weights of 7 bits, because sums of 8-bit products saturate on CPUs without VNNI."""
    with chdir(path.parent):
        quantization.quantize_dynamic(
            source, path, reduce_range=True, extra_options=dict(_TYPES), **options
        )
    return path


def static(source, path, feeds, form="QDQ", signed=False, extra=None, **options):
    with chdir(path.parent):
        quantization.quantize_static(
            source,
            path,
            SimpleNamespace(get_next=partial(next, iter(feeds), None)),
            quant_format=quantization.QuantFormat[form],
            activation_type=QuantType.QInt8 if signed else QuantType.QUInt8,
            reduce_range=True,
            extra_options=_TYPES | (extra or {}),
            **options,
        )
    return path


def fused(source, path):
    """The model as ONNX Runtime saves it after its optimizer."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(str(source), options)
    return path

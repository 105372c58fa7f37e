"""An ONNX model in each host that can run it, set up as a careful user would."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto

import annc_opt
import kpgemm.onnxruntime
from benchmarks.cache import derived
from benchmarks.timing import Call

Feeds = Mapping[str, np.ndarray]
# ONNX Runtime has no switch that holds it to AVX2, so it sits out that run.
HELD_TO_AVX2 = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"


def session_options(threads: int, **entries: str) -> ort.SessionOptions:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


def open_session(model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    return ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def save_prepacked(model: Path, threads: int) -> Path:
    """The model as ONNX Runtime saves it with its own packed weights."""
    saved = model.with_name(f"{model.stem}-prepacked.onnx")
    options = session_options(
        threads,
        save_external_prepacked_constant_initializers="1",
        optimized_model_external_initializers_file_name=f"{saved.name}.data",
        optimized_model_external_initializers_min_size_in_bytes="1024",
    )
    options.optimized_model_filepath = str(saved)
    open_session(model, options)
    return saved


def stock_sessions(model: Path, threads: int) -> dict[str, ort.InferenceSession]:
    if HELD_TO_AVX2:
        return {}
    return {
        "ort": open_session(model, session_options(threads)),
        "ort-unpacked": open_session(model, session_options(threads, disable_prepacking="1")),
        "ort-saved": open_session(save_prepacked(model, threads), session_options(threads)),
    }


def optimized(
    model: Path, passes: Sequence[str] = ("layout_matmul",), precision: str = "f32"
) -> Path:
    output = derived(model, *passes, precision)
    if not output.exists():
        report = annc_opt.optimize(model, output, passes=passes, precision=precision)
        # `all` may leave a whole model with the host, and that is then what a user gets.
        if not report["summary"]["packed"] and "all" not in passes:
            raise RuntimeError(f"nothing was packed in {model}")
    return output


def quantized(model: Path) -> Path:
    """The model after ONNX Runtime's `quantize_dynamic`."""
    from onnxruntime.quantization import quantize_dynamic

    output = derived(model, "dynamic")
    if not output.exists():
        # It cannot infer the types that ONNX Runtime's own ops give.
        quantize_dynamic(model, output, extra_options={"DefaultTensorType": TensorProto.FLOAT})
    return output


def our_session(packed_model: Path, threads: int) -> ort.InferenceSession:
    options = session_options(threads)
    kpgemm.onnxruntime.register(options)
    return open_session(packed_model, options)


def bound_call(session: ort.InferenceSession, feeds: Feeds) -> Call:
    """A call whose inputs and outputs are bound once, so that it allocates and copies neither."""
    binding = session.io_binding()
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    for output, value in zip(session.get_outputs(), session.run(None, feeds), strict=True):
        binding.bind_ortvalue_output(output.name, ort.OrtValue.ortvalue_from_numpy(value))
    return partial(session.run_with_iobinding, binding)


@cache
def openvino_core() -> Any:
    # OpenVINO and NNCF send usage reports through this package, and none if it cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino.Core()


def openvino_has_bf16() -> bool:
    return "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def openvino_call(model: Path, feeds: Feeds, threads: int, precision: str = "f32") -> Call:
    """Compiled for these exact shapes, which is OpenVINO at its fastest."""
    core = openvino_core()
    graph = core.read_model(str(model))
    graph.reshape({name: list(value.shape) for name, value in feeds.items()})
    config = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that every contestant runs on
    }
    request = core.compile_model(graph, "CPU", config).create_infer_request()
    request.infer(dict(feeds))
    # The Python wrapper's own work is left out, as binding does for ONNX Runtime.
    return partial(type(request).__mro__[1].infer, request, {}, True, False)

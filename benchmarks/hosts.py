"""A model in each host that can run it, set up as a careful user would.

A host takes a file and a thread count, and returns a function from a request to a `Contestant`.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import kpgemm.onnxruntime
from benchmarks.timing import Call

Feeds = Mapping[str, np.ndarray]


class Contestant(NamedTuple):
    call: Call  # it has run once already
    answers: Sequence[np.ndarray]


Loaded = Callable[[Feeds], Contestant]
Host = Callable[[Path, int], Loaded]


class Entry(NamedTuple):
    """A file, and the host that runs it."""

    file: Path
    host: Host


def error(got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The norm of the difference over the norm of the expected output, at the worst output."""
    pairs = zip(got, expected, strict=False)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def ort_session(
    model: Path | str, threads: int = 1, *, on_kpgemm: bool = False
) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if on_kpgemm:
        kpgemm.onnxruntime.register(options)
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def ort(model: Path, threads: int) -> Loaded:
    return partial(_bound, ort_session(model, threads))


def ort_on_kpgemm(model: Path, threads: int) -> Loaded:
    return partial(_bound, ort_session(model, threads, on_kpgemm=True))


def _bound(session: onnxruntime.InferenceSession, feeds: Feeds) -> Contestant:
    """Inputs and outputs are bound once, so that a call allocates and copies neither.

    A decoder updates its cache in place, as onnxruntime-genai has it do.
    """
    binding, answers = session.io_binding(), session.run(None, dict(feeds))
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    for output, answer in zip(session.get_outputs(), answers, strict=True):
        buffer = onnxruntime.OrtValue.ortvalue_from_numpy(answer)
        binding.bind_ortvalue_output(output.name, buffer)
        if output.name.startswith("present."):
            binding.bind_ortvalue_input(output.name.replace("present", "past_key_values"), buffer)
    return Contestant(partial(session.run_with_iobinding, binding), answers)


@cache
def openvino_core() -> Any:
    # OpenVINO and NNCF send usage reports through this package, and none if it cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino.Core()


def openvino(model: Path, threads: int, **settings: str) -> Loaded:
    """By default, OpenVINO computes in 16 bits where the CPU can."""
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that every contestant runs on
        **settings,
    }

    def compiled(feeds: Feeds) -> Contestant:
        """For these exact shapes, which is OpenVINO at its fastest."""
        graph = openvino_core().read_model(str(model))
        if graph.get_variables():
            return _decoding(openvino_core().compile_model(graph, "CPU", config), feeds)
        graph.reshape({name: list(value.shape) for name, value in feeds.items()})
        request = openvino_core().compile_model(graph, "CPU", config).create_infer_request()
        answers = list(request.infer(dict(feeds), share_outputs=True).values())
        # The Python wrapper's own work is left out, as binding does for ONNX Runtime.
        return Contestant(
            partial(type(request).__mro__[1].infer, request, {}, True, False), answers
        )

    return compiled


def _decoding(compiled: Any, feeds: Feeds) -> Contestant:
    """A model of stateful.py. Each call starts a prompt afresh, or appends a later token again."""
    from openvino import Tensor

    request = compiled.create_infer_request()
    step = {name: feeds[name] for name in ("input_ids", "attention_mask")}
    step["beam_idx"] = np.zeros(1, np.int32)
    known = step["attention_mask"].size - step["input_ids"].size

    def call() -> list[np.ndarray]:
        if not known:
            request.reset_state()
        return list(request.infer(step, share_inputs=True, share_outputs=True).values())

    if not known:
        return Contestant(call, call())
    for state in request.query_state():
        state.state = Tensor(feeds[state.name][:, :, :known].copy())
    return Contestant(call, [call()[0].copy()])


def tensorflow(model: Path, threads: int) -> Loaded:
    """A SavedModel run as TF Serving runs it: a session, with next to no Python in the call."""
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1
    )
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(model))
    signature = loaded.signature_def["serving_default"]

    def bound(feeds: Feeds) -> Contestant:
        options = CallableOptions(
            feed=[signature.inputs[key].name for key in feeds],
            fetch=[output.name for output in signature.outputs.values()],
        )
        call = partial(session._make_callable_from_options(options), *feeds.values())
        return Contestant(call, call())

    return bound

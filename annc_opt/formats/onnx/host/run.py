"""Runs an ONNX model in ONNX Runtime, as a user's program would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from annc_opt.errors import ModelError
from annc_opt.sessions import Arrays, Session, TensorSpec

SIGNATURE = "main"
_NUMPY_NAMES = {"float": "float32", "string": "object"}


def session_options(threads: int | None) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    if threads is None:  # nothing is timed, so the session need not hold on to cores or memory
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def open_session(path: Path, threads: int | None) -> Session:
    return _Session(path, threads)


class _Session:
    def __init__(self, path: Path, threads: int | None) -> None:
        self._path = path
        self._session = onnxruntime.InferenceSession(
            str(path), session_options(threads), providers=["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]

    @cached_property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        return {SIGNATURE: {value.name: self._spec(value) for value in self._session.get_inputs()}}

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        values = self._session.run(self._outputs, inputs)
        return dict(_flatten(dict(zip(self._outputs, values, strict=True))))

    def _spec(self, value: Any) -> TensorSpec:
        element = value.type.removeprefix("tensor(").removesuffix(")")
        try:
            dtype = np.dtype(_NUMPY_NAMES.get(element, element))
        except (TypeError, ValueError):
            raise ModelError(f"{self._path}: cannot feed {value.name}, a {value.type}") from None
        is_ranked = value.shape or value.name in self._ranked_inputs
        shape = tuple(None if axis == -1 else axis for axis in value.shape) if is_ranked else None
        return TensorSpec(dtype, shape)

    @cached_property
    def _ranked_inputs(self) -> set[str]:
        """Name the inputs of known rank. ONNX Runtime gives the others the shape of a scalar."""
        import onnx  # slow, and seldom needed

        graph = onnx.load(self._path, format="protobuf", load_external_data=False).graph
        return {value.name for value in graph.input if value.type.tensor_type.HasField("shape")}


def _flatten(value: Any, name: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    """Turn sequences and maps, as classifiers return them, into one named array for each item."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{name}[{key}]" if name else str(key))
    else:
        yield name, np.asarray(value)

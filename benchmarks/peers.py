"""A model in each mode of ONNX Runtime and of OpenVINO, set up as their makers advise for speed.

All this is slow and does not depend on our code, so its results are kept with the exports. After
changing a setting here, delete the folder `calibrated` there.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import onnx

from benchmarks import cache, hosts, machine
from benchmarks.hosts import Entry, Feeds
from benchmarks.report.cases import ERROR_LIMIT
from benchmarks.timing import race

# A mode's name starts with its library's. `Peers.entry` says what each one is.
OPENVINO_FLOATS = ("openvino-f32", *["openvino-bf16"] * machine.has_bf16())
ALL_INT8 = ("ort-QDQ", "ort-QOperator", "openvino-int8")
_PARTLY_INT8 = ("ort-products", "ort-dynamic", "openvino-products")
_WEIGHTS = ("ort-weights", "openvino-weights", "openvino-weights-128")
CNN_MODES = (*ALL_INT8, *_PARTLY_INT8, *OPENVINO_FLOATS)
TRANSFORMER_MODES = ("openvino-int8", *_PARTLY_INT8, *_WEIGHTS, *OPENVINO_FLOATS)
EVERY_MODE = (*CNN_MODES, *_WEIGHTS)
DECODER_MODES = ("ort-dynamic", *_WEIGHTS[:2], "openvino-weights-64", *OPENVINO_FLOATS)
# OpenVINO scales activations in groups of 32. Larger ones are faster, if they divide the width.
_OPENVINO_SETTINGS = {
    "openvino-f32": {"INFERENCE_PRECISION_HINT": "f32"},
    "openvino-weights-64": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"},
    "openvino-weights-128": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"},
}

# A mode that takes this much longer than another in the trial stays out of the race.
_MARGIN = 1.3
_PACKAGES = {"ort": ("onnxruntime",), "openvino": ("openvino", "nncf")}
_OPENVINO_CONVOLUTIONS = ["Convolution", "GroupConvolution", "ConvolutionBackpropData"]

# Each mode's "seconds" and "error".
Trial = dict[str, dict[str, float]]


def contenders(trial: Trial) -> list[str]:
    """The modes that may be their library's fastest, or its fastest within the error limit."""

    def is_outrun(mode: str, by: str) -> bool:
        return (
            by.partition("-")[0] == mode.partition("-")[0]
            and trial[mode]["seconds"] > _MARGIN * trial[by]["seconds"]
            and (trial[by]["error"] < ERROR_LIMIT or not trial[mode]["error"] < ERROR_LIMIT)
        )

    return [mode for mode in trial if not any(is_outrun(mode, by) for by in trial)]


def _fingerprint(requests: Iterable[Feeds], more: bytes) -> str:
    values = b"".join(value.tobytes() for feeds in requests for value in feeds.values())
    return hashlib.sha256(values + more).hexdigest()[:8]


def _with_channel_scales(model: Path, converted: Path) -> Path:
    """The model in an opset that has a scale for each channel, which came with 13."""
    graph = onnx.load(model)
    if min(each.version for each in graph.opset_import if not each.domain) >= 13:
        return model
    onnx.save(onnx.version_converter.convert_version(graph, 13), converted)
    return converted


@dataclass
class Peers:
    model: Path  # in ONNX
    modes: Sequence[str]
    calibration: Sequence[Feeds] = ()  # never the request that is measured
    is_transformer: bool = False
    float_nodes: Sequence[str] = ()  # the names of nodes that must not be quantized
    for_openvino: Path | None = None  # the model in a form that suits OpenVINO better

    def entry(self, mode: str) -> Entry:
        files = {
            "ort-f32": lambda: self.model,
            "ort-QDQ": partial(self._ort_static, "QDQ"),
            "ort-QOperator": partial(self._ort_static, "QOperator"),
            "ort-products": partial(self._ort_static, "QDQ", only_products=True),
            "ort-dynamic": self._ort_dynamic,
            "ort-weights": self._ort_weights,
            "openvino-f32": lambda: self.for_openvino or self.model,
            "openvino-bf16": lambda: self.for_openvino or self.model,
            "openvino-int8": self._openvino_static,
            "openvino-products": partial(self._openvino_static, float_convolutions=True),
            "openvino-weights": self._openvino_weights,
            "openvino-weights-64": self._openvino_weights,
            "openvino-weights-128": self._openvino_weights,
        }
        openvino = partial(hosts.openvino, **_OPENVINO_SETTINGS.get(mode, {}))
        return Entry(files[mode](), hosts.ort if mode.startswith("ort") else openvino)

    def trial(self, request: Feeds, outputs: int) -> Trial:
        """A rough measure of every mode on one thread, which spares later runs the slow ones."""

        def write(modes: list[str], path: Path) -> None:
            entries = {mode: self.entry(mode) for mode in modes}
            expected = hosts.ort_session(self.model).run(None, dict(request))[:outputs]
            ready = {mode: host(file, 1)(request) for mode, (file, host) in entries.items()}
            calls = {mode: each.call for mode, each in ready.items()}
            seconds = race(calls, rounds=3, clock=time.process_time)
            results = {
                mode: {"seconds": seconds[mode], "error": hosts.error(each.answers, expected)}
                for mode, each in ready.items()
            }
            path.write_text(json.dumps(results))

        trial: Trial = {}
        for library, packages in _PACKAGES.items():
            if modes := [mode for mode in self.modes if mode.startswith(library)]:
                setting = [machine.cpu_name(), *modes, *map(version, packages)]
                name = f"trial-{_fingerprint([request], ' '.join(setting).encode())}.json"
                trial |= json.loads(
                    self._kept(packages[0], name, partial(write, modes)).read_text()
                )
        return trial

    def finalists(self, trial: Trial) -> dict[str, Entry]:
        return {mode: self.entry(mode) for mode in contenders(trial)}

    def _ort_static(self, form: str, *, only_products: bool = False) -> Path:
        """`quantize_static` with unsigned activations and a scale for each filter.

        Its default quantizes every op that it can. `only_products` keeps the others in float32.
        """

        def quantize(source: Path, path: Path) -> None:
            from onnxruntime import quantization

            quantization.quantize_static(
                source,
                path,
                SimpleNamespace(get_next=partial(next, iter(self.calibration), None)),
                quant_format=quantization.QuantFormat[form],
                op_types_to_quantize=["Conv", "Gemm", "MatMul"] if only_products else None,
                nodes_to_exclude=list(self.float_nodes),
                per_channel=True,
                reduce_range=machine.byte_products_saturate(),
                activation_type=quantization.QuantType.QUInt8,
            )

        return self._ort(form + "-products" * only_products, quantize)

    def _ort_dynamic(self) -> Path:
        """`quantize_dynamic`, without the convolutions, which it slows down."""

        def quantize(source: Path, path: Path) -> None:
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(
                source,
                path,
                op_types_to_quantize=["MatMul", "LSTM"],
                per_channel=True,
                reduce_range=machine.byte_products_saturate(),
                # It cannot infer the types that ONNX Runtime's own ops give.
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )

        return self._ort("dynamic", quantize)

    def _ort_weights(self) -> Path:
        """`MatMulNBits` on 8-bit weights. Level 4 multiplies in int8, block by block."""

        def quantize(source: Path, path: Path) -> None:
            from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer, logger

            logger.setLevel(logging.ERROR)
            weights = MatMulNBitsQuantizer(str(source), bits=8, is_symmetric=True, accuracy_level=4)
            weights.process()
            weights.model.save_model_to_file(str(path))

        return self._ort("weights", quantize)

    def _ort(self, name: str, quantize: Callable[[Path, Path], None]) -> Path:
        return self._kept(
            "onnxruntime", f"{name}.onnx", lambda path: quantize(self._prepared, path)
        )

    @cached_property
    def _prepared(self) -> Path:
        """The model after the step that ONNX Runtime advises before any quantization."""
        from onnxruntime.quantization import quant_pre_process

        model, prepared = self.model.resolve(), cache.derived(f"{self._key}.onnx").resolve()
        # Its shape inference leaves a copy of the model in the working directory.
        with TemporaryDirectory() as folder, chdir(folder):
            model = _with_channel_scales(model, Path(folder, "converted.onnx"))
            try:
                quant_pre_process(model, prepared)
            except Exception:  # its symbolic shape inference gives up with a plain Exception
                quant_pre_process(model, prepared, skip_symbolic_shape=True)
        return prepared

    def _openvino_static(self, *, float_convolutions: bool = False) -> Path:
        """`nncf.quantize`, on every op that it takes or on all but the convolutions."""

        def quantize(nncf, graph):
            from nncf.quantization.range_estimator import RangeEstimatorParametersSet

            ignored = nncf.IgnoredScope(
                names=list(self.float_nodes),
                types=_OPENVINO_CONVOLUTIONS * float_convolutions,
                validate=False,
            )
            advanced = nncf.AdvancedQuantizationParameters(
                overflow_fix=None if machine.byte_products_saturate() else nncf.OverflowFix.DISABLE,
                # The default, a mean of each input's extremes, clips: up to 3.5 times the error.
                activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
            )
            return nncf.quantize(
                graph,
                nncf.Dataset([dict(feeds) for feeds in self.calibration]),
                subset_size=len(self.calibration),
                model_type=nncf.ModelType.TRANSFORMER if self.is_transformer else None,
                ignored_scope=ignored,
                advanced_parameters=advanced,
            )

        return self._openvino("int8" + "-products" * float_convolutions, quantize)

    def _openvino_weights(self) -> Path:
        """`nncf.compress_weights` to 8 bits. OpenVINO then quantizes activations as they come."""
        return self._openvino("weights", lambda nncf, graph: nncf.compress_weights(graph))

    def _openvino(self, name: str, quantize: Callable) -> Path:
        def write(path: Path) -> None:
            core = hosts.openvino_core()  # first, because it turns telemetry off
            import nncf
            import openvino

            nncf.set_log_level(logging.ERROR)
            quantized = quantize(nncf, core.read_model(str(self.for_openvino or self.model)))
            openvino.save_model(quantized, path, compress_to_fp16=False)

        return self._kept("nncf", f"{name}.xml", write)

    def _kept(self, package: str, name: str, write: Callable[[Path], None]) -> Path:
        return cache.kept(f"calibrated/{self._key}/{package}-{version(package)}-{name}", write)

    @cached_property
    def _key(self) -> str:
        """Another model, other inputs or another kind of CPU need a new calibration."""
        inputs = _fingerprint(self.calibration, bytes([machine.byte_products_saturate()]))
        return f"{cache.digest(self.model)}-{inputs}"

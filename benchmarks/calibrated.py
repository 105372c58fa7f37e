"""A model in the int8 of ONNX Runtime and of OpenVINO, each set up as its makers advise for speed.

Calibration is slow and does not depend on our code, so its results are kept with the exports. After
changing a setting here, delete the folder `calibrated` there.
"""

import hashlib
import logging
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from benchmarks import cache, hosts
from benchmarks.hosts import Feeds

_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_OPENVINO_CONVOLUTIONS = ["Convolution", "GroupConvolution", "ConvolutionBackpropData"]


@dataclass
class Calibrated:
    """Gives the path of the model in each mode of each library."""

    model: Path
    inputs: Sequence[Feeds]
    is_transformer: bool = False
    float_nodes: Sequence[str] = ()  # the names of nodes that must not be quantized
    ort_forms: Sequence[str] = ("QDQ", "QOperator")  # those that ONNX Runtime can write for it

    def ort_static(self, form: str = "QDQ", *, only_products: bool = False) -> Path:
        """`quantize_static` with unsigned activations and a scale for each filter.

        Its default quantizes every op that it can. `only_products` keeps the others in float32.
        """
        from onnxruntime import quantization

        def write(source: Path, path: Path) -> None:
            quantization.quantize_static(
                source,
                path,
                SimpleNamespace(get_next=partial(next, iter(self.inputs), None)),
                quant_format=quantization.QuantFormat[form],
                op_types_to_quantize=_PRODUCTS if only_products else None,
                nodes_to_exclude=list(self.float_nodes),
                per_channel=True,
                reduce_range=_byte_products_saturate(),
                activation_type=quantization.QuantType.QUInt8,
            )

        return self._ort(form + "-products" * only_products, write)

    def ort_dynamic(self) -> Path:
        """`quantize_dynamic` on matrix products alone, since it slows convolutions down."""
        from onnxruntime.quantization import quantize_dynamic

        options = {"per_channel": True, "reduce_range": _byte_products_saturate()}
        return self._ort(
            "dynamic", partial(quantize_dynamic, op_types_to_quantize=["MatMul"], **options)
        )

    def openvino(self, *, float_convolutions: bool = False) -> Path:
        """`nncf.quantize`, on every op that it takes or on all but the convolutions."""

        def write(path: Path) -> None:
            core = hosts.openvino_core()  # first, because it turns telemetry off
            import nncf
            import openvino
            from nncf.quantization.range_estimator import RangeEstimatorParametersSet

            nncf.set_log_level(logging.ERROR)
            ignored = nncf.IgnoredScope(
                names=list(self.float_nodes),
                types=_OPENVINO_CONVOLUTIONS * float_convolutions,
                validate=False,
            )
            advanced = nncf.AdvancedQuantizationParameters(
                overflow_fix=None if _byte_products_saturate() else nncf.OverflowFix.DISABLE,
                # The default, a mean of each input's extremes, clips: up to 3.5 times the error.
                activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
            )
            quantized = nncf.quantize(
                core.read_model(str(self.model)),
                nncf.Dataset([dict(feeds) for feeds in self.inputs]),
                subset_size=len(self.inputs),
                model_type=nncf.ModelType.TRANSFORMER if self.is_transformer else None,
                ignored_scope=ignored,
                advanced_parameters=advanced,
            )
            openvino.save_model(quantized, path, compress_to_fp16=False)

        return self._kept("nncf", f"int8{'-products' * float_convolutions}.xml", write)

    def error(self, mode: str, measure: Callable[[], float]) -> float:
        """The error of a mode, which is measured only once. Its name starts with its library's."""
        library = "onnxruntime" if mode.startswith("ort") else "nncf"
        kept = self._kept(library, f"{mode}.error", lambda path: path.write_text(str(measure())))
        return float(kept.read_text())

    def _ort(self, mode: str, quantize: Callable[[Path, Path], None]) -> Path:
        from onnxruntime.quantization import quant_pre_process

        def write(path: Path) -> None:
            model, path = self.model.resolve(), path.resolve()
            # Its shape inference leaves a copy of the model in the working directory.
            with TemporaryDirectory() as folder, chdir(folder):
                prepared = Path(folder, "prepared.onnx")
                try:
                    quant_pre_process(model, prepared)
                except Exception:  # its symbolic shape inference gives up with a plain Exception
                    quant_pre_process(model, prepared, skip_symbolic_shape=True)
                quantize(prepared, path)

        return self._kept("onnxruntime", f"{mode}.onnx", write)

    def _kept(self, library: str, name: str, write: Callable[[Path], None]) -> Path:
        with redirect_stdout(sys.stderr):  # a suite's own output is its results
            return cache.kept(f"calibrated/{self._key}/{library}-{version(library)}-{name}", write)

    @cached_property
    def _key(self) -> str:
        """Another model, other inputs or another kind of CPU need a new calibration."""
        values = b"".join(value.tobytes() for feeds in self.inputs for value in feeds.values())
        inputs = hashlib.sha256(values + bytes([_byte_products_saturate()])).hexdigest()[:8]
        return f"{cache.digest(self.model)}-{inputs}"


def _byte_products_saturate() -> bool:
    """Whether this is an x86 CPU without VNNI, for which both libraries advise 7-bit weights."""
    return platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()

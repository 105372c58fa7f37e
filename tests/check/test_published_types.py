"""The float16 and quantized forms of published models run on KPGEMM, and pass their check."""

import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import narrowing
from onnxruntime.quantization import QuantType

from annc_opt import optimize

sys.path.append(str(Path(__file__).parents[2]))

pytestmark = pytest.mark.large

FORMS = {
    "float16": lambda source, path, feeds: narrowing.float16(source, path, keep_io_types=True),
    "dynamic": lambda source, path, feeds: narrowing.dynamic(
        source, path, weight_type=QuantType.QUInt8
    ),
    "QDQ": narrowing.static,
    "QOperator": partial(narrowing.static, form="QOperator"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["minilm", "resnet18"])
def test_each_form_runs_on_kpgemm(tmp_path, out, name, form):
    pytest.importorskip("skimage")
    from benchmarks import suites

    subject = suites.subjects("published")[name]()
    source = shutil.copy(subject.model, tmp_path / "float32.onnx")
    path = FORMS[form](source, tmp_path / "model.onnx", subject.peers.calibration[:3])
    np.savez(inputs := tmp_path / "inputs.npz", **next(iter(subject.requests.values())))
    precision = "f32" if form == "float16" else "int8"
    report = optimize(path, out, passes="all", precision=precision, inputs=inputs)
    assert report["arithmetic_share"] > 0.9
    assert (report["check"]["passed"], report["check"]["kpgemm"]["not_run"]) == (True, [])
    growth = sum(file["bytes"] for file in report["files"].values()) / path.stat().st_size
    # Filters in Winograd's forms are larger.
    assert growth < (1.9 if (name, precision) == ("resnet18", "int8") else 1.02)


def in_blocks(quantizer, path):
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return path


def test_a_whole_folder_of_the_hub(tmp_path, out):
    """Its other files are made here as they were for the hub, since not every mirror has them."""
    # The oldest hosts lack these, and must still be able to collect this file.
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    hub = pytest.importorskip("huggingface_hub")
    wanted = ["*.json", "vocab.txt", "onnx/model.onnx", "onnx/model_quantized.onnx"]
    snapshot = hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=wanted)
    folder = shutil.copytree(snapshot, tmp_path / "in") / "onnx"
    source = folder / "model.onnx"
    narrowing.float16(source, folder / "model_fp16.onnx", keep_io_types=True)
    for name, kind in {"int8": QuantType.QInt8, "uint8": QuantType.QUInt8}.items():
        narrowing.dynamic(source, folder / f"model_{name}.onnx", weight_type=kind, per_channel=True)
    q4 = in_blocks(MatMulNBitsQuantizer(str(source), block_size=32), folder / "model_q4.onnx")
    narrowing.float16(q4, folder / "model_q4f16.onnx", keep_io_types=True)
    in_blocks(MatMulBnb4Quantizer(onnx.load(source), 1, 64), folder / "model_bnb4.onnx")

    report = optimize(folder.parent, out, passes="all", precision="int8", check=True)
    assert (report["check"]["passed"], len(report["models"])) == (True, 8)
    for row in report["models"]:
        assert row["check"]["kpgemm"]["calls"], row["model"]
        assert row["summary"]["packed"] == (0 if "4" in row["model"] else 24), row["model"]

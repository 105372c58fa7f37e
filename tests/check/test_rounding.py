"""The check of a model whose original rounds: it allows for that, and for nothing else."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models import narrowing
from onnx_models.test_quantized import PASSES, convnet, encoder

from annc_opt import formats, optimize
from annc_opt.check.verify import CheckError, verify
from annc_opt.formats.onnx.widen.reals import Reals
from annc_opt.options import CheckOptions
from annc_opt.progress import Observer

FORMS = {
    "dynamic": (encoder, lambda source, path, feeds: narrowing.dynamic(source, path)),
    "static": (convnet, narrowing.static),
    "float16": (encoder, lambda source, path, feeds: narrowing.float16(source, path)),
}


def published(folder, form):
    network, narrow = FORMS[form]
    model, feeds = network()
    onnx.save(model, source := folder / "float32.onnx")
    return narrow(source, folder / "model.onnx", feeds)


def with_one_value_changed(source, name):
    model = onnx.load(source)
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    values = numpy_helper.to_array(tensor).copy()
    values.flat[np.abs(values.astype(float)).argmax()] /= 2
    tensor.CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, path := source.with_name("wrong.onnx"))
    return path


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("dynamic", ["wk_quantized", "table_quantized"]),
        ("static", ["w2_quantized", "w3_scale"]),
        ("float16", ["wo"]),
    ],
)
def test_a_sound_model_passes_and_one_wrong_value_fails(tmp_path, out, form, names):
    source = published(tmp_path, form)
    check = optimize(source, out, passes=PASSES, precision="int8", check=True)["check"]
    assert (check["warnings"], check["kpgemm"]["not_run"]) == ([], [])
    assert 0 <= check["outputs"][0]["rounding_error"] < 0.1
    for name in names:
        pair = formats.locate(with_one_value_changed(source, name)), formats.locate(out)
        check = verify(*pair, CheckOptions(), Observer())
        assert check["differing_weights"] and not check["passed"]


def test_a_weight_that_we_misread_is_not_taken_for_rounding(tmp_path, out, monkeypatch):
    """Both the output and the widened original are then wrong, in the same way."""
    sound = Reals.dequantized
    monkeypatch.setattr(Reals, "dequantized", lambda self, *a: self.add("Neg", sound(self, *a)))
    with pytest.raises(CheckError, match="without the original's own rounding"):
        optimize(published(tmp_path, "static"), out, passes=PASSES, precision="int8", check=True)


def test_a_precision_that_nothing_took_comes_first(cli, tmp_path, out):
    source = published(tmp_path, "dynamic")
    text = cli("-I", source, "-O", out, "all", "--precision", "bf16").stdout
    assert text.startswith("No layer took --precision bf16.")
    assert "No layer" not in cli("-I", source, "--dry-run", "all", "--precision", "int8").stdout

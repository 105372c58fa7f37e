"""Whole networks as PyTorch and Keras export them, two of them on published weights."""

from pathlib import Path

import numpy as np
import pytest
from support import ROUTED, parse_trace, python

from annc_opt import optimize

pytestmark = pytest.mark.large

ROOT = Path(__file__).parents[2]
RUN = """
import sys
import numpy as np
model, shape, saved = sys.argv[1:]
x = np.random.default_rng(0).standard_normal(list(map(int, shape.split("x"))), np.float32)
if model.endswith(".onnx"):
    import onnxruntime
    y = onnxruntime.InferenceSession(model).run(None, {"x": x})[0]
else:
    import tensorflow as tf
    loaded = tf.saved_model.load(model)  # it owns the variables
    y = loaded.serve(x)
np.save(saved, y)
"""


@pytest.mark.parametrize(
    ("name", "options", "shape", "convolutions"),
    [
        ("resnet18", [], "2x3x224x224", 20),
        ("resnet50", [], "1x3x224x224", 53),
        ("unet", ["--dynamic"], "1x3x72x104", 15),
        ("detector", [], "1x3x320x320", 54),
        ("detector", ["--dynamo", "--dynamic"], "2x3x96x160", 54),
        ("mobilenet", [], "2x3x224x224", 59),
        ("mobilenet", ["--dynamo", "--dynamic"], "1x3x97x131", 59),
        ("audio", ["--dynamo", "--dynamic"], "2x80x333", 11),
        ("keras_cnn", [], "3x96x96x3", 12),
    ],
)
def test_a_network_keeps_its_answers(tmp_path, name, options, shape, convolutions):
    pytest.importorskip("keras" if name == "keras_cnn" else "torch")
    made = python(
        "-m", "benchmarks.convnets", tmp_path, name, *options, env={"PYTHONPATH": str(ROOT)}
    )
    assert made.returncode == 0, made.stderr
    (source,) = tmp_path.iterdir()
    optimize(source, fast := tmp_path / "fast" / source.name, passes=["layout_conv"])

    def run(model, env=None):
        ran = python("-c", RUN, model, shape, tmp_path / "y.npy", env=env)
        assert ran.returncode == 0, ran.stderr
        calls = [call for call in parse_trace(ran.stderr) if call.layout.startswith("conv")]
        return np.load(tmp_path / "y.npy"), len(calls)

    expected, _ = run(source)
    for env, count in (({"KPGEMM_VERBOSE": "1"}, 0), (ROUTED, convolutions)):
        got, traced = run(fast, env)
        assert traced == count
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * abs(expected).max())

"""TensorFlow behaves as if we were absent until a model of ours is loaded."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from releases.programs import PRODUCTS, RECORDED, X
from releases.serve import answer
from support import parse_trace, python

pytestmark = [
    pytest.mark.routing,
    pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow"),
]
MODELS = RECORDED[0] / "models"

# It sets both variables late, as a notebook does.
PROGRAM = """
import os, sys, numpy, tensorflow as tf
os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"
print(len(tf.config.list_physical_devices("XLA_CPU")))
with tf.Graph().as_default() as graph:
    tf.constant(1.0) * 2
tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph.as_graph_def()), [])
print("kpgemm" in sys.modules or "libkpgemm" in open("/proc/self/maps").read())
os.environ["ANNC_FLAGS"] = "--layout-matmul"
model = tf.saved_model.load(sys.argv[1])
model.signatures["serving_default"](x=tf.ones((6, 15)))
"""


@pytest.mark.parametrize("flags", ["", "--layout-matmul"], ids=["unset", "set"])
def test_import_leaves_later_settings_in_force(flags):
    env = {"ANNC_FLAGS": flags, "KPGEMM_VERBOSE": "1"}
    process = python("-c", PROGRAM, MODELS / "bf16.savedmodel", env=env)
    assert process.stdout.split() == ["1", str(bool(flags))], process.stderr
    assert len(parse_trace(process.stderr)) == PRODUCTS
    assert "kpgemm: " not in process.stderr


@pytest.mark.parametrize("name", ["bf16.savedmodel", "kn4.pb"])
def test_forgotten_flag_is_mentioned_once(warned, monkeypatch, name):
    monkeypatch.setenv("ANNC_FLAGS", "--layout-matmul=false")
    answer(MODELS / name, X)
    assert warned() == []
    monkeypatch.delenv("ANNC_FLAGS")
    for _ in range(2):
        answer(MODELS / name, X)
    (warning,) = warned()
    assert "slower than the original; set ANNC_FLAGS=--layout-matmul" in warning


def test_forgotten_flag_is_noticed_in_a_compact_model(warned):
    import tensorflow as tf

    compact = Path(__file__).parents[1] / "tf_models/golden/v2.pb"
    with tf.Graph().as_default():
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(compact.read_bytes()))
    assert len(warned()) == 1

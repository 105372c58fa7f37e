"""With oneDNN, which some CPUs get by default, TensorFlow fuses more and gets some of it wrong.

In each original, a scale keeps it from trying. Folding removes that scale.
"""

import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import freeze, freeze_function, placeholder, random, spec
from tf_models.checking import Worker, assert_same


@pytest.fixture(scope="module")
def onednn(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("onednn") / "log", {"TF_ENABLE_ONEDNN_OPTS": "1"}) as host:
        yield host


def addend_with_more_axes(path):
    return freeze(path, lambda: placeholder(None, 5) @ random(5, 7) * 3 + random(1, 1, 7))


def activation_in_a_loop(path):
    def step(i, x):
        return i + 1, tf.nn.gelu(tf.nn.bias_add(x @ random(5, 5), random(5)) * 3)

    def model(x, flag):
        return tf.cond(flag, lambda: tf.while_loop(lambda i, _: i < 2, step, (0, x))[1], lambda: x)

    specs = [spec(None, 5), spec(dtype=tf.bool, name="flag")]
    return freeze_function(path, model, specs, lower_control_flow=False)


@pytest.mark.parametrize(
    ("build", "fused"),
    [
        (addend_with_more_axes, "residual"),
        (activation_in_a_loop, "bias+gelu"),
    ],
)
def test_packed_and_unpacked_models_avoid_its_faults(check, onednn, tmp_path, build, fused):
    source = build(tmp_path / "m.pb")
    result = check(source, calls=None, restores=False)
    assert result.fused == [fused]
    expected = serving.run(source, "frozen")
    for path in (source, result.path, result.plain):
        assert_same(onednn.run(path, "frozen")[0], expected)

"""Models written in each format version, which every later release must run and unpack.

Never regenerate these files. Each holds the function `expected`, on the weights below.
"""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.checking import assert_same, content, optimize, unpack, weights

import annc_opt

GOLDEN = Path(__file__).parent / "golden"


def weight(*shape):
    """Eighths, which every precision holds exactly."""
    return (np.arange(np.prod(shape)) * 7 % 11 - 5).reshape(shape).astype(np.float32) / 8


FIRST, BIAS, SECOND, LEFT = weight(5, 19), weight(19), weight(3, 19), weight(7, 3)


def expected(x):
    return LEFT @ (np.maximum(x @ FIRST + BIAS, 0) @ SECOND.T).T


@pytest.mark.routing
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("kn4", "objects"),
        ("kn4", "session"),
        ("kn16.pb", "frozen"),
        ("f16-weights.pb", "frozen"),
        ("bf16-weights.pb", "frozen"),
        ("f32-fast.pb", "frozen"),
        ("compact.pb", "frozen"),
        ("v2.pb", "frozen"),
    ],
)
def test_golden_model(check, name, loader):
    model = GOLDEN / name
    answers = {
        key: expected(serving.make_input("x", np.float32, (None, 5), batch=key[-1]))
        for key in serving.run(model, loader)
    }
    check.answers(model, loader, answers, calls=3)
    assert content(optimize(model, check.path(model)).path) == content(model)

    plain = unpack(model, check.path(model))
    assert_same(serving.run(plain, loader), answers)
    assert set(weights(plain)) == {
        ("float32", each.shape, each.tobytes()) for each in (FIRST, BIAS, SECOND, LEFT)
    }


def test_one_graph_holds_a_model_of_an_earlier_release_and_its_successor(check):
    """TensorFlow refuses two different functions of one name."""
    old = GOLDEN / "kn16.pb"
    plain = unpack(old, check.path(old))
    annc_opt.optimize(plain, new := check.path(old), panel=16)
    graphs = [serving.read_graph(path) for path in (old, new)]
    with tf.Graph().as_default() as both:
        for graph in graphs:
            tf.import_graph_def(graph)
    assert len(both.as_graph_def().library.function) == 6

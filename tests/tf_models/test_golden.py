"""Models written in each format version, which every later release must run and unpack.

Never regenerate these files. Each holds the function `expected`, on the weights below.
"""

from pathlib import Path

import numpy as np
import pytest
from tf_models import serving
from tf_models.checking import assert_same, content, optimize, unpack, weights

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

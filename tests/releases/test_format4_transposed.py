"""A model with the transposed convolutions of format version 4 loads, routes and unpacks.

Its original has three: a plain one, a dilated one in two groups, and a depthwise one.
"""

from pathlib import Path

import numpy as np
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

MODEL = Path(__file__).with_name("format4") / "transposed.onnx"
RECORDED = np.load(MODEL.with_suffix(".npz"))


def test_the_stored_filters_keep_their_meaning(tmp_path):
    x, plain = RECORDED["x"], tmp_path / "plain.onnx"
    ((_, routed, calls),) = routed_answers([MODEL], x, tmp_path)
    assert [call.layout for call in calls] == ["conv-transposed"] * 3
    assert annc_opt_main("unpack", "-I", str(MODEL), "-O", str(plain))[0] == 0
    for y in (routed, answer(MODEL, x), answer(plain, x)):
        np.testing.assert_allclose(y, RECORDED["original"], rtol=0, atol=1e-5)

"""A model with the lossy attention of format version 4 loads, routes and unpacks.

It has three causal attentions in a row: in int8, in int16 and in bf16.
"""

from pathlib import Path

import numpy as np
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

from kpgemm.shared import runtime

MODEL = Path(__file__).with_name("format4") / "attention.onnx"
RECORDED = np.load(MODEL.with_suffix(".npz"))


def test_the_tags_keep_their_meaning(tmp_path):
    x, plain = RECORDED["x"], tmp_path / "plain.onnx"
    ((_, routed, calls),) = routed_answers([MODEL], x, tmp_path)
    rounds = [runtime.attention_gain(each) > 1 for each in ("int8", "int16", "bf16")]
    assert [(call.layout, "+" in call.isa) for call in calls] == [("attention", r) for r in rounds]
    np.testing.assert_allclose(routed, RECORDED["original"], rtol=0, atol=5e-2)
    assert annc_opt_main("unpack", "-I", str(MODEL), "-O", str(plain))[0] == 0
    for y in (answer(MODEL, x), answer(plain, x)):
        np.testing.assert_allclose(y, RECORDED["original"], rtol=0, atol=1e-5)

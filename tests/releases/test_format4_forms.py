"""Filters that format version 4 stores for one form load, route and unpack.

The original has five convolutions of one image, side by side: one for each form.
"""

from pathlib import Path

import numpy as np
import pytest
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

FOLDER = Path(__file__).with_name("format4")
RECORDED = np.load(FOLDER / "forms.npz")
FORMS = {"direct", "winograd2", "winograd2-strided", "winograd4", "winograd4-1d"}


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.06), ("int16", 1e-3)])
def test_the_stored_forms_keep_their_meaning(tmp_path, precision, tolerance):
    model, plain = FOLDER / f"forms-{precision}.onnx", tmp_path / "plain.onnx"
    x, expected = RECORDED["x"], RECORDED["original"]
    ((_, routed, calls),) = routed_answers([model], x, tmp_path)
    assert {call.layout.removeprefix("conv-") for call in calls} >= FORMS
    assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
    for y in (routed, answer(model, x), answer(plain, x)):
        np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance * np.abs(expected).max())

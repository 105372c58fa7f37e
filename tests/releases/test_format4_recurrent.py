"""Models with the recurrent layers of format version 4 load, route and unpack.

Their original has a bidirectional LSTM with every optional input, a reverse GRU, and a GRU with
`linear_before_reset`.
"""

from pathlib import Path

import numpy as np
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

FOLDER = Path(__file__).with_name("format4")
RECORDED = np.load(FOLDER / "recurrent.npz")
TOLERANCES = {FOLDER / "recurrent-f32.onnx": 1e-5, FOLDER / "recurrent-int8.onnx": 2e-2}


def test_the_stored_weights_keep_their_meaning(tmp_path):
    x = RECORDED["x"]
    for model, routed, calls in routed_answers(list(TOLERANCES), x, tmp_path):
        assert [call.layout for call in calls] == ["lstm", "gru", "gru-linear"]
        plain = tmp_path / model.name
        assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
        for y in (routed, answer(model, x), answer(plain, x)):
            np.testing.assert_allclose(y, RECORDED["original"], rtol=0, atol=TOLERANCES[model])

"""Models with format version 4's attention with a cache load, route and unpack.

Their original has a packed layer with interleaved rotary positions, a window and a soft cap. A
plain rotary layer then extends the same cache, and so does one after two RotaryEmbedding ops.
"""

from pathlib import Path

import numpy as np
import pytest
from onnx_models.harness import HOST_RELEASE
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

FOLDER = Path(__file__).with_name("format4")
RECORDED = np.load(FOLDER / "cached-attention.npz")
MODELS = [FOLDER / f"cached-attention-{precision}.onnx" for precision in ("f32", "int8")]


def test_the_tags_keep_their_meaning(tmp_path):
    answers = routed_answers(MODELS, RECORDED["x"], tmp_path)
    for (_, y, calls), tolerance in zip(answers, (1e-5, 5e-2), strict=True):
        assert [call.n for call in calls] == [8, 11, 14]
        np.testing.assert_allclose(y, RECORDED["original"], rtol=0, atol=tolerance)


@pytest.mark.skipif(HOST_RELEASE < (1, 24), reason="the host's own window is one key longer")
@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_the_host_runs_them_alone(model, tmp_path):
    plain = tmp_path / model.name
    assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
    for path in (model, plain):
        y = answer(path, RECORDED["x"])
        np.testing.assert_allclose(y, RECORDED["original"], rtol=0, atol=1e-5)

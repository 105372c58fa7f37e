"""Models with the ops of format version 4 load, route and unpack.

The pool's original, of opset 17, is a convolution and a 7×7 average that counts its padding. The
recorded image is 5×5, so the divisor decides the answer. `make compat` leaves this test out,
because ONNX Runtime 1.18 crashes on the original with such an image.
"""

from pathlib import Path

import numpy as np
import pytest
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

MODEL = Path(__file__).with_name("format4") / "pool.onnx"
RECORDED = np.load(MODEL.with_name("answers.npz"))


def test_a_pool_counts_its_whole_window(tmp_path):
    x, plain = RECORDED["x"], tmp_path / "plain.onnx"
    ((_, routed, calls),) = routed_answers([MODEL], x, tmp_path)
    assert [call.layout.partition("-")[0] for call in calls] == ["conv", "pool"]
    assert annc_opt_main("unpack", "-I", str(MODEL), "-O", str(plain))[0] == 0
    assert [b"v4,op=pool" in each.read_bytes() for each in (MODEL, plain)] == [True, False]
    for y in (routed, answer(MODEL, x), answer(plain, x)):
        np.testing.assert_allclose(y, RECORDED["original"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("between.onnx", ["conv", "moments", "formula", "resize", "conv"]),
        ("between.pb", ["conv", "pool", "formula", "conv"]),
    ],
)
def test_the_ops_between_convolutions(tmp_path, name, kernels):
    model, plain = MODEL.with_name(name), tmp_path / f"plain-{name}"
    recorded = np.load(MODEL.with_name("between.npz"))
    ((_, routed, calls),) = routed_answers([model], recorded["x"], tmp_path)
    assert [call.layout.partition("-")[0] for call in calls] == kernels
    assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
    for y in (routed, answer(model, recorded["x"]), answer(plain, recorded["x"])):
        np.testing.assert_allclose(y, recorded[name], rtol=0, atol=1e-4)


@pytest.mark.routing
@pytest.mark.parametrize(
    ("name", "kernels", "tolerance"),
    [
        ("window", ["attention"], 1e-5),
        ("clip", ["conv", "formula", "conv"], 1e-5),
        ("table", ["kn16"], 5e-2),
    ],
)
def test_windows_clips_and_narrowed_tables(tmp_path, name, kernels, tolerance):
    model, plain = MODEL.with_stem(name), tmp_path / "plain.onnx"
    recorded = np.load(model.with_suffix(".npz"))
    ((_, routed, calls),) = routed_answers([model], recorded["x"], tmp_path)
    assert [call.layout.partition("-")[0] for call in calls] == kernels
    assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
    assert b"int8" not in plain.read_bytes()
    for y in (routed, answer(model, recorded["x"]), answer(plain, recorded["x"])):
        np.testing.assert_allclose(y, recorded["original"], rtol=0, atol=tolerance)

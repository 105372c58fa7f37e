"""Published transformers in each mode that rounds attention, on real speech, photos and text."""

import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models.harness import run_stock

sys.path.append(str(Path(__file__).parents[2]))

pytestmark = pytest.mark.large

# The most that each mode's error in norm may be.
LIMITS = {"f32": 1e-4, "bf16": 2e-2, "int16": 3e-3, "int8": 6e-2}
LAYERS = {"whisper-base-encoder": 6, "vit-base": 12, "minilm": 6, "smollm2-grouped": 30}


def model_and_request(name):
    from benchmarks import decoder, models, samples

    if name == "smollm2-grouped":
        (ids,) = samples.passages(decoder.REPOSITORY, 1, 128)
        return decoder.model(), decoder.request(ids, total=128, room=0)
    requests = {
        "whisper-base-encoder": samples.whisper_requests,
        "vit-base": samples.vit_requests,
        "minilm": lambda: samples.encoder_requests(128),
    }
    return models.exported(name), requests[name]()[0]


@pytest.fixture(scope="module", params=LAYERS)
def published(request):
    for package in ("skimage", "safetensors"):
        pytest.importorskip(package)
    model, feed = model_and_request(request.param)
    return model, feed, run_stock(model, [feed])[0][0], LAYERS[request.param]


def error(answers, expected):
    return np.linalg.norm(answers[0][0] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", LIMITS)
def test_a_transformer_is_right_with_the_flag_on_and_off(bench, published, precision):
    model, feed, expected, layers = published
    path = bench.optimize(model, names=["all"], precision=precision).path
    routed, calls = bench.routed.run(path, [feed])
    assert sum("attention" in call.layout for call in calls) == layers
    assert error(routed, expected) < LIMITS[precision]
    assert error(run_stock(path, [feed]), expected) < LIMITS[precision]
    if precision == "int8":
        products = bench.optimize(model, names=["layout_matmul"], precision=precision).path
        with_exact_attention, _ = bench.routed.run(products, [feed])
        assert error(routed, expected) < 1.2 * error(with_exact_attention, expected)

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


def model_and_request(name, folder):
    from benchmarks import cache, models, samples, sequence_models, transformer_models

    if name == "whisper-base-encoder":
        return models.exported(name), samples.whisper_requests()[0]
    if name == "vit-base":
        photo = 2 * samples.photos(224)[0].transpose(2, 0, 1)[None] - 1
        return models.exported(name), {"pixel_values": np.ascontiguousarray(photo)}
    if name == "minilm":
        ids = transformer_models.text(models.MINILM_REPOSITORY, 1, 128)
        request = models.encoder_feeds(ids)
        return models.save_onnx(models.MINILM, folder / "minilm.onnx"), request
    ids = transformer_models.text(sequence_models.DECODER_REPOSITORY, 1, 128)
    no_cache = {
        f"past_key_values.{layer}.{part}": np.zeros((1, 3, 0, 64), np.float32)
        for layer in range(LAYERS[name])
        for part in ("key", "value")
    }
    model = cache.kept(f"{name}.onnx", sequence_models.save_grouped_decoder)
    return model, {"input_ids": ids, "attention_mask": np.ones_like(ids), **no_cache}


@pytest.fixture(scope="module", params=LAYERS)
def published(request, tmp_path_factory):
    for package in ("skimage", "safetensors"):
        pytest.importorskip(package)
    model, feed = model_and_request(request.param, tmp_path_factory.mktemp("published"))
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

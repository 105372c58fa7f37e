"""fuse_transformer on Hugging Face's models, which are exported into build/models on first use."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx_models.fusing import BOTH, check, details, fusions, refusals, traced, transformer_feed
from onnx_models.harness import assert_close, run_stock

import kpgemm.onnxruntime

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from benchmarks import exports  # noqa: E402

pytestmark = pytest.mark.large

MODELS = ROOT / "build/models"
SPELLINGS = [
    *(f"{family}-script-eager" for family in exports.TINY),
    *(f"{family}-script17-sdpa" for family in exports.TINY if family != "mpnet"),
    *(
        f"{name}-dynamo-{way}"
        for name in ("bert", "gpt2", "llama", "t5")
        for way in ("eager", "sdpa")
    ),
    *(f"{name}-dynamo23-sdpa" for name in ("bert", "llama", "whisper")),
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_layer_of_a_small_model_is_fused(bench, spelling):
    path = exports.export(f"tiny-{spelling}", MODELS)
    feeds = [transformer_feed(path, *sizes) for sizes in [(3, 6, 4), (1, 5, 0), (2, 1, 3)]]
    result = check(bench, path, feeds, tolerance=1e-4)
    has_two_stacks = exports.TINY[spelling.partition("-")[0]][0] in ("speech", "translation")
    assert (fusions(result)["attention"], refusals(result)) == (6 if has_two_stacks else 2, [])
    if spelling.startswith(("mistral", "modernbert")):
        assert "window" in details(result, "attention")[1]["steps"]


@pytest.mark.parametrize(
    ("name", "layers"),
    [("bert-base", 12), ("vit-base", 12), ("whisper-tiny", 12), ("distilgpt2", 6), ("smollm2", 30)],
)
def test_published_model(bench, name, layers):
    path = exports.export(name, MODELS)
    result = bench.optimize(path, names=BOTH)
    is_decoder = exports.PUBLISHED[name][1] == "decoder"
    feeds = [transformer_feed(path, 1 if name in ("vit-base", "whisper-tiny") else 2, 9)]
    expected = run_stock(path, feeds)
    if is_decoder:  # a later step, on the cache of the first
        later = transformer_feed(path, 2, 3, past=9, seed=1)
        cache = (key for key in later if key.startswith("past"))
        feeds.append({**later, **dict(zip(cache, expected[0][1:], strict=True))})
        expected += run_stock(path, feeds[1:])
    answers, calls = bench.routed.run(result.path, feeds)
    assert (traced(calls)["attention"], refusals(result)) == (layers * len(feeds), [])
    assert_close(answers, expected, 1e-4)
    assert_close(run_stock(result.path, feeds), expected, 1e-4)
    if is_decoder:
        assert greedy(result.path, is_routed=True) == greedy(path, is_routed=False)


def greedy(path, is_routed, count=64):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if is_routed:
        kpgemm.onnxruntime.register(options)
    session = onnxruntime.InferenceSession(str(path), options)
    feed = transformer_feed(path, 1, 6)
    feed["input_ids"] = np.array([[504, 3108, 282, 260, 905, 314]])
    cache, tokens = [name for name in feed if name.startswith("past")], []
    for seen in range(6, 6 + count):
        logits, *present = session.run(None, feed)
        tokens.append(int(logits[0, -1].argmax()))
        feed = dict(zip(cache, present, strict=True))
        feed["input_ids"], feed["position_ids"] = np.array([tokens[-1:]]), np.array([[seen]])
        feed["attention_mask"] = np.ones((1, seen + 1), np.int64)
    return tokens

"""Whisper writes down a spoken sentence in the same words in every mode."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models.harness import run_stock

sys.path.append(str(Path(__file__).parents[2]))

pytestmark = pytest.mark.large

# The start of a transcript in English, without timestamps, and the end of one.
PROMPT, END = [50258, 50259, 50359, 50363], 50257
WORDS = "The quick brown fox jumps over the lazy dog and runs home"


@pytest.fixture(scope="module", params=["tiny", "base"])
def whisper(request):
    """The model, a request that holds the sentence, its tokens, and every token's vector."""
    safetensors = pytest.importorskip("safetensors")
    from huggingface_hub import hf_hub_download

    from benchmarks import models, samples

    repository = f"openai/whisper-{request.param}"
    vocabulary = json.loads(Path(hf_hub_download(repository, "vocab.json")).read_bytes())
    tokens = [*(vocabulary[f"Ġ{word}"] for word in WORDS.split()), vocabulary["."]]
    with safetensors.safe_open(hf_hub_download(repository, "model.safetensors"), "np") as file:
        vectors = file.get_tensor("model.decoder.embed_tokens.weight")
    feed = {**samples.whisper_requests()[0], "decoder_input_ids": np.array([PROMPT + tokens])}
    return models.exported(f"whisper-{request.param}"), feed, [*tokens, END], vectors


@pytest.mark.parametrize("precision", ["f32", "bf16", "int16", "int8"])
def test_the_transcript_is_unchanged(bench, whisper, precision):
    """If each prefix predicts the next token, greedy decoding gives the whole sentence."""
    model, feed, tokens, vectors = whisper
    path = bench.optimize(model, names=["all"], precision=precision).path
    routed, calls = bench.routed.run(path, [feed])
    assert sum("attention" in call.layout for call in calls) in (12, 18)
    for ((states,),) in (routed, run_stock(path, [feed])):
        assert (states[0, len(PROMPT) - 1 :] @ vectors.T).argmax(-1).tolist() == tokens

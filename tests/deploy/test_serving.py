"""onnxruntime-genai and piper-tts serve our output on KPGEMM, with no change to their programs.

`make test-large` gives these packages their own Python.
"""

import collections
import functools
import json
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from support import ROUTED, parse_trace

import annc_opt

PYTHON = Path(sys.prefix, "serving/bin/python")
LAYERS = 30
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-large` installs the packages"),
]


def run(*args, **env):
    command = [PYTHON, "-P", *args]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def generate(folder):
    """What it says, and KPGEMM's calls. ANNC_FLAGS is not set."""
    result = run(Path(__file__).with_name("generate.py"), folder, KPGEMM_VERBOSE="1")
    return json.loads(result.stdout), parse_trace(result.stderr)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """SmolLM2 from onnxruntime-genai's own builder, in one of that builder's precisions."""
    hub = pytest.importorskip("huggingface_hub")
    wanted = ["*.json", "model.safetensors"]
    source = hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)

    @functools.cache
    def build(precision):
        folder = tmp_path_factory.mktemp(precision)
        places = "-i", source, "-o", folder / "model", "-c", folder / "cache"
        options = "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"
        run("-m", "onnxruntime_genai.models.builder", *places, *options, USE_HUB_KERNELS="0")
        config = json.loads((folder / "model/genai_config.json").read_text())
        assert config["search"]["past_present_share_buffer"]  # so the cache grows in place
        return folder / "model"

    return build


@pytest.mark.parametrize(
    ("given", "precision"), [("fp32", "f32"), ("fp32", "int8"), ("int4", "int8")]
)
def test_genai_generates_on_kpgemm(built, tmp_path, given, precision):
    options = {"passes": "all", "precision": precision, "check": True, "bundle_runtime": True}
    report = annc_opt.optimize(built(given), tmp_path, **options)
    assert report["check"]["warnings"] == []
    said, calls = generate(tmp_path)
    assert "Paris" in said["text"]
    if precision == "f32":
        assert (said, []) == generate(built(given))
    counts = collections.Counter(call.layout for call in calls)
    steps = counts["attention-single"] // LAYERS
    assert counts["attention"] == LAYERS and steps >= len(said["tokens"]) - 1 > 0
    products = 0 if given == "int4" else 4 * LAYERS + 1
    assert counts["kn16"] == products * (1 + steps)


def test_piper_speaks_on_kpgemm(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    original = Path(hub.snapshot_download("rhasspy/piper-voices", allow_patterns=[f"{VOICE}*"]))
    original, fast = original / VOICE, tmp_path / "fast"
    annc_opt.optimize(original.parent, fast, passes="all")

    def speak(voice):
        without_noise = "--noise-scale", "0", "--noise-w-scale", "0"
        words = "--output-file", tmp_path / "said.wav", "--", "The weights never change."
        result = run("-m", "piper", "--model", voice, *without_noise, *words, **ROUTED)
        with wave.open(str(tmp_path / "said.wav")) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        return samples / 2**15, parse_trace(result.stderr)

    (expected, _), (got, calls) = speak(original), speak(fast / original.name)
    assert len(expected) > 20_000 and np.abs(expected).max() > 0.5
    np.testing.assert_allclose(got, expected, atol=2e-3)
    assert sum(call.layout.startswith("conv") for call in calls) > 50

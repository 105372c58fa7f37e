"""Plain `all --check` passes on published models, within 4 GB a process."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from benchmarks import exports  # noqa: E402

pytestmark = pytest.mark.large

DOWNLOADS = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def checked(name, out):
    if name in DOWNLOADS:
        path = pytest.importorskip("huggingface_hub").hf_hub_download(*DOWNLOADS[name])
    else:
        path = exports.export(name, ROOT / "build/models")
    result = subprocess.run(
        [sys.executable, "-P", "-m", "annc_opt", "-I", path, "-O", out, "all", "--check", "--json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4_000_000 << 10,) * 2),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    check = json.loads(result.stdout)["check"]
    assert check["kpgemm"]["calls"] and not check["kpgemm"]["not_run"]
    return check


@pytest.mark.parametrize("name", ["piper", "kokoro"])
def test_a_voice_passes_with_its_noise_on(name, out):
    (sound,) = checked(name, out)["outputs"]
    assert (sound["op_error"] or sound["error"]) < 1e-4
    assert name == "piper" or sound["op_error"]


def test_whisper_agrees(out):
    assert checked("whisper-tiny", out)["warnings"] == []


def test_a_decoder_agrees_in_both_steps(out):
    check = checked("smollm2", out)
    steps = [
        (r["shapes"]["past_key_values.0.key"][2], r["shapes"]["input_ids"][1])
        for r in check["runs"]
    ]
    assert (steps, check["warnings"]) == ([(0, 5), (16, 1), (9, 7)], [])

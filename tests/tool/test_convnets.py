"""Whole convolutional models: as PyTorch and Keras export them, and in each mode on real inputs."""

import importlib.util
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import ROUTED, parse_trace, python

from annc_opt import optimize
from kpgemm.shared.format import PRECISIONS

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

pytestmark = pytest.mark.large

# Each model, and the suite of benchmarks that has it.
MODELS = {
    **dict.fromkeys(("resnet18", "resnet50", "wav2vec2", "piper"), "published"),
    **dict.fromkeys(("unet", "detector", "mobilenet"), "convolutions"),
    "keras_cnn": "tensorflow",
}
FLAG_OFF = {"KPGEMM_VERBOSE": "1"}
RUN = """
import sys
import numpy as np
model, inputs, saved = sys.argv[1:]
feeds = dict(np.load(inputs))
if model.endswith(".onnx"):
    import onnxruntime
    y = onnxruntime.InferenceSession(model).run(None, feeds)[0]
else:
    import tensorflow as tf
    loaded = tf.saved_model.load(model)  # it owns the variables
    y = loaded.serve(feeds["x"])
np.save(saved, y)
"""
# The most that each mode's error in norm may be.
LIMITS = {
    **{"f32": 1e-4, "f32-fast": 1e-4, "f16-weights": 1e-2, "bf16-weights": 5e-2, "bf16": 5e-2},
    **{"int16": 3e-3, "int8": 5e-2},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a model in a new process, and returns its first output and its traced convolutions."""
    inputs, output = (tmp_path_factory.mktemp("run") / name for name in ("x.npz", "y.npy"))

    def run(model, feeds, env=None):
        np.savez(inputs, **feeds)
        ran = python("-c", RUN, model, inputs, output, env=env)
        assert ran.returncode == 0, ran.stderr
        return np.load(output), [c for c in parse_trace(ran.stderr) if c.layout.startswith("conv")]

    return run


@pytest.fixture(scope="module")
def published(run):
    """Gives a benchmark's model with its real input, and the original's answer to that."""
    for package in ("torch", "skimage", "tf2onnx"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    from benchmarks import suites

    @cache
    def published(name):
        subject = suites.subjects(MODELS[name])[name]()
        (request,) = subject.requests.values()
        return subject, request, run(subject.model, request)[0]

    return published


def error(name, got, expected):
    """In norm. Piper's waveform drifts in phase, which nobody hears, so it goes by its spectrum."""
    assert got.shape == expected.shape
    if name == "piper":
        got, expected = spectrogram(got), spectrogram(expected)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def spectrogram(sound):
    frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 1024)[::256]
    return abs(np.fft.rfft(frames * np.hanning(1024)))


def multiplications(calls):
    return sum(call.m * call.k * call.n for call in calls)


@pytest.mark.parametrize(
    ("name", "options", "shape", "convolutions"),
    [
        ("resnet18", [], (2, 3, 224, 224), 20),
        ("resnet50", [], (1, 3, 224, 224), 53),
        ("unet", ["--dynamic"], (1, 3, 72, 104), 15),
        ("detector", [], (1, 3, 320, 320), 54),
        ("detector", ["--dynamo", "--dynamic"], (2, 3, 96, 160), 54),
        ("mobilenet", [], (2, 3, 224, 224), 59),
        ("mobilenet", ["--dynamo", "--dynamic"], (1, 3, 97, 131), 59),
        ("audio", ["--dynamo", "--dynamic"], (2, 80, 333), 11),
        ("keras_cnn", [], (3, 96, 96, 3), 12),
    ],
)
def test_a_network_keeps_its_answers(run, tmp_path, name, options, shape, convolutions):
    pytest.importorskip("keras" if name == "keras_cnn" else "torch")
    made = python(
        "-m", "benchmarks.convnets", tmp_path, name, *options, env={"PYTHONPATH": str(ROOT)}
    )
    assert made.returncode == 0, made.stderr
    (source,) = tmp_path.iterdir()
    optimize(source, fast := tmp_path / "fast" / source.name, passes=["layout_conv"])

    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    expected, _ = run(source, feeds)
    for env, count in ((FLAG_OFF, 0), (ROUTED, convolutions)):
        got, calls = run(fast, feeds, env)
        assert len(calls) == count
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_right_in_every_mode(published, run, tmp_path, name, precision):
    subject, request, expected = published(name)
    fast = tmp_path / "fast" / subject.model.name
    optimize(subject.model, fast, passes=["all"], precision=precision)
    stock, unrouted = run(fast, request, FLAG_OFF)
    got, calls = run(fast, request, ROUTED)
    shutil.rmtree(fast.parent)
    assert calls and not unrouted
    limit = 0.1 if (name, precision) == ("piper", "int8") else LIMITS[precision]
    assert error(name, stock, expected) < limit
    assert error(name, got, expected) < limit
    if precision not in ("int8", "int16"):
        return
    # `int8` gives a layer int16 where its fastest form would round too much.
    kernels = ("+int16",) if precision == "int16" else ("+int8", "+int16")
    integer = [call for call in calls if call.isa.endswith(kernels)]
    assert any(call.isa.endswith(f"+{precision}") for call in integer)
    # MobileNet's depthwise and narrow layers stay float32, and so does Piper's text encoder.
    least_share = 0.5 if name in ("mobilenet", "piper") else 0.8
    assert multiplications(integer) > least_share * multiplications(calls)
    assert name == "mobilenet" or any(call.layout != "conv-product" for call in integer)
    if precision == "int8":
        peer, _ = run(subject.peers.entry("ort-QDQ").file, request)
        ours, theirs = error(name, got, expected), error(name, peer, expected)
        assert ours <= theirs

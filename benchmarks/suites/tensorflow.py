"""SavedModels with random weights: rankers and an MLP with and without XLA, and a Keras CNN."""

import subprocess
import sys
from functools import partial

from benchmarks import cache, convnets, hosts, models, networks, peers, samples
from benchmarks.convnets import KERAS_CNN
from benchmarks.hosts import Entry
from benchmarks.peers import Peers
from benchmarks.subject import Subject, optimized
from kpgemm.shared import xla

BATCHES = (1, 32, 512)


def _ranker(name: str) -> Subject:
    if not any(path.exists() for path in xla.extension_paths()):
        raise RuntimeError("XLA would run on stock ops: run `annc-opt build-xla` first")
    model, frozen, compiled = (
        models.tensorflow_ranker(name, form) for form in ("variables", "frozen", "xla")
    )
    others = {
        "tensorflow-frozen": Entry(frozen, hosts.tensorflow),
        "tensorflow-xla": Entry(compiled, hosts.tensorflow),
        "f32-xla": optimized(compiled, "f32"),
    }
    requests = models.ranker_requests(name, BATCHES)
    return Subject(model, requests, precisions=("f32", "int8"), others=others)


def _keras_cnn() -> Subject:
    """We optimize the SavedModel, and the peers get its conversion to ONNX."""
    model, side = models.exported(KERAS_CNN), convnets.INPUT_SHAPES[KERAS_CNN][2]
    command = [sys.executable, "-m", "tf2onnx.convert", "--opset", "17", "--saved-model", model]
    converted = cache.kept(
        f"{KERAS_CNN}.onnx", lambda path: subprocess.run([*command, "--output", path], check=True)
    )
    photos = samples.normalized_photos(side, channels_last=True)
    request, *others = ({"x": photo} for photo in photos)
    modes = ("ort-f32", *peers.ALL_INT8, *peers.OPENVINO_FLOATS)
    return Subject(model, {"Keras CNN": request}, Peers(converted, modes, others))


_NARROW_MLP = next(iter(networks.MLPS))
SUBJECTS = {
    **{name: partial(_ranker, name) for name in (*networks.RANKERS, _NARROW_MLP)},
    KERAS_CNN: _keras_cnn,
}

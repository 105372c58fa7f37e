"""Records what the installed release writes and prints, for later ones to be tested against.

Usage, at a release: python tests/releases/record.py tests/releases/VERSION
First add its new flags and precisions below, with new lines last. Never record a version again.
"""

import contextlib
import json
import pickle
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import programs
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import annc_opt
import kpgemm

MODES = {
    "kn4": {},
    "kn16": {"panel": 16},
    **{name: {"precision": name} for name in ("f32-fast", "f16-weights", "bf16-weights", "bf16")},
}
COMMANDS = ["", "verify", "inspect", "bench", "unpack", "doctor", "build-xla"]
LINES = [
    "--version",
    "-I model.onnx -O fast layout_matmul",
    "layout_matmul --input model.onnx --output fast --force --panel 16 --exclude second --json",
    "-I fast -O again.onnx layout_matmul --precision f16-weights --json",
    "-I model.onnx layout_matmul --dry-run --check --rtol 1e-3 --atol 1e-6 --json",
    "-I model.onnx layout_matmul --dry-run --precision auto --tolerance 1 --inputs x.npz --json",
    "-I absent.onnx -O fast layout_matmul --json",
    "-I model.onnx -O fast softmax",
    "verify model.onnx fast --inputs x.npz --rtol 1e-3 --atol 0 --json",
    "inspect fast --batch 4 --length 3 --remeasure --html page.html --inputs x.npz --json"
    " --signature main --device peak=67T,bandwidth=3.35T,link=128T,launch=10us",
    "bench model.onnx fast --batch 1,2 --threads 1 --seconds 0.05 --length 3 --inputs x.npz"
    " --signature main --min-speedup 1000 --json",
    "unpack -I fast -O plain --json",
    "unpack --input fast --output plain --force",
    "doctor --json",
    "-I model.onnx -O bundled all --precision int8 --bundle-runtime --data-file w.bin -v --verbose",
    "-I model.onnx -O whole layout_conv fuse_transformer fuse_recurrent --single-file --json",
    "inspect model.onnx --precision f32 --buffer 108K -v --verbose --json",
    "unpack -I bundled -O plain --single-file",
    "unpack -I bundled -O apart --data-file w.bin",
]


def record_surface(folder):
    flags = {command: programs.flags(command) for command in COMMANDS}
    for command, listed in flags.items():
        lines = [line.split() for line in LINES]
        own = [words for words in lines if command == (words[0] if words[0] in COMMANDS else "")]
        untried = set(listed) - {"-h", "--help"}.union(*own)
        assert not untried, f"no line tries {untried} of {command!r}"
    sys.modules["tensorflow"] = None  # as in the test
    surface = {
        "functions": programs.functions(),
        "flags": flags,
        "lines": programs.run_commands(LINES),
    }
    (folder / "surface.json").write_text(json.dumps(surface, separators=(",", ":")) + "\n")


def record_matrices(folder):
    w = np.random.default_rng(0).standard_normal((7, 27), np.float32)
    calls = [("pack_lhs", {}), *(("pack_rhs", options) for options in MODES.values())]
    records = []
    for function, options in calls:
        packed = getattr(kpgemm, function)(w, **options)
        attributes = (packed.shape, packed.layout, packed.precision)
        records.append((function, w, options, packed, attributes, kpgemm.unpack(packed)))
    (folder / "matrices.pickle").write_bytes(pickle.dumps(records))


def save_tensorflow():
    model = tf.Module()
    model.weights = {name: tf.Variable(w, name=name) for name, w in programs.WEIGHTS.items()}

    @tf.function(input_signature=[tf.TensorSpec(programs.X.shape, name="x")])
    def serve(x):
        weights = {name: w.read_value() for name, w in model.weights.items()}
        return {"y": tf.identity(programs.network(x, **weights, relu=tf.nn.relu), name="y")}

    tf.saved_model.save(model, "saved", signatures=serve)
    frozen = convert_variables_to_constants_v2(serve.get_concrete_function())
    Path("frozen.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())


def record_models(folder):
    programs.save_onnx("inline.onnx")
    programs.save_onnx("external.onnx", save_as_external_data=True, size_threshold=0)
    save_tensorflow()
    for mode, options in MODES.items():
        annc_opt.optimize("inline.onnx", folder / f"{mode}.onnx", **options)
        annc_opt.optimize("frozen.pb", folder / f"{mode}.pb", **options)
    for report in folder.glob("*.annc-report.json"):
        report.unlink()
    # These keep their reports, by which a later release knows that it may replace them.
    annc_opt.optimize("external.onnx", folder / "external.onnx")
    annc_opt.optimize("saved", folder / "bf16.savedmodel", precision="bf16")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    (folder / "models").mkdir(parents=True)
    shutil.copy(kpgemm.onnxruntime.library_path().parents[1] / "include/kpgemm.h", folder)
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_matrices(folder)
        record_models(folder / "models")
        record_surface(folder)

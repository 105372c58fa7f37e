"""Each example, run the way that its first lines say."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from support import ROUTED, minilm, parse_trace, python

from kpgemm.shared import runtime

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder, **env):
    """What it printed, by label, and the products that KPGEMM ran."""
    result = python(EXAMPLES / name, folder, env={**ROUTED, **env})
    assert result.returncode == 0, result.stderr
    lines = (line.partition(": ") for line in result.stdout.splitlines())
    return {label: value for label, _, value in lines}, parse_trace(result.stderr)


def test_keras_ranker(tmp_path):
    printed, calls = run_example("keras_ranker.py", tmp_path)
    assert printed["packed products"] == "4"
    assert float(printed["largest difference"]) < 1e-5
    assert [(call.host, call.m, call.n) for call in calls] == [
        ("tensorflow", 32, n) for n in (1024, 512, 256, 1)
    ]


def test_onnx_encoder(tmp_path):
    pytest.importorskip("tokenizers", "1.0")
    minilm()
    minilm("tokenizer.json")
    printed, calls = run_example("onnx_encoder.py", tmp_path, HF_HUB_OFFLINE="1")
    assert printed["packed products"] == "36"
    assert "latency" in printed["best match"]
    assert float(printed["largest difference"]) < 1e-5
    assert len(calls) == 36


@pytest.mark.parametrize(("min_speedup", "passes"), [("0.001", True), ("1000", False)])
def test_ci_step_publishes_only_past_the_gate(mlp, tmp_path, min_speedup, passes):
    np.savez(tmp_path / "in puts.npz", x=mlp.x[:8])
    result = subprocess.run(
        [EXAMPLES / "ci_step.sh", mlp.path, "in puts.npz", "out", min_speedup],
        env={**os.environ, "PATH": sysconfig.get_path("scripts") + ":" + os.environ["PATH"]},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == (0 if passes else 1), result.stderr
    assert (tmp_path / "out/mlp.onnx").exists() == passes
    assert ("below --min-speedup" in result.stderr) != passes


def test_c_program(tmp_path):
    library, program = runtime.library_dir(), tmp_path / "dense_layer"
    flags = [f"-I{runtime.include_dir()}", f"-L{library}", "-lkpgemm", f"-Wl,-rpath,{library}"]
    source = EXAMPLES / "dense_layer.c"
    subprocess.run(["cc", "-Wall", "-Werror", source, *flags, "-o", program], check=True)
    heading, *rows = subprocess.check_output([program], text=True).splitlines()
    assert runtime.isa() in heading
    assert np.loadtxt(rows).tolist() == [[4, 15, 1, 5, 8], [10, 21, 0, 14, 20]]

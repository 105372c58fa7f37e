"""The libraries that load Hugging Face folders take our output in place of the original.

They need older packages than the other tests, so `make test-large` gives them their own Python.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROUTED, parse_trace

import annc_opt

PYTHON = Path(sys.prefix, "libraries/bin/python")

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-large` installs the libraries"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A snapshot in the hub's cache, which is made of links, and its optimized form."""
    hub = pytest.importorskip("huggingface_hub")
    wanted = ["*.json", "vocab.txt", "onnx/model.onnx", "onnx/model_quantized.onnx"]
    original = hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=wanted)
    fast = tmp_path_factory.mktemp("libraries") / "fast"
    annc_opt.optimize(original, fast)
    assert (fast / "onnx/model.onnx_data").is_file()
    return original, fast


@pytest.mark.parametrize("library", ["fastembed", "sentence_transformers", "optimum"])
def test_the_library_reaches_kpgemm(folders, library):
    result = subprocess.run(
        [PYTHON, "-P", Path(__file__).with_name("embed.py"), library, *folders],
        env=os.environ | ROUTED | {"HF_HUB_OFFLINE": "1", "USE_TF": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    expected, got = json.loads(result.stdout)
    np.testing.assert_allclose(got, expected, atol=1e-4)
    # Only the output can reach KPGEMM: once for the feed-forward part of each of six layers.
    assert sum((call.k, call.n) == (384, 1536) for call in parse_trace(result.stderr)) == 6

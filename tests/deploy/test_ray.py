"""The Ray examples on a real local Ray, which can reach nothing but its own loopback."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import parse_trace

import annc_opt

pytestmark = pytest.mark.slow

# The process namespace ends every Ray process when the script does.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
# Ray's workers would otherwise give way to every other test, and starve.
SETTINGS = {"KPGEMM_VERBOSE": "1", "RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}


@pytest.fixture(scope="module")
def seen(mlp, tmp_path_factory):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("`unshare` cannot make a network namespace here, and Ray runs only inside one")
    folder = tmp_path_factory.mktemp("ray")
    annc_opt.optimize(mlp.path, folder / "model.onnx")
    np.save(folder / "x.npy", mlp.x)
    subprocess.run(
        [*ISOLATED, sys.executable, "-P", Path(__file__).with_name("on_local_ray.py"), folder],
        env={**os.environ, **SETTINGS},
        cwd=folder,
        check=True,
        timeout=900,
    )
    return json.loads((folder / "seen.json").read_text())


def batch_sizes(log):
    """Of each run of the model's first layer on KPGEMM."""
    return [call.m for call in parse_trace(log) if call.k == 512]


def test_serve_answers_and_a_bad_request_fails_alone(seen, mlp):
    refusal, *answers = seen["serve"]["answers"]
    assert refusal == 400
    assert_array_equal(answers, mlp.y)


def test_each_replica_runs_batches_on_kpgemm(seen, mlp):
    first, second = (batch_sizes(seen["serve"]["logs"][pid]) for pid in seen["serve"]["mappings"])
    assert first
    assert second
    assert sum(first + second) == len(mlp.x)
    assert max(first + second) > 1


def test_replicas_share_one_copy_of_the_weights(seen):
    weight_bytes = 512 * 4096 * 4
    first, second = seen["serve"]["mappings"].values()
    assert min(first["Rss"], second["Rss"]) >= weight_bytes
    assert first["Pss"] + second["Pss"] < 1.05 * weight_bytes


def test_service_goes_on_after_a_replica_is_killed(seen, mlp):
    assert_array_equal(seen["serve"]["after_kill"], mlp.y[:50])
    before, after = set(map(int, seen["serve"]["mappings"])), seen["serve"]["replicas_after_kill"]
    assert len(after) == 2
    assert len(before.intersection(after)) == 1


def test_data_scores_every_row_on_kpgemm(seen, mlp):
    assert_array_equal(seen["data"]["scores"], mlp.y)
    assert sum(sum(batch_sizes(log)) for log in seen["data"]["logs"].values()) == len(mlp.x)

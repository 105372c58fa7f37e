"""Our ops share their work with the session's pool, however late its threads turn up."""

import os
import time
from pathlib import Path

import onnxruntime
import pytest
from onnx_models.harness import build, normal
from support import python

import kpgemm.onnxruntime

pytestmark = pytest.mark.routing

RUNS = 20


def count_wakings(path, rows):
    """How often a pool's worker is woken, by an op that is over before it can help."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    kpgemm.onnxruntime.register(options)
    others = set(Path("/proc/self/task").iterdir())
    session = onnxruntime.InferenceSession(path, options)
    (worker,) = set(Path("/proc/self/task").iterdir()) - others
    # Under this policy, the worker gets the CPU only once the caller is done with it.
    os.sched_setscheduler(int(worker.name), os.SCHED_IDLE, os.sched_param(0))

    def times_asleep():
        while "(sleeping)" not in (status := (worker / "status").read_text()):
            time.sleep(0.001)
        return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])

    wakings = 0
    for _ in range(RUNS):
        before = times_asleep()
        session.run(None, {"x": normal(rows, 192)})
        wakings += times_asleep() > before
    return wakings


def test_a_worker_that_never_helps_is_still_asked(bench):
    path = bench.optimize(build("y = MatMul(x, w)", "float[N,192] x", w=(192, 192))).path
    script = f"""if True:
        from onnx_models.test_session_pool import count_wakings
        print(count_wakings({str(path)!r}, 32), count_wakings({str(path)!r}, 1))
    """
    result = python("-c", script, env={"PYTHONPATH": str(Path(__file__).parents[1])})
    assert result.returncode == 0, result.stderr
    shared, too_small_to_share = map(int, result.stdout.split())
    assert shared == RUNS
    assert too_small_to_share < RUNS / 2

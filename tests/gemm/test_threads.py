import os
import platform
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from gemm.arrays import PACKERS, multiply, normal
from gemm.test_quota import V2, container
from numpy.testing import assert_array_equal
from support import python

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")

PRELUDE = """
import os, pathlib, numpy as np, kpgemm, threadpoolctl
x, packed = np.ones((64, 512), "f"), kpgemm.pack_rhs(np.ones((512, 512), "f"))
def workers():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == "kpgemm\\n"]
def run(**options):
    assert (kpgemm.matmul(x, packed, **options) == 512).all()
    return len(workers())
"""


def printed(script, threads=""):
    result = python("-c", PRELUDE + textwrap.dedent(script), env={"OMP_NUM_THREADS": threads})
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("layout", PACKERS)
@pytest.mark.parametrize("shape", [(1, 2000, 333), (9, 700, 501), (211, 1300, 97), (999, 400, 1)])
def test_threads_change_no_bit(layout, shape):
    m, k, n = shape
    x, packed = normal(m, k), PACKERS[layout](normal(k, n))
    assert_array_equal(multiply(x, packed, threads=64), multiply(x, packed, threads=1))


def test_concurrent_callers_each_get_their_answer():
    packed = PACKERS["kn4"](normal(300, 400))
    inputs = [normal(m, 300) for m in range(1, 50)]
    expected = [multiply(x, packed, threads=1) for x in inputs]
    with ThreadPoolExecutor(6) as callers:
        for got, want in zip(
            callers.map(lambda x: x @ packed, inputs * 20), expected * 20, strict=True
        ):
            assert_array_equal(got, want)


def test_only_large_products_start_workers():
    script = """
        x[:2] @ kpgemm.pack_rhs(np.ones((512, 16), "f"))
        print(len(workers()), run(threads=1), run(threads=2))
    """
    assert printed(script) == ["0", "0", "1"]


def test_threadpoolctl_limits_the_pool():
    script = """
        with threadpoolctl.threadpool_limits(1):
            ours = [i for i in threadpoolctl.threadpool_info() if i["internal_api"] == "kpgemm"]
            print(ours[0]["num_threads"], run())
        print(run() > 0)
    """
    assert printed(script) == ["1", "0", "True"]


def test_omp_num_threads_is_the_first_limit():
    assert printed("print(run())", threads="1") == ["0"]


def test_the_pool_follows_affinity():
    script = """
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cpus[:1])
        print(run(threads=8))
        os.sched_setaffinity(0, cpus[:2])
        print(run(threads=8), os.sched_getaffinity(workers()[0]) < set(cpus[:2]))
    """
    assert printed(script) == ["0", "1", "True"]


def test_the_pool_keeps_to_the_cpu_quota(tmp_path):
    container(tmp_path, {"cpu.max": "150000 100000"}, "0::/", [f"/ {V2}"])
    script = f"""
        kpgemm._quota.limit_pool(pathlib.Path({str(tmp_path)!r}))
        print(run(), run(threads=8))
    """
    assert printed(script) == ["0", "0"]


def test_a_child_forked_during_products_gets_its_own_workers():
    script = """
        import signal, threading
        def keep_busy():
            while not done.is_set():
                x @ packed
        done = threading.Event()
        threading.Thread(target=keep_busy).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                os._exit(run(threads=2))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        done.set()
    """
    assert printed(script) == ["1"] * 20


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's control register")
def test_tasks_run_in_the_caller_s_floating_point_mode():
    script = """if True:
        import ctypes, numpy as np, kpgemm
        x, w = np.full((512, 512), 1e-40, np.float32), np.ones((512, 512), np.float32)
        packed = kpgemm.pack_rhs(w)
        print(np.count_nonzero(kpgemm.matmul(x, packed, threads=2)))
        libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(state)
        state[7] |= 0x8040  # MXCSR: flush to zero, and read subnormals as zero
        libm.fesetenv(state)
        print(max(kpgemm.matmul(x, packed, threads=2).view(np.uint32).max() for _ in range(50)))
    """
    assert python("-c", script).stdout.split() == [str(512 * 512), "0"]

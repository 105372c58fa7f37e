"""Runs both Ray examples on a Ray of its own, and writes what it saw to FOLDER/seen.json.

FOLDER holds model.onnx and x.npy. This runs only in a network namespace with nothing but loopback.
"""

import fcntl
import json
import os
import re
import runpy
import signal
import socket
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from ray import serve

EXAMPLES = Path(__file__).parents[2] / "examples"
FOLDER = Path(sys.argv[1])
MODEL, X = FOLDER / "model.onnx", np.load(FOLDER / "x.npy")


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def post(row):
    connection = HTTPConnection("127.0.0.1", 8000, timeout=120)
    connection.request("POST", "/", json.dumps(row))
    response = connection.getresponse()
    return json.load(response) if response.status == 200 else response.status


def post_together(rows):
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(post, rows))


def weight_mappings():
    """For each process that maps the model's data file, the fields of its smaps entries, summed."""
    found = {}
    for smaps in Path("/proc").glob("[0-9]*/smaps"):
        try:
            entries = re.findall(r"model\.onnx\.\w+\.data\n((?:[A-Z].*\n)+)", smaps.read_text())
        except OSError:  # the process has ended
            continue
        for name, size in re.findall(r"(\w+): +(\d+) kB", "".join(entries)):
            fields = found.setdefault(int(smaps.parent.name), {})
            fields[name] = fields.get(name, 0) + (int(size) << 10)
    return found


def worker_logs(session):
    return {
        log.stem.rpartition("-")[2]: log.read_text() for log in session.glob("logs/worker*.err")
    }


def try_serve(session):
    serve.run(runpy.run_path(EXAMPLES / "ray_serve.py")["application"](MODEL))
    seen = {"answers": post_together([[1, 2], *X.tolist()])}
    seen["mappings"], seen["logs"] = weight_mappings(), worker_logs(session)

    victim = min(seen["mappings"])
    os.kill(victim, signal.SIGKILL)
    # Ray fails a request that it had already given to the dead replica, so a client tries again.
    seen["after_kill"] = [
        next((y for y in map(post, [row] * 20) if isinstance(y, list)), None)
        for row in X[:50].tolist()
    ]
    deadline = time.monotonic() + 120
    while len(weight_mappings().keys() - {victim}) < 2 and time.monotonic() < deadline:
        time.sleep(0.2)
    seen["replicas_after_kill"] = list(weight_mappings())
    serve.shutdown()
    return seen


def try_data(session):
    source, scored, earlier = FOLDER / "rows.parquet", FOLDER / "scored", worker_logs(session)
    pq.write_table(pa.table({"row": range(len(X)), "features": X.tolist()}), source)
    sys.argv[1:] = map(str, (MODEL, source, scored))
    runpy.run_path(EXAMPLES / "ray_data.py", run_name="__main__")
    return {
        "scores": np.stack(pq.read_table(scored).sort_by("row")["score"].to_pylist()).tolist(),
        "logs": {pid: log for pid, log in worker_logs(session).items() if pid not in earlier},
    }


def main():
    bring_up_loopback()
    # Ray's socket paths would be too long under FOLDER.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as temp:
        ray.init(
            "local",
            num_cpus=3,
            object_store_memory=200 << 20,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=temp,
        )
        session = Path(temp, "session_latest")
        seen = {"serve": try_serve(session), "data": try_data(session)}
        ray.shutdown()
    (FOLDER / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()

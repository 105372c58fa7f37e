"""The process in which a host runs models, on orders from `check.host`."""

from __future__ import annotations

import importlib
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

from annc_opt.check import wire
from annc_opt.check.budget import release_memory
from annc_opt.check.messages import one_line
from annc_opt.errors import ModelError
from annc_opt.formats import ModelFile
from annc_opt.formats.probes import Probe
from annc_opt.sessions import Arrays, NodeProfile, Session, TensorSpec


class Worker:
    def __init__(self) -> None:
        self._sessions: dict[int, Session] = {}
        self._copies: dict[int, TemporaryDirectory[str]] = {}  # of the models that are probed

    def open(self, key: int, source: ModelFile, threads: int | None, probe: Probe | None) -> float:
        """Load a model. Returns the seconds that took, without the import of its framework."""
        open_session = source.module("host.run").open_session
        start = time.perf_counter()
        if probe:
            self._copies[key] = TemporaryDirectory(dir=Path.cwd())
            folder = Path(self._copies[key].name)
            self._sessions[key] = source.module("host.probes").open_probed(
                source.path, folder, probe
            )
        else:
            self._sessions[key] = open_session(source.path, threads)
        return time.perf_counter() - start

    def close(self, key: int) -> None:
        del self._sessions[key]
        if copy := self._copies.pop(key, None):
            copy.cleanup()
        release_memory()

    def signatures(self, key: int) -> Mapping[str, Mapping[str, TensorSpec]]:
        return self._sessions[key].signatures

    def run(self, key: int, signature: str, inputs: Arrays) -> Arrays:
        return self._sessions[key].run(signature, inputs)

    def time(self, key: int, signature: str, inputs: Arrays, seconds: float) -> list[float]:
        """Call the model for `seconds`, and at least once. Returns the duration of each call."""
        run, durations = self._sessions[key].run, []
        end = time.perf_counter() + seconds
        while True:
            start = time.perf_counter()
            run(signature, inputs)
            now = time.perf_counter()
            durations.append(now - start)
            if now >= end:
                return durations

    def typical_time(self, key: int, signature: str, inputs: Arrays, seconds: float) -> float:
        """Estimate the seconds that one call takes in a session with one thread.

        On a busy machine the clock overstates that, so the CPU time is taken where it is less.
        """
        start = time.process_time()
        durations = sorted(self.time(key, signature, inputs, seconds))
        return min(durations[len(durations) // 4], (time.process_time() - start) / len(durations))

    def memory(self) -> tuple[int, int]:
        status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        return int(status["VmHWM"]) * 1024, int(status["RssAnon"]) * 1024

    def profile(
        self, source: ModelFile, signature: str, inputs: Arrays, is_timed: bool
    ) -> list[NodeProfile]:
        steps: list[NodeProfile] = source.module("host.work").profile(
            source.path, signature, inputs, is_timed
        )
        release_memory()
        return steps


def serve(connection: Connection) -> None:
    """Answer each (method, arguments) with (result, failure), until the other end closes."""
    worker = Worker()
    while True:
        try:
            method, arguments = wire.receive(connection)
        except EOFError:
            return
        try:
            wire.send(connection, (getattr(worker, method)(*arguments), None))
        except ModelError as error:
            wire.send(connection, (None, error))
        except Exception as error:  # frameworks raise classes of their own for a bad model or input
            wire.send(connection, (None, one_line(error)))
        del arguments


if __name__ == "__main__":
    descriptor, module = sys.argv[1:]
    # Importing the framework now lets several hosts start side by side. If the import fails, it
    # fails again on the first order, which reports it.
    with suppress(ImportError):
        importlib.import_module(module)
    serve(Connection(int(descriptor)))

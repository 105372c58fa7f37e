"""Runs ONNX Runtime or TensorFlow in a child process.

A framework reads ANNC_FLAGS once, when it is imported, so each setting needs a process of its own.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from annc_opt.formats import Source
from annc_opt.products import Arrays, ModelError, Step, TensorSpec
from annc_opt.trace import Call, parse_trace

STOCK: Mapping[str, str] = {"ANNC_FLAGS": "--layout-matmul=false"}
ROUTED: Mapping[str, str] = {"ANNC_FLAGS": "--layout-matmul"}
TRACED: Mapping[str, str] = {**ROUTED, "KPGEMM_VERBOSE": "2"}

_WORKER = (sys.executable, "-P", "-m", f"{__package__}.worker")
_keys = itertools.count()


class HostError(ModelError):
    """The framework refused a model or its inputs."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(f"{subject}: {cause}")
        self.cause = cause


@dataclass
class Host:
    """A running child process. Its stderr goes to `_log`."""

    _process: subprocess.Popen[bytes]
    _connection: Connection
    _log: IO[str]

    def call(self, subject: str, method: str, *arguments: object) -> Any:
        """Call a method of `Worker`. `subject` begins the message of any error."""
        try:
            self._connection.send((method, arguments))
            result, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            last_words = "".join(self._log.read().strip().splitlines()[-1:])
            raise ModelError(
                f"{subject}: the process ended with status {status}. {last_words}"
            ) from None
        if failure is None:
            return result
        raise failure if isinstance(failure, ModelError) else HostError(subject, failure)

    def take_trace(self) -> list[Call]:
        """Return the calls that KPGEMM has traced since the last time that this was called."""
        return parse_trace(self._log.read())

    def open(self, source: Source, threads: int | None = None) -> RemoteSession:
        key = next(_keys)
        subject = f"{source.name}: {source.host} cannot load it"
        seconds = self.call(subject, "open", key, source.absolute(), threads)
        return RemoteSession(self, source, key, seconds)

    def wait_until_ready(self) -> None:
        self.memory()

    def memory(self) -> tuple[int, int]:
        """Return the peak resident bytes, and the bytes now held that no process can share."""
        peak, private = self.call("measuring memory", "memory")
        return peak, private

    def profile(self, source: Source, signature: str, inputs: Arrays) -> list[Step]:
        subject = f"{source.name}: {source.host} cannot profile it"
        steps: list[Step] = self.call(subject, "profile", source.absolute(), signature, inputs)
        return steps


@dataclass
class RemoteSession:
    """A model that a host has loaded."""

    host: Host
    source: Source
    _key: int
    load_seconds: float

    @cached_property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        signatures: Mapping[str, Mapping[str, TensorSpec]] = self._call("signatures")
        if not signatures:
            raise ModelError(f"{self.source.name}: has no signature to run")
        return signatures

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        outputs: Arrays = self._call("run", signature, inputs)
        return outputs

    def time(self, signature: str, inputs: Arrays, seconds: float) -> list[float]:
        durations: list[float] = self._call("time", signature, inputs, seconds)
        return durations

    def typical_time(self, signature: str, inputs: Arrays, seconds: float) -> float:
        return float(self._call("typical_time", signature, inputs, seconds))

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: object) -> Any:
        subject = f"{self.source.name}: {self.source.host} cannot run it"
        return self.host.call(subject, method, self._key, *arguments)


@contextmanager
def started(source: Source, variables: Mapping[str, str]) -> Iterator[Host]:
    """Start the source's framework with these environment variables, and kill it afterwards.

    It works in an empty folder, since a model may write to a path that we made up as an input.
    """
    environment = {k: v for k, v in os.environ.items() if k not in TRACED}
    environment.update(variables, CUDA_VISIBLE_DEVICES="-1")
    if paths := environment.get("PYTHONPATH"):
        absolute = (str(Path(path).absolute()) for path in paths.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    ours, theirs = Pipe()
    with tempfile.TemporaryDirectory(prefix="annc-host-") as folder, ours:
        log = Path(folder, "log")
        with log.open("wb") as output, theirs:
            process = subprocess.Popen(
                [*_WORKER, str(theirs.fileno()), f"{source.package}.host.run"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=output,
                cwd=folder,
                env=environment,
            )
        try:
            with log.open(encoding="utf-8", errors="replace") as reader:
                yield Host(process, ours, reader)
        finally:
            process.kill()
            process.wait()

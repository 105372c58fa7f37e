"""Runs ONNX Runtime or TensorFlow in a child process, and stops it if it passes its budget.

A framework reads ANNC_FLAGS once, when it is imported, so each setting needs a process of its own.
"""

from __future__ import annotations

import itertools
import mmap
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from annc_opt.check import wire
from annc_opt.check.budget import Budget, size_of
from annc_opt.check.messages import listed
from annc_opt.errors import ModelError
from annc_opt.formats import ModelFile
from annc_opt.formats.probes import Probe
from annc_opt.sessions import Arrays, NodeProfile, TensorSpec
from annc_opt.trace import TracedCall, parse_trace

STOCK: Mapping[str, str] = {"ANNC_FLAGS": "--layout-matmul=false"}
ROUTED: Mapping[str, str] = {"ANNC_FLAGS": "--layout-matmul"}
TRACED: Mapping[str, str] = {**ROUTED, "KPGEMM_VERBOSE": "2"}

_WORKER = (sys.executable, "-P", "-m", f"{__package__}.worker")
_WATCH_SECONDS = 0.01
_IMPORT_SECONDS = 60  # that a new worker gets on top of its first call's limit
# How the frameworks say that the system refused them memory, as it does under `ulimit -d`.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|(Failed|Unable) to allocate|OOM when|MemoryError")
_keys = itertools.count()


class HostError(ModelError):
    """The framework refused a model or its inputs."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(f"{subject}: {cause}")
        self.cause = cause


class LimitError(HostError):
    """A call needed more memory or time than it may have."""


class _Process:
    """A worker. It runs in an empty folder, since a model may write to a path that we made up."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="annc-host-")
        self.connection, theirs = Pipe()
        log = Path(self._folder.name, "log")
        with log.open("wb") as output, theirs:
            self._child = subprocess.Popen(
                [*_WORKER, str(theirs.fileno()), module],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=output,
                cwd=self._folder.name,
                env=environment,
            )
        self.log = log.open(encoding="utf-8", errors="replace")
        self._grace_seconds = _IMPORT_SECONDS

    def await_answer(self, budget: Budget) -> str | None:
        """Wait until there is an answer to read, or else return the limit that was passed."""
        start, before = time.monotonic() + self._grace_seconds, self._held_bytes()
        self._grace_seconds = 0
        while not self.connection.poll(_WATCH_SECONDS):
            if excess := budget.excess(self._held_bytes(), before, time.monotonic() - start):
                return excess
        return None

    def last_words(self) -> str:
        status = self._child.wait()
        last_line = "".join(self.log.read().strip().splitlines()[-1:])
        return f"the process ended with status {status}. {last_line}"

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        self.connection.close()
        self.log.close()
        self._folder.cleanup()

    def _held_bytes(self) -> int:
        """Its memory in use, without mapped files, which the system can drop at any time."""
        _, resident, mapped, *_ = Path(f"/proc/{self._child.pid}/statm").read_text().split()
        return (int(resident) - int(mapped)) * mmap.PAGESIZE


class Host:
    """A framework in a worker process. A worker that passes its budget is replaced by a new one."""

    def __init__(self, source: ModelFile, variables: Mapping[str, str]) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in TRACED}
        environment.update(variables, CUDA_VISIBLE_DEVICES="-1")
        if paths := environment.get("PYTHONPATH"):
            absolute = (str(Path(path).absolute()) for path in paths.split(os.pathsep))
            environment["PYTHONPATH"] = os.pathsep.join(absolute)
        self._model_bytes = size_of(source)
        self._command = f"{source.package}.host.run", environment
        self._process = _Process(*self._command)
        self.loaded: set[int] = set()  # the keys of the sessions that the worker holds

    def call(
        self,
        subject: str,
        method: str,
        *arguments: object,
        inputs: Arrays | None = None,
        is_frugal: bool = False,
        extra_seconds: float = 0,
    ) -> Any:
        """Call a method of `Worker`. `subject` begins the message of any error.

        `inputs` are those that it runs a model on, which add to its budget.
        """
        input_bytes = sum(array.nbytes for array in (inputs or {}).values())
        budget = Budget.of(self._model_bytes, input_bytes, is_frugal)
        budget = replace(budget, seconds=budget.seconds + extra_seconds)
        try:
            wire.send(self._process.connection, (method, arguments))
            excess = self._process.await_answer(budget)
            result, failure = (None, None) if excess else wire.receive(self._process.connection)
        except (EOFError, ConnectionError):
            cause = self._process.last_words()
            self._restart()
            raise ModelError(f"{subject}: {cause}") from None
        if excess:
            self._restart()
        elif isinstance(failure, str) and _OUT_OF_MEMORY.search(failure):
            excess = "the memory that the system allows; free some"
        if excess:
            raise LimitError(subject, _passed_limit(excess, inputs))
        if failure is None:
            return result
        raise failure if isinstance(failure, ModelError) else HostError(subject, failure)

    def take_trace(self) -> list[TracedCall]:
        """Return the calls that KPGEMM has traced since the last time that this was called."""
        return parse_trace(self._process.log.read())

    def open(
        self, source: ModelFile, threads: int | None = None, probe: Probe | None = None
    ) -> RemoteSession:
        return RemoteSession(self, source, threads, probe)

    def wait_until_ready(self) -> None:
        self.memory()

    def memory(self) -> tuple[int, int]:
        """Return the peak resident bytes, and the bytes now held that no process can share."""
        peak, private = self.call("measuring memory", "memory")
        return peak, private

    def profile(
        self, source: ModelFile, signature: str, inputs: Arrays, is_timed: bool = False
    ) -> list[NodeProfile]:
        subject = f"{source.name}: {source.host} cannot profile it"
        steps: list[NodeProfile] = self.call(
            subject, "profile", source.absolute(), signature, inputs, is_timed, inputs=inputs
        )
        return steps

    def close(self) -> None:
        self._process.stop()
        self.loaded.clear()

    def _restart(self) -> None:
        self.close()
        self._process = _Process(*self._command)


class RemoteSession:
    """A model that a host has loaded. It is loaded again if the host's worker was replaced."""

    def __init__(
        self, host: Host, source: ModelFile, threads: int | None, probe: Probe | None
    ) -> None:
        self.host, self.source = host, source
        self._key = next(_keys)
        self._settings = source.absolute(), threads, probe
        self.load_seconds = self._load()

    def __enter__(self) -> RemoteSession:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After Ctrl-C the worker may still be busy, and it is about to be stopped anyway.
        if error_type is None or issubclass(error_type, ModelError):
            self.close()

    @cached_property
    def signatures(self) -> Mapping[str, Mapping[str, TensorSpec]]:
        signatures: Mapping[str, Mapping[str, TensorSpec]] = self._call("signatures")
        if not signatures:
            raise ModelError(f"{self.source.name}: has no signature to run")
        return signatures

    def run(self, signature: str, inputs: Arrays, is_frugal: bool = False) -> Arrays:
        """`is_frugal` gives up early, for a caller that can try a smaller request."""
        outputs: Arrays = self._call("run", signature, inputs, inputs=inputs, is_frugal=is_frugal)
        return outputs

    def time(self, signature: str, inputs: Arrays, seconds: float) -> list[float]:
        durations: list[float] = self._call(
            "time", signature, inputs, seconds, inputs=inputs, extra_seconds=seconds
        )
        return durations

    def typical_time(self, signature: str, inputs: Arrays, seconds: float) -> float:
        return float(self._call("typical_time", signature, inputs, seconds, inputs=inputs))

    def close(self) -> None:
        if self._key in self.host.loaded:
            self._call("close")
            self.host.loaded.remove(self._key)

    def _load(self) -> float:
        subject = f"{self.source.name}: {self.source.host} cannot load it"
        seconds = self.host.call(subject, "open", self._key, *self._settings)
        self.host.loaded.add(self._key)
        return float(seconds)

    def _call(self, method: str, *arguments: object, **limits: Any) -> Any:
        if self._key not in self.host.loaded:
            self._load()
        subject = f"{self.source.name}: {self.source.host} cannot run it"
        return self.host.call(subject, method, self._key, *arguments, **limits)


@contextmanager
def started(source: ModelFile, variables: Mapping[str, str]) -> Iterator[Host]:
    """Start the source's framework with these environment variables, and kill it afterwards."""
    with closing(Host(source, variables)) as host:
        yield host


def _passed_limit(excess: str, inputs: Arrays | None) -> str:
    if inputs is None:
        return f"it passed {excess}"
    shapes = listed([f"{name} {list(array.shape)}" for name, array in inputs.items()])
    return f"the run on {shapes or 'no inputs'} passed {excess}, or use smaller inputs"

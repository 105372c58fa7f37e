"""TensorFlow in a long-lived process of its own, since it reads ANNC_FLAGS once, on import."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import Any, NamedTuple

from support import parse_trace

HAS_XLA = tuple(map(int, version("tensorflow").split(".")[:2])) >= (2, 20)


class Outcome(NamedTuple):
    value: Any
    stderr: str

    @property
    def hosts(self):
        """The host of each product that KPGEMM ran."""
        return [call.host for call in parse_trace(self.stderr)]

    @property
    def warnings(self):
        return [line for line in self.stderr.splitlines() if line.startswith("kpgemm: ")]


class Host:
    """`host.name(...)` calls that function of scenarios.py, and gives its Outcome."""

    def __init__(self, folder, env):
        log = folder / "stderr"
        log.touch()
        self._log = log.open()
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _start, (log, env))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.shutdown()
        self._log.close()

    def __getattr__(self, name):
        def call(*args, **options):
            self._log.read()
            value = self._process.submit(_call, name, args, options).result()
            return Outcome(value, self._log.read())

        return call


def _start(log, env):
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), sys.__stderr__.fileno())


def _call(name, args, options):
    try:
        return getattr(importlib.import_module("tf_runtime.scenarios"), name)(*args, **options)
    except Exception as error:
        # TensorFlow's own errors would make the test process import it.
        raise RuntimeError(f"{type(error).__name__}: {error}") from error

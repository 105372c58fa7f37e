"""What a suite measures: a model, its requests, and who else runs it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import annc_opt
from benchmarks import cache, hosts, machine
from benchmarks.hosts import Entry, Feeds
from benchmarks.peers import Peers
from benchmarks.timing import race

USUAL_PRECISIONS = ("f32", *["bf16"] * machine.has_bf16(), "int16", "int8")


def optimized(model: Path, precision: str) -> Entry:
    """The model after `all`. That is made once in a run, for every suite and thread count."""
    output = cache.derived(f"{cache.digest(model)}-{precision}{model.suffix}")
    if not output.exists():
        annc_opt.optimize(model, output, passes=["all"], precision=precision)
    return Entry(output, hosts.tensorflow if model.is_dir() else hosts.ort_on_kpgemm)


@dataclass
class Subject:
    """The original runs twice, as "original" and "twin", and ours under each precision's name."""

    model: Path  # an ONNX file or a SavedModel
    requests: Mapping[str, Feeds]  # under their titles in the tables
    peers: Peers | None = None
    precisions: Sequence[str] = USUAL_PRECISIONS
    others: Mapping[str, Entry] = field(default_factory=dict)  # more contestants, by name
    outputs: int = 1  # how many of the first outputs the error covers
    is_predicted: bool = False  # whether `annc-opt inspect` is asked for its prediction

    def measure(self, threads: int) -> Iterator[dict]:
        """One case for each request, with every contestant's seconds and error."""
        stock = Entry(self.model, hosts.tensorflow if self.model.is_dir() else hosts.ort)
        ours = {precision: optimized(self.model, precision) for precision in self.precisions}
        entries = {"original": stock, "twin": stock, **ours, **self.others}
        loaded: dict[str, hosts.Loaded] = {}
        for title, request in self.requests.items():
            case, finalists = {"title": title}, {}
            if self.is_predicted and threads == 1:
                case["predicted"] = _predicted_gains(self.model, request)
            if self.peers:
                case["trial"] = self.peers.trial(request, self.outputs)
                finalists = self.peers.finalists(case["trial"])
            contestants = {}
            for mode, (file, host) in (entries | finalists).items():
                if mode not in loaded:
                    loaded[mode] = host(file, threads)
                contestants[mode] = loaded[mode](request)
            calls = {mode: each.call for mode, each in contestants.items()}
            seconds = race(calls, threads, caller_works=not self.model.is_dir())
            expected = contestants["original"].answers[: self.outputs]
            error = {
                mode: hosts.error(each.answers, expected) for mode, each in contestants.items()
            }
            yield case | {"seconds": seconds, "error": error}


def _predicted_gains(model: Path, request: Feeds) -> dict[str, float] | None:
    """None if `inspect` fails, which says why on stderr."""
    np.savez(inputs := cache.derived("request.npz"), **request)
    options = ["--inputs", inputs, "--precision", "f32", "--precision", "int8", "--json"]
    command = [sys.executable, "-P", "-m", "annc_opt", "inspect", model, *options]
    # It then measures the machine once in this run, and not on some earlier and busier day.
    environment = os.environ | {"XDG_CACHE_HOME": str(cache.derived("cache"))}
    ran = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=False)
    return None if ran.returncode else json.loads(ran.stdout)["summary"]["gains"]

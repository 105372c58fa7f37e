"""A model that is ready to be timed in one host, with the answer that it gives there."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import hosts
from benchmarks.hosts import Feeds
from benchmarks.timing import Call


class Contestant(NamedTuple):
    call: Call
    answer: np.ndarray  # the model's first output


def in_ort(model: Path, feeds: Feeds, threads: int, *, is_ours: bool = False) -> Contestant:
    if is_ours:
        session = hosts.our_session(model, threads)
    else:
        session = hosts.open_session(model, hosts.session_options(threads))
    return Contestant(hosts.bound_call(session, feeds), session.run(None, feeds)[0])


def in_openvino(model: Path, feeds: Feeds, threads: int, precision: str) -> Contestant:
    call = hosts.openvino_call(model, feeds, threads, precision)
    return Contestant(call, next(iter(call().values())).copy())


def in_tensorflow(model: Path, feeds: Feeds, threads: int) -> Contestant:
    from benchmarks.tensorflow_models import Served

    call = Served(model, threads).bind(feeds)
    return Contestant(call, call()[0])

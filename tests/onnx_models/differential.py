"""Compares a model after `all` with its original in the host, on unusual requests too."""

import collections
import contextlib
import faulthandler
import itertools
import math
import os
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx_models.harness import HostError
from support.answers import difference, expected

import annc_opt

_LEVELS = onnxruntime.GraphOptimizationLevel
_SIZES = (0, 1, 1, 1, 2, 2, 3, 4, 7)


def with_placeholder_names(model):
    """Some exporters call every free axis "?", or give it a size of -1."""
    for declared in (*model.graph.input, *model.graph.output):
        for axis in declared.type.tensor_type.shape.dim:
            if not axis.HasField("dim_value"):
                axis.dim_param = "?"


def with_negative_sizes(model):
    for declared in model.graph.input:
        for axis in declared.type.tensor_type.shape.dim:
            if not axis.HasField("dim_value"):
                axis.dim_value = -1


def resized(model, feed, numbers):
    """The request with other sizes for its free axes. Namesakes mostly change together."""
    sizes = collections.defaultdict(
        lambda: numbers.choice(_SIZES) if numbers.random() < 0.6 else -1
    )
    feed = dict(feed)
    for declared in (each for each in model.graph.input if each.name in feed):
        for position, axis in enumerate(declared.type.tensor_type.shape.dim):
            array, size = feed[declared.name], sizes[axis.dim_param or (declared.name, position)]
            if not axis.HasField("dim_value") and array.shape[position]:
                size = 1 if numbers.random() < 0.1 else size if size >= 0 else array.shape[position]
                feed[declared.name] = array.take(np.arange(size), position, mode="wrap")
    return feed


def _session(path, level):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = level
    return onnxruntime.InferenceSession(str(path), options)


def _survived(sessions, feeds):
    """Some of the host's own ops end the process on an empty tensor, so a copy of it goes first."""
    if not (child := os.fork()):
        faulthandler.disable()
        for session, feed in itertools.product(sessions, feeds):
            with contextlib.suppress(Exception):
                session.run(None, feed)
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        return feeds
    return [feed for feed in feeds if len(feeds) > 1 and _survived(sessions, [feed])]


def _run_routed(bench, path, feeds):
    """The outputs or the error for each request, and all the KPGEMM calls."""
    try:
        return bench.routed.run(path, feeds)
    except HostError as error:
        if len(feeds) <= 1:
            return [error] * len(feeds), []
    runs = [_run_routed(bench, path, [feed]) for feed in feeds]
    return [answer for (answer,), _ in runs], [call for _, calls in runs for call in calls]


def compare(bench, model, feeds, numbers):
    """Returns the layout field of each KPGEMM call, and the number of requests compared."""
    source = bench.save(model)
    try:
        # The host's optimizer changes some answers itself. Either of its answers will do.
        originals = [
            _session(source, each) for each in (_LEVELS.ORT_ENABLE_ALL, _LEVELS.ORT_DISABLE_ALL)
        ]
    except Exception:
        return [], 0
    feeds = _survived(originals, feeds)
    cases = [
        (feed, [expected(partial(each.run, None), feed, numbers) for each in originals])
        for feed in feeds
    ]
    cases = [(feed, answers) for feed, answers in cases if all(answers)]
    report = annc_opt.optimize(source, path := bench.new_path(), passes="all")
    unrouted = _session(path, _LEVELS.ORT_ENABLE_ALL)
    all_routed, calls = _run_routed(bench, path, [feed for feed, _ in cases])
    layouts = [call.layout for call in calls]
    for (feed, answers), routed in zip(cases, all_routed, strict=True):
        request = f"{source}, on { ({name: each.shape for name, each in feed.items()}) }"
        if isinstance(routed, HostError):
            # One key beside a mask for several is a malformed request, which einsum stretches.
            assert str(routed).endswith("x1 scores"), f"{request}, with the flag: {routed}"
            continue
        try:
            plain = unrouted.run(None, feed)
        except Exception as error:
            raise AssertionError(f"{request}, without the flag: {error}") from None
        for flag, got in ("with", routed), ("without", plain):
            differences = [difference(got, each) for each in answers]
            assert not all(differences), f"{request}, {flag} the flag: {differences[0]}"
    has_calls = any(node.domain == "kpgemm" for node in onnx.load(path).graph.node)
    is_full = any(math.prod(x.size for x in feed.values()) for feed, _ in cases)
    assert layouts or not (has_calls and is_full), f"{source}: KPGEMM never ran for {report}"
    return layouts, len(cases)

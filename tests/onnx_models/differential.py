"""Compares a model after `all` with its original in the host, on unusual requests too."""

import collections
import math
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx_models.harness import HostError

import annc_opt

_LEVELS = onnxruntime.GraphOptimizationLevel
_SIZES = (0, 1, 1, 1, 2, 2, 3, 4, 7)
_JITTER = 2e-6  # a few roundings of float32
_JITTERED_RUNS = 4


class Expected(NamedTuple):
    """One way in which the host answers, and how far rounding alone moves each value."""

    outputs: list
    slack: list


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
    # The host's Einsum ends the process on an empty operand.
    choices = _SIZES[any(node.op_type == "Einsum" for node in model.graph.node) :]
    sizes = collections.defaultdict(
        lambda: numbers.choice(choices) if numbers.random() < 0.6 else -1
    )
    feed = dict(feed)
    for declared in (each for each in model.graph.input if each.name in feed):
        for position, axis in enumerate(declared.type.tensor_type.shape.dim):
            array, size = feed[declared.name], sizes[axis.dim_param or (declared.name, position)]
            if not axis.HasField("dim_value") and array.shape[position]:
                size = 1 if numbers.random() < 0.1 else size if size >= 0 else array.shape[position]
                feed[declared.name] = array.take(np.arange(size), position, mode="wrap")
    return feed


def with_outlier(feed, numbers, largest):
    """The request with one very large value in its first input."""
    name, array = next(iter(feed.items()))
    array = array.copy()
    array.flat[numbers.integers(array.size)] = numbers.choice([-9999, 1e6, -1e12, largest])
    return {**feed, name: array}


def _session(path, level):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = level
    return onnxruntime.InferenceSession(str(path), options)


def _jittered(array, numbers):
    if array.dtype.kind != "f":
        return array
    noise = 1 + _JITTER * numbers.standard_normal(array.shape)
    is_mask = np.abs(array) > 1e30
    return np.where(is_mask | np.isin(array, (-1e4, -1e9)), array, array * noise).astype(
        array.dtype
    )


def _expected(session, feed, numbers):
    """None if the original refuses the request."""
    try:
        outputs = session.run(None, feed)
    except Exception:
        return None
    slack = [np.zeros(each.shape) for each in outputs]
    for _ in range(_JITTERED_RUNS):
        moved = session.run(None, {name: _jittered(x, numbers) for name, x in feed.items()})
        slack = [
            np.maximum(s, np.abs(a - b)) for s, a, b in zip(slack, moved, outputs, strict=True)
        ]
    return Expected(outputs, slack)


def _difference(got, expected, tolerance):
    """Each value is held to its own size and to the usual one, so no outlier hides an error."""
    for position, (a, b, slack) in enumerate(zip(got, *expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"output {position} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        is_judged = np.isfinite(b) & np.isfinite(slack)
        usual = np.quantile(np.abs(b[is_judged]), 0.5) if is_judged.any() else 0
        limit = tolerance * (np.abs(b) + usual + 1) + 30 * slack
        if (is_wrong := is_judged & ~(np.abs(a - b) <= limit)).any():
            return f"output {position} has {a[is_wrong][:4]} for {b[is_wrong][:4]}"
    return None


def _run_routed(bench, path, feeds):
    """The outputs or the error for each request, and all the KPGEMM calls."""
    try:
        return bench.routed.run(path, feeds)
    except HostError as error:
        if len(feeds) <= 1:
            return [error] * len(feeds), []
    runs = [_run_routed(bench, path, [feed]) for feed in feeds]
    return [answer for (answer,), _ in runs], [call for _, calls in runs for call in calls]


def compare(bench, model, feeds, numbers, tolerance=1e-4):
    """Returns the layout field of each KPGEMM call, and the number of requests compared."""
    source = bench.save(model)
    try:
        # The host's optimizer changes some answers itself. Either of its answers will do.
        originals = [
            _session(source, each) for each in (_LEVELS.ORT_ENABLE_ALL, _LEVELS.ORT_DISABLE_ALL)
        ]
    except Exception:
        return [], 0
    with np.errstate(all="ignore"):
        cases = [(feed, [_expected(each, feed, numbers) for each in originals]) for feed in feeds]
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
            with np.errstate(all="ignore"):
                differences = [_difference(got, each, tolerance) for each in answers]
            assert not all(differences), f"{request}, {flag} the flag: {differences[0]}"
    has_calls = any(node.domain == "kpgemm" for node in onnx.load(path).graph.node)
    is_full = any(math.prod(x.size for x in feed.values()) for feed, _ in cases)
    assert layouts or not (has_calls and is_full), f"{source}: KPGEMM never ran for {report}"
    return layouts, len(cases)

"""Checks a model after fuse_transformer."""

import collections

import numpy as np
import onnx
from onnx_models.harness import assert_close, is_valid, run_stock

from annc_opt.findings import Fusion, Skip

BOTH = ("fuse_transformer", "layout_matmul")


def fusions(result):
    return collections.Counter(each.kind for each in result.findings if isinstance(each, Fusion))


def details(result, kind):
    return [
        each.details for each in result.findings if isinstance(each, Fusion) and each.kind == kind
    ]


def refusals(result):
    return [
        each.reason for each in result.findings if isinstance(each, Skip) and each.kind != "matmul"
    ]


def traced(calls):
    """How often each kind of op ran, other than products."""
    kinds = (
        kind
        for call in calls
        for kind in ("attention", "norm", "rotary", "gate")
        if kind in call.layout
    )
    return collections.Counter(kinds)


def check(bench, model, feeds, names=BOTH, tolerance=2e-5, oracle=None):
    """The answers with the flag on, with it off and after unpacking; and that each fusion ran."""
    result = bench.optimize(model, names=names)
    expected = run_stock(oracle or result.source, feeds, optimize=False)
    answers, calls = bench.routed.run(result.path, feeds)
    made = fusions(result)
    del made["merged products"]
    assert traced(calls) == {kind: count * len(feeds) for kind, count in made.items()}
    assert_close(answers, expected, tolerance)
    assert_close(run_stock(result.path, feeds), expected, tolerance)
    plain = bench.unpack(result.path)
    assert not any(node.domain == "kpgemm" for node in onnx.load(plain).graph.node)
    assert_close(run_stock(plain, feeds), expected, tolerance)
    assert is_valid(result.path) or not is_valid(result.source)
    return result


def transformer_feed(path, batch, length, past=0, seed=0):
    """Inputs for a model of benchmarks/exports.py. Later sequences end in padding."""
    numbers, feed = np.random.default_rng(seed), {}
    sizes = {
        "batch_size": batch,
        "sequence_length": length,
        "decoder_sequence_length": max(length - 2, 1),
        "past_sequence_length": past,
        "total_sequence_length": past + length,
    }
    for declared in onnx.load(path, load_external_data=False).graph.input:
        name, kind = declared.name, declared.type.tensor_type
        shape = [axis.dim_value or sizes[axis.dim_param] for axis in kind.shape.dim]
        if kind.elem_type == onnx.TensorProto.FLOAT:
            values = numbers.standard_normal(shape)
        elif name == "position_ids":
            values = np.arange(past, past + length)
        elif name.endswith("input_ids"):
            values = numbers.integers(2, 90, shape)
        else:
            values = np.arange(shape[1]) < np.maximum(shape[1] - np.arange(batch), 1)[:, None]
        feed[name] = np.broadcast_to(values, shape).astype(
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
    return feed

"""Attention in int8, int16 and bf16. tests/c/ tries each kernel at every edge."""

from dataclasses import replace

import numpy as np
import pytest
from gemm.arrays import normal
from support.transformer_ops import CASES

from kpgemm.shared import ops as tagged
from kpgemm.shared import runtime
from kpgemm.shared.ops.attention import Attention, Step
from kpgemm.shared.ops.heads import Heads

LOWEST = float(np.finfo(np.float32).min)
LIMITS = {"int8": 2e-2, "int16": 1e-3, "bf16": 6e-3}
ATTENTIONS = {name: case for name, case in CASES.items() if isinstance(case.op, Attention)}


@pytest.fixture(params=LIMITS)
def op(request):
    operands = (Heads(index, "bhld") for index in range(3))
    return Attention(2, 2, 64, 64, *operands, "bhld", 0.125, precision=request.param)


def operands(length, batch=1):
    return list(normal(3, batch, 2, length, 64).copy())


def exactly(op, *inputs):
    return tagged.run(replace(op, precision="f32"), *inputs)


def error(op, *inputs):
    expected = exactly(op, *inputs).astype(np.float64)
    return np.linalg.norm(tagged.run(op, *inputs) - expected) / np.linalg.norm(expected)


def test_the_tag_is_of_version_4(op):
    spec = op.tags["spec"]
    assert (spec[:3], spec.rpartition(",")[2]) == ("v4,", f"precision={op.precision}")
    assert tagged.parse(op.tags) == op
    for damaged in (op.spec_in(3), spec.replace(op.precision, "f32")):
        with pytest.raises(ValueError, match="damaged"):
            tagged.parse({"spec": damaged})


@pytest.mark.parametrize("length", [2, 5, 300])
def test_it_rounds_at_any_length_where_the_cpu_gains(op, length):
    found = error(op, *operands(length))
    assert found < LIMITS[op.precision]
    assert (found > 1e-5) == (runtime.attention_gain(op.precision) > 1)


def test_one_query_runs_in_float32(op):
    q, k, v = operands(100)
    assert error(op, q[:, :, :1].copy(), k, v) == 0


@pytest.mark.parametrize("case", ATTENTIONS.values(), ids=ATTENTIONS)
def test_masks_and_odd_values_keep_their_meaning(op, case):
    got = tagged.run(replace(case.op, precision=op.precision), *case.inputs)
    np.testing.assert_allclose(got, case.expected, rtol=0, atol=6 * LIMITS[op.precision])


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("is_shown", [slice(37), slice(130, None), slice(None, None, 3)], ids=str)
def test_hidden_keys_and_other_queries_have_no_effect(op, fill, is_shown):
    op, bias = replace(op, steps=(Step("bias"),)), np.full(200, fill, np.float32)
    bias[is_shown] = 0
    plain = operands(200)
    loud = [np.where(bias[:, None] == 0, x, 40 * x + 9) for x in plain]
    a, b = (tagged.run(op, *inputs, bias)[:, :, is_shown] for inputs in (plain, loud))
    np.testing.assert_array_equal(a, b)


def test_a_value_whose_weight_is_zeroed_has_no_effect(op):
    op = replace(op, steps=(Step("keep", -1.0, zeroes=True),))
    (q, k, v), keep = operands(50), np.arange(50) < 30
    loud = np.where(keep[:, None], v, 1e4 * v)
    np.testing.assert_array_equal(tagged.run(op, q, k, v, keep), tagged.run(op, q, k, loud, keep))


@pytest.mark.parametrize("length", [2, 3, 17, 64, 131])
def test_later_tokens_the_batch_and_the_threads_have_no_effect(op, length):
    op, whole = replace(op, steps=(Step("causal", -np.inf),)), operands(301, batch=2)
    alone = tagged.run(op, *(x[1:, :, :length].copy() for x in whole), threads=1)
    np.testing.assert_array_equal(alone, tagged.run(op, *whole, threads=5)[1:, :, :length])


@pytest.mark.parametrize("steps", [(), (Step("times", 4096.0),)], ids=["scale", "step"])
def test_keys_with_a_large_common_part_are_not_blurred(op, steps):
    """Some decoders add a bias of several hundred to their keys."""
    op = replace(op, steps=steps, scale=op.scale / (4096 if steps else 1))
    q, k, v = operands(150)
    assert error(op, q, k + 300 * normal(64), v) < LIMITS[op.precision]


@pytest.mark.parametrize("size", [1e-30, 1e30, 3e37])
def test_operands_may_be_of_any_size(op, size):
    q, k, v = operands(70)
    assert error(op, q, k, v * size) < LIMITS[op.precision]
    assert error(op, q / size, k * size, v) < LIMITS[op.precision]

"""A decoder's attention: its bounds, what an answer may depend on, and what it refuses."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gemm.arrays import assert_in_bounds, guarded, machine_isas, normal
from numpy.testing import assert_array_equal
from support import python

from kpgemm.shared import ops
from kpgemm.shared.ops.attention import PRECISIONS
from kpgemm.shared.ops.cached_attention import CachedAttention

OP = CachedAttention(4, 2, 10, 0.25, packed=True, past=True, rotary=True)
LAST_KEYS, TOTAL = 3, 4


def inputs_of(op, new, room, keys):
    batch, total = len(keys), max(keys)
    angles = normal(total, op.size // 2 - 1)
    return [
        normal(batch, new, (op.heads + 2 * op.kv_heads) * op.size),
        *normal(2, batch, op.kv_heads, room, op.size),
        np.int32(keys) - 1,
        np.int32([total]),
        np.cos(angles),
        np.sin(angles),
    ]


def by_the_formulas(op, x, past_k, past_v, last_keys, total, cos, sin):
    """In float64."""
    (batch, new, _), half = x.shape, cos.shape[1]
    x = x.reshape(batch, new, -1, op.size).swapaxes(1, 2).astype(np.float64)
    cache = np.zeros((2, batch, op.kv_heads, max(past_k.shape[2], total[0]), op.size))
    y = np.zeros((batch, new, op.heads, op.size))
    for row, keys in enumerate(last_keys + 1):
        past = 0 if total == new else keys - new
        turned, own = x[row, : -op.kv_heads], np.arange(past, past + new)
        pairs = (turned[..., :half] + 1j * turned[..., half : 2 * half]) * (cos + 1j * sin)[own]
        turned[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], -1)
        cache[:, row, :, :past] = past_k[row, :, :past], past_v[row, :, :past]
        cache[:, row, :, past : past + new] = np.split(x[row, op.heads :], 2)
        k, v = cache[:, row, :, :keys].repeat(op.heads // op.kv_heads, 1)
        back = own[:, None] - np.arange(keys)
        weights = np.exp(x[row, : op.heads] @ k.swapaxes(1, 2) * op.scale)
        weights *= (back >= 0) & (back < (op.window or np.inf))
        y[row] = (weights @ v / weights.sum(-1, keepdims=True).clip(1e-99)).swapaxes(0, 1)
    return y.reshape(batch, new, -1), *cache


def check_edges():
    steps = [(1, 0, [1]), (1, 8, [9, 2]), (3, 200, [150]), (70, 140, [210]), (300, 0, [300, 1, 99])]
    for window in (0, 1, 5, 130):
        for precision, tolerance in (("f32", 1e-5), ("int16", 5e-3), ("int8", 0.15)):
            op = replace(OP, window=window, precision=precision)
            for step in steps:
                inputs = inputs_of(op, *step)
                assert_in_bounds(op, inputs, by_the_formulas(op, *inputs), tolerance)


@pytest.mark.parametrize("isa", machine_isas())
def test_edges_stay_in_bounds(isa):
    process = python(
        __file__, env={"KPGEMM_ISA": isa, "PYTHONPATH": str(Path(__file__).parents[1])}
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("new", "room", "keys"), [(1, 3000, [2000, 3001]), (200, 0, [77, 200])])
def test_threads_other_sequences_and_padding_change_nothing(new, room, keys, precision):
    op = replace(OP, size=64, window=1500 if room else 50, precision=precision)
    x, past_k, past_v, *_ = inputs = inputs_of(op, new, room, keys)
    wanted = ops.run(op, *inputs, threads=1)
    for threads in (2, 3, 8):
        for got, expected in zip(ops.run(op, *inputs, threads=threads), wanted, strict=True):
            assert_array_equal(got, expected)
    x[1] = x[0, keys[0] :] = np.nan
    for cache in (past_k, past_v):
        cache[1] = cache[0, :, :500] = cache[0, :, keys[0] - 1 :] = np.nan
    assert_array_equal(ops.run(op, *inputs)[0][0, : keys[0]], wanted[0][0, : keys[0]])


@pytest.mark.parametrize(
    ("last_key", "total"),
    [
        *((last_key, 9) for last_key in (-(2**31), -1, 1, 9, 2**31 - 1)),
        *((8, total) for total in (-1, 0, 3, 8, 13, 2**31 - 1)),
        (10, 12),  # more past keys than the cache holds
    ],
)
def test_hostile_lengths_are_refused(last_key, total):
    inputs = inputs_of(OP, 3, 6, [12])
    inputs[LAST_KEYS][:], inputs[TOTAL][:] = last_key, total
    with pytest.raises(ValueError, match=r"length|rows"):
        ops.run(OP, *inputs)


def test_a_position_past_the_tables_is_refused():
    inputs = inputs_of(OP, 1, 20, [5])
    inputs[LAST_KEYS][:] = 5
    with pytest.raises(ValueError, match="length"):
        ops.run(OP, *inputs)


def test_given_positions_stay_within_the_tables():
    op, inputs = replace(OP, positioned=8), inputs_of(OP, 2, 5, [7])
    assert ops.parse(op.tags) == op
    got = ops.run(op, *map(guarded, (*inputs, np.int64([[5, 6]]))))
    assert_array_equal(got[0], ops.run(OP, *inputs)[0])
    for positions in ([[5, 7]], [[-1, 0]], [[2**62, 0]], [[0]], [0, 1]):
        with pytest.raises(ValueError, match="position"):
            ops.run(op, *inputs, np.int64(positions))


@pytest.mark.parametrize("position", range(7))
def test_each_wrong_shape_is_refused(position):
    inputs = inputs_of(OP, 1, 6, [7, 7])
    good = inputs[position]
    for axis in range(good.ndim) if position else (0, 2):
        inputs[position] = np.ascontiguousarray(np.delete(good, 0, axis))
        with pytest.raises(ValueError, match="must"):
            ops.run(OP, *inputs)


def test_damaged_tags_are_refused():
    assert ops.parse(OP.tags) == OP
    changes = {"kv_heads": 3, "size": 0, "scale": 0, "cap": -1, "window": -1, "positioned": 3}
    specs = [replace(OP, **{key: value}).spec for key, value in changes.items()]
    for spec in (*specs, OP.spec_in(3), replace(OP, precision="f16-weights").spec):
        with pytest.raises(ValueError, match="damaged"):
            ops.parse({"spec": spec})


if __name__ == "__main__":
    check_edges()

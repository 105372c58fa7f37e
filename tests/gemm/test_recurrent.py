"""The recurrent op itself: its bounds, what an answer may depend on, and what it refuses."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gemm.arrays import assert_in_bounds, machine_isas, normal
from numpy.testing import assert_allclose, assert_array_equal
from support import python

from kpgemm.shared import ops, packing
from kpgemm.shared.format import PRECISIONS
from kpgemm.shared.ops.recurrent import Recurrent

CELLS = ("lstm", "gru", "gru-linear")


def layer(cell, features, units, precision="f32"):
    optional = {"bias": True, "lengths": True, "initial_h": True, "initial_c": cell == "lstm"}
    return Recurrent(cell, "bidirectional", features, units, precision, precision, **optional)


def inputs_of(op, steps, batch):
    formats = [each.format for each in op.layers]
    states = [normal(2, batch, op.units) / divisor for divisor in (1, 2)[: 1 + op.initial_c]]
    return [
        normal(steps, batch, op.features),
        *(packing.pack(normal(*each.shape) / each.k**0.5, each) for each in formats),
        normal(2, 2 * op.width),
        np.linspace(steps, 0, batch).astype(np.int32),
        *states,
    ]


def by_the_formulas(op, x, w, r, bias, lengths, *initial):
    """In float64, for a bidirectional layer."""
    w, r = (packing.unpack(e, of.format) for e, of in zip((w, r), op.layers, strict=True))
    r = r.reshape(2, -1, *r.shape[1:]).transpose(0, 2, 1, 3).reshape(2, op.units, -1)
    states = np.array(initial, np.float64) * (lengths > 0)[:, None]
    y = np.zeros((len(x), *states.shape[1:]))
    for side, row in np.ndindex(2, len(lengths)):
        state, (of_x, of_h) = states[:, side, row], bias[side].reshape(2, -1)
        for step in range(lengths[row])[:: 1 - 2 * side]:
            a = (x[step, row] @ w[side] + of_x).reshape(-1, op.units)
            b = (state[0] @ r[side] + of_h).reshape(-1, op.units)
            gates = 1 / (1 + np.exp(-(a + b)))
            if op.cell == "lstm":
                state[1] = gates[2] * state[1] + gates[0] * np.tanh(a[3] + b[3])
                state[0] = gates[1] * np.tanh(state[1])
            else:
                reset = ((gates[1] * state[0]) @ r[side] + of_h)[-op.units :]
                candidate = np.tanh(a[2] + (reset if op.cell == "gru" else gates[1] * b[2]))
                state[0] = (1 - gates[0]) * candidate + gates[0] * state[0]
            y[step, side, row] = state[0]
    return y, *states


def keras_layer(cell, features, units, precision="f32", **options):
    given = {"bias": True, "initial_h": True, "initial_c": cell == "lstm", "keras": True}
    return Recurrent(cell, "forward", features, units, precision, precision, **given, **options)


def keras_inputs(op, steps, batch):
    """The mask has holes, and hides one step from the whole batch."""
    mask = (normal(steps, batch, 1) > -0.3) & (np.arange(steps) != 2)[:, None, None]
    return [
        normal(steps, batch, op.features),
        *(packing.pack(normal(*e.format.shape) / e.format.k**0.5, e.format) for e in op.layers),
        normal(2, op.width) if op.cell == "gru-linear" else normal(op.width),
        *(normal(batch, op.units) / divisor for divisor in (1, 2)[: 1 + op.initial_c]),
        *([mask] if op.mask else []),
    ]


def as_keras_does(op, x, w, r, bias, *others):
    """In float64."""
    w, r = (packing.unpack(e, of.format) for e, of in zip((w, r), op.layers, strict=True))
    r = np.hstack(r) if op.cell == "gru" else r
    of_x, of_h = bias if op.cell == "gru-linear" else (bias, 0)
    states = np.array(others[: 1 + op.initial_c], np.float64)
    ys = [np.zeros_like(states[0])]
    for item, is_taken in zip(x, others[-1] if op.mask else [True] * len(x), strict=True):
        h, count = states[0], op.width // op.units
        a, b = (np.array(np.hsplit(e, count)) for e in (item @ w + of_x, h @ r + of_h))
        gates = 1 / (1 + np.exp(-(a + b)))
        if op.cell == "lstm":
            c = gates[1] * states[1] + gates[0] * np.tanh(a[2] + b[2])
            new = gates[3] * np.tanh(c), c
        else:
            reset = (gates[1] * h) @ r[:, -op.units :] if op.cell == "gru" else gates[1] * b[2]
            new = (gates[0] * h + (1 - gates[0]) * np.tanh(a[2] + reset),)
        states = np.where(is_taken, new, states)
        ys.append(np.where(is_taken, new[0], ys[-1] if op.mask == "previous" else 0))
    return np.array([*(ys[-1:] if op.last else ys[1:]), *states])


def check_edges():
    for cell, last, mask in itertools.product(CELLS, (False, True), (None, "zeros", "previous")):
        op = keras_layer(cell, 5, 17, last=last, mask=mask)
        for steps, batch in ((0, 2), (4, 3), (30, 19)):
            inputs = keras_inputs(op, steps, batch)
            assert_in_bounds(op, inputs, [as_keras_does(op, *inputs)], 5e-6)
    for cell in CELLS:
        for units in (1, 3, 4, 7, 8, 15, 16, 17, 33):
            for precision, tolerance in (("f32", 5e-6), ("int16", 2e-3)):
                op = layer(cell, 5, units, precision)
                inputs = inputs_of(op, 4, 3)
                assert_in_bounds(op, inputs, by_the_formulas(op, *inputs), tolerance)


@pytest.mark.parametrize("isa", machine_isas())
def test_edges_stay_in_bounds(isa):
    process = python(
        __file__, env={"KPGEMM_ISA": isa, "PYTHONPATH": str(Path(__file__).parents[1])}
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("cell", "units", "batch"), [("lstm", 40, 19), ("gru", 33, 50), ("gru-linear", 350, 3)]
)
def test_threads_other_sequences_and_padding_change_nothing(cell, units, batch, precision):
    op = layer(cell, 37, units, precision)
    x, w, r, bias, lengths, *initial = inputs = inputs_of(op, 25, batch)
    wanted, own = ops.run(op, *inputs, threads=1), batch // 2
    for threads in (2, 3, 8):
        for got, expected in zip(ops.run(op, *inputs, threads=threads), wanted, strict=True):
            assert_array_equal(got, expected)

    others = np.arange(batch) != own
    x[:, others] = x[lengths[own] :] = initial[0][:, others] = np.nan
    lengths[others] = 1
    for got, expected in zip(ops.run(op, *inputs), wanted, strict=True):
        assert_array_equal(got[..., own, :], expected[..., own, :])
    if precision.startswith("int"):  # floats round by the product's shape
        alone = (
            x[: lengths[own], [own]],
            w,
            r,
            bias,
            lengths[[own]],
            *(e[:, [own]] for e in initial),
        )
        final_h = ops.run(op, *map(np.ascontiguousarray, alone))[1]
        assert_array_equal(final_h, wanted[1][:, [own]])


@pytest.mark.parametrize("cell", CELLS)
def test_gates_saturate(cell):
    op = layer(cell, 5, 20)
    x, *others = inputs_of(op, 4, 3)
    with np.errstate(over="ignore"):
        wanted = by_the_formulas(op, x * 1e30, *others)
    for got, expected in zip(ops.run(op, x * 1e30, *others), wanted, strict=True):
        assert_allclose(got, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_an_empty_input_gives_zeros(steps, batch):
    op = layer("lstm", 5, 4)
    y, *finals = ops.run(op, *inputs_of(op, steps, batch))
    assert y.shape == (steps, 2, batch, 4)
    assert_array_equal(finals, np.zeros((2, 2, batch, 4)))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_what_a_mask_hides_changes_nothing(cell, precision):
    op = keras_layer(cell, 37, 40, precision, mask="previous")
    x, *_, mask = inputs = keras_inputs(op, 25, 19)
    wanted = ops.run(op, *inputs, threads=1)
    x[~mask[:, :, 0]] = np.nan
    assert_array_equal(ops.run(op, *inputs, threads=3), wanted)
    mask[:, 1:] = False
    assert_array_equal(ops.run(op, *inputs)[:, 0], wanted[:, 0])


@pytest.mark.parametrize(("position", "axis"), [(0, 1), (4, 0), (5, 0), (6, 1)])
def test_an_input_of_keras_form_may_have_one_row_for_the_batch(position, axis):
    op = keras_layer("lstm", 5, 4, mask="zeros")
    inputs = keras_inputs(op, 6, 3)
    row = inputs[position].take([1], axis)
    inputs[position] = row.repeat(3, axis)
    wanted = as_keras_does(op, *inputs)
    inputs[position] = row
    assert_in_bounds(op, inputs, [wanted], 5e-6)


@pytest.mark.parametrize(
    ("op", "make"),
    [(layer("lstm", 5, 4), inputs_of), (keras_layer("lstm", 5, 4, mask="zeros"), keras_inputs)],
    ids=["onnx", "keras"],
)
@pytest.mark.parametrize("position", range(7))
def test_each_wrong_shape_is_refused(position, op, make):
    inputs = make(op, 3, 3)
    good = inputs[position]
    axes = range(1 if position == 0 else 0, good.ndim)  # any number of steps is right
    for wrong in (good[None], *(np.delete(good, 0, axis) for axis in axes)):
        inputs[position] = np.ascontiguousarray(wrong)
        with pytest.raises(ValueError, match="must"):
            ops.run(op, *inputs)


def test_damaged_tags_are_refused():
    op = layer("lstm", 5, 4)
    assert ops.parse(op.tags) == op
    changes = {"cell": "gru", "direction": "up", "units": 0, "features": 2**24 + 1}
    specs = [replace(op, **{key: value}).spec for key, value in changes.items()]
    specs += [
        op.spec_in(3),
        op.spec + ",bias",
        op.spec.replace("=f32", "=int4", 1),
        op.spec + ",last",
    ]
    op = keras_layer("lstm", 5, 4, last=True, mask="previous")
    assert ops.parse(op.tags) == op
    changes = {"direction": "reverse", "lengths": True, "initial_c": False, "mask": "ones"}
    specs += [replace(op, **{key: value}).spec for key, value in changes.items()]
    for spec in specs:
        with pytest.raises(ValueError, match="damaged"):
            ops.parse({"spec": spec})


if __name__ == "__main__":
    check_edges()

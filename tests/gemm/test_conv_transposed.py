"""Transposed convolutions on NumPy arrays. tests/c/test_conv_transposed.c tries small caches."""

import itertools

import numpy as np
import pytest
from gemm.arrays import guarded, normal, small_integers
from gemm.convolutions import ACTIVATIONS, square
from numpy.testing import assert_allclose, assert_array_equal

from kpgemm.shared import ops
from kpgemm.shared.format import PRECISIONS
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.spread import Spread
from kpgemm.shared.ops.window import Window

DOUBLING = Spread(square(3, 2, padding=(1, 1, 1, 1)), (1, 1))
# Each has several tiles, with the shape of its input.
LAYERS = {
    "apart": (Conv.transposed(Spread(square(2, 2, 1, (0,) * 4), (0, 0)), 16, 64), (1, 50, 41, 16)),
    "overlapping": (Conv.transposed(DOUBLING, 16, 64), (2, 47, 45, 16)),
    "small images": (Conv.transposed(DOUBLING, 16, 80), (70, 4, 4, 16)),
    "signal": (
        Conv.transposed(Spread(Window((16,), (8,), (1,), (4, 4)), (0,)), 9, 64),
        (1, 700, 9),
    ),
    "depthwise": (Conv.transposed(DOUBLING, 200, 200, groups=200), (1, 60, 50, 200)),
    "groups": (Conv.transposed(DOUBLING, 6, 60, groups=3), (1, 40, 30, 6)),
}


def run(op, x, w, *others, threads=0):
    return ops.run(op, *map(guarded, (x, op.pack(w), *others)), threads=threads)


def expected(op, x, w, *addends):
    """Adds each tap's products to an uncut image, in float64."""
    x = np.moveaxis(x, 1, -1) if op.reads_channels_first else x
    spread, (images, *sides, _) = op.spread, x.shape
    window, (before, after), outputs = spread.window, spread.crops, spread.output_sizes(sides)
    y = np.zeros((images, *np.add(outputs, before) + after, op.output_channels))
    x = x.astype(np.float64).reshape(images, *sides, op.groups, op.channels // op.groups)
    w = w.reshape(op.channels // op.groups, op.groups, spread.taps, -1)
    for number, tap in enumerate(itertools.product(*map(range, window.size))):
        axes = zip(tap, window.dilations, window.strides, sides, strict=True)
        places = (slice(t * d, t * d + n * s, s) for t, d, s, n in axes)
        products = np.einsum("...gc,cgm->...gm", x, w[:, :, number])
        y[:, *places] += products.reshape(images, *sides, op.output_channels)
    y = y[:, *(slice(b, b + n) for b, n in zip(before, outputs, strict=True))]
    y = y + (addends[0] if op.bias else 0)
    y = np.moveaxis(y, -1, 1) if op.writes_channels_first else y
    return ACTIVATIONS[op.activation](y + (addends[-1] if op.residual else 0))


@pytest.mark.parametrize("seed", range(80))
def test_random_layer_is_exact(seed):
    rng = np.random.default_rng(seed)

    def pick(choices, count=None):
        picked = rng.choice(choices, count).tolist()
        return tuple(picked) if count else picked

    rank, groups = pick([1, 2]), pick([1, 1, 2, 19])
    depth, filters = pick([1, 1, 2] if groups > 2 else [1, 3, 16, 37], 2)
    size, strides = pick([1, 2, 3, 4, 7], rank), pick([1, 2, 2, 3, 8], rank)
    window = Window(size, strides, pick([1, 1, 2, 3], rank), pick([0, 0, 1, 2], 2 * rank))
    flags = ("reads_channels_first", "writes_channels_first", "bias", "residual")
    op = Conv.transposed(
        Spread(window, pick([0, 0, 1, 9], rank)),
        depth * groups,
        filters * groups,
        groups=groups,
        activation=[None, "relu", "relu6"][seed % 3],
        **dict(zip(flags, pick([False, True], 4), strict=True)),
    )
    assert op.spec.startswith("v4,")
    assert ops.parse(op.tags) == op
    sides = pick(range(5, 14), rank)
    x, w = small_integers(*op.input_shape(2, sides)), small_integers(*op.filter_shape)
    result = np.empty((2, *op.spread.output_sizes(sides), op.output_channels))
    result = np.moveaxis(result, -1, 1) if op.writes_channels_first else result
    addends = [small_integers(op.output_channels)] * op.bias
    addends += [small_integers(*result.shape)] * op.residual
    assert_array_equal(run(op, x, w, *addends), expected(op, x, w, *addends))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", LAYERS)
def test_tiles_agree_on_any_thread_count_and_nan_reaches_only_its_own_outputs(name):
    op, shape = LAYERS[name]
    x, w = normal(*shape), normal(*op.filter_shape)
    x.flat[[0, x.size // 3, -1]] = np.inf, np.nan, -np.inf
    alone = run(op, x, w, threads=1)
    assert_allclose(alone, expected(op, x, w), atol=1e-4)
    for threads in (2, 3, 8):
        assert_array_equal(run(op, x, w, threads=threads), alone)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("turned", [False, True])
def test_every_precision(precision, turned):
    layout = {"reads_channels_first": turned, "writes_channels_first": turned}
    op = Conv.transposed(
        DOUBLING, 70, 37, precision=precision, bias=True, activation="hard-swish", **layout
    )
    x, w, bias = normal(*op.input_shape(1, (30, 45))), normal(*op.filter_shape), normal(37)
    got, right = run(op, x, w, bias, threads=1), expected(op, x, w, bias)
    limit = 1e-5 if precision.startswith("f32") else 3e-2
    assert_allclose(got, right, rtol=0, atol=limit * np.abs(right).max())
    assert_array_equal(run(op, x, w, bias, threads=3), got)


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("turned", [False, True])
def test_groups_have_the_integer_precisions(precision, turned):
    layout = {"reads_channels_first": turned, "writes_channels_first": turned}
    op = Conv.transposed(DOUBLING, 70, 74, groups=2, precision=precision, form="direct", **layout)
    assert ops.parse(op.tags) == op
    x, w = normal(*op.input_shape(2, (30, 45))), normal(*op.filter_shape)
    got, right = run(op, x, w, threads=1), expected(op, x, w)
    limit = 3e-2 if precision == "int8" else 1e-3
    assert_allclose(got, right, rtol=0, atol=limit * np.abs(right).max())
    assert_array_equal(run(op, x, w, threads=3), got)


@pytest.mark.parametrize("name", LAYERS)
def test_the_products_that_are_held_stay_bounded_as_the_image_grows(name):
    op, (_, *image, channels) = LAYERS[name]
    for factor in (1, 10, 1000):
        tiling = op.tiling((4, *(size * factor for size in image), channels), 1 << 20)
        assert tiling.form == "transposed"
        assert 0 < tiling.buffer_bytes <= 2 << 20


def test_x_may_come_in_parts_and_the_residual_may_broadcast():
    op = Conv.transposed(DOUBLING, 20, 80, residual=True, activation="relu", parts=(3, 17))
    x, w = small_integers(70, 4, 4, 20), small_integers(*op.filter_shape)
    residual = small_integers(8, 1, 80)
    got = run(op, x[..., :3], w, residual, x[..., 3:])
    assert_array_equal(got, expected(op, x, w, residual))


@pytest.mark.parametrize(
    ("shape", "result"),
    [((0, 2, 2, 3), (0, 5, 4, 4)), ((1, 2, 0, 3), (1, 5, 0, 4)), ((1, 0, 2, 3), (1, 1, 4, 4))],
)
def test_an_empty_input_gives_the_bias_alone(shape, result):
    op = Conv.transposed(Spread(square(3, 2, padding=(0, 0, 0, 1)), (0, 0)), 3, 4, bias=True)
    got = ops.run(op, normal(*shape), op.pack(normal(*op.filter_shape)), normal(4))
    assert_array_equal(got, np.broadcast_to(normal(4), result), strict=True)


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        (0, (1, 8, 8, 5), "has 5 channels"),
        (0, (1, 1, 8, 4), "too short"),
        (0, (0, 1 << 57, 1, 4), "too"),
        (0, (0, 1 << 28, 1 << 28, 4), "too large"),
        (1, (24,), "216 values"),
        (2, (54,), r"bias must have shape \(6,\)"),
    ],
)
def test_sizes_that_disagree_with_the_tag_are_refused(position, shape, message):
    op = Conv.transposed(Spread(square(3, 9, padding=(2, 0, 2, 0)), (0, 0)), 4, 6, bias=True)
    inputs = [normal(1, 8, 8, 4), normal(216), normal(6)]
    inputs[position] = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match=message):
        ops.run(op, *inputs)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("v4", "v3"),
        ("padding=1x1x1x1", "padding=same-upper"),
        (",output-padding=1x1", ""),
        (",transposed", ""),
        ("output-padding=1x1", "output-padding=1"),
        ("output-padding=1x1", "output-padding=1x1x1"),
        ("output-padding=1x1", "output-padding=1x1048577"),
        ("channels=4,filters=6,groups=1", "channels=9,filters=5,groups=3"),
        ("filters=6", "filters=0"),
    ],
)
def test_damaged_tag_is_refused(old, new):
    with pytest.raises(ValueError, match="damaged"):
        ops.parse({"spec": Conv.transposed(DOUBLING, 4, 6).spec.replace(old, new)})


def test_a_count_of_products_that_overflows_is_refused():
    spread = Spread(square(1 << 20, padding=(0, 0, 0, 0)), (0, 0))
    with pytest.raises(ValueError, match="damaged"):
        ops.parse(Conv.transposed(spread, 1, (1 << 24) + 1).tags)

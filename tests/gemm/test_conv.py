"""The convolution op on NumPy arrays. tests/c/test_conv.c covers every edge of its tiles."""

import dataclasses
import itertools

import numpy as np
import pytest
from gemm.arrays import guarded, normal, small_integers
from gemm.convolutions import ACTIVATIONS, NUMBERS, convolve, random_window, square
from numpy.testing import assert_allclose, assert_array_equal

from kpgemm.shared import ops
from kpgemm.shared.format import PRECISIONS
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.window import Window

# A layer for each form, with the shape of its input.
LAYERS = {
    "winograd4": (Conv(square(3), 64, 80), (1, 30, 27, 64)),
    "winograd2": (Conv(square(3), 128, 128), (1, 6, 6, 128)),
    "winograd2-strided": (Conv(square(3, stride=2), 128, 256), (1, 28, 28, 128)),
    "winograd4-1d": (Conv(Window((3,), (1,), (2,), (2, 2)), 128, 128), (2, 203, 128)),
    "direct": (Conv(square(5), 24, 40, groups=2), (2, 21, 19, 24)),
    "depthwise": (Conv(square(5, stride=2), 72, 72, groups=72), (2, 45, 41, 72)),
    "product": (Conv(square(1, stride=2), 512, 600), (2, 5, 4, 512)),
}


def run(op, x, w, *addends, threads=0):
    return ops.run(op, *map(guarded, (x, op.pack(w), *addends)), threads=threads)


def error(got, expected):
    assert got.shape == expected.shape
    return np.abs(got - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("seed", range(60))
def test_random_layer_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2, 19]))
    depth, filters = (int(rng.choice([1, 2] if groups > 2 else [1, 3, 16, 37])) for _ in range(2))
    flags = (bool(flag) for flag in rng.integers(2, size=4))
    activation = list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    op = Conv(
        random_window(rng, rank),
        depth * groups,
        filters * groups,
        groups,
        "f32",
        *flags,
        activation,
        **NUMBERS.get(activation, {}),
    )
    assert ops.parse(op.tags) == op
    x, w = normal(2, *rng.integers(13, 24, rank).tolist(), op.channels), normal(*op.filter_shape)
    x = np.moveaxis(x, -1, 1) if op.reads_channels_first else x
    plain = convolve(dataclasses.replace(op, bias=False, residual=False), x, w)
    addends = [normal(op.filters)] * op.bias + [normal(*plain.shape)] * op.residual
    assert error(run(op, x, w, *addends), convolve(op, x, w, *addends)) < 1e-5
    assert_array_equal(op.unpack(op.pack(w)), w)


@pytest.mark.parametrize("form", LAYERS)
def test_each_form_is_accurate_and_the_same_on_any_thread_count(form):
    op, shape = LAYERS[form]
    assert op.tiling(shape).form == form
    x, w = normal(*shape), normal(*op.filter_shape)
    alone = run(op, x, w, threads=1)
    assert error(alone, convolve(op, x, w)) < 4e-6
    for threads in (2, 3, 8):
        assert_array_equal(run(op, x, w, threads=threads), alone)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("form", LAYERS)
def test_nan_and_infinity_reach_only_their_own_outputs(form):
    op, shape = LAYERS[form]
    x, w = normal(*shape), normal(*op.filter_shape)
    x.flat[[0, x.size // 3, -1]] = np.inf, np.nan, -np.inf
    assert_allclose(run(op, x, w), convolve(op, x, w), atol=1e-3)


def assert_each_pixel_is_accurate(op, x, w):
    """Against the size of the products in its own window, whatever the other pixels hold."""
    got = run(op, x, w, threads=1)
    scale = np.sqrt(convolve(op, x.astype(np.float64) ** 2, w**2).mean(-1, keepdims=True))
    assert (np.abs(got - convolve(op, x, w)) <= 1e-4 * scale).all()
    assert_array_equal(run(op, x, w, threads=3), got)
    return got


@pytest.mark.parametrize("value", [1e20, -9999, 500])
@pytest.mark.parametrize("channels", [3, slice(None)], ids=["one channel", "all channels"])
@pytest.mark.parametrize("form", LAYERS)
def test_huge_pixels_reach_only_their_own_outputs(form, channels, value):
    op, (_, *image, depth) = LAYERS[form]
    x, w = normal(2, *image, depth), normal(*op.filter_shape)
    clean = run(op, x, w)
    lone = np.random.default_rng(0).random(image) < 0.03
    region = np.indices(image).sum(0) > 0.7 * sum(image)
    x[0, lone | region, channels] = value
    assert_array_equal(assert_each_pixel_is_accurate(op, x, w)[1], clean[1])


@pytest.mark.parametrize("filters", [1, 2, 65])
@pytest.mark.parametrize("case", ["on zeros", "beside a large channel", "under zero taps"])
def test_huge_pixel_is_found_where_sizes_mislead(case, filters):
    op = Conv(square(3), 64, filters)
    x, w = normal(1, 40, 40, 64), normal(*op.filter_shape)
    assert op.tiling(x.shape).form == "winograd4"
    if case == "on zeros":
        x[:, 10:30, 10:30] = 0
    elif case == "beside a large channel":
        x[..., 0], w[:, :, 0] = 1e6 + x[..., 0], w[:, :, 0] / 1e6
    else:
        w[:, :2] = 0
    x[0, 5::7, 5::7, 1] = -1e5
    assert_each_pixel_is_accurate(op, x, w)


@pytest.mark.parametrize("filters", [1, 3, 64])
def test_sparse_image_keeps_winograds_form(filters):
    """Only the direct form is exact on small integers, so exact tiles were computed again."""
    op = Conv(square(3), 64, filters)
    x, w = small_integers(1, 64, 64, 64), small_integers(*op.filter_shape)
    x *= (x > 0) & (normal(*x.shape) > 0.5)
    is_exact = run(op, x, w) == convolve(op, x, w)
    assert is_exact.reshape(16, 4, 16, 4, filters).all(axis=(1, 3, 4)).mean() < 0.02


def test_inputs_that_overflow_winograds_transform_give_finite_outputs():
    op, shape = LAYERS["winograd4"]
    x, w = np.sign(normal(*shape)) * np.float32(3e38), normal(*op.filter_shape) / 1000
    assert error(run(op, x, w), convolve(op, x, w)) < 4e-6


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("stride", "turned"), [(1, False), (2, False), (1, True), (3, True)])
def test_one_by_one_has_every_precision(precision, stride, turned):
    op = Conv(square(1, stride), 70, 37, 1, precision, turned, turned, True, False, "hard-swish")
    x = normal(2, 70, 9, 11) if turned else normal(2, 9, 11, 70)
    w, bias = normal(*op.filter_shape), normal(37)
    limit = 1e-5 if precision.startswith("f32") else 3e-2
    assert error(run(op, x, w, bias), convolve(op, x, w, bias)) < limit


@pytest.mark.parametrize("precision", ["f16-weights", "bf16-weights", "bf16"])
@pytest.mark.parametrize("form", LAYERS)
def test_half_size_filter_runs_in_each_form(form, precision):
    """Small integers are the same in every type, whichever arithmetic this CPU takes."""
    op, shape = LAYERS[form]
    op = dataclasses.replace(op, precision=precision)
    assert op.tiling(shape, lanes=16).form == form
    x, w = small_integers(*shape), small_integers(*op.filter_shape)
    assert error(run(op, x, w), convolve(op, x, w)) < 4e-6


@pytest.mark.parametrize("parts", [(32, 64), (3, 40, 1, 50, 2)])
@pytest.mark.parametrize(
    ("window", "precision"),
    [(square(3), "f32"), (square(2, 2), "f32"), (square(1), "f32"), (square(1, 2), "f16-weights")],
)
def test_x_may_come_in_parts(parts, window, precision):
    op = Conv(window, 96, 40, precision=precision, bias=True, parts=parts)
    assert ops.parse(op.tags) == op
    x, w, bias = small_integers(2, 12, 13, 96), small_integers(*op.filter_shape), normal(40)
    first, *others = np.split(x, np.cumsum(parts[:-1]), axis=-1)
    assert error(run(op, first, w, bias, *others), convolve(op, x, w, bias)) < 4e-6
    for wrong in (others[0][:1], others[0][:, :, 1:], others[0][..., 1:], others[0][0]):
        with pytest.raises(ValueError, match="input 3 must have"):
            run(op, first, w, bias, wrong, *others[1:])


@pytest.mark.parametrize("added", [(), (5,), (1, 1, 6, 1), (3, 1, 6, 5), (2, 3, 4, 6, 5)])
def test_residual_broadcasts_both_ways(added):
    op = Conv(square(2), 3, 5, residual=True, activation="relu6")
    x, w = small_integers(1, 4, 6, 3), small_integers(*op.filter_shape)
    residual = np.asarray(small_integers(*added))
    assert_array_equal(ops.run(op, x, op.pack(w), residual), convolve(op, x, w, residual))


@pytest.mark.parametrize(
    ("shape", "result"), [((0, 5, 5, 3), (0, 3, 3, 4)), ((1, 2, 5, 3), (1, 0, 3, 4))]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_output_may_be_empty(shape, result, stride):
    op = Conv(square(3, stride, padding=(0, 0, 0, 0)), 3, 4)
    if stride == 2:  # as in TensorFlow, the image may be short by less than two strides
        shape, result = (shape[0], 0, 5, 3), (shape[0], 0, 2, 4)
    assert ops.run(op, normal(*shape), op.pack(normal(*op.filter_shape))).shape == result


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        (0, (1, 8, 8, 5), "has 5 channels"),
        (0, (8, 8, 4), "has 3 axes"),
        (0, (1, 1, 8, 4), "too short"),
        (1, (215,), "216 values"),
        (1, (3, 3, 4, 6), "flat array"),
        (2, (5,), "bias"),
        (3, (1, 6, 5, 6), "does not broadcast"),
    ],
)
def test_sizes_that_disagree_with_the_tag_are_refused(position, shape, message):
    op = Conv(square(3, padding=(0, 0, 0, 0)), 4, 6, bias=True, residual=True)
    inputs = [normal(1, 8, 8, 4), normal(216), normal(6), normal(1, 6, 6, 6)]
    inputs[position] = normal(*shape)
    with pytest.raises(ValueError, match=message):
        ops.run(op, *inputs)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size=3x3", "size=3x0"),
        ("size=3x3", "size=3x3x3"),
        ("size=3x3", "size=3x1048577"),
        ("strides=1x1", "strides=1"),
        ("dilations=1x1", "dilations=0x1"),
        ("same-upper", "1x1x1"),
        ("channels=4", "channels=0"),
        ("groups=1", "groups=0"),
        ("groups=1", "groups=3"),
        ("groups=1", "groups=4"),
        ("f32", "bf16"),
        ("f32", "f32,parts=4"),
        ("f32", "f32,parts=2x3"),
        ("f32", "f32,parts=4x0"),
        ("f32", "f32,reads-channels-first,parts=2x2"),
        ("f32", "f32,activation=leaky-relu"),
        ("f32", "f32,activation=clip,low=00000000,high=3f800000"),  # which needs version 4
        ("f32", "f32,activation=relu,slope=00000000"),
    ],
)
def test_damaged_tag_is_refused(old, new):
    with pytest.raises(ValueError, match="damaged"):
        ops.parse({"spec": Conv(square(3), 4, 6).tags["spec"].replace(old, new)})


@pytest.mark.parametrize("form", LAYERS)
def test_buffer_in_use_stays_bounded_as_the_image_grows(form):
    op, (_, *image, channels) = LAYERS[form]
    for factor in (1, 10, 1000):
        tiling = op.tiling((4, *(size * factor for size in image), channels), 1 << 20)
        assert 0 < tiling.buffer_bytes <= 1 << 20


@pytest.mark.parametrize(("lanes", "filled"), [(4, 20), (8, 24), (16, 32)])
def test_work_counts_idle_lanes_and_transforms(lanes, filled):
    direct = Conv(square(5), 3, 20).tiling((1, 9, 9, 3), lanes=lanes)
    assert direct.work * 20 == direct.multiplications * filled
    op, shape = LAYERS["winograd4"]
    winograd = op.tiling(shape, lanes=lanes)
    assert winograd.multiplications < winograd.work < 30 * 27 * op.format.size


@pytest.mark.parametrize("buffer", [128 << 10, 256 << 10, 1 << 20])
def test_no_tiling_that_fits_moves_fewer_bytes(buffer):
    """Eyeriss's rule by brute force, for whole rows and the runtime's own step."""
    side, channels, filters, size = 40, 96, 256, 5
    tiling = Conv(square(size), channels, filters).tiling((1, side, side, channels), buffer)
    c, p = tiling.channels, tiling.filters
    weights, outputs = (size * size * channels + 1) * filters, side * side * filters
    moved = []
    for e, m in itertools.product(range(1, side + 1), range(p, filters + 1, p)):
        held = c * (e + size - 1) * (side + size - 1) + p * c * size * size + p + m * e * side
        row_blocks, filter_blocks = -(-side // e), -(-filters // m)
        inputs = (side + (row_blocks - 1) * (size - 1)) * side * channels
        if 4 * held <= 0.75 * buffer:
            moved.append(4 * (filter_blocks * inputs + row_blocks * weights + outputs))
    assert tiling.buffer_bytes <= 0.75 * buffer
    assert 4 * (weights + outputs) < tiling.bytes_moved <= min(moved)

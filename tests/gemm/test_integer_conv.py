"""Convolutions on integer filters. tests/c/test_conv.c covers every edge of their tiles."""

import dataclasses

import numpy as np
import pytest
from gemm.arrays import guarded, normal
from gemm.convolutions import ACTIVATIONS, NUMBERS, convolve, random_window, square, taps
from numpy.testing import assert_allclose, assert_array_equal

from kpgemm.shared import ops, packing
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.window import Window

# A window for each form, the pixels that a tile reads along an axis, and int8's error in norm.
FORMS = {
    None: (square(3), 3, 0.013),
    "direct": (square(3), 3, 0.012),
    "winograd2-strided": (square(3, stride=2), 5, 0.016),
    "winograd2": (square(3), 4, 0.02),
    "winograd4-1d": (Window((1, 3), (1, 1), (1, 1), "same-upper"), 6, 0.025),
    "winograd4": (square(3), 6, 0.055),
}
each_form = pytest.mark.parametrize("form", FORMS)
each_precision = pytest.mark.parametrize("precision", ["int8", "int16"])


def layer(form, precision, channels=72, filters=80, **others):
    return Conv(FORMS[form][0], channels, filters, precision=precision, form=form, **others)


def limit(op):
    return FORMS[op.form][2] / (1 if op.precision == "int8" else 35)


def run(op, x, w, *addends, threads=0):
    return ops.run(op, *map(guarded, (x, op.pack(w), *addends)), threads=threads)


def error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@each_precision
@pytest.mark.parametrize("seed", range(36))
def test_random_layer_agrees_with_numpy(seed, precision):
    rng, form = np.random.default_rng(seed), list(FORMS)[seed % len(FORMS)]
    window, groups = FORMS[form][0], int(rng.choice([1, 1, 3])) if form else 1
    if form in (None, "direct"):
        window = random_window(rng, int(rng.integers(1, 3)))
    elif window.strides == (1, 1):
        window = dataclasses.replace(window, dilations=tuple(rng.integers(1, 4, 2).tolist()))
    depth, filters = (int(rng.choice([3, 16, 37, 64, 100, 140])) for _ in range(2))
    flags = (bool(flag) for flag in rng.integers(2, size=4))
    activation = str(rng.choice(list(ACTIVATIONS)[1:]))
    sizes = (depth * groups, filters * groups, groups)
    op = Conv(
        window, *sizes, precision, *flags, activation, form=form, **NUMBERS.get(activation, {})
    )
    assert ops.parse(op.tags) == op
    x = normal(2, *rng.integers(13, 20, window.rank).tolist(), op.channels)
    x = np.moveaxis(x, -1, 1) if op.reads_channels_first else x
    w = normal(*op.filter_shape) / np.float32(op.format.k**0.5)
    plain = convolve(dataclasses.replace(op, bias=False, residual=False), x, w)
    addends = [normal(op.filters)] * op.bias + [normal(*plain.shape)] * op.residual
    assert error(run(op, x, w, *addends), convolve(op, x, w, *addends)) < 1.3 * limit(op)
    assert error(op.unpack(op.pack(w)), w) < limit(op)


@each_precision
def test_direct_form_has_the_bits_of_one_product_for_each_tap(precision):
    op = Conv(square(3, 2, 2), 100, 48, precision=precision, form="direct")
    x, packed = normal(2, 11, 14, 100), op.pack(normal(*op.filter_shape))
    product = Op(dataclasses.replace(op.format.matrices, stack=()))
    expected = np.float32(0)
    for tap, pixels in enumerate(taps(x, op.window)):
        expected += ops.run(product, np.float32(pixels), packed)[..., 48 * tap : 48 * (tap + 1)]
    assert_array_equal(ops.run(op, x, packed), expected)


@each_precision
@each_form
def test_bits_depend_neither_on_threads_nor_on_the_batch(form, precision):
    op = layer(form, precision, 128, 144)
    x, w = normal(3, 45, 70, 128), normal(*op.filter_shape)
    alone = run(op, x, w, threads=1)
    assert error(alone[:1, :8], convolve(op, x[:1, :21], w)[:, :8]) < limit(op)
    for threads in (2, 3, 8):
        assert_array_equal(run(op, x, w, threads=threads), alone)
    assert_array_equal(run(op, x[1:2], w), alone[1:2])


@each_precision
@each_form
@pytest.mark.parametrize("value", [1e20, np.inf, np.nan])
def test_one_pixel_changes_only_the_tiles_that_it_touches(form, precision, value):
    op = layer(form, precision, activation="relu")
    x, w = normal(1, 25, 25, 72), normal(*op.filter_shape)
    clean = run(op, x, w)
    x[0, 12, 12, 5] = value
    got, stride = run(op, x, w), op.window.strides[1]
    distance = np.abs(np.indices(got.shape[1:3]) * stride - 12).max(0)
    is_far = distance > FORMS[form][1] - 2
    assert_array_equal(got[0, is_far], clean[0, is_far])
    own = got[0, 12 // stride, 12 // stride]
    assert own.max() > 1e18 if np.isfinite(value) else np.isnan(own).all()


@each_precision
@each_form
@pytest.mark.parametrize("size", [0, 1e-30, 1e-15, 1e17, 1e30])
def test_accuracy_does_not_depend_on_the_size_of_x(form, precision, size):
    op = layer(form, precision)
    x, w = normal(1, 9, 9, 72) * np.float32(size), normal(*op.filter_shape)
    got, expected = np.float64(run(op, x, w)), convolve(op, x, w)
    assert np.linalg.norm(got - expected) <= 2 * limit(op) * np.linalg.norm(expected)


@each_form
def test_a_channel_with_small_weights_and_large_values_keeps_its_accuracy(form):
    op = layer(form, "int8")
    x, w = normal(1, 9, 9, 72), normal(*op.filter_shape)
    x[..., 7] *= 1e4
    w[..., 7, :] /= 1e4
    assert error(run(op, x, w), convolve(op, x, w)) < limit(op)


@each_form
def test_x_may_come_in_parts(form):
    op = layer(form, "int8")
    x, w = normal(2, 9, 10, 72), normal(*op.filter_shape)
    first, *others = np.split(x, [3, 40], axis=-1)
    joined = dataclasses.replace(op, parts=(3, 37, 32))
    assert_array_equal(run(joined, first, w, *others), run(op, x, w))


@each_precision
def test_one_by_one_gives_the_same_bits_on_parts(precision):
    op = Conv(square(1), 72, 40, precision=precision, residual=True)
    x, w, added = normal(2, 9, 10, 72), normal(*op.filter_shape), normal(2, 9, 10, 40)
    first, second = np.split(x, [19], axis=-1)
    joined = dataclasses.replace(op, parts=(19, 53))
    assert_array_equal(run(joined, first, w, added, second), run(op, x, w, added))


def test_filter_is_stored_by_strip_and_then_by_tap():
    op = Conv(Window((2,), (1,), (1,), (0, 0)), 32, 140, 2, "int16", form="direct")
    w = normal(2, 16, 140)
    matrices = packing.unpack(op.pack(w), op.format.matrices)
    assert matrices.shape == (2, 16, 2 * 80)
    assert_allclose(matrices[1, :, 64:128], w[1, :, 70:134], atol=1e-3)
    assert_allclose(matrices[1, :, 144:150], w[1, :, 134:], atol=1e-3)
    assert not matrices[1, :, 150:].any()


@each_form
def test_buffer_in_use_stays_bounded_as_the_image_grows(form):
    for side in (20, 200, 20_000):
        assert 0 < layer(form, "int8").tiling((4, side, side, 72), 1 << 20).buffer_bytes <= 1 << 20


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("v4", "v3"),
        ("int8", "f32"),
        ("int8", "bf16"),
        ("winograd4", "depthwise"),
        ("winograd4", "product"),
        ("winograd4", "winograd"),
        ("winograd4", "winograd4-1d"),
        ("winograd4", "winograd2-strided"),
        ("size=3x3", "size=3x5"),
        ("strides=1x1", "strides=1x2"),
        ("dilations=1x1", "dilations=1x9"),
        ("channels=72", "channels=4097"),
        ("groups=1,precision=int8,form=winograd4", "groups=2,precision=int8"),
    ],
)
def test_damaged_tag_is_refused(old, new):
    with pytest.raises(ValueError, match=r"damaged|newer"):
        ops.parse({"spec": layer("winograd4", "int8").spec.replace(old, new)})

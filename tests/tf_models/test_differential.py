"""Random networks give the same answers after `all`, on tiny, empty and very large inputs too.

ANNC_TEST_SEEDS=100:400 tries those seeds instead of the first few.
"""

import os
import pickle
import random

import numpy as np
import pytest
import tensorflow as tf
from support.answers import difference, expected, with_outlier
from tf_models import building, serving
from tf_models.building import freeze, placeholder

import annc_opt
from annc_opt.passes.conv import neighbours, payoff

SEEDS = range(*map(int, os.environ.get("ANNC_TEST_SEEDS", "0:12").split(":")))
WIDTH = 16
ACTIVATIONS = (tf.identity, tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.silu, tf.nn.gelu)


def convolutions(pick):
    """Returns the output, and for each input the names or sizes of its axes."""
    x = placeholder(None, None, None, WIDTH)
    for _ in range(pick([1, 2, 3])):
        size, stride, padding = pick([1, 2, 3, 3]), pick([1, 1, 2, 3]), pick(["SAME", "VALID"])
        w = building.random(size, size, WIDTH, WIDTH) / size
        # No result is empty, since oneDNN then returns its input as the result.
        pads = [[0, 0], [2, 2], [1, 3], [0, 0]] if padding == "VALID" or pick([0, 0, 1]) else []
        y = tf.pad(x, pads) if pads else x
        form = pick(["plain", "plain", "dilated", "depthwise", "line"])
        if form == "depthwise":
            y = tf.nn.depthwise_conv2d(y, w[..., :1], [1, stride, stride, 1], padding)
        elif form == "line":
            y = tf.nn.conv1d(tf.reduce_sum(y, 1), w[0], stride, padding)[:, None]
            y = tf.tile(y, [1, tf.shape(x)[1], 1, 1])
        else:
            dilation, stride = (2, 1) if form == "dilated" else (1, stride)
            y = tf.nn.conv2d(y, w, stride, padding, dilations=dilation)
        y = tf.nn.bias_add(y * building.random(WIDTH), building.random(WIDTH))
        x = pick(ACTIVATIONS)(y + x if (stride, padding, len(pads)) == (1, "SAME", 0) else y)
        x = (excited, tf.identity, pooled, enlarged)[(size + stride) % 4](x)
    return x, {"x": ("B", "H", "W", WIDTH)}


def excited(x):
    return tf.nn.relu6(x * tf.sigmoid(tf.reduce_mean(x, [1, 2], keepdims=True)) - 0.5)


def pooled(x):
    return tf.nn.max_pool2d(tf.square(x - 1), 3, 2, "SAME")


def enlarged(x):
    return tf.image.resize(x, tf.shape(x)[1:3] * 2)


def transformer(pick):
    x, memory = (placeholder(None, None, WIDTH, name=name) for name in ("x", "memory"))
    mask = placeholder(None, 1, None, None, name="mask")

    def dense(x):
        return tf.einsum("bld,de->ble", x, building.random(WIDTH, WIDTH))

    def heads(x):
        y = tf.reshape(dense(x), (tf.shape(x)[0], tf.shape(x)[1], 2, WIDTH // 2))
        return tf.transpose(y, (0, 2, 1, 3))

    scores = tf.matmul(heads(x), heads(memory), transpose_b=True) * 0.3
    filling = pick([-1e4, -1e9, tf.float32.min, -np.inf])
    maskings = [
        lambda s: s + mask,
        lambda s: tf.where(mask > 0, s, filling),
        lambda s: s + tf.where(mask > 0, 0.0, filling),
        lambda s: tf.where(tf.linalg.band_part(tf.ones(sizes), -1, 0) > 0, s, filling),
        lambda s: tf.tanh(s) * 2,
    ]
    sizes = tf.stack([tf.shape(x)[1], tf.shape(memory)[1]])
    for _ in range(pick([1, 2])):
        scores = pick(maskings)(scores)
    y = tf.transpose(tf.nn.softmax(scores) @ heads(memory), (0, 2, 1, 3))
    y = tf.reshape(y, (tf.shape(y)[0], tf.shape(y)[1], WIDTH)) + x
    mean, variance = tf.nn.moments(y, [-1], keepdims=True)
    y = (y - mean) * tf.math.rsqrt(variance + 1e-3) * building.random(WIDTH)
    axes = {"x": ("B", "L", WIDTH), "memory": ("B", "S", WIDTH), "mask": ("B", 1, "L", "S")}
    return pick(ACTIVATIONS[:2] + ACTIVATIONS[4:])(dense(y)) * dense(y), axes


def request(axes, numbers, choices):
    """Any one axis may also be 1, which broadcasts."""
    sizes = {name: numbers.choice(choices) for name in "HWLS"} | {"B": numbers.choice(choices) % 3}

    def size(axis):
        return axis if axis not in sizes else 1 if numbers.random() < 0.1 else sizes[axis]

    return {
        name: numbers.standard_normal([*map(size, own)], np.float32) for name, own in axes.items()
    }


def try_seed(worker, folder, family, seed):
    """Returns the layout field of each KPGEMM call."""
    numbers, axes = np.random.default_rng(seed), {}

    def build():
        y, named = family(random.Random(seed).choice)
        axes.update(named)
        return y

    source, path = freeze(folder / f"{seed}.pb", build), folder / f"{seed}-fast.pb"
    tiny = [1, 1, 2, 4] if family is convolutions else [0, 1, 1, 2, 3]
    feeds = [request(axes, numbers, each) for each in [[10, 14]] * 3 + [tiny] * 5]
    feeds += [with_outlier(feed, numbers, 1e15) for feed in feeds[:2] if feed["x"].size]
    # Grappler's fused convolutions answer some malformed requests, with any shape.
    answer, session = serving.open_graph(source, optimizes=False)
    with session:
        cases = [(feed, found) for feed in feeds if (found := expected(answer, feed, numbers))]
    annc_opt.optimize(source, path, passes="all")
    path.with_suffix(".pickle").write_bytes(pickle.dumps([feed for feed, _ in cases]))
    routed, calls = worker.run(path, "requests")
    for flag, answers in ("with", routed), ("without", serving.run(path, "requests")):
        for (feed, wanted), got in zip(cases, answers.values(), strict=True):
            shapes = {name: each.shape for name, each in feed.items()}
            fault = difference(got, wanted)
            assert not fault, f"seed {seed}, {flag} the flag, on {shapes}: {fault}"
    assert calls or not cases
    return {call.layout for call in calls}


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        (convolutions, ("conv-direct", "conv-depthwise", "conv-winograd", "pool", "formula")),
        (transformer, ("attention", "norm", "gate", "kn")),
    ],
)
def test_all_keeps_the_hosts_answers(worker, tmp_path, monkeypatch, family, kernels):
    monkeypatch.setattr(payoff, "_verdict", lambda *_: None)  # these are too small to gain
    monkeypatch.setattr(neighbours, "LEAST_SIZE", 0)
    layouts = {layout for seed in SEEDS for layout in try_seed(worker, tmp_path, family, seed)}
    for kernel in kernels:
        assert any(layout.startswith(kernel) for layout in layouts), (kernel, layouts)

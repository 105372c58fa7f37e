"""Seeded random programs that pass weights around in every way, to catch a wrong analysis.

ANNC_TEST_SEEDS=100:400 tries those seeds instead of the first few.
"""

import contextlib
import functools
import os
import random

import numpy as np
import pytest
import tensorflow as tf
from tf_models import building, serving
from tf_models.building import placeholder, signature, spec, v1
from tf_models.checking import assert_same, content, optimize, unpack

SEEDS = range(*map(int, os.environ.get("ANNC_TEST_SEEDS", "0:14").split(":")))
N = 5  # every matrix is square, so that a wrong orientation or axis still runs
WIDE = 3 * N


class Block:
    """A few random steps on rows `xs`, matrices `ws` and vectors `vs`."""

    def __init__(self, seed, depth, flag, xs, ws, vs, calls):
        self.rng = random.Random(seed)
        self.depth, self.flag, self.calls = depth, flag, calls
        self.xs, self.ws, self.vs = list(xs), list(ws), list(vs)
        steps = [self.product] * 5 + [self.view, self.view, self.read, self.wait, self.constant]
        steps += [self.loop, self.branch, self.call] if depth else []
        for _ in range(self.rng.randint(2, 4 + depth)):
            self.rng.choice(steps)()

    def x(self):
        return self.xs[-1] if self.rng.random() < 0.7 else self.rng.choice(self.xs)

    def w(self):
        return tf.convert_to_tensor(self.rng.choice(self.ws))

    def v(self):
        return tf.convert_to_tensor(self.rng.choice(self.vs))

    def constant(self):
        values = np.random.default_rng(self.rng.getrandbits(32)).normal(0, 0.4, (N, N))
        self.ws.append(tf.constant(values, tf.float32))

    def view(self):
        views = [
            tf.transpose,
            tf.identity,
            lambda w: tf.reshape(tf.reshape(w, [-1]), (N, N)),
            lambda w: tf.cast(tf.cast(w, tf.float64), tf.float32),
            lambda w: tf.concat([w[2:], self.w()[:2]], 0),
            lambda w: tf.identity_n([self.w(), w, self.x()])[1],
            lambda w: w * self.v(),
            lambda w: w[::-1],
            tf.sin,
        ]
        self.ws.append(self.rng.choice(views)(self.w()))

    def read(self):
        w = self.rng.choice(self.ws)
        self.vs.append(self.rng.choice([tf.gather, lambda w, i: w[i], tf.reduce_mean])(w, 1))

    def wait(self):
        with tf.control_dependencies([self.rng.choice([self.w, self.x])()]):
            self.rng.choice([self.product, self.view, self.constant])()

    def product(self):
        x, w = self.x(), self.w()
        if self.rng.random() < 0.2:
            x = x * self.v() + self.v()
        products = [
            lambda: x @ w,
            lambda: tf.matmul(x, w, transpose_b=True),
            lambda: tf.einsum("bi,ji->bj", x, w),
            lambda: tf.tensordot(x[:, None], w, 1)[:, 0],
            lambda: tf.transpose(self.follow(tf.matmul(w, x, transpose_b=True), True)),
        ]
        y = self.rng.choice(products)()
        self.xs.append(tf.sin(y) if self.rng.random() < 0.2 else self.follow(y, False))

    def follow(self, y, is_left):
        def v():
            return self.v()[:, None] if is_left else self.v()

        steps = [
            lambda y: y + v(),
            lambda y: y * v(),
            lambda y: v() - y,
            lambda y: y / 3.0,
            lambda y: y + (tf.transpose(self.x()) if is_left else self.x()),
            lambda y: y if is_left else tf.nn.bias_add(y, v()),
            lambda y: tf.reshape(
                tf.reshape(y, (-1, 1, N)) + self.v(), (N, -1) if is_left else (-1, N)
            ),
            tf.identity,
            tf.nn.relu,
            tf.nn.silu,
            tf.nn.gelu,
            tf.tanh,
        ]
        for _ in range(self.rng.randint(0, 4)):
            if not is_left and self.rng.random() < 0.15:
                self.xs.append(y)
            y = self.rng.choice(steps)(y)
        return y

    def inner(self):
        """A function of (w, x) that returns a matrix, often the same one, and rows."""
        seed, keeps = self.rng.getrandbits(32), self.rng.random() < 0.7
        ws, vs = list(self.ws), list(self.vs)

        def function(w, x):
            block = Block(seed, self.depth - 1, self.flag, [x], [*ws, w, w], vs, self.calls)
            y = tf.ensure_shape(tf.tanh(block.xs[-1]), (None, N))
            return w if keeps else block.w(), y

        return function

    def keep(self, w, x):
        self.ws.append(w)
        self.xs.append(x)

    def loop(self):
        body = self.inner()
        state = self.w(), 0, tf.ensure_shape(self.x(), (None, N))

        def step(w, i, x):
            w, x = body(w, x)
            return w, i + 1, x

        w, _, x = tf.while_loop(lambda w, i, x: i < 2, step, state)
        self.keep(w, x)

    def branch(self):
        operands = self.w(), self.x()
        first, second = (functools.partial(self.inner(), *operands) for _ in range(2))
        if self.rng.random() < 0.3 and self.calls:
            self.keep(*tf.switch_case(tf.cast(self.flag, tf.int32), [first, second]))
        else:
            self.keep(*tf.cond(self.flag, first, second))

    def call(self):
        function = self.inner()
        if self.calls:
            function = tf.function(function, autograph=False)
        for _ in range(self.rng.randint(1, 2)):
            self.keep(*function(self.w(), self.x()))


def outputs(seed, x, flag, held, calls=True):
    block = Block(seed, 2, flag, [x], held[:-2], held[-2:], calls)
    extra = block.rng.choice([block.w, block.x, block.x])()
    # The random products may all be refused or never run, but this one must reach KPGEMM.
    certain = tf.tile(x, (1, WIDE // N)) @ np.random.default_rng(seed).normal(0, 0.1, (WIDE, N))
    return {"y": block.xs[-1] + block.x() + certain, "extra": tf.identity(extra)}


def values(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(0, 0.4, shape).astype(np.float32) for shape in [(N, N)] * 5 + [(N,)] * 2]


def module(seed, path, make):
    held = [make(each) for each in values(seed)]
    specs = [spec(None, N), spec(dtype=tf.bool, name="flag")]
    victim = random.Random(seed).choice(held)
    # Signatures run in the order of their names, so this one runs first.
    others = {"a": (lambda: victim.assign(victim * 0.5), [])} if make is tf.Variable else {}
    building.save_module(path, lambda x, flag: outputs(seed, x, flag, held), specs, held, **others)
    return path, ("objects", "session")


def frozen(seed, path, lowered):
    held = [tf.Variable(each) for each in values(seed)]
    specs = [spec(None, N), spec(dtype=tf.bool, name="flag")]
    try:
        building.freeze_function(path, lambda x, flag: outputs(seed, x, flag, held), specs, lowered)
    except ValueError as error:
        pytest.skip(f"TensorFlow cannot freeze this one: {error}")
    return path, ("frozen",)


def session(seed, path, resource, flow_ops):
    def build():
        held = [v1.Variable(each, use_resource=resource) for each in values(seed)]
        inputs = {"x": placeholder(None, N), "flag": placeholder(dtype=tf.bool, name="flag")}
        victim = random.Random(seed).choice(held)
        return {
            "a": signature(inputs, {"w": tf.identity(v1.assign(victim, victim * 0.5))}),
            "b": signature(inputs, outputs(seed, *inputs.values(), held, calls=not flow_ops)),
        }

    with building.flow_ops() if flow_ops else contextlib.nullcontext():
        return building.save_session(path, build), ("session",)


KINDS = [
    lambda seed, folder: module(seed, folder / "m", tf.Variable),
    lambda seed, folder: module(seed, folder / "m", tf.constant),
    lambda seed, folder: frozen(seed, folder / "m.pb", lowered=False),
    lambda seed, folder: frozen(seed, folder / "m.pb", lowered=True),
    lambda seed, folder: session(seed, folder / "m", resource=False, flow_ops=True),
    lambda seed, folder: session(seed, folder / "m", resource=True, flow_ops=True),
    lambda seed, folder: session(seed, folder / "m", resource=True, flow_ops=False),
]


def original_answers(source, loader):
    """TensorFlow breaks about one program in a hundred by itself, mostly as it freezes it."""
    try:
        answers = serving.run(source, loader)
    except tf.errors.OpError as error:
        pytest.skip(f"TensorFlow cannot run the original: {error.message}")
    if any(value.shape[-1] != N for value in answers.values()):
        pytest.skip("TensorFlow gives the original's output the wrong shape")
    return answers


@pytest.mark.parametrize("seed", SEEDS)
def test_answers_do_not_change(check, worker, tmp_path, seed):
    source, loaders = KINDS[seed % len(KINDS)](seed, tmp_path)
    expected = original_answers(source, loaders[0])

    # Half the time in two passes, so that only some of a weight's products are decided at once.
    path = source
    if seed % 2:
        path = optimize(source, check.path(source), exclude=["*1", "*MatMul", "*3"]).path
        assert_same(serving.run(path, loaders[0]), expected, 1e-4)
    path = optimize(path, check.path(source)).path
    assert content(optimize(path, check.path(source)).path) == content(path)
    assert_same(serving.run(path, loaders[-1]), expected, 1e-4)
    routed, calls = worker.run(path, loaders[0])
    assert_same(routed, expected, 1e-4)
    assert sum(call.k == WIDE for call in calls) >= len(serving.BATCHES)
    assert_same(serving.run(unpack(path, check.path(source)), loaders[0]), expected, 1e-4)

"""fuse_recurrent on the loops that Keras exports, and on loops that are nearly those."""

import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tf_models import serving
from tf_models.building import (
    freeze_function,
    get_variable,
    placeholder,
    random,
    save_module,
    save_session,
    signature,
    spec,
)
from tf_models.checking import assert_same, nodes, optimize, unpack, weights

from annc_opt import passes
from annc_opt.check import weights as comparing
from annc_opt.check.provenance import Provenance
from annc_opt.findings import Product, Skip
from annc_opt.formats.tensorflow import load

pytestmark = [
    pytest.mark.skipif(keras.__version__ < "3", reason="needs Keras 3"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
]

ALL = ("all",)


def built(layer, features=7):
    layer.build((None, None, features))
    for weight in layer.trainable_weights:
        weight.assign(random(*weight.shape))
    return layer


def loops_in(path):
    """Those outside the bodies of tagged calls."""
    loops = (node for node in nodes(path) if node.op.endswith("While"))
    return [node.name for node in loops if not node.attr["body"].func.name.startswith("kpgemm")]


def findings(path):
    """The kind of each product that `all` packs, and its reasons for leaving recurrent layers."""
    found = passes.match(load(path), ALL).findings
    reasons = [e.reason for e in found if isinstance(e, Skip) and e.kind == "recurrent"]
    return [each.kind for each in found if isinstance(each, Product)], reasons


def fused(check, source, cells, tolerance=1e-5, **options):
    """Optimize and unpack the model, and compare the answers. Returns both results."""
    loader = "session" if source.is_dir() else "frozen"
    expected = serving.run(source, loader)
    result = optimize(source, check.path(source), names=ALL, **options)
    assert not (result.copies or result.reasons or loops_in(result.path))
    trace = check.answers(result.path, loader, expected, len(cells), tolerance)
    assert sorted(call.layout for call in trace) == sorted(cells * len(serving.BATCHES))
    plain = unpack(result.path, check.path(source))
    assert_same(serving.run(plain, loader), expected, tolerance)
    assert findings(plain) == (["recurrent"] * 2 * len(cells), [])
    return result.path, plain


@pytest.mark.routing
def test_a_saved_stack_of_layers_with_a_mask(check):
    both = built(layers.Bidirectional(layers.GRU(4, return_sequences=True)))  # it masks with zeros
    first = built(
        layers.LSTM(5, return_sequences=True, return_state=True, recurrent_dropout=0.2), 8
    )
    second = built(layers.GRU(5, reset_after=False, use_bias=False), 5)

    def model(x):
        y, h, c = first(both(x, mask=x[:, :, 0] > 0), mask=x[:, :, 1] > 0)
        return y, c, second(y, initial_state=h)

    tracked = [each.value for layer in (both, first, second) for each in layer.variables]
    source = save_module(check.path(), model, [spec(None, None, 7)], tracked)

    fast, plain = fused(check, source, ["gru-linear", "gru-linear", "lstm", "gru"])

    assert weights(plain) == weights(source)
    assert comparing.differing(load(source), load(fast), Provenance())[0] == []


def test_a_frozen_streaming_step_in_int8(check):
    layer = built(layers.LSTM(64, return_state=True), 64)
    specs = [spec(None, 1, 64), spec(None, 64, name="h"), spec(None, 64, name="c")]
    path = check.path().with_suffix(".pb")
    source = freeze_function(path, lambda x, *state: layer(x, initial_state=state), specs, False)
    fast, _ = fused(check, source, ["lstm"], tolerance=0.1, precision="int8")
    assert fast.stat().st_size < source.stat().st_size / 2


def test_the_stored_form_of_version_4_keeps_its_meaning(worker, tmp_path):
    """Its original has a masked LSTM, a masked GRU, and a GRU that resets before its product."""
    golden = Path(__file__).parents[1] / "releases/format4/keras.pb"
    recorded, model = np.load(golden.with_suffix(".npz")), Path(shutil.copy(golden, tmp_path))
    plain = unpack(model, tmp_path / "plain.pb")
    for path in model, plain:
        path.with_suffix(".pickle").write_bytes(pickle.dumps([{"x": recorded["x"]}]))
    routed, trace = worker.run(model, "requests")
    assert [call.layout for call in trace] == ["lstm", "gru-linear", "gru"]
    for answers in routed, serving.run(model, "requests"), serving.run(plain, "requests"):
        np.testing.assert_allclose(answers[0][0], recorded["original"], rtol=0, atol=1e-5)


def test_gradients_pass_through_a_fused_layer(tmp_path):
    layer, x = built(layers.GRU(3, return_sequences=True)), tf.constant(random(2, 4, 7))
    tracked = [each.value for each in layer.variables]
    source = save_module(tmp_path / "gru", lambda x: layer(x), [spec(None, None, 7)], tracked)
    fast = tf.saved_model.load(optimize(source, tmp_path / "fast", names=ALL).path)

    def gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    np.testing.assert_allclose(gradient(fast.serving_default), gradient(layer), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "lowered", "reason"),
    [
        ({"activation": "relu"}, False, "not just an LSTM"),
        ({"unroll": True}, False, "unrolled or lowered"),
        ({}, True, "unrolled or lowered"),
    ],
    ids=["relu", "unrolled", "lowered"],
)
def test_other_layers_keep_their_packed_products(tmp_path, options, lowered, reason):
    layer = built(layers.LSTM(5, **options))
    source = freeze_function(tmp_path / "model.pb", layer, [spec(None, 2, 7)], lowered)
    kinds, [found] = findings(source)
    assert set(kinds) == {"matmul"}
    assert reason in found


@dataclass
class Loop:
    """A masked LSTM of 4 steps, written out by hand. Each field can make it something else."""

    gates: tuple = (0, 1, 2, 3)
    on_h: object = tf.identity
    on_c: object = tf.identity
    on_y: object = tf.identity
    on_index: object = tf.identity
    on_mask_of_c: object = tf.identity
    swaps_states: bool = False
    start: int = 0
    stride: int = 1
    bound: object = 4
    places: object = 4
    hidden_y: float = 0.0
    x_rows: int | None = None
    gives_step: bool = False
    asserts: bool = False

    def frozen(self, path):
        self.w, self.r = random(7, 20), random(5, 20)
        specs = [spec(4, self.x_rows, 7), spec(None, 5, name="h"), spec(None, 5, name="c")]
        return freeze_function(path.with_suffix(".pb"), self.run, specs, lower_control_flow=False)

    def run(self, x, h, c):
        self.xs = tf.TensorArray(tf.float32, 4).unstack(x)
        self.masks = tf.TensorArray(tf.bool, 4).unstack(x[:, :, :1] > -0.5)
        bound, places = (e(x) if callable(e) else e for e in (self.bound, self.places))
        ys = tf.TensorArray(tf.float32, places, element_shape=(None, 5))
        first = self.start, ys, tf.fill(tf.shape(h), self.hidden_y), h, c
        t, ys, _, h, c = tf.while_loop(lambda t, *_: t < bound, self.step, first)
        return [ys.stack(), h, c, *[t] * self.gives_step]

    def step(self, t, ys, y, h, c):
        if self.asserts:
            tf.debugging.Assert(t < 9, [t])
        sums = tf.split(self.xs.read(self.on_index(t)) @ self.w + self.on_h(h) @ self.r, 4, axis=1)
        i, f, g, o = (sums[at] for at in self.gates)
        new_c = self.on_c(tf.sigmoid(i) * tf.tanh(g) + c * tf.sigmoid(f))
        new_h, mask = tf.tanh(new_c) * tf.sigmoid(o), self.masks.read(t)
        y = tf.where(mask, self.on_y(new_h), y)
        states = tf.where(mask, new_h, h), tf.where(self.on_mask_of_c(mask), new_c, c)
        return t + self.stride, ys.write(t, y), y, *states[:: -1 if self.swaps_states else 1]


def length(x):
    return tf.shape(x)[0]


@pytest.mark.parametrize(
    "loop",
    [Loop(gates=(1, 0, 3, 2), bound=length, places=length), Loop(bound=3, places=3, x_rows=1)],
    ids=["swapped gates", "fewer steps, and one x for the whole batch"],
)
def test_another_lstm_is_fused_as_what_it_is(check, loop):
    fused(check, loop.frozen(check.path()), ["lstm"])


def test_a_loop_in_the_main_graph_of_a_session(check):
    def build():
        loop, x, h = Loop(), placeholder(4, None, 7), placeholder(None, 5, name="h")
        loop.w, loop.r = (get_variable(f"w{k}", k, 20, use_resource=True) for k in (7, 5))
        return {"serve": signature({"x": x, "h": h}, {"y": loop.run(x, h, -h)[0]})}

    fused(check, save_session(check.path(), build), ["lstm"])


NEAR_MISSES = {
    "dropout": (Loop(on_h=lambda h: h * [0.0, 2, 2, 0, 2]), "not just an LSTM"),
    "a clipped cell": (Loop(on_c=lambda c: tf.minimum(c, 0.5)), "not just an LSTM"),
    "a shifted cell": (Loop(on_c=lambda c: c + 1), "not just an LSTM"),
    "swapped states": (Loop(swaps_states=True), "not just an LSTM"),
    "another mask for c": (Loop(on_mask_of_c=tf.logical_not), "not just an LSTM"),
    "x in another order": (Loop(on_index=lambda t: 3 - t), "not just an LSTM"),
    "always the first x": (Loop(on_index=lambda t: 0), "not just an LSTM"),
    "a scaled output": (Loop(on_y=lambda y: y * 2), "its output is not"),
    "ones where masked": (Loop(hidden_y=1.0), "its output is not"),
    "a late start": (Loop(start=1), "one by one"),
    "every other step": (Loop(stride=2), "one by one"),
    "an early end": (Loop(bound=3), "another number of steps"),
    "a step short": (Loop(bound=lambda x: length(x) - 1, places=length), "another number of steps"),
    "the batch as bound": (Loop(bound=lambda x: tf.shape(x)[1]), "another number of steps"),
    "another's length": (Loop(bound=lambda x: length(x[1:, :, :1])), "another number of steps"),
    "its counter is read": (Loop(gives_step=True), "gives more than"),
    "an effect": (Loop(asserts=True), "has an effect"),
}


@pytest.mark.parametrize(("loop", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_keeps_its_packed_products(tmp_path, loop, reason):
    kinds, [found] = findings(loop.frozen(tmp_path / "loop"))
    assert kinds == ["matmul"] * 2
    assert reason in found


@pytest.mark.parametrize(("name", "packed"), [("while", 0), ("while[1]", 0), ("while/matmul_1", 1)])
def test_exclude_takes_the_layer_or_one_of_its_products(tmp_path, name, packed):
    source = Loop().frozen(tmp_path / "loop")
    result = optimize(source, tmp_path / "out.pb", names=ALL, exclude=[name])
    assert (len(result.products), loops_in(result.path)) == (packed, ["while"])

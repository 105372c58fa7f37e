"""Where weights come from, and who else reads or writes them, in TensorFlow 2."""

import numpy as np
import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import (
    flow_ops,
    freeze,
    freeze_function,
    placeholder,
    random,
    save_module,
    spec,
    v1,
    variable,
)
from tf_models.checking import assert_same, optimize, size, unpack, variables, weights

X = spec(None, 5)
FLAG = spec(dtype=tf.bool, name="flag")


def function(body):
    return tf.function(body, autograph=False)


def repeat(step, *state):
    return tf.while_loop(lambda i, *_: i < 3, lambda i, *s: (i + 1, *step(*s)), (0, *state))[1:]


@pytest.fixture(params=["variables", "captured constants", "frozen", "frozen and lowered"])
def saved(request, check, tmp_path):
    """Saves model(x, flag, *weights) with its weights held in each way in turn."""

    def save(model, *shapes):
        make = tf.constant if request.param == "captured constants" else tf.Variable
        held = [make(random(*shape)) for shape in shapes]

        def bound(x, flag):
            return model(x, flag, *held)

        if "frozen" in request.param:
            return freeze_function(tmp_path / "m.pb", bound, [X, FLAG], "lowered" in request.param)
        return save_module(check.path(), bound, [X, FLAG], held)

    return save


@pytest.mark.routing
def test_nested_calls_loops_and_branches(check, saved):
    def model(x, flag, a, b, c):
        def choose(y):
            return tf.cond(flag, lambda: function(lambda z: z @ b)(y), lambda: tf.tanh(y @ c))

        return function(lambda y: repeat(lambda y: [choose(y @ a)], y)[0])(x @ a)

    result = check(saved(model, (5, 5), (5, 5), (5, 5)), calls=1 + 3 * 2)
    assert len(result.stored) == 3
    assert not result.copies


def test_a_weight_passed_by_value_as_a_loop_variable(check, saved):
    def model(x, flag, w):
        w, y = repeat(lambda w, y: (w, y @ w), tf.identity(w), x)
        return tf.matmul(y, w)

    result = check(saved(model, (5, 5)), calls=4)
    assert len(result.stored) == 1


def test_a_loop_variable_that_changes_is_no_constant(check, saved):
    def model(x, flag, a, b):
        return repeat(lambda a, b, y: (b, a, y @ a), tf.identity(a), tf.identity(b), x)[2]

    assert not check(saved(model, (5, 5), (5, 5)), calls=0).products


def test_a_weight_chosen_by_a_branch_is_no_constant(check, saved):
    def model(x, flag, a, b):
        return x @ tf.cond(flag, lambda: tf.identity(a), lambda: tf.identity(b)) + x @ a

    result = check(saved(model, (5, 3), (5, 3)), calls=1)
    assert result.reasons == ["its weight is chosen while the model runs"]
    assert len(result.copies) == 1


def test_one_function_called_with_two_weights_and_with_no_weight(check):
    a, b = variable(5, 5, name="a"), variable(5, 5, name="b")
    dense = tf.function(lambda x, w: tf.nn.relu(x @ w), input_signature=[X, spec(5, 5, name="w")])

    def model(x):
        return dense(dense(dense(x, a), b), tf.transpose(x) @ x)

    result = check(save_module(check.path(), model, [X], [a, b]), calls=2)
    assert [product.weights for product in result.products] == [("a", "b")]
    assert not result.copies


def test_a_function_that_returns_a_weight(check):
    w, values = variable(3, 5), random(5, 7)
    get = function(lambda: (tf.transpose(w), tf.constant(values)))

    def model(x):
        return dict(zip("ab", (x @ each for each in get()), strict=True))

    assert not check(save_module(check.path(), model, [X], [w]), calls=2).copies


def test_signatures_share_one_packed_weight(check):
    w, b = variable(5, 20_011), variable(20_011)
    other = (lambda x: tf.nn.relu(tf.matmul(x, tf.transpose(w), transpose_b=True)), [X])
    source = save_module(check.path(), lambda x: x @ w + b, [X], [w, b], other=other)
    result = check(source, calls=2)
    assert [len(each.products) for each in result.stored] == [2]
    assert size(result.path) < size(source) * 1.01 + 100_000


def tied(x, flag, table):
    return tf.matmul(x + tf.gather(table, tf.cast(flag, tf.int32)), table, transpose_b=True)


def test_a_tied_embedding_gains_a_packed_copy(check, saved):
    source = saved(tied, (9, 5))
    result = check(source, calls=1)
    [reason] = result.copies
    assert "Gather" in reason
    assert weights(source) < weights(result.path)


def test_a_weight_that_is_also_an_output_gains_a_packed_copy(check):
    w = variable(5, 3)
    source = save_module(check.path(), lambda x: {"y": x @ w, "w": w.read_value()}, [X], [w])
    assert check(source, calls=1).copies == ["it is also an output"]


def test_both_orientations_are_packed(check, saved):
    source = saved(lambda x, flag, w: tf.matmul(x @ w, w, transpose_b=True), (5, 7))
    result = check(source, calls=2)
    assert len(result.copies) == 1
    assert [shape for _, shape, _ in weights(result.path).elements()] == [(35,), (35,)]


def test_an_excluded_product_keeps_the_plain_weight(check, saved):
    source = saved(lambda x, flag, w: tf.matmul(tf.tanh(x @ w), w, name="second"), (5, 5))
    result = check(source, calls=1, exclude=["*second"])
    assert "second (MatMul) also reads it" in result.copies[0]


def test_a_packed_copy_survives_saving_again(check):
    table = variable(9, 5)
    source = save_module(check.path(), lambda x, flag: tied(x, flag, table), [X, FLAG], [table])
    expected = serving.run(source, "objects")
    loaded, again = tf.saved_model.load(optimize(source, check.path()).path), check.path()
    tf.saved_model.save(loaded, again, loaded.signatures)
    check.answers(again, "session", expected, calls=1)
    plain = unpack(again, check.path())
    assert weights(plain) == weights(source)
    assert_same(serving.run(plain, "objects"), expected)


WRITERS = {
    "assign": lambda w: w.assign(w * 2),
    "scatter": lambda w: w.scatter_nd_add([[0, 0]], [1.0]),
    "in a branch of a call": lambda w: function(
        lambda: tf.cond(w[0, 0] < 9, lambda: w.assign_add(tf.ones((5, 3))), lambda: w * 1)
    )(),
    "through a chosen handle": lambda w: tf.raw_ops.AssignVariableOp(
        resource=tf.raw_ops.Identity(input=w.handle), value=tf.ones((5, 3))
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_weight_that_a_signature_assigns_is_left_alone(check, write):
    w, fixed = variable(5, 3, name="w"), variable(3, 2)

    def update():
        write(w)
        return tf.constant(0.0)

    source = save_module(check.path(), lambda x: x @ w @ fixed, [X], [w, fixed], a=(update, []))
    [reason] = check(source, calls=1).reasons
    assert reason.startswith("its weight w can be assigned by ")


def test_a_method_that_is_no_signature_can_assign_too(check):
    w = variable(5, 3)
    reset = tf.function(lambda: w.assign(tf.zeros((5, 3))), input_signature=[])
    source = save_module(check.path(), lambda x: x @ w, [X], [w, reset])
    assert "can be assigned" in check(source, calls=0).reasons[0]


def test_a_bias_and_a_scale_that_can_be_assigned_are_not_folded(check):
    w, b, scale = variable(5, 3), variable(3), variable(3)

    def update():
        return b.assign_add(tf.ones(3)) + scale.assign_add(tf.ones(3))

    def model(x):
        return tf.nn.bias_add(x @ w, b) * scale

    result = check(save_module(check.path(), model, [X], [w, b, scale], a=(update, [])), calls=1)
    assert result.fused == ["bias"]


def test_a_mutable_table_and_other_variables_are_kept(check):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    table.insert(["red", "blue"], [1.0, 2.0])
    w, count = variable(5, 3), tf.Variable(0)

    def model(x, key):
        return x @ w * table.lookup(key)[:, None] + tf.cast(count.assign_add(1), tf.float32)

    specs = [X, spec(None, dtype=tf.string, name="key")]
    check(save_module(check.path(), model, specs, [w, table, count, tf.Variable("text")]), calls=1)


def test_a_custom_gradient_does_not_hold_on_to_weights(check):
    w = variable(5, 3)

    @tf.custom_gradient
    def dense(x):
        return x @ w, lambda dy, variables: (dy @ tf.transpose(w), [tf.transpose(x) @ dy])

    result = check(save_module(check.path(), lambda x: dense(x), [X], [w]), calls=1)
    assert [each.shape for each in variables(result.path).values()] == [(15,)]


def test_loops_and_branches_of_tensorflow_1(check, tmp_path):
    def build():
        x, flag = placeholder(None, 5), placeholder(dtype=tf.bool, name="flag")
        a, b = tf.constant(random(5, 5)), tf.constant(random(5, 5))

        def step(a, i, y):
            inside = tf.reshape(tf.constant(random(25)), (5, 5))
            y = tf.cond(flag, lambda: (y @ a) * 0.3 + 1.0, lambda: tf.nn.relu(y @ b))
            return a, i + 1, tf.einsum("ij,jkl->ikl", y, inside[:, None])[:, 0]

        # The weight comes first, which makes it what the body's constants wait for.
        return v1.while_loop(lambda a, i, y: i < 3, step, (a, 0, x))[2]

    with flow_ops():
        source = freeze(tmp_path / "m.pb", build)
    assert not check(source, calls=3 * 2, restores=False).copies


def test_a_loop_of_tensorflow_1_that_ends_only_by_waiting_for_a_weight(check, tmp_path):
    def build():
        x, w = placeholder(None, 5), tf.constant(random(5, 5))
        loop = v1.while_loop(
            lambda _, i, y: i < 2, lambda _, i, y: (w, i + 1, tf.sin(y)), (w, 0, x)
        )
        return loop[2] @ w

    with flow_ops():
        source = freeze(tmp_path / "m.pb", build)
    assert not check(source, calls=1).copies


def test_products_that_cannot_be_packed_say_why(check, tmp_path):
    def build():
        x, w = placeholder(None, 5), random(5, 3)
        yield x @ v1.placeholder_with_default(w, (5, 3), name="w")
        yield tf.cast(x, tf.float64) @ w.astype(np.float64)
        yield x @ (tf.cast(tf.ones((5, 3), tf.int8), tf.float32) * 0.1)
        yield x @ tf.quantization.fake_quant_with_min_max_args(w)
        yield x @ tf.exp(w)
        yield tf.matmul(x, x, transpose_a=True)
        yield tf.matmul(w, w, transpose_a=True)
        yield x @ tf.constant(1.0, shape=(5, 1000))
        yield x @ random(5, 0)

    assert check(freeze(tmp_path / "m.pb", lambda: list(build())), calls=0).reasons == [
        "callers can override its weight through w",
        "it multiplies float64, not float32",
        "its weight is quantized",
        "its weight is quantized",
        "its weight is computed by Exp (Exp) on every run",
        "neither operand is constant",
        "both operands are constant, so the host computes it once, at load",
        "its weight Const is one repeated value, which packing would spell out",
        "its weight is empty or a scalar",
    ]


def test_a_model_that_quantizes_its_activations_is_left_alone(check, tmp_path):
    def build():
        y = placeholder(None, 5) @ random(5, 5)
        return tf.quantization.fake_quant_with_min_max_args(y) @ random(5, 3)

    reasons = check(freeze(tmp_path / "m.pb", build), calls=0).reasons
    assert [reason.startswith("the model is quantized") for reason in reasons] == [True, True]


def test_products_on_a_gpu_are_left_alone(check, tmp_path):
    def build():
        x, values = placeholder(None, 5), random(5, 3)
        dense = function(lambda x: x @ values)
        with tf.device("/gpu:0"):
            return x @ values, dense(x)

    result = optimize(freeze(tmp_path / "m.pb", build), tmp_path / "out.pb")
    assert result.reasons == ["it is placed on a GPU"] * 2

"""Loops that TensorFlow lowers before it inlines the function around them."""

import pytest
import tensorflow as tf
from tf_models import serving
from tf_models.building import random, save_module, spec, v1, variable
from tf_models.checking import assert_same, optimize

X = spec(None, 5)


def twice(step, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, step(y)), (0, x))[1]


def in_a_branch(step, x):
    return tf.cond(tf.size(x) > 0, lambda: step(x), lambda: x)


def save_nested(path, nest, step, tracked):
    """The unused lookup keeps a session from inlining the signature's function."""
    table = tf.Variable(tf.ones((2, 5)))

    def serve(x):
        rows = [tf.gather(table, row) for row in range(2)]
        return nest(lambda y: twice(step, y), x + rows[0])

    return save_module(path, serve, [X], [table, tracked])


@pytest.mark.routing
@pytest.mark.parametrize(("nest", "calls"), [(twice, 4), (in_a_branch, 2)])
def test_a_nested_loop_in_a_function_that_is_not_inlined(check, nest, calls):
    w = variable(5, 5)
    check(save_nested(check.path(), nest, lambda y: tf.tanh(y @ w), w), calls=calls)


def test_loops_that_a_caller_puts_around_the_model(check):
    def answers(path):
        model = tf.saved_model.load(str(path))

        def step(y):
            return tf.reshape(model.serving_default(y), (-1, 5))

        return serving.run(save_nested(check.path(), in_a_branch, step, model), "session")

    w = variable(5, 5)
    source = save_module(check.path(), lambda x: x @ w, [X], w)
    expected, path = answers(source), optimize(source, check.path()).path
    # Grappler takes functions in the order of their names' hashes, and each export has new names.
    for _ in range(8):
        assert_same(answers(path), expected)


@pytest.mark.routing
def test_grappler_leaves_each_call_a_control_input(check):
    a, b = variable(5, 5), variable(5, 5)
    source = save_module(check.path(), lambda x: twice(lambda y: y @ a @ b, x), [X], [a, b])
    with v1.Session(graph=tf.Graph()) as session:
        meta = v1.saved_model.load(session, ["serve"], str(optimize(source, check.path()).path))
        signature = meta.signature_def["serving_default"]
        options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        feeds = {signature.inputs["x"].name: random(3, 5)}
        session.run(signature.outputs["output_0"].name, feeds, options, metadata)
    calls = [node for node in metadata.partition_graphs[0].node if "_annc_spec" in node.attr]
    assert [node.input[-1][0] for node in calls] == ["^", "^"]

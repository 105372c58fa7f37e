"""SavedModels of TensorFlow 1, as sessions and Estimators write them."""

import pytest
import tensorflow as tf
from support import tree
from tf_models import serving
from tf_models.building import (
    flow_ops,
    get_variable,
    placeholder,
    random,
    save_session,
    signature,
    v1,
)
from tf_models.checking import assert_same, optimize, size, unpack, variables

either_kind = pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])


def dense(x, name, units, **options):
    kernel = get_variable(f"{name}/kernel", x.shape[-1], units, **options)
    return tf.nn.bias_add(x @ kernel, get_variable(f"{name}/bias", units, **options))


def serve(x, y):
    return {"serving_default": signature({"x": x}, {"y": y})}


@pytest.mark.routing
@either_kind
def test_assets_tables_and_all_signatures_are_kept(check, tmp_path, resource):
    (tmp_path / "colours.txt").write_text("red\ngreen\nblue\n")

    def build():
        v1.train.create_global_step()
        words = tf.lookup.TextFileInitializer(
            str(tmp_path / "colours.txt"), tf.string, -2, tf.int64, -1
        )
        colour = placeholder(None, dtype=tf.string, name="colour")
        ids = v1.lookup.StaticHashTable(words, 3).lookup(colour)
        embedded = tf.gather(get_variable("table", 4, 5, use_resource=resource), ids)
        hidden = tf.nn.relu(dense(embedded, "hidden", 7, use_resource=resource))
        logits = dense(hidden, "logits", 1, use_resource=resource)
        return {
            "serving_default": signature({"colour": colour}, {"score": tf.sigmoid(logits)}),
            "logits": signature({"colour": colour}, {"logits": logits}),
        }

    source = save_session(check.path(), build)
    (source / "assets.extra").mkdir()
    (source / "assets.extra/tf_serving_warmup_requests").write_bytes(b"warm")
    result = check(source, calls=2 * 2, loaders=("session", "objects"))
    assert result.fused == ["bias+relu", "bias"]
    assert tree(result.path).keys() == tree(source).keys()
    assert variables(result.plain).keys() == variables(source).keys()


@either_kind
def test_partitioned_variables(check, resource):
    def build():
        x = placeholder(None, 301)
        y = x
        for axis, units in enumerate((203, 101)):
            parts = v1.fixed_size_partitioner(3, axis)
            y = y @ get_variable(
                f"w{axis}", y.shape[-1], units, partitioner=parts, use_resource=resource
            )
        bias = get_variable(
            "b", 101, partitioner=v1.fixed_size_partitioner(2), use_resource=resource
        )
        return serve(x, y + bias)

    source = save_session(check.path(), build)
    result = check(source, calls=2, loaders=("session",))
    assert not result.copies
    assert size(result.path) < size(source) * 1.01 + 100_000


@either_kind
def test_training_ops_that_no_signature_needs_are_dropped(check, resource):
    def build():
        x = placeholder(None, 5)
        hidden = tf.nn.relu(dense(x, "a", 7, use_resource=resource))
        y = dense(hidden, "b", 3, use_resource=resource)
        loss = tf.reduce_sum(y**2, name="loss")
        v1.summary.histogram("kernel", v1.trainable_variables()[0])
        v1.train.AdamOptimizer().minimize(loss, name="train")
        v1.train.ExponentialMovingAverage(0.9).apply(v1.trainable_variables())
        v1.add_to_collection(v1.GraphKeys.SAVERS, v1.train.Saver())
        return serve(x, y)

    result = check(save_session(check.path(), build), calls=2, loaders=("session", "objects"))
    assert result.fused == ["bias+relu", "bias"]
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.load(session, ["serve"], str(result.path))
        names = {op.name for op in session.graph.get_operations()}
    assert "loss" in names
    assert "train" not in names


@either_kind
@pytest.mark.parametrize("how", ["a signature", "the main op", "a feed"])
def test_weights_that_can_change_are_left_alone(check, resource, how):
    def build():
        x, w = placeholder(None, 5), get_variable("w", 5, 3, use_resource=resource)
        value = tf.convert_to_tensor(w)
        signatures = serve(x, x @ value)
        update = v1.assign_add(w, tf.ones((5, 3)))
        if how == "a signature":
            signatures["a"] = signature({"x": x}, {"w": tf.identity(update)})
        elif how == "the main op":
            v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, update.op)
        else:
            signatures["a"] = signature({"x": x, "w": value}, {"y": x @ value})
        return signatures

    result = check(save_session(check.path(), build), calls=0, loaders=("session",))
    cause = "callers can override" if how == "a feed" else "can be assigned by"
    assert result.reasons
    assert all(cause in reason for reason in result.reasons)


def test_a_second_node_for_the_same_variable_can_assign_it(check):
    def build():
        x, w = placeholder(None, 5), get_variable("w", 5, 3, use_resource=True)
        alias = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(5, 3), shared_name="w")
        with tf.control_dependencies(
            [tf.raw_ops.AssignVariableOp(resource=alias, value=random(5, 3))]
        ):
            done = tf.identity(x)
        return {**serve(x, x @ w), "a": signature({"x": x}, {"x": done})}

    result = check(save_session(check.path(), build), calls=0, loaders=("session",))
    assert "can be assigned by" in result.reasons[0]


def test_a_saver_shard_that_loses_its_only_variable_still_saves(check):
    def build():
        x = placeholder(None, 5)
        with tf.device("/cpu:0"):
            scale = get_variable("scale", 3)
        return serve(x, x @ get_variable("w", 5, 3) * scale)

    source = save_session(check.path(), build)
    result = check(source, calls=1, restores=False, loaders=("session",))
    with v1.Session(graph=tf.Graph()) as session:
        saver = v1.saved_model.load(session, ["serve"], str(result.path)).saver_def
        prefix = str(check.path())
        session.run(saver.save_tensor_name, {saver.filename_tensor_name: prefix})
    saved = tf.train.load_checkpoint(prefix).get_tensor("w")
    assert (saved == variables(result.path)["w"]).all()


def test_tag_sets_share_a_checkpoint(check):
    def build(tag):
        x, a, b = placeholder(None, 5), get_variable("a", 5, 7), get_variable("b", 7, 3)
        if tag == "serve":
            return serve(x, x @ a @ b)
        return serve(x, tf.tanh(x @ a) * tf.reduce_sum(b))

    source = save_session(check.path(), build, tag_sets=[["serve"], ["eval"]])
    result = check(source, calls=3, loaders=("session", "objects"))
    assert [bool(each.copy_reason) for each in result.stored] == [False, True]


@either_kind
def test_variables_in_loops_and_branches(check, resource):
    def build():
        x, flag = placeholder(None, 5), placeholder(dtype=tf.bool, name="flag")
        a, b = (get_variable(name, 5, 5, use_resource=resource) for name in "ab")

        def step(i, y):
            return i + 1, tf.cond(flag, lambda: tf.tanh(y @ a), lambda: y @ b)

        y = v1.while_loop(lambda i, _: i < 3, step, (0, x))[1]
        return {"serving_default": signature({"x": x, "flag": flag}, {"y": y})}

    with flow_ops():
        source = save_session(check.path(), build)
    assert not check(source, calls=3, loaders=("session",)).copies


def test_a_signature_follows_its_output_when_a_loop_loses_a_weight(check):
    def build():
        x, w = placeholder(None, 5), tf.constant(random(5, 5))
        get_variable("unused", 1)
        loop = tf.while_loop(lambda w, i, y: i < 2, lambda w, i, y: (w, i + 1, y @ w), (w, 0, x))
        return serve(x, loop[2].op.inputs[0] if loop[2].op.type == "Identity" else loop[2])

    assert not check(save_session(check.path(), build), calls=2, loaders=("session",)).copies


def test_an_initial_value_does_not_stay_behind_and_initializing_again_is_harmless(check):
    def build():
        x = placeholder(None, 101)
        return serve(x, x @ v1.Variable(random(101, 503), name="w", use_resource=False))

    source = save_session(check.path(), build)
    result = check(source, calls=1, restores=False, loaders=("session",))
    assert size(result.path) < size(source) * 0.6
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.load(session, ["serve"], str(result.path))
        before = session.run(v1.global_variables())
        session.run(v1.global_variables_initializer())
        assert (session.run(v1.global_variables())[0] == before[0]).all()


def test_a_session_can_save_the_result_again(check):
    def build():
        x, table = placeholder(None, 5), get_variable("table", 9, 5)
        return serve(x, dense(tf.matmul(x + table[0], table, transpose_b=True), "a", 3))

    source, again = save_session(check.path(), build), check.path()
    with v1.Session(graph=tf.Graph()) as session:
        meta = v1.saved_model.load(session, ["serve"], str(optimize(source, check.path()).path))
        v1.get_collection_ref("saved_model_main_op").clear()
        builder = v1.saved_model.Builder(str(again))
        builder.add_meta_graph_and_variables(session, ["serve"], dict(meta.signature_def))
        builder.save()
    expected = serving.run(source, "session")
    check.answers(again, "session", expected, calls=2)
    plain = unpack(again, check.path())
    assert_same(serving.run(plain, "session"), expected)
    assert variables(plain).keys() == variables(source).keys()

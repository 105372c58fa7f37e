"""Legal models that few people write."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.framework.function import Defun
from tensorflow.python.saved_model import loader_impl
from tf_models import serving
from tf_models.building import (
    freeze,
    get_variable,
    placeholder,
    random,
    save_module,
    save_session,
    signature,
    spec,
    v1,
    variable,
)
from tf_models.checking import assert_same, optimize

import annc_opt

X = spec(None, 5)


def test_a_function_compiled_with_xla(check):
    w, b = variable(5, 7), variable(7)
    compiled = tf.function(lambda x: tf.nn.gelu(x @ w + b), jit_compile=True, autograph=False)
    source = save_module(check.path(), lambda x: compiled(x), [X], [w, b])
    result = optimize(source, check.path())
    assert result.fused == ["bias+gelu"]
    for loader in "objects", "session":
        assert_same(serving.run(result.path, loader), serving.run(source, loader))


def test_variables_with_odd_names_and_no_static_shape(check):
    w, table = tf.Variable(random(5, 5), shape=tf.TensorShape(None)), variable(5, 5, name="a.b/c-d")
    twins = [tf.Variable(np.eye(5, dtype=np.float32), name="same") for _ in range(2)]

    def model(x):
        return tf.sin(x @ w @ table + table[0]) @ twins[0] @ twins[1]

    check(save_module(check.path(), model, [X], {"é/.x": w, "rest": [table, *twins]}), calls=4)


def test_a_mirrored_variable(check):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        w = variable(5, 7)
    check(save_module(check.path(), lambda x: x @ w, [X], [w]), calls=1)


def test_a_sharded_variable(check):
    w = ShardedVariable([variable(2, 7), variable(3, 7)])
    source = save_module(check.path(), lambda x: x @ tf.convert_to_tensor(w), [X], [w])
    assert not check(source, calls=1).copies


def test_a_variable_that_only_one_loader_is_seen_to_restore(check):
    w = variable(5, 7)
    source = save_module(check.path(), lambda x: x @ w, [X], w)
    proto = loader_impl.parse_saved_model(str(source))
    proto.meta_graphs[0].object_graph_def.nodes[0].children[0].local_name = "renamed"
    (source / "saved_model.pb").write_bytes(proto.SerializeToString())
    assert any("restored by code" in each for each in optimize(source, check.path()).reasons)


def test_an_optimizer_and_its_slots(check):
    w, optimizer = variable(5, 7), v1.train.MomentumOptimizer(0.1, 0.9)
    optimizer.apply_gradients([(tf.constant(random(5, 7)), w)])
    slot = optimizer.get_slot(w, "momentum")
    source = save_module(check.path(), lambda x: x @ w + tf.sin(x) @ slot, [X], [w, optimizer])
    assert not check(source, calls=2, loaders=("session",)).copies


def test_a_function_that_callers_can_also_give_another_weight(check):
    module = tf.Module()
    module.w, module.other = variable(5, 7), variable(5, 7)
    module.apply = tf.function(lambda x, w: x @ w, [X, spec(5, 7, name="w")], autograph=False)
    module.serve = tf.function(lambda x: module.apply(x, module.w), [X], autograph=False)
    tf.saved_model.save(module, source := check.path(), module.serve)

    loaded = tf.saved_model.load(check(source, calls=1).path)
    x = random(2, 5)
    np.testing.assert_allclose(
        loaded.apply(x, loaded.other.read_value()), x @ module.other, atol=1e-6
    )


def test_functions_of_a_dataset(check):
    w, values = variable(5, 5), random(5, 5)

    def model(x):
        rows = tf.data.Dataset.from_tensors(x).map(lambda row: row @ values @ w)
        return rows.get_single_element() @ w

    source = save_module(check.path(), model, [X], [w])
    result = check(source, calls=1)
    assert "can be assigned by MapDataset" in result.reasons[0]


def test_a_function_called_by_its_own_name(check, tmp_path):
    @Defun(tf.float32, tf.float32)
    def dense(w, x):
        return tf.identity(w), tf.nn.relu(tf.matmul(x, w))

    @Defun(tf.float32, tf.float32)
    def twice(w, x):
        return dense(*dense(w, x))[1]

    source = freeze(tmp_path / "m.pb", lambda: twice(random(5, 5), placeholder(None, 5)))
    assert not check(source, calls=2).copies


def test_a_graph_that_differentiates_its_own_function(check, tmp_path):
    @Defun(tf.float32, tf.float32)
    def dense(w, x):
        return tf.tanh(tf.matmul(x, w))

    def build():
        x = placeholder(None, 5)
        y = dense(random(5, 5), x)
        return y, tf.gradients(y, x)

    assert "takes gradients" in check(freeze(tmp_path / "m.pb", build), calls=0).reasons[0]


def test_a_signature_that_restores_a_checkpoint(check):
    w = variable(5, 7)

    def restore(path):
        [value] = tf.raw_ops.RestoreV2(
            prefix=path, tensor_names=["w"], shape_and_slices=[""], dtypes=[tf.float32]
        )
        return w.assign(value)

    other = restore, [spec(dtype=tf.string)]
    source = save_module(check.path(), lambda x: x @ w, [X], [w], restore=other)
    assert "can be assigned" in optimize(source, check.path()).reasons[0]


def test_a_reference_that_is_assigned_behind_a_merge(check):
    def build():
        x, w = placeholder(None, 5), get_variable("w", 5, 3)
        merged, _ = tf.raw_ops.RefMerge(inputs=[w._ref()])
        update = tf.identity(v1.assign_add(merged, tf.ones((5, 3))))
        return {"a": signature({"x": x}, {"w": update}), "b": signature({"x": x}, {"y": x @ w})}

    assert check(save_session(check.path(), build), calls=0, loaders=("session",)).reasons


def test_a_saved_model_with_no_signatures(check):
    def build():
        tf.matmul(placeholder(None, 5), get_variable("w", 5, 3), name="y")

    def answer(path):
        with v1.Session(graph=tf.Graph()) as session:
            v1.saved_model.load(session, ["serve"], str(path))
            return {"y": session.run("y:0", {"x:0": np.ones((2, 5))})}

    source = save_session(check.path(), build)
    result = optimize(source, check.path())
    assert result.products
    assert not result.copies
    assert_same(answer(result.path), answer(source))


@pytest.mark.parametrize("rows", [0, 3])
def test_ragged_signatures_and_empty_batches(check, rows):
    w = variable(5, 7)

    def model(x):
        return {"y": x.with_flat_values(tf.nn.relu(x.flat_values @ w))}

    ragged = tf.RaggedTensorSpec((None, None, 5), tf.float32, ragged_rank=1)
    result = optimize(save_module(check.path(), model, [ragged], [w]), check.path())
    x = tf.RaggedTensor.from_row_lengths(random(rows, 5), [rows, 0])
    loaded = tf.saved_model.load(result.path)
    got = loaded.serving_default(x)["y"]
    assert result.fused == ["relu"]
    assert_same({0: got.flat_values.numpy()}, {0: model(x)["y"].flat_values.numpy()})


def test_weights_inside_a_jax_program_draw_a_warning(check):
    w = variable(5, 7)

    def model(x):
        return xla.call_module([w, x], version=5, module=b"", Sout=[(None, 7)], Tout=[tf.float32])

    report = annc_opt.optimize(save_module(check.path(), model, [spec(None, 5)], [w]), dry_run=True)
    assert {(row["kind"], row["status"]) for row in report["products"]} == {("hidden", "skipped")}
    [warning] = report["warnings"]
    assert "inside XlaCallModule" in warning
    assert "convert it to ONNX" in warning

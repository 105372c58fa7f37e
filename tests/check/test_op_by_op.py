"""Finding the op to blame, and proving a model that amplifies rounding."""

import numpy as np
import pytest
from tool.models import node, save_graph, value, weight

from annc_opt import CheckError, optimize

WEIGHTS = [weight(256, 256, seed=seed) for seed in range(3)]


def onnx_model(path, weights=WEIGHTS, gain=1.0, last="Sin"):
    nodes = []
    for at in range(3):
        nodes.append(node("MatMul", [f"h{at}", f"w{at}"], [f"g{at}"], f"dense{at}"))
        nodes.append(node("Sin", [f"g{at}"], [f"h{at + 1}"]))
    nodes += [node("Mul", ["h3", "gain"], ["phase"]), node(last, ["phase"], ["y"])]
    constants = {f"w{at}": w for at, w in enumerate(weights)} | {"gain": np.float32(gain)}
    path = path.with_suffix(".onnx")
    return save_graph(path, nodes, [value("h0", ["n", 256])], [value("y", None)], constants)


def tensorflow_model(path, weights=WEIGHTS, gain=1.0, last="Sin"):
    """It draws random numbers too, and has its products in a function that a loop calls."""
    tf = pytest.importorskip("tensorflow")
    root = tf.Module()
    root.weights = [tf.Variable(w) for w in weights]

    @tf.function(autograph=False)
    def layers(x):
        for at, w in enumerate(root.weights):
            x = tf.sin(tf.nn.relu(tf.matmul(x, w, name=f"dense{at}")))
        return x

    @tf.function(input_signature=[tf.TensorSpec([None, 256])], autograph=False)
    def serve(h0):
        x = h0 + tf.random.normal(tf.shape(h0))
        _, x = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, layers(x)), (0, x))
        return {"y": getattr(tf, last.lower())(x * gain)}

    tf.saved_model.save(root, str(path), serve)
    return path


each_format = pytest.mark.parametrize("save", [onnx_model, tensorflow_model])


@each_format
def test_the_first_op_that_departs_is_named(cli, tmp_path, out, save):
    optimize(save(tmp_path / "wrong", [WEIGHTS[0], -WEIGHTS[1], WEIGHTS[0]]), out)
    result = cli("verify", save(tmp_path / "right"), out, "--json")
    assert result.json["departing_ops"] == ["dense1"]
    assert "the first op to depart from the original is dense1;" in result.error


def test_a_fault_after_our_ops_is_not_blamed_on_them(cli, tmp_path, out):
    optimize(onnx_model(tmp_path / "wrong", last="Cos", gain=1e6), out)
    error = cli("verify", onnx_model(tmp_path / "right", gain=1e6), out).error
    assert "the difference arises after them" in error


def test_the_op_that_a_failure_says_to_exclude_is_the_cure(tmp_path, out):
    exact = np.eye(256, dtype=np.float32)
    path = onnx_model(tmp_path / "m", [exact, WEIGHTS[1], exact])
    options = {"precision": "bf16-weights", "rtol": 1e-4}
    advice = "try --inputs with real data, or --exclude dense1, or --precision auto$"
    with pytest.raises(CheckError, match=advice):
        optimize(path, out, **options)
    assert optimize(path, out, exclude="dense1", **options)["check"]["passed"]


def test_errors_that_only_add_up_still_fail(tmp_path, out):
    path = onnx_model(tmp_path / "m", gain=30)
    with pytest.raises(
        CheckError, match=r"no op alone is past the limit, and the furthest off is dense\d"
    ):
        optimize(path, out, precision="int8", check=True)


@each_format
def test_a_model_that_amplifies_rounding_is_proved_op_by_op(cli, tmp_path, out, save):
    path = save(tmp_path / "m", gain=1e7)
    result = cli("-I", path, "-O", out, "layout_matmul", "--precision", "f16-weights", "--check")
    assert (result.code, "ok op by op" in result.stdout) == (0, True)
    assert "each of our ops agrees when it is given the original's own values" in result.stderr
    assert "The models agree" not in result.stdout
    assert "to depart from the original is dense0" in cli("verify", path, out, "--rtol=1e-5").error


def test_a_length_that_rounding_tips_is_proved_op_by_op(tmp_path, out):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Relu", ["h"], ["kept"]),
        node("NonZero", ["kept"], ["places"]),
        node("Cast", ["places"], ["y"], to=1),
    ]
    inputs, constants = [value("x", ["n", 256])], {"w": weight(256, 2048)}
    path = save_graph(tmp_path / "m.onnx", nodes, inputs, [value("y", None)], constants)
    check = optimize(path, out, precision="int8", check=True)["check"]
    assert check["outputs"][0]["error"] is None
    assert 0 < check["outputs"][0]["op_error"] < 0.05

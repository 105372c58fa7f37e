"""Routing by name, ids and weights in TensorFlow, where functions repeat the names of nodes."""

import json

import pytest
from tool.models import weight

from annc_opt import formats, optimize
from annc_opt.check import weights
from annc_opt.check.provenance import Provenance
from annc_opt.check.routing import not_run
from annc_opt.findings import Tagged
from annc_opt.trace import parse_trace
from kpgemm.shared.format import Format
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.norm import Norm

PRODUCT = Op(Format("kn4", 6, 7))


def missed(ops, *names, host="tensorflow"):
    lines = "".join(f"kpgemm,{host},avx2,kn4,1,6,7,0.1,{name}\n" for name in names)
    return not_run(ops, [("serve", call) for call in parse_trace(lines)], is_tensorflow=True)


def test_the_longest_name_at_the_end_of_a_path_has_run():
    ops = [Tagged(name, (name,), PRODUCT) for name in ("MatMul", "a/MatMul", "ba/MatMul")]
    assert missed(ops, "call/a/MatMul") == ["MatMul", "ba/MatMul"]
    assert missed(ops, "call/ba/MatMul/marker", "MatMul/marker", host="xla") == ["a/MatMul"]


def test_a_function_must_run_once_for_each_weight():
    ops = [Tagged("matmul", ("u", "v"), PRODUCT)]
    assert missed(ops, "call/matmul", "call/matmul") == ["matmul"]
    assert missed(ops, "call/matmul", "call_1/matmul") == []


def test_an_op_without_weights_is_proved_by_its_own_name():
    norm = Norm(size=6, epsilon=0.5)
    ops = [Tagged(name, (), norm) for name in ("model/first/add", "model/second/add", "first/add")]
    assert missed(ops, "call/model/first/add") == ["model/second/add"]


def save_branching(path, limit=1e9, jit_compile=False, table=None):
    tf = pytest.importorskip("tensorflow")
    root = tf.Module()
    root.table = tf.Variable(weight(900, 6) if table is None else table)
    root.u, root.v = tf.Variable(weight(6, 7)), tf.Variable(weight(6, 7, seed=1))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], jit_compile=jit_compile)
    def serve(ids):
        x = tf.gather(root.table, ids)
        return tf.cond(tf.size(ids, tf.int64) < int(limit), lambda: x @ root.u, lambda: x @ root.v)

    root.serve = serve
    tf.saved_model.save(root, str(path))
    return path


@pytest.mark.parametrize(("limit", "is_missed"), [(1e9, True), (2, False)])
def test_branches_of_one_name_and_shape_are_told_apart(tmp_path, out, limit, is_missed):
    check = optimize(save_branching(tmp_path / "a", limit), out, check=True)["check"]
    assert bool(check["kpgemm"]["not_run"]) == bool(check["warnings"]) == is_missed


def test_ids_come_from_the_whole_of_a_variable(cli, tmp_path, out):
    table = weight(900, 6)
    table[100:] *= -1
    optimize(save_branching(tmp_path / "wrong", table=table), out)
    check = cli("verify", save_branching(tmp_path / "right"), out, "--json").json
    assert (check["outputs"][0]["passed"], len(check["differing_weights"])) == (False, 1)


def save_normalized(path, offset):
    tf = pytest.importorskip("tensorflow")
    root = tf.Module()
    root.w, root.bias = tf.Variable(weight(6, 7)), tf.Variable(weight(7) + offset, name="bias")
    scale = weight(7, seed=2)
    root.serve = tf.function(
        lambda x: tf.nn.relu((x @ root.w + root.bias) * scale),
        input_signature=[tf.TensorSpec((None, 6), name="x")],
    )
    tf.saved_model.save(root, str(path), root.serve)
    return path


def test_a_folded_variable_that_keeps_its_name_is_compared_with_its_formula(tmp_path, out):
    source, other = save_normalized(tmp_path / "a", 0), save_normalized(tmp_path / "b", 1e-3)
    (product,) = optimize(source, out)["products"]
    assert product["folded"]
    fast = formats.locate(out)
    made = Provenance.of(json.loads((out / "annc-report.json").read_text()))
    for original, expected in ((source, []), (other, ["bias"])):
        assert weights.differing(formats.locate(original).load(), fast.load(), made)[0] == expected

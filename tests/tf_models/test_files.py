"""Files as users really have them, and files that cannot be used."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from support import tree
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.saved_model import loader_impl
from tf_models import serving
from tf_models.building import (
    freeze,
    placeholder,
    random,
    save_module,
    spec,
    v1,
    variable,
    write_graph,
)
from tf_models.checking import nodes, optimize, unpack, variables

from annc_opt import ModelError
from annc_opt.formats.tensorflow.analysis import dataflow
from annc_opt.formats.tensorflow.edit import emit
from annc_opt.formats.tensorflow.io import checkpoint, model_files

DATA = "variables/variables.data-00000-of-00001"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    w, b = variable(50, 70), variable(70)
    folder = tmp_path_factory.mktemp("files") / "model"
    return save_module(folder, lambda x: x @ w + b, [spec(None, 50)], [w, b])


@pytest.fixture
def saved(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "mon modèle")


@pytest.fixture
def graph(tmp_path):
    """x, MatMul/b, MatMul, out0."""
    path = freeze(tmp_path / "source.pb", lambda: tf.matmul(placeholder(None, 5), random(5, 7)))
    return serving.read_graph(path)


def refusal(source, action=optimize):
    with pytest.raises(ModelError) as caught:
        action(source, source.with_name("out" + source.suffix))
    message = str(caught.value)
    assert "\n" not in message
    assert str(source) in message
    return message


def cut(file, keep=0.5):
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * keep)])


def flip_a_weight(file):
    data = bytearray(file.read_bytes())
    data[100] ^= 1
    file.write_bytes(data)


def test_a_text_graph_with_a_bom_and_crlf(check, tmp_path, graph):
    source = tmp_path / "é x.pbtxt"
    source.write_text(str(graph), encoding="utf-8-sig", newline="\r\n")
    result = check(source, calls=1)
    binary = optimize(result.path, tmp_path / "binary.pb").path
    assert serving.read_graph(binary) == serving.read_graph(result.path)


def test_a_text_saved_model(check, saved):
    proto = loader_impl.parse_saved_model(str(saved))
    (saved / "saved_model.pb").unlink()
    (saved / "saved_model.pbtxt").write_text(text_format.MessageToString(proto))
    check(saved, calls=1)


def test_links_are_followed_and_not_copied(check, saved, tmp_path):
    for number, name in enumerate(tree(saved)):
        (saved / name).symlink_to((saved / name).rename(tmp_path / f"blob{number}"))
    (saved / "assets/loop").symlink_to(saved)
    result = optimize(saved, check.path())
    check.answers(result.path, "objects", serving.run(saved, "objects"), calls=1)
    assert not any(path.is_symlink() for path in result.path.rglob("*"))


def test_the_fingerprint_is_that_of_the_new_model(saved, tmp_path):
    before = tf.saved_model.experimental.read_fingerprint(str(saved))
    path = optimize(saved, tmp_path / "out").path
    after = tf.saved_model.experimental.read_fingerprint(str(path))
    assert after.graph_def_program_hash != before.graph_def_program_hash
    assert after.checkpoint_hash != before.checkpoint_hash


def test_a_large_checkpoint_is_written_in_batches(check, monkeypatch):
    monkeypatch.setattr(checkpoint, "_BATCH_BYTES", 1000)
    held = [variable(15, 15) for _ in range(3)]
    source = save_module(check.path(), lambda x: x @ held[0] @ held[1], [spec(None, 15)], held)
    result = check(source, calls=2)
    assert len(list(result.path.glob("variables/*.data-*"))) == 3
    assert len(variables(result.path)) == 3


@pytest.mark.routing
@pytest.mark.parametrize("precision", ["f32", "bf16-weights"])
def test_large_constants_of_a_frozen_graph_are_streamed(check, tmp_path, monkeypatch, precision):
    def build():
        h = tf.matmul(placeholder(None, 515), np.sign(random(1031, 515)), transpose_b=True)
        return h @ np.sign(random(1031, 513))

    source = freeze(tmp_path / "m.pb", build)
    streamed = check(source, calls=2, precision=precision).path
    monkeypatch.setattr(emit, "_LARGE_BYTES", 1 << 40)
    whole = optimize(source, check.path(source), precision=precision).path
    assert streamed.read_bytes() != whole.read_bytes()
    assert {n.name: n for n in nodes(streamed)} == {n.name: n for n in nodes(whole)}

    monkeypatch.undo()
    monkeypatch.setattr(model_files, "MAX_PROTO_BYTES", source.stat().st_size)
    if precision == "f32":
        with pytest.raises(ModelError, match="would pass 2 GB"):
            optimize(source, check.path(source))


def test_unknown_ops_pass_through(tmp_path, graph):
    graph.node.add(
        name="custom", op="MyOp", input=["MatMul", "MatMul/b"], attr={"size": v1.AttrValue(i=3)}
    )
    result = optimize(write_graph(tmp_path / "m.pb", graph), tmp_path / "out.pb")
    assert result.copies == ["custom (MyOp) also reads it"]
    assert graph.node[-1] in serving.read_graph(result.path).node


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("saved_model.pb", cut, "not a SavedModel, or cut short"),
        ("saved_model.pb", lambda file: file.write_bytes(b"\x08\x01"), "holds no graph"),
        ("variables", shutil.rmtree, "variables.index: no such file"),
        ("variables/variables.index", lambda file: file.unlink(), "variables.index: no such file"),
        ("variables/variables.index", cut, "damaged or cut short"),
        (DATA, lambda file: file.unlink(), "missing or cut short"),
        (DATA, cut, f"{DATA}: the checkpoint's data is missing or cut short"),
        (DATA, lambda file: cut(file, 0.999), "damaged or cut short"),
        (DATA, flip_a_weight, "damaged or cut short"),
        (DATA, lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        ("assets/words.txt", lambda file: file.symlink_to("nowhere"), "a file that is missing"),
    ],
)
def test_a_damaged_saved_model(saved, name, damage, cause):
    damage(saved / name)
    assert cause in refusal(saved)


def test_a_damaged_checkpoint_is_refused_even_with_nothing_to_pack(saved):
    flip_a_weight(saved / DATA)
    assert "damaged" in refusal(saved, lambda *paths: optimize(*paths, exclude=["*"]))


def test_the_checkpoint_of_another_model(saved, tmp_path):
    for w in variable(50, 71), variable(50, 70, dtype=np.float64):
        other = save_module(tmp_path / "other", lambda x: x, [spec(None, 50)], [w, variable(70)])
        shutil.copytree(other / "variables", saved / "variables", dirs_exist_ok=True)
        assert "in the checkpoint" in refusal(saved)


def test_files_that_are_no_graph(saved, tmp_path, graph):
    short = write_graph(tmp_path / "short.pb", graph)
    cut(short)
    renamed = shutil.copy(saved / "saved_model.pb", tmp_path / "renamed.pb")
    binary = shutil.copy(short, tmp_path / "binary.pbtxt")
    for path in short, renamed, binary:
        assert "not a TensorFlow GraphDef" in refusal(path)


def call(name, *inputs):
    kinds = v1.AttrValue(list={"type": [tf.float32.as_datatype_enum]})
    attrs = {"f": v1.AttrValue(func={"name": name}), "Tin": kinds, "Tout": kinds}
    return v1.NodeDef(
        name=f"call_{name}_{len(inputs)}", op="PartitionedCall", input=inputs, attr=attrs
    )


def add_functions(graph, callees):
    """Function i calls function callees[i], if that is not None, and the graph calls the first."""
    for number, callee in enumerate(callees):
        body = [] if callee is None else [call(f"f{callee}", "x")]
        args = {"input_arg": [{"name": "x", "type": 1}], "output_arg": [{"name": "y", "type": 1}]}
        result = f"{body[0].name}:output:0" if body else "x"
        function = FunctionDef(
            signature={"name": f"f{number}", **args}, node_def=body, ret={"y": result}
        )
        graph.library.function.append(function)
    graph.node.append(call("f0", "x"))


def resize(graph):
    graph.node[1].attr["value"].tensor.tensor_shape.dim[0].size = 2**40


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: graph.node[2].input.append("^out0"), "cycle"),
        (lambda graph: graph.node[2].input.append("nothing"), "'nothing', which does not exist"),
        (lambda graph: graph.node[2].input.pop(), "does not have two inputs"),
        (lambda graph: graph.node.append(graph.node[0]), "two nodes are named 'x'"),
        (resize, "does not hold what its shape says"),
        (lambda graph: add_functions(graph, [1, 0]), "calls itself"),
        (lambda graph: add_functions(graph, [7]), "'f7' is missing"),
        (lambda graph: add_functions(graph, [*range(1, 65), None]), "nested more than 64 deep"),
        (lambda graph: graph.node[2].attr["rhs_format"].MergeFrom(v1.AttrValue(s=b"kn4")), "ANNC"),
    ],
)
def test_a_graph_that_cannot_be_used(tmp_path, graph, damage, cause):
    damage(graph)
    assert cause in refusal(write_graph(tmp_path / "m.pb", graph))


def test_the_limits_themselves_are_allowed(tmp_path, graph, monkeypatch):
    add_functions(graph, [*range(1, 64), None])
    source = write_graph(tmp_path / "m.pb", graph)
    monkeypatch.setattr(dataflow, "MAX_STEPS", 5 + 63)
    assert optimize(source, tmp_path / "fits.pb").products
    monkeypatch.setattr(dataflow, "MAX_STEPS", 5 + 62)
    assert "over 67 nodes" in refusal(source)


def test_a_long_chain_needs_no_recursion(tmp_path, graph):
    last = "MatMul/b"
    for number in range(3000):
        last = graph.node.add(name=f"n{number}", op="Identity", input=[last]).name
    graph.node[2].input[1] = last
    result = optimize(write_graph(tmp_path / "m.pb", graph), tmp_path / "out.pb")
    assert len(serving.read_graph(result.path).node) < 10


def test_a_model_that_annc_permuted_is_known_by_its_text_copy(saved):
    proto = loader_impl.parse_saved_model(str(saved))
    (saved / "saved_model.pbtxt").write_text(str(proto))
    assert "saved_model.pbtxt" not in tree(optimize(saved, saved.with_name("fine")).path)
    proto.meta_graphs[0].graph_def.node[0].attr["lhs_format"].s = b"k4m4"
    (saved / "saved_model.pbtxt").write_text(str(proto))
    assert "ANNC" in refusal(saved)


@pytest.mark.parametrize(
    ("key", "old", "new", "cause"),
    [
        ("_annc_spec", b"v1", b"v4", "upgrade annc-opt"),
        ("_annc_spec", b"k=5", b"k=6", "does not match its tag"),
        ("_annc_origin", b"[5,7]", b"[7,5]", "damaged"),
        ("_annc_origin", b"MatMul", b"PyFunc", "damaged"),
        ("_annc_origin", b"}", b',"views":[["Transpose",[0,0]]]}', "damaged"),
        ("_annc_origin", b"{", b"[", "damaged"),
    ],
)
def test_damaged_tags_are_not_unpacked(tmp_path, graph, key, old, new, cause):
    packed = optimize(write_graph(tmp_path / "m.pb", graph), tmp_path / "packed.pb").path
    graph = serving.read_graph(packed)
    [tagged] = [node for node in graph.node if node.op == "PartitionedCall"]
    tagged.attr[key].s = tagged.attr[key].s.replace(old, new)
    assert cause in refusal(write_graph(packed, graph), unpack)

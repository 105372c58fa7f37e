"""A model that asks for too much memory or time is stopped, and given less to do."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from tool.models import node, save_graph, value, weight

from annc_opt import CheckError, formats, optimize

INT64 = TensorProto.INT64


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setenv("ANNC_MEMORY_LIMIT", "0.4")


def hungry(path, values_a_row):
    """It fills a tensor of so many values for the square of its batch size."""
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Shape", ["x"], ["rows"], end=1),
        node("Concat", ["rows", "rows", "count"], ["sizes"], axis=0),
        node("ReduceMax", ["x"], ["top"], keepdims=0),
        node("Expand", ["top", "sizes"], ["large"]),
        node("Sin", ["large"], ["waves"]),
        node("ReduceMax", ["waves"], ["peak"], keepdims=0),
        node("Add", ["h", "peak"], ["y"]),
    ]
    constants = {"w": weight(6, 7), "count": [values_a_row]}
    return save_graph(path, nodes, [value("x", ["n", 6])], [value("y", None)], constants)


def test_a_generated_request_that_takes_too_much_is_replaced(cli, tmp_path, out):
    path = hungry(tmp_path / "m.onnx", 300_000)
    runs = optimize(path, out, check=True)["check"]["runs"]
    assert [run["shapes"]["x"][0] for run in runs] == [1, 3, 1]

    result = cli("bench", path, out, "--seconds=.01", "--json").json
    assert [case["batch"] for case in result["cases"]] == [1]
    assert result["warnings"][0].startswith("a batch of 32 was left out")


def test_a_model_that_always_needs_much_gets_the_whole_limit(tmp_path, out):
    runs = optimize(hungry(tmp_path / "m.onnx", 20_000_000), out, check=True)["check"]["runs"]
    assert [run["shapes"]["x"][0] for run in runs] == [1, 1, 1]


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("command", ["verify", "bench", "inspect", "auto"])
def test_the_error_names_the_run_and_the_limit(cli, tmp_path, out, command):
    optimize(path := hungry(tmp_path / "m.onnx", 300_000), out)
    np.savez(tmp_path / "f.npz", x=weight(30, 6))
    words = {
        "inspect": ("inspect", path),
        "auto": ("-I", path, "all", "--dry-run", "--precision=auto", "--tolerance=1"),
    }.get(command, (command, path, out))
    error = cli(*words, "--inputs", tmp_path / "f.npz").error
    assert "the run on x [30, 6] passed the memory limit of 0.4 GB; raise ANNC_MEMORY" in error


def test_a_model_that_never_ends_is_stopped(tmp_path, out, monkeypatch):
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Sin", ["old"], ["new"])],
        "body",
        [value("step", [], INT64), value("go", [], TensorProto.BOOL), value("old", None)],
        [value("again", [], TensorProto.BOOL), value("new", None)],
    )
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Loop", ["", "true", "h"], ["y"], body=body)]
    constants = {"w": weight(6, 7), "true": True}
    path = save_graph(
        tmp_path / "m.onnx", nodes, [value("x", [1, 6])], [value("y", None)], constants
    )
    monkeypatch.setenv("ANNC_TIME_LIMIT", "2")
    with pytest.raises(CheckError, match=r"the run on x \[1, 6\] passed the time limit of 2 s"):
        optimize(path, out, check=True)


def test_a_limit_must_be_a_number(cli, model, monkeypatch):
    monkeypatch.setenv("ANNC_MEMORY_LIMIT", "lots")
    result = cli("verify", model, model)
    assert (result.code, "positive number of gigabytes" in result.stderr) == (2, True)


def plain_inputs(path):
    source = formats.locate(path)
    with source.load().viewed() as view:
        return source.module("host.probes").traits(source.path, view).plain_inputs


def test_only_inputs_that_reach_a_table_are_probed(tmp_path):
    nodes = [
        node("Cast", ["ids"], ["whole"], to=INT64),
        node("Add", ["whole", "offset"], ["moved"]),
        node("Gather", ["table", "moved"], ["rows"]),
        node("Tile", ["rows", "repeats"], ["y"]),
    ]
    inputs = [value("ids", ["n"]), value("offset", [1], INT64), value("repeats", [2], INT64)]
    path = save_graph(
        tmp_path / "m.onnx", nodes, inputs, [value("y", None)], {"table": weight(9, 6)}
    )
    assert plain_inputs(path) == {"repeats"}


def test_ids_are_followed_through_tensorflow_s_functions(tmp_path):
    tf = pytest.importorskip("tensorflow")
    root = tf.Module()
    root.table = tf.Variable(weight(9, 6))
    inner = tf.function(lambda repeats, ids: tf.tile(tf.gather(root.table, ids), repeats))
    specs = [tf.TensorSpec([None]), tf.TensorSpec([2], tf.int32)]
    serve = tf.function(lambda ids, repeats: inner(repeats, tf.cast(ids, tf.int32)), specs)
    tf.saved_model.save(root, str(tmp_path), serve)
    assert plain_inputs(tmp_path) == {"repeats"}

"""What gives way when not even the compact form keeps a model's size."""

import itertools

import pytest
from support import tree
from tool.models import node, save_graph, value, weight

import annc_opt
from annc_opt import fitting


def sweep(path, largest):
    """A product for each shape up to largest x largest."""
    widths = range(1, largest + 1)
    shapes = [(k, n) for k in widths for n in widths]
    nodes = [node("MatMul", [f"x{k}", f"w{k}.{n}"], [f"y{k}.{n}"]) for k, n in shapes]
    inputs = [value(f"x{k}", [1, k]) for k in widths]
    outputs = [value(f"y{k}.{n}", [1, n]) for k, n in shapes]
    return save_graph(path, nodes, inputs, outputs, {f"w{k}.{n}": weight(k, n) for k, n in shapes})


def frozen_sweep(path, largest):
    """As `sweep`, but with 96 kinds of fusion in turn."""
    tf = pytest.importorskip("tensorflow")
    activations = (
        tf.identity,
        tf.nn.relu,
        tf.nn.gelu,
        tf.sigmoid,
        tf.tanh,
        lambda y: y * tf.sigmoid(y),
    )
    kinds = itertools.cycle(itertools.product(activations, *[(False, True)] * 4))
    with tf.Graph().as_default() as graph:
        for k in range(1, largest + 1):
            x = tf.compat.v1.placeholder(tf.float32, [k, k], f"x{k}")
            for n in range(1, largest + 1):
                activation, left, transposed, bias, residual = next(kinds)
                name = f"y{k}.{n}"
                if left:
                    y = tf.matmul(weight(n, k), x, transpose_b=transposed, name=name)
                else:
                    y = tf.matmul(x, weight(k, n), transpose_a=transposed, name=name)
                y = y + (weight(n, 1) if left else weight(n)) if bias else y
                activation(y + tf.reduce_sum(x) if residual else y)
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return path


def assert_smallest_are_left(report):
    values = {"packed": [], "skipped": []}
    for product in report["products"]:
        k, n = map(int, product["name"][1:].split("."))
        values[product["status"]].append(k * n)
        assert product["reason"] in (None, fitting.TOO_SMALL)
    assert max(values["skipped"]) <= min(values["packed"])
    assert report["warnings"] == []


def assert_settled(source, out, report):
    """A dry run foretells the result, and a second run keeps it."""
    assert annc_opt.optimize(source, dry_run=True)["products"] == report["products"]
    again = annc_opt.optimize(out, second := out.with_name("second"))
    assert tree(second)[source.name] == tree(out)[source.name]
    assert again["summary"]["skipped"] == report["summary"]["skipped"]


def test_the_smallest_products_are_left_alone(tmp_path, out, cli):
    source = sweep(tmp_path / "in" / "m.onnx", 42)
    report = annc_opt.optimize(source, out)
    assert (out / "m.onnx").stat().st_size <= source.stat().st_size * 1.01 + 100_000
    assert report["summary"]["packed"] > 1_200
    assert_smallest_are_left(report)
    assert_settled(source, out, report)
    assert cli("unpack", "-I", out, "-O", tmp_path / "plain").code == 0
    assert b"kpgemm" not in (tmp_path / "plain" / "m.onnx").read_bytes()


def test_tensorflow_remembers_what_it_left_alone(tmp_path, out):
    source = frozen_sweep(tmp_path / "m.pb", 10)
    report = annc_opt.optimize(source, out)
    assert (out / "m.pb").stat().st_size <= source.stat().st_size * 1.01 + 100_000
    assert report["format_version"] == 2
    assert_smallest_are_left(report)
    assert_settled(source, out, report)


@pytest.mark.parametrize("exclude", [(), "*"], ids=["packed", "copied"])
def test_text_is_not_held_to_the_size_of_a_binary(tmp_path, exclude):
    source = frozen_sweep(tmp_path / "m.pb", 6)
    report = annc_opt.optimize(source, tmp_path / "out.pbtxt", exclude=exclude)
    assert report["summary"]["packed"] == (0 if exclude else 36)
    assert (report["format_version"], report["warnings"]) == (1, [])


def test_growth_that_no_tag_causes_draws_a_warning(tmp_path, out):
    pytest.importorskip("tensorflow")
    digits = ",".join(str(number % 7) for number in range(200 * 200))
    (source := tmp_path / "m.pbtxt").write_text(f"""
        node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
        node {{ name: "w" op: "Const" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
                attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT float_val: [{digits}]
                        tensor_shape {{ dim {{ size: 200 }} dim {{ size: 200 }} }} }} }} }} }}
        node {{ name: "y" op: "MatMul" input: ["x", "w"]
                attr {{ key: "T" value {{ type: DT_FLOAT }} }} }}""")
    report = annc_opt.optimize(source, out)
    excess = (out / "m.pbtxt").stat().st_size - source.stat().st_size * 101 // 100 - 100_000
    assert report["summary"]["packed"] == 1
    (warning,) = report["warnings"]
    assert warning.startswith(f"the output is {excess:,} bytes past the input's size")

"""A lossy model stores a large table that it only looks up in the mode's width."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx_models.harness import build, normal, run_stock, weights_of
from tool.models import run_cli

from annc_opt import optimize, passes
from annc_opt.check import weights
from annc_opt.check.provenance import Provenance
from annc_opt.formats.onnx import load

ROWS, WIDTH = 4000, 64
TABLE = normal(ROWS, WIDTH) * np.logspace(-2, 2, ROWS, dtype=np.float32)[:, None]
TABLE[7] = 0
EVERY_ROW = [{"ids": np.arange(-1, ROWS - 1).reshape(2, -1)}]
LOOKUP = "y = Gather(table, ids)"


def model(body=LOOKUP, table=TABLE, inputs="int64[B,T] ids", **options):
    return build(body, inputs, table=table, **options)


def optimized(bench, built, precision="int8", **options):
    source, path = bench.save(built), bench.new_path()
    return source, path, optimize(source, path, precision=precision, **options)


def row_errors(path, table=TABLE):
    """Of each row, as a share of its largest value."""
    ((rows,),) = run_stock(path, EVERY_ROW)
    assert rows.dtype == table.dtype
    wanted = table[EVERY_ROW[0]["ids"]].astype(np.float64)
    return np.abs(rows - wanted).max(-1) / np.maximum(np.abs(wanted).max(-1), 1e-30)


def stored_bytes(path):
    return sum(each.nbytes for each in weights_of(path).values())


@pytest.mark.parametrize(
    ("mode", "opset", "width", "step"),
    [
        ("int8", 7, WIDTH + 4, 1 / 127),
        ("int16", 17, 2 * WIDTH + 4, 1 / 32767),
        ("f16-weights", 17, 2 * WIDTH, 2**-10),
        ("bf16", 11, 2 * WIDTH, 2**-10),
    ],
)
def test_every_row_is_rounded_by_itself(bench, mode, opset, width, step):
    _, path, report = optimized(bench, model(opset=opset), mode)
    assert stored_bytes(path) == report["tables"][0]["bytes"] == ROWS * width
    assert step / 10 < row_errors(path).max() <= step * 0.51
    assert report["format_version"] == 1  # it needs no runtime
    onnx.checker.check_model(path, full_check=True)
    assert optimized(bench, path, mode)[1].read_bytes() == path.read_bytes()

    plain = bench.unpack(path)
    assert [(name, each.dtype) for name, each in weights_of(plain).items()] == [("table", "f4")]
    np.testing.assert_array_equal(run_stock(plain, EVERY_ROW), run_stock(path, EVERY_ROW))


@pytest.mark.parametrize(
    ("table", "mode"),
    [(TABLE, "f32"), (TABLE, "f32-fast"), (TABLE[:512], "int8"), (TABLE.reshape(-1, 4), "int8")],
)
def test_exact_modes_and_small_tables_change_nothing(bench, table, mode):
    source, path, report = optimized(bench, model(table=table), mode)
    assert (path.read_bytes(), report["tables"]) == (source.read_bytes(), [])


@pytest.mark.parametrize("mode", ["int8", "int16", "f16-weights"])
def test_a_float16_table_never_grows(bench, mode):
    halves = TABLE.astype(np.float16)
    built = model(table=halves)
    built.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    _, path, _ = optimized(bench, built, mode)
    assert stored_bytes(path) == ROWS * (WIDTH + 4 if mode == "int8" else 2 * WIDTH)
    assert row_errors(path, halves).max() <= (0.6 / 127 if mode == "int8" else 0)


def spoiled(index, factor):
    table = TABLE.copy()
    table[index] *= np.float32(factor)
    return table


@pytest.mark.parametrize(
    ("table", "mode", "taken", "reason"),
    [
        (spoiled((9, 3), 300), "int8", "int16", "outliers"),
        (spoiled((slice(None), 3), 2e-3), "int8", "int16", "outliers"),
        (spoiled((9, 3), 1e6), "int8", None, "outliers"),
        (spoiled((9, 3), np.nan), "int8", None, "NaN"),
        (spoiled((9, 3), np.inf), "bf16", None, "infinity"),
        (spoiled(9, 1e8), "f16-weights", None, "overflows"),
        (spoiled(9, 1e-6), "f16-weights", None, "too small"),
        (np.rint(TABLE), "int8", None, "whole numbers"),
    ],
)
def test_a_table_that_the_mode_would_spoil_stays_more_exact(bench, table, mode, taken, reason):
    source, path, report = optimized(bench, model(table=table), mode)
    (row,) = report["tables"]
    assert row.get("precision") == taken and reason in (row["reason"] or row["precision_reason"])
    assert (path.read_bytes() == source.read_bytes()) == (taken is None)


TIED = {
    "rows": ("e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t)", TABLE),
    "columns": ("t = Transpose(table) e = Gather(t, ids) y = MatMul(e, table)", TABLE.T),
}


@pytest.mark.parametrize("stored_by", TIED)
def test_a_tied_table_keeps_no_float32_copy(bench, stored_by):
    feeds = [{"ids": np.array([[5, 3999, 2000]])}]
    result = bench.check(model(*TIED[stored_by]), feeds=feeds, tolerance=3e-2, precision="int8")
    assert stored_bytes(result.path) < 0.6 * TABLE.nbytes
    assert [weight.copy_reason for weight in result.stored] == [None]


def test_lookups_in_branches_share_one_table(bench):
    branch = "{0} () => (float[B,T,64] {0}) {{ {0} = Gather(table, ids) }}".format
    body = f"y = If(c) <then_branch = {branch('a')}, else_branch = {branch('b')}>"
    built = model(body, inputs="int64[B,T] ids, bool c")
    feeds = [EVERY_ROW[0] | {"c": np.array(c)} for c in (True, False)]
    result = bench.check(built, calls=0, feeds=feeds, tolerance=4e-3, precision="int8")
    assert stored_bytes(result.path) == ROWS * (WIDTH + 4)


@pytest.mark.parametrize(
    ("built", "options", "reason"),
    [
        (model(f"{LOOKUP} z = ReduceMax(table)", outputs="y z"), {}, "ReduceMax z also reads it"),
        (model(f"{LOOKUP} z = Transpose(table)", outputs="y z"), {}, "it is also an output"),
        (model(*TIED["rows"]), {"exclude": "y"}, "MatMul y also reads it"),
        (model(), {"exclude": "tab*"}, "excluded by --exclude tab*"),
    ],
)
def test_a_table_that_is_needed_as_it_is_stays(bench, built, options, reason):
    source, path, report = optimized(bench, built, **options)
    assert [row["reason"] for row in report["tables"]] == [reason]
    assert (path.read_bytes(), report["warnings"]) == (source.read_bytes(), [])


def test_auto_leaves_tables_alone(bench):
    matches = passes.match(load(bench.save(model())), precision="auto")
    assert ["no faster" in each.reason for each in matches.findings] == [True]
    assert not matches.replacements


def test_overriding_the_table_fails(bench):
    _, path, _ = optimized(bench, model())
    options, other = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(-TABLE)
    options.log_severity_level = 4
    with pytest.raises(Exception, match=r"--exclude|[Ii]nitializer"):
        options.add_initializer("table", other)
        onnxruntime.InferenceSession(path, options).run(None, EVERY_ROW[0])


def test_the_check_allows_for_a_table_alone(bench, capfd):
    words = "layout_matmul", "--precision=int8", "--dry-run", "--check"
    shown = run_cli(capfd, "-I", bench.save(model()), *words)
    assert shown.code == 0
    assert "lossy (int8)" in shown.stdout and "Would narrow 1 table (272 kB)" in shown.stdout


@pytest.mark.parametrize(("mode", "part"), [("int8", "rows"), ("int8", "scales"), ("bf16", "rows")])
def test_the_check_finds_one_wrong_row_without_the_report(bench, mode, part):
    source, path, _ = optimized(bench, model(), mode)
    assert weights.differing(load(source), load(path), Provenance())[0] == []
    built = onnx.load(path)
    (tensor,) = (each for each in built.graph.initializer if f":{part}" in each.name)
    values = numpy_helper.to_array(tensor).copy()
    values[1] = -values[1]
    tensor.raw_data = values.tobytes()
    assert weights.differing(load(source), load(bench.save(built)), Provenance())[0] == ["table"]

"""Tagged ops under XLA, with an extension that `annc-opt build-xla` has just built."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gemm.convolutions import convolve, square
from gemm.test_recurrent import as_keras_does, keras_inputs, keras_layer
from support import ROUTED, annc_opt_command, python, sample_op, transformer_ops
from tf_runtime.cases import (
    COMPACT,
    DENSE,
    EVERY_KIND,
    LAYOUTS,
    LEFT,
    SQUARE,
    Case,
    assert_close,
    values,
)
from tf_runtime.hosts import HAS_XLA, Host

from kpgemm.shared import ops as tagged
from kpgemm.shared.format import Format
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.formula import Formula, Step
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.moments import Moments
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.resize import Resize

pytestmark = [
    pytest.mark.routing,
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_XLA, reason="TensorFlow is too old"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An environment in which the plugin finds the extension in the user's cache."""
    cache = tmp_path_factory.mktemp("cache é")
    result = annc_opt_command("build-xla", env={"KPGEMM_XLA_DIR": str(cache / "kpgemm")})
    assert result.returncode == 0, result.stderr
    (extension,) = (cache / "kpgemm").iterdir()
    assert result.stdout.startswith(f"Built {extension}\n")
    return {"XDG_CACHE_HOME": str(cache), "KPGEMM_XLA_DIR": ""}


@pytest.fixture(scope="module")
def routed(tmp_path_factory, built):
    env = {**ROUTED, **built, "TF_XLA_FLAGS": "--tf_xla_cpu_global_jit"}
    with Host(tmp_path_factory.mktemp("routed"), env) as host:
        yield host


@pytest.fixture(scope="module")
def stock(tmp_path_factory, built):
    flag_off = {"ANNC_FLAGS": "--layout-matmul=false", "KPGEMM_VERBOSE": "1", **built}
    with Host(tmp_path_factory.mktemp("stock"), flag_off) as host:
        yield host


def opcodes(hlo):
    return set(re.findall(r" = \S+ ([a-z-]+)\(", hlo))


@pytest.mark.parametrize("case", EVERY_KIND, ids=str)
def test_op_compiles_to_one_custom_call(routed, case):
    outcome = routed.run(case, jit=True)
    assert_close(outcome.value, case.answer(), case.tolerance)
    assert (outcome.hosts, outcome.warnings) == (["xla"], [])
    assert "implementation_selector failed" not in outcome.stderr
    hlo = routed.optimized_hlo(case).value
    assert hlo.count('custom_call_target="kpgemm"') == 1
    sizes = {"constant"} if case.compact else set()
    assert opcodes(hlo) == {"parameter", "custom-call", *sizes}


@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_frozen_weight_is_read_in_place(routed, case):
    assert_close(routed.run(case, jit=True, frozen=True).value, case.answer())
    hlo = routed.optimized_hlo(case, frozen=True).value
    assert opcodes(hlo) == {"parameter", "constant", "custom-call"}


@pytest.mark.parametrize("case", [DENSE, COMPACT], ids=str)
def test_flag_off_compiles_the_stock_body(stock, case):
    outcome = stock.run(case, jit=True)
    assert_close(outcome.value, DENSE.answer())
    assert outcome.hosts == outcome.warnings == []
    assert "custom_call_target" not in stock.optimized_hlo(case).value


@pytest.mark.parametrize("where", ["saved_jit", "wrapped_jit"])
def test_saved_model_at_changing_batch_sizes(routed, where):
    inputs = [values(rows, 13) for rows in (1, 37, 4, 1, 0)]
    outcome = routed.run_saved(DENSE, inputs, **{where: True})
    for x, y in zip(inputs, outcome.value, strict=True):
        assert_close(y, DENSE.answer(x))
    assert outcome.hosts == ["xla"] * 4  # XLA itself does away with an empty product


def test_loops_and_branches(routed):
    outcome = routed.run_in_control_flow(SQUARE, 3, jit=True)
    assert_close(outcome.value, SQUARE.answer(-SQUARE.answer()))
    assert outcome.hosts == ["xla"] * 2
    hlo = routed.control_flow_hlo(SQUARE).value
    assert hlo.count('custom_call_target="kpgemm"') == 1
    assert not {"dot", "transpose"} & opcodes(hlo)
    assert not re.search(r"f32\[121\]\S* (copy|fusion)\(", hlo)


@pytest.mark.parametrize(("case", "axis"), [(DENSE, 0), (COMPACT, 0), (LEFT, 1)], ids=str)
@pytest.mark.parametrize("mask", [[1, 0, 1, 1, 0], [0, 0, 0, 0, 1], [1] * 5], ids=str)
def test_data_dependent_rows(routed, case, axis, mask):
    outcome = routed.run_on_chosen(case, mask, axis)
    answer = case.answer(np.compress(mask, case.x, axis))
    assert_close(outcome.value[0], answer)
    assert_close(outcome.value[1], answer.mean())
    assert outcome.hosts == ["xla"]


def test_data_dependent_rows_with_a_residual_take_the_stock_body(routed):
    case = Case(Op(Format("kn4", 13, 7), residual=True), (5, 13), (1, 7))
    outcome = routed.run_on_chosen(case, [1, 0, 1, 1, 0], 0)
    assert_close(outcome.value[0], case.answer()[[0, 2, 3]])
    assert outcome.hosts == []


@pytest.mark.parametrize("within", ["loop", "branch"])
def test_data_dependent_rows_in_control_flow(routed, stock, within):
    for host, calls in ((routed, ["xla"]), (stock, [])):
        outcome = host.run_on_chosen(SQUARE, [1, 0, 1], 0, within)
        assert_close(outcome.value[0], SQUARE.answer()[[0, 2]])
        assert_close(outcome.value[1], SQUARE.answer()[[0, 2]].mean())
        assert outcome.hosts == calls


@pytest.mark.parametrize("case", [DENSE, COMPACT], ids=str)
def test_auto_jit_leaves_the_call_to_the_executor(routed, case):
    def stretch(x):
        return np.abs(np.square(x + 1) * 0.5 - 1)

    outcome = routed.run_with_auto_jit(case)
    y, ops = outcome.value
    assert_close(y, stretch(DENSE.answer(stretch(DENSE.x))))
    assert "_XlaRun" in ops
    assert outcome.hosts == ["tensorflow"]


def test_gradients_are_right(routed):
    for gradient in routed.gradients(DENSE, jit=True).value:
        assert_close(gradient, (DENSE.answer() > 0) @ values(13, 7).T)


@pytest.mark.parametrize(
    "spec", [b"v2,k=13,n=7", b"v1,k=13,n=7000000,precision=f32,bias", b'", other = "']
)
def test_tampered_marker_takes_the_stock_body(routed, spec):
    outcome = routed.run(DENSE, jit=True, tamper={"_annc_spec": spec})
    assert_close(outcome.value, DENSE.answer())
    assert outcome.hosts == []


def test_untouched_model_compiles_and_computes_as_before(routed, stock):
    (ours, our_hlo), (plain, plain_hlo) = (
        host.untouched(DENSE.x).value for host in (routed, stock)
    )
    np.testing.assert_equal(ours, plain)
    counters = re.compile(r"(?<=[a-z]_)\d+")  # TensorFlow numbers the functions that it traces
    assert counters.sub("", our_hlo) == counters.sub("", plain_hlo)


def test_second_build_compiles_nothing(stock):
    status, output = stock.build_xla({"CXX": "false"}).value
    assert (status, output.partition(" /")[0]) == (0, "Already built:")


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-compiler", "no C++ compiler: no-such-compiler was not found"),
        ("sh -c 'echo a.cc: error: no such type >&2; exit 1'", "a.cc: error: no such type"),
        ("sh -c 'for last; do :; done; echo junk > \"$last\"'", "does not work with this"),
    ],
    ids=["absent", "fails", "writes junk"],
)
def test_failed_build_gives_one_line_and_installs_nothing(stock, tmp_path, compiler, message):
    status, output = stock.build_xla({"CXX": compiler, "KPGEMM_XLA_DIR": str(tmp_path)}).value
    assert (status, output.count("\n")) == (1, 1)
    assert message in output
    assert not any(tmp_path.iterdir())


def test_doctor_finds_that_every_host_reaches_kpgemm(built):
    result = annc_opt_command("doctor", "--json", env={**built, "ANNC_FLAGS": "--gemm-opt --typo"})
    assert result.returncode == 0, result.stdout
    report = json.loads(result.stdout)
    assert report["flags"] == {"value": "--gemm-opt --typo", "routing": True, "ignored": ["--typo"]}
    reached = {name: host["reaches_kpgemm"] for name, host in report["hosts"].items()}
    assert reached == {"onnxruntime": True, "tensorflow": True, "xla": True}


@pytest.mark.parametrize("case", transformer_ops.CASES.values(), ids=transformer_ops.CASES)
def test_transformer_op_and_its_stock_body_give_the_answer(routed, stock, case):
    for host, calls in ((routed, ["xla"]), (stock, [])):
        outcome = host.run_op(case.op, case.inputs, jit=True)
        transformer_ops.assert_same(outcome.value, case.expected)
        assert (outcome.hosts, outcome.warnings) == (calls, [])


def test_lossy_attention_has_the_runtime_s_bits(routed):
    op, x = replace(transformer_ops.MERGED, precision="int8"), values(2, 20, 64)
    outcome = routed.run_op(op, [x], jit=True)
    np.testing.assert_array_equal(outcome.value, tagged.run(op, x))
    assert outcome.hosts == ["xla"]


@pytest.mark.parametrize(
    "op",
    [
        Conv(square(3), 16, 19, bias=True, activation="hard-swish"),
        Conv(square(3, 2, padding=(1, 0, 1, 2)), 16, 32, groups=16, activation="relu6"),
        Conv(square(2, dilation=2), 16, 8, groups=4),
        Conv(square(3), 16, 70, precision="int16", form="winograd4"),
        Conv(square(2, 2), 16, 8, groups=2, precision="int16", form="direct"),
    ],
    ids=["plain", "depthwise", "grouped", "integer points", "integer taps"],
)
def test_convolution_and_its_stock_body_give_the_answer(routed, stock, op):
    x, w, bias = values(2, 11, 9, 16), values(*op.filter_shape), [values(op.filters)] * op.bias
    expected = convolve(op, x, w, *bias)
    for host, calls in ((routed, ["xla"]), (stock, [])):
        outcome = host.run_op(op, [x, op.pack(w), *bias], jit=True)
        tolerance = 1e-3 if op.form else 1e-4
        np.testing.assert_allclose(outcome.value, expected, atol=tolerance * abs(expected).max())
        assert outcome.hosts == calls


@pytest.mark.parametrize(
    "op",
    [
        Pool("max", square(3, 2, padding="same-upper"), whole_windows=True),
        Pool("average", square(2, 2, padding=(0, 0, 0, 0)), whole_windows=True),
        Pool("average", None),
        Resize("linear", (2, 4)),  # in TensorFlow 2.20, the stock op under XLA is wrong at 3
        Resize("nearest", (3, 2)),
        Moments(16, 4),
        Formula(2, (Step("prelu", (0, 1)), Step("sin", (2,)), Step("div", (3, 1)))),
    ],
    ids=lambda op: op.kind,
)
def test_op_between_convolutions_agrees_with_its_stock_body(routed, stock, op):
    inputs = [values(2, 11, 9, 16), 1 + abs(values(16))][: len(op.inputs)]
    ours, body = (host.run_op(op, inputs, jit=True) for host in (routed, stock))
    np.testing.assert_allclose(ours.value, body.value, atol=1e-5 * abs(body.value).max())
    assert (ours.hosts, body.hosts) == (["xla"], [])


@pytest.mark.parametrize(
    "op",
    [keras_layer("lstm", 5, 4, mask="previous"), keras_layer("gru", 5, 4, last=True)],
    ids=lambda op: op.cell,
)
def test_recurrent_layer_and_its_stock_body_give_the_answer(routed, stock, op):
    inputs = keras_inputs(op, 6, 3)
    for host, calls in ((routed, ["xla"]), (stock, [])):
        outcome = host.run_op(op, inputs, jit=True)
        np.testing.assert_allclose(outcome.value, as_keras_does(op, *inputs), atol=1e-5)
        assert (outcome.hosts, outcome.warnings) == (calls, [])


def test_op_may_have_several_outputs_and_integer_inputs(built, tmp_path):
    (extension,) = Path(built["XDG_CACHE_HOME"], "kpgemm").iterdir()
    stamp, sources = (
        extension.stem.split("-")[-1],
        sample_op.SOURCES.glob("bindings/tensorflow/*.cc"),
    )
    names = f'-DKP_XLA_STAMP="{stamp}"', '-DKP_PLUGIN_SONAME="sample.so"', "-Wl,-soname,sample.so"
    plugin = str(sample_op.build(tmp_path / "sample.so", *sources, *names, "-lstdc++"))
    with Host(tmp_path, {**built, "ANNC_FLAGS": "", "KPGEMM_VERBOSE": "1"}) as host:
        for jit, name in ((False, "tensorflow"), (True, "xla")):
            for inputs in map(sample_op.inputs, (3, 300)):
                outcome = host.run_sample_op(plugin, inputs, jit)
                sample_op.assert_right(outcome.value, *inputs)
                assert outcome.hosts == [name]
            (only,) = host.run_sample_op(plugin, inputs, jit, slice(5, 6)).value
            np.testing.assert_array_equal(only, outcome.value[5])


@pytest.mark.large
@pytest.mark.parametrize("host", ["tensorflow", "xla"])
def test_the_check_proves_every_kind_of_op_by_name(built, tmp_path, host):
    assert python(Path(__file__).with_name("every_kind.py"), tmp_path / "a", host).returncode == 0
    passes = "fuse_transformer", "layout_conv", "layout_matmul"
    command = "-I", tmp_path / "a", *passes, "--dry-run", "--check", "--json"
    report = json.loads(annc_opt_command(*command, env=built).stdout)
    assert (report["summary"]["packed"], report["summary"]["fused"]) == (8, 2)
    assert (report["check"]["passed"], report["check"]["kpgemm"]["not_run"]) == (
        True,
        ["cond/never"],
    )

"""Tagged calls in TensorFlow's own executor, with the flag on and off."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from gemm.test_recurrent import as_keras_does, keras_inputs, keras_layer
from numpy.testing import assert_array_equal
from support import ROUTED, python, transformer_ops
from tf_runtime.cases import COMPACT, DENSE, EVERY_KIND, LARGE, SQUARE, Case, assert_close, values
from tf_runtime.hosts import HAS_XLA, Host

from kpgemm.shared.format import Format
from kpgemm.shared.ops.matmul import Op
from kpgemm.tensorflow import plugin_path

pytestmark = pytest.mark.routing

SOURCES = Path(__file__).parents[2] / "kpgemm/csrc"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    settings = {**ROUTED, "ANNC_FLAGS": "--layout-matmul=false"}
    with Host(tmp_path_factory.mktemp("stock"), settings) as host:
        yield host


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    """With the flag, another TensorFlow's XLA extension, and a second copy of the plugin."""
    folder = tmp_path_factory.mktemp("routed")
    (folder / "libkpgemm_xla-2.0.0-1-00000000.so").write_text("must never be opened")
    plugins = folder / "site-packages/tensorflow-plugins"
    plugins.mkdir(parents=True)
    shutil.copy(plugin_path(), plugins)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugins.parent)
        with Host(folder, {**ROUTED, "KPGEMM_XLA_DIR": str(folder)}) as host:
            assert host.selector().warnings == []
            yield host


@pytest.mark.parametrize("case", EVERY_KIND, ids=str)
def test_kernel_and_stock_body_give_the_answer(routed, stock, case):
    for host, calls in ((routed, ["tensorflow"]), (stock, [])):
        outcome = host.run(case)
        assert_close(outcome.value, case.answer(), case.tolerance)
        assert outcome.hosts == calls


@pytest.mark.parametrize("case", [DENSE, COMPACT], ids=str)
def test_constant_inputs_still_reach_the_kernel(routed, case):
    outcome = routed.run(case, frozen=True)
    assert_close(outcome.value, DENSE.answer())
    assert outcome.hosts == ["tensorflow"]


@pytest.mark.parametrize("case", [DENSE, COMPACT], ids=str)
def test_tags_survive_saving_twice_at_any_batch_size(routed, case):
    inputs = [values(rows, 13) for rows in (0, 1, 37)]
    outcome = routed.run_saved(case, inputs)
    for x, y in zip(inputs, outcome.value, strict=True):
        assert_close(y, DENSE.answer(x))
    assert outcome.hosts == ["tensorflow"] * 3


def test_loops_and_branches(routed):
    outcome = routed.run_in_control_flow(SQUARE, 3)
    assert_close(outcome.value, SQUARE.answer(-SQUARE.answer()))
    assert outcome.hosts == ["tensorflow"] * 2


def test_input_pipeline(routed):
    outcome = routed.run_in_dataset(DENSE)
    assert_close(outcome.value, DENSE.answer())
    assert outcome.hosts == ["tensorflow"]


def test_freezing_afterwards_keeps_the_answer(routed):
    assert_close(routed.run_frozen_afterwards(DENSE).value, DENSE.answer())


def test_call_whose_output_is_unused(routed):
    assert_array_equal(routed.run_for_control_edge_only(DENSE).value, DENSE.x)


def test_more_callers_than_threads(routed):
    outcome = routed.run_concurrently(LARGE, 12)
    for scale, y in enumerate(outcome.value):
        assert_array_equal(y, LARGE.answer(LARGE.x * scale))
    assert len(outcome.hosts) == 12


@pytest.mark.parametrize("x_shape", [[8, 13], [None, 4, 13]])
@pytest.mark.parametrize("case", [DENSE, COMPACT], ids=str)
def test_static_shapes_pass_through_the_call(stock, case, x_shape):
    assert stock.static_shape(case, x_shape).value == [*x_shape[:-1], 7]


@pytest.mark.parametrize("case", [DENSE, COMPACT, Case(Op(Format("kn4", 4, 4)), (4, 4))], ids=str)
def test_gradients_are_right(routed, case):
    passes = case.answer() > 0 if case.op.activation else np.ones((4, 4))
    for gradient in routed.gradients(case).value:
        assert_close(gradient, passes @ values(*case.op.format.shape).T)


TAMPERED = [
    {"_annc_spec": None},
    {"_annc_spec": b""},
    {"_annc_spec": b"v3,k=13,n=7,precision=f32,bias"},
    {"_annc_spec": b"v2,precision=f32"},
    {"_annc_spec": b"v2,precision=f32,bias"},
    {"_annc_spec": DENSE.op.spec.encode() + b"\0more"},
    {"_annc_spec": b"v1,k=13,n=7,precision=f32"},
    {"_annc_spec": b"v1,k=13,n=7,precision=f32,bias,residual"},
    {"_annc_spec": b"\xff" * 100_000},
    {"_annc_rhs_format": None},
    {"_annc_rhs_format": b"k4m4"},
    {"_annc_rhs_format": b"kn8"},
    {"_annc_lhs_format": b"k4m4"},
]
MISMATCHED = [
    {"_annc_spec": b"v1,k=13,n=7000000,precision=f32,bias"},
    {"_annc_spec": b"v1,k=7,n=13,precision=f32,bias"},
    {"_annc_spec": b"v1,k=13,n=7,precision=f32,stack=4000000000x4000000000,bias"},
    {"_annc_spec": b"v1,k=13,n=7,precision=bf16,bias", "_annc_rhs_format": b"kn16"},
]


@pytest.mark.parametrize("tamper", TAMPERED + MISMATCHED)
def test_kernel_refuses_a_tampered_call(routed, tamper):
    with pytest.raises(RuntimeError, match=r"(?s)InvalidArgumentError.*kpgemm: "):
        routed.run(DENSE, tamper=tamper)


@pytest.mark.parametrize("tamper", TAMPERED)
def test_reader_refuses_a_tampered_call(stock, tamper):
    with pytest.raises(RuntimeError, match="ValueError"):
        stock.read_tampered(DENSE, tamper)


def test_reader_gives_back_the_op(stock):
    assert stock.read_tampered(DENSE, {}).value == DENSE.op
    plain = {"_annc_spec": None, "_annc_rhs_format": None, "config_proto": b""}
    assert stock.read_tampered(DENSE, plain).value is None


@pytest.mark.parametrize("shape", [(), (5, 12), (1,) * 40 + (13,)], ids=["scalar", "k", "rank"])
def test_kernel_refuses_an_input_that_does_not_fit(routed, shape):
    if len(shape) > 32 and np.lib.NumpyVersion(np.__version__) < "2.0.0":
        pytest.skip("NumPy 1 has no such array")
    with pytest.raises(RuntimeError, match="kpgemm: "):
        routed.run(DENSE, values(*shape))


def test_selector_is_permanent_and_a_newer_one_takes_the_stock_body(routed):
    selector = routed.selector().value
    assert selector == b"\x82\x01\x0d\x5a\x0b\x0a\x09kpgemm.v1"
    outcome = routed.run(DENSE, tamper={"config_proto": selector.replace(b"v1", b"v2")})
    assert_close(outcome.value, DENSE.answer())
    assert outcome.hosts == []


def test_xla_without_the_extension_warns_once_and_only_for_our_models(routed, stock):
    plain, ours = stock.untouched(DENSE.x), routed.untouched(DENSE.x)
    np.testing.assert_equal(ours.value[0], plain.value[0])
    first, second = routed.run(DENSE, jit=True), routed.run(SQUARE, jit=True)
    assert_close(first.value, DENSE.answer())
    assert_close(second.value, SQUARE.answer())
    (warning,) = first.warnings
    assert "annc-opt build-xla" in warning
    assert "libkpgemm_xla" not in warning
    assert ours.warnings == second.warnings == stock.run(DENSE, jit=True).warnings == []
    assert ours.hosts == first.hosts == []


@pytest.mark.skipif(HAS_XLA, reason="for `make compat`, which has an old TensorFlow")
def test_build_xla_refuses_an_old_tensorflow(stock):
    status, output = stock.build_xla({}).value
    assert status == 1
    assert "needs a pip wheel of TensorFlow 2.20 or later" in output


def test_plugin_loads_where_there_is_no_tensorflow():
    load = f"import ctypes; ctypes.CDLL({str(plugin_path())!r})"
    silent, warned = python("-c", load), python("-c", load, env=ROUTED)
    assert (silent.returncode, silent.stderr) == (0, "")
    assert warned.returncode == 0
    assert re.fullmatch(r"kpgemm: warning: .* stock ops: .*libtensorflow.*\n", warned.stderr)


def test_declared_prototypes_match_the_installed_headers():
    headers = Path(find_spec("tensorflow").origin).parent / "include"
    source = """
        #include <type_traits>
        #include "tensorflow/c/kernels.h"
        #define KP_TF(name, signature) static_assert(std::is_same_v<decltype(name), signature>);
        #include "bindings/tensorflow/c_api.inc"
    """
    declared = (SOURCES / "bindings/tensorflow/host.h").read_text()
    for name, value in re.findall(r"(TF_[A-Z_0-9]+) = (\d+)", declared):
        source += f"static_assert({name} == {value});\n"
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{headers}", f"-I{SOURCES}", "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("last", [False, True])
def test_recurrent_layer_without_steps_keeps_its_states(routed, stock, last):
    op = keras_layer("lstm", 5, 4, last=last, mask="zeros")
    inputs = keras_inputs(op, 0, 3)
    for host, calls in ((routed, ["tensorflow"]), (stock, [])):
        outcome = host.run_op(op, inputs)
        np.testing.assert_array_equal(outcome.value, as_keras_does(op, *inputs))
        assert (outcome.hosts, outcome.warnings) == (calls, [])


@pytest.mark.parametrize("case", transformer_ops.CASES.values(), ids=transformer_ops.CASES)
def test_transformer_op_and_its_stock_body_give_the_answer(routed, stock, case):
    for host, calls in ((routed, ["tensorflow"]), (stock, [])):
        outcome = host.run_op(case.op, case.inputs)
        transformer_ops.assert_same(outcome.value, case.expected)
        assert (outcome.hosts, outcome.warnings) == (calls, [])

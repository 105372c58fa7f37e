"""ONNX Runtime's own conventions hold for an optimized model, or say why they cannot."""

import os
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from releases.programs import PRODUCTS, RECORDED, WEIGHTS, X, network
from support import ROUTED, parse_trace, python

import annc_opt
from _kpgemm_hooks.onnx_files import Kind, survey

pytestmark = pytest.mark.routing
either_way = pytest.mark.parametrize("flags", ["--layout-matmul", "--layout-matmul=false"])


def options_with(**weights):
    """The options, and the values that they borrow."""
    options = ort.SessionOptions()
    values = [ort.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
    for name, value in zip(weights, values, strict=True):
        options.add_initializer(name, value)
    return options, values


@either_way
@pytest.mark.parametrize("name", ["first", "left", "folded"])
def test_override_that_would_be_ignored_fails_with_its_name(optimized, monkeypatch, flags, name):
    monkeypatch.setenv("ANNC_FLAGS", flags)
    options, _values = options_with(**{name: WEIGHTS.get(name, X)})
    for model in (optimized, optimized.read_bytes()):
        with pytest.raises(ValueError, match=rf"add_initializer\('{name}'\) .* --exclude"):
            ort.InferenceSession(model, options)


def test_override_of_a_weight_that_also_has_a_packed_copy_fails(original, tmp_path):
    model = onnx.load(original)
    model.graph.node.append(onnx.helper.make_node("Identity", ["first"], ["copy"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("copy", 1, None))
    onnx.save(model, tied := tmp_path / "tied.onnx")
    annc_opt.optimize(tied, tmp_path / "out.onnx")
    options, _values = options_with(first=WEIGHTS["first"])
    with pytest.raises(ValueError, match="has packed that weight"):
        ort.InferenceSession(tmp_path / "out.onnx", options)


def test_overrides_follow_options_from_another_session(original, optimized):
    options, _values = options_with(first=WEIGHTS["first"])
    borrowed = ort.InferenceSession(original, options).get_session_options()
    with pytest.raises(ValueError, match="'first'"):
        ort.InferenceSession(optimized, borrowed)


@either_way
def test_override_of_a_bias_or_an_excluded_weight_takes_effect(
    original, tmp_path, monkeypatch, flags
):
    monkeypatch.setenv("ANNC_FLAGS", flags)
    annc_opt.optimize(original, tmp_path / "out.onnx", exclude="left")
    changed = {"bias": WEIGHTS["bias"] + 1, "left": -WEIGHTS["left"]}
    options, _values = options_with(**changed)
    (y,) = ort.InferenceSession(tmp_path / "out.onnx", options).run(None, {"x": X})
    np.testing.assert_array_equal(y, network(X, **WEIGHTS | changed))


BORROWING = """
import sys, numpy, onnxruntime as ort, kpgemm.onnxruntime
original, optimized, how = sys.argv[1:]
options = ort.SessionOptions()
if how == "register":
    kpgemm.onnxruntime.register(options)
for model in (original, optimized, optimized, original, optimized):
    session = ort.InferenceSession(model, options)
    session.set_providers(["CPUExecutionProvider"])
    session.run(None, {"x": numpy.ones((6, 15), "float32")})
    options = session.get_session_options()
    if how == "register" and model == optimized:
        kpgemm.onnxruntime.register(session.get_session_options())
"""


@pytest.mark.parametrize(("how", "flags"), [("flag", "--layout-matmul"), ("register", "")])
def test_options_from_another_session_route(original, optimized, how, flags):
    env = {**ROUTED, "ANNC_FLAGS": flags}
    process = python("-c", BORROWING, original, optimized, how, env=env)
    assert process.returncode == 0, process.stderr
    assert len(parse_trace(process.stderr)) == len(process.stderr.splitlines()) == 3 * PRODUCTS


@pytest.mark.parametrize(
    ("flags", "warnings"),
    [(None, 1), ("", 1), ("--gemm-opt", 0), ("--gemm-opt=0", 0), ("--layout-matmul=false", 0)],
)
def test_forgotten_flag_is_mentioned_once(
    original, optimized, warned, monkeypatch, flags, warnings
):
    if flags is not None:
        monkeypatch.setenv("ANNC_FLAGS", flags)
    ort.InferenceSession(original)
    assert warned() == []
    ort.InferenceSession(optimized)
    ort.InferenceSession(optimized.read_bytes())
    assert ["set ANNC_FLAGS=--layout-matmul" in line for line in warned()] == [True] * warnings


def saving_to(path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    return options


def test_copy_saved_with_kpgemm_warns_then_and_later(optimized, warned, monkeypatch, tmp_path):
    monkeypatch.setenv("ANNC_FLAGS", "--layout-matmul")
    ort.InferenceSession(optimized, saving_to(copy := tmp_path / "copy.onnx"))
    assert "will not load without KPGEMM" in warned()[0]
    (y,) = ort.InferenceSession(copy).run(None, {"x": X})
    np.testing.assert_array_equal(y, network(X, **WEIGHTS))
    assert warned() == []
    monkeypatch.delenv("ANNC_FLAGS")
    with pytest.raises(Exception, match="kpgemm"):
        ort.InferenceSession(copy)
    assert "loads only with ANNC_FLAGS" in warned()[0]


def test_copy_saved_without_kpgemm_warns_then_and_later(optimized, warned, monkeypatch, tmp_path):
    monkeypatch.setenv("ANNC_FLAGS", "--layout-matmul=false")
    ort.InferenceSession(optimized, saving_to(copy := tmp_path / "copy.onnx"))
    assert "will never run on KPGEMM" in warned()[0]
    monkeypatch.setenv("ANNC_FLAGS", "--layout-matmul")
    ort.InferenceSession(copy)
    assert "no packed weights left" in warned()[0]


def test_quantizing_warns_only_for_an_optimized_model(original, optimized, warned, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(original, tmp_path / "a.onnx")
    assert warned() == []
    quantize_dynamic(optimized, tmp_path / "b.onnx")
    assert "cannot quantize" in warned()[0]


@pytest.mark.parametrize("env", [{}, ROUTED], ids=["unset", "set"])
def test_another_model_loads_nothing_of_the_runtime(original, env):
    script = """
import sys, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).get_session_options()
print({"kpgemm", "onnx"} & set(sys.modules), "libkpgemm" in open("/proc/self/maps").read())"""
    process = python("-c", script, original, env=env)
    assert (process.stdout, process.stderr) == ("set() False\n", "")


def test_a_users_file_may_have_a_hosts_name(tmp_path):
    for name in ("onnxruntime", "tensorflow"):
        (tmp_path / f"{name}.py").touch()
    env = {**ROUTED, "PYTHONPATH": str(tmp_path)}
    process = python("-c", "import onnxruntime, tensorflow", env=env)
    assert (process.returncode, process.stderr) == (0, "")


def test_every_golden_model_is_recognized():
    tests = RECORDED[0].parents[1]
    models = [*tests.glob("releases/*/models/*.onnx"), *tests.glob("onnx_models/golden/*.onnx")]
    assert {survey(model)[0] for model in models} == {Kind.OPTIMIZED}


def test_damaged_models_are_left_to_the_host(original, tmp_path):
    (tmp_path / "empty.onnx").touch()
    damaged = [original.read_bytes()[:100], b"\xff" * 64, b"\x08\x01" * 1_000_000]
    for model in (*damaged, tmp_path / "empty.onnx", tmp_path / "absent", tmp_path, "a\0b", 7):
        assert survey(model)[0] is Kind.UNKNOWN
    with pytest.raises(TypeError, match="Unable to load"):
        ort.InferenceSession(7)


def test_a_pipe_is_left_unread(original, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=(original.read_bytes(),))
    writer.start()
    assert survey(pipe)[0] is Kind.UNKNOWN
    assert pipe.read_bytes() == original.read_bytes()
    writer.join()

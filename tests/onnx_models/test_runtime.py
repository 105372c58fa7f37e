"""The custom-op library and the ANNC_FLAGS hook."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_models.harness import HostError, assert_close, build, dense, feeds_for, normal, run_stock
from support import ROUTED, parse_trace, python

import annc_opt
import kpgemm.onnxruntime
from annc_opt.errors import ModelError
from annc_opt.formats.onnx.legacy.named_types import named_type
from kpgemm.shared import ops as tagged
from kpgemm.shared.format import ACTIVATIONS, Format
from kpgemm.shared.ops.matmul import Op

pytestmark = pytest.mark.routing

SERVE = """
import sys, numpy
{before}
import onnxruntime
{session}
print(session.run(None, dict(x=numpy.ones((2, 7), "float32")))[0].shape)
"""


def serve(path, env, before="", session="session = onnxruntime.InferenceSession(sys.argv[1])"):
    process = python("-c", SERVE.format(before=before, session=session), path, env=env)
    assert process.stdout == "(2, 5)\n", process.stderr
    return process


@pytest.mark.parametrize(
    ("flags", "calls"),
    [("--layout-matmul", 1), ("--gemm-opt", 1), ("--layout-matmul=false", 0)],
)
def test_flag_alone_decides(bench, flags, calls):
    process = serve(bench.optimize(dense()).path, {**ROUTED, "ANNC_FLAGS": flags})
    assert len(parse_trace(process.stderr)) == len(process.stderr.splitlines()) == calls


@pytest.mark.parametrize("flags", ["", "--layout-matmul"])
def test_register_twice_and_outlive_the_options(bench, flags):
    session = """
import kpgemm.onnxruntime
options = onnxruntime.SessionOptions()
kpgemm.onnxruntime.register(options)
kpgemm.onnxruntime.register(options)
for _ in range(2):
    session = onnxruntime.InferenceSession(path_or_bytes=sys.argv[1], sess_options=options)
del options
session.set_providers(["CPUExecutionProvider"])"""
    process = serve(bench.optimize(dense()).path, {**ROUTED, "ANNC_FLAGS": flags}, session=session)
    assert len(parse_trace(process.stderr)) == 1


@pytest.mark.parametrize("order", ["python own other", "other own python"])
def test_several_releases_in_one_process(bench, order):
    """`make test` installs the other release. A copy of our own would hide a mixed-up object."""
    own, other = (
        next(Path(folder, "capi").glob("libonnxruntime.so.*"), None)
        for folder in (onnxruntime.__path__[0], Path(sys.prefix, "other-host/onnxruntime"))
    )
    if not (own and other):
        pytest.skip("needs two releases whose wheels hold the C library")
    hosts = [{"own": own, "other": other}.get(name, name) for name in order.split()]
    model, script = bench.optimize(dense()), Path(__file__).with_name("c_api.py")
    library = kpgemm.onnxruntime.library_path()
    process = python(script, model.path, library, *hosts, env={"KPGEMM_VERBOSE": "1"})
    assert len(parse_trace(process.stderr)) == 3, process.stderr
    ((expected,),) = run_stock(model.source, [{"x": np.ones((2, 7), np.float32)}])
    np.testing.assert_allclose(json.loads(process.stdout), [expected.ravel()] * 3, atol=1e-5)


def test_hook_survives_a_probe_for_the_package(bench):
    before = "import importlib.util; importlib.util.find_spec('onnxruntime')"
    assert len(parse_trace(serve(bench.optimize(dense()).path, ROUTED, before).stderr)) == 1


def test_broken_library_only_warns(bench):
    before = "import kpgemm.onnxruntime; kpgemm.onnxruntime.library_path = lambda: 'absent.so'"
    process = serve(bench.optimize(dense()).path, ROUTED, before)
    assert "KPGEMM did not load" in process.stderr
    assert not parse_trace(process.stderr)


@pytest.mark.parametrize("env", [{}, ROUTED])
def test_start_up_imports_next_to_nothing(env):
    names = "('kpgemm', '_kpgemm', 'numpy', 'onnx')"
    script = f"import sys; print([name for name in sys.modules if name.startswith({names})])"
    assert python("-c", script, env=env).stdout == "['_kpgemm_hooks']\n"


def test_untouched_model_gives_the_same_bits(bench):
    path, feeds = bench.save(dense()), feeds_for(dense())[1:]
    answers, calls = bench.routed.run(path, feeds)
    np.testing.assert_array_equal(answers, run_stock(path, feeds))
    assert not calls


def test_threads_do_not_change_the_bits(bench):
    path = bench.optimize(build("y = MatMul(x, w)", "float[N,300] x", w=(300, 701))).path
    feeds = [{"x": normal(130, 300)}] * 6
    alone, shared = (bench.routed.run(path, feeds, threads)[0] for threads in (1, 3))
    np.testing.assert_array_equal(alone + shared, [alone[0]] * 12)


@pytest.mark.parametrize(
    ("body", "inputs", "w", "shape"),
    [
        ("y = MatMul(x, w)", "float[B,S,7] x", (7, 5), ["B", "S", 5]),
        ("y = MatMul(x, w)", "float[7] x", (2, 7, 5), [2, 5]),
        ("y = MatMul(w, x)", "float[B,1,7,S] x", (2, 5, 7), ["B", 2, 5, "S"]),
        ("y = Gemm<transA=1>(x, w)", "float[7,B] x", (7, 5), ["B", 5]),
        ("y = Gemm<transB=1>(w, x)", "float[B,7] x", (5, 7), [5, "B"]),
        ("p = MatMul(x, w) y = Add(p, r)", "float[B,7] x, float[3,B,?] r", (7, 5), [3, "B", 5]),
        ("p = MatMul(x, w) y = Add(p, r)", "float[B,7] x, float[S,5] r", (7, 5), ["kpgemm", 5]),
        ("y = MatMul(x, w)", "float[] x", (7, 5), []),
    ],
)
def test_shape_inference(bench, body, inputs, w, shape):
    model = onnx.load(bench.optimize(build(body, inputs, w=w)).path)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    del model.functions[:]  # so that the body cannot be what tells the shape
    options = onnxruntime.SessionOptions()
    kpgemm.onnxruntime.register(options)
    (output,) = onnxruntime.InferenceSession(model.SerializeToString(), options).get_outputs()
    assert [size.split("_")[0] if isinstance(size, str) else size for size in output.shape] == shape


def retag(**tags):
    def edit(graph):
        kept = {tag.name: tag.s for tag in graph.node[0].attribute} | tags
        del graph.node[0].attribute[:]
        graph.node[0].attribute.extend(
            helper.make_attribute(name, value) for name, value in kept.items() if value is not None
        )

    return edit


def replace_weight(array):
    return lambda graph: graph.initializer[1].CopyFrom(numpy_helper.from_array(array, "w:kn4"))


SPEC = "v3,op=matmul,k=7,n=5,precision=f32,bias,activation=relu"
TAMPERED = {
    "newer version": retag(spec=SPEC.replace("v3", "v9")),
    "older version": retag(spec=SPEC.replace("v3,op=matmul", "v1")),
    "no sizes": retag(spec="v2,precision=f32,bias,activation=relu"),
    "larger k": retag(spec=SPEC.replace("k=7", "k=7000")),
    "larger n": retag(spec=SPEC.replace("n=5", "n=9999999999")),
    "a stack": retag(spec=SPEC.replace(",bias", ",stack=4294967296x4294967296,bias")),
    "other precision": retag(spec=SPEC.replace("f32", "f32-fast"), rhs_format="kn16"),
    "no bias": retag(spec=SPEC.replace(",bias", "")),
    "long spec": retag(spec=SPEC + "x" * 5000),
    "no spec": retag(spec=None),
    "numeric spec": retag(spec=1),
    "unknown layout": retag(rhs_format="kn8"),
    "no layout": retag(rhs_format=None),
    "two layouts": retag(lhs_format="k4m4"),
    "short weight": replace_weight(normal(34)),
    "weight in its old shape": replace_weight(normal(7, 5)),
    "float16 weight": replace_weight(normal(35).astype(np.float16)),
    "missing input": lambda graph: graph.node[0].input.pop(),
    "empty input": lambda graph: graph.node[0].input.__setitem__(2, ""),
    "extra input": lambda graph: graph.node[0].input.append("b"),
}


@pytest.mark.parametrize("how", TAMPERED)
def test_tampered_model_is_an_error(bench, how):
    model = onnx.load(bench.optimize(dense()).path)
    TAMPERED[how](model.graph)
    with pytest.raises(HostError):
        bench.routed.run(path := bench.save(model), feeds_for(model))
    with pytest.raises(ModelError, match=r"packed|Call0"):
        bench.unpack(path)


@pytest.mark.parametrize("x", [(), (3, 6), (1,) * 32 + (7,)], ids=["scalar", "narrow", "33 axes"])
def test_input_of_the_wrong_shape_is_an_error(bench, x):
    if len(x) > 32 and np.__version__.startswith("1."):
        pytest.skip("NumPy 1 has at most 32 axes")
    with pytest.raises(HostError, match="input"):
        bench.routed.run(bench.optimize(dense(inputs="float[] x")).path, [{"x": normal(*x)}])


def test_library_has_every_named_type_of_version_1(bench):
    """The model holds no bodies, so only the library can run it."""
    stored = [Format("k4m4", 5, 5, "f32"), Format("kn4", 5, 5, "f32")]
    stored += [Format("kn16", 5, 5, precision) for precision in ("f16-weights", "bf16-weights")]
    ops = [Op(*fields) for fields in itertools.product(stored, *[[False, True]] * 3, ACTIVATIONS)]
    values = {"x": normal(5, 5), "bias": normal(5), "residual": normal(5, 5, seed=1)}
    values |= {each.precision: np.ones(25, each.dtype) for each in stored}
    model, expected = build("", "float[5,5] x", ""), []
    model.opset_import.add(domain="kpgemm", version=1)
    model.graph.initializer.extend(
        numpy_helper.from_array(v, k) for k, v in values.items() if k != "x"
    )
    for i, op in enumerate(ops):
        names = [op.format.precision if name == "weight" else name for name in op.inputs]
        model.graph.node.append(
            helper.make_node(named_type(op), names, [f"y{i}"], domain="kpgemm", **op.tags)
        )
        model.graph.output.append(
            helper.make_tensor_value_info(f"y{i}", onnx.TensorProto.FLOAT, None)
        )
        expected.append(tagged.run(op, *map(values.get, names)))
    assert len({node.op_type for node in model.graph.node}) == 224
    (answers,), _ = bench.routed.run(bench.save(model), [{"x": values["x"]}])
    np.testing.assert_array_equal(answers, expected)


@pytest.mark.parametrize(
    "fields",
    ["bias,activation=relu", "bias", "bias,activation=tanh", "transposed,bias,activation=relu"],
)
def test_named_type_of_version_1_must_match_its_tag(bench, fields):
    model = onnx.load(bench.optimize(dense()).path)
    (call,) = (node for node in model.graph.node if node.domain == "kpgemm")
    call.op_type = model.functions[0].name = "PackedMatMulBiasRelu"
    (spec,) = (tag for tag in call.attribute if tag.name == "spec")
    spec.s = f"v1,k=7,n=5,precision=f32,{fields}".encode()
    path, feeds = bench.save(model), feeds_for(dense(), (7,))
    if fields == "bias,activation=relu":
        assert len(bench.routed.run(path, feeds)[1]) == 1
        return
    with pytest.raises(HostError, match="cannot have the tag"):
        bench.routed.run(path, feeds)
    with pytest.raises(ModelError, match="does not match its tags"):
        bench.unpack(path)


def test_300_distinct_bodies_all_run_on_kpgemm(bench):
    """A product's body changes with its edge panels, and with what is fused into it."""
    endings = ["Identity", "Relu", "Sigmoid", "Tanh", "Gelu", "com.microsoft.QuickGelu<alpha=1.0>"]
    products = ["MatMul(x, w#)", "MatMul(x, stack#)", "Gemm(x, w#, b#)"]
    products += ["Gemm<transA=1>(xt, w#)", "Gemm<transA=1>(xt, w#, b#)"]
    additions = ["Identity(p#)", "Add(p#, r#)"]
    forms = [*itertools.product([16, 17, 19, 23, 31], products, additions, endings)]
    forms += itertools.product([17, 19], ["Gemm<transA=1>(w#, xt)"], additions[:1], endings)
    body, weights = "", {}
    for i, (n, product, addition, ending) in enumerate(forms):
        weights |= {f"w{i}": (7, n), f"stack{i}": (2, 7, n), f"b{i}": (n,), f"r{i}": (3, n)}
        body += f" p# = {product} q# = {addition} y# = {ending}(q#)".replace("#", str(i))
    outputs = " ".join(f"y{i}" for i in range(len(forms)))
    model = build(body, "float[3,7] x, float[7,3] xt", outputs, 20, **weights)
    result, feeds = bench.optimize(model, panel=16), feeds_for(model, (3,))
    assert len(onnx.load(result.path).functions) >= 300
    answers, calls = bench.routed.run(result.path, feeds)
    assert len(calls) == len(forms)
    assert_close(answers, run_stock(result.source, feeds))

    small = f"onnxruntime.InferenceSession({str(bench.optimize(dense()).path)!r}, options)"
    script = f"import sys, onnxruntime; options = onnxruntime.SessionOptions(); {small}"
    script += "; onnxruntime.InferenceSession(sys.argv[1], options)"
    assert "options of its own" in python("-c", script, result.path, env=ROUTED).stderr


def test_golden_model(bench):
    golden = Path(__file__).with_name("golden")
    recorded = dict(np.load(golden / "v1.npz"))
    feed = {"x": recorded.pop("x")}
    routed, calls = bench.routed.run(golden / "v1.onnx", [feed])
    assert len(calls) == len(recorded) == 9
    unpacked = run_stock(bench.unpack(golden / "v1.onnx"), [feed])
    for (outputs,) in (routed, run_stock(golden / "v1.onnx", [feed]), unpacked):
        for got, expected in zip(outputs, recorded.values(), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["v1-compact.onnx", "v1-compact-gemm.onnx"])
def test_golden_compact_model(bench, name):
    golden = Path(__file__).with_name("golden") / name
    w, x = (np.arange(49, dtype=np.float32) * 7 % 11 - 5).reshape(7, 7) / 8, normal(3, 7)
    routed, calls = bench.routed.run(golden, [{"x": x}])
    assert len(calls) == 2
    for answers in (routed, *(run_stock(p, [{"x": x}]) for p in (golden, bench.unpack(golden)))):
        assert_close(answers, [[x @ w @ w.T]])


def test_report_gives_the_version_of_the_tags_that_are_stored(bench, tmp_path):
    """Numbered types came with version 3. An old model that is only copied keeps its version."""
    assert annc_opt.optimize(bench.save(dense()), tmp_path / "new")["format_version"] == 3
    assert annc_opt.optimize(tmp_path / "new", tmp_path / "again")["format_version"] == 3
    golden = Path(__file__).with_name("golden") / "v1.onnx"
    assert annc_opt.optimize(golden, tmp_path / "old")["format_version"] == 1

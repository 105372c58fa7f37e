"""An override takes effect or fails, in a host that has none of our Python hooks."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models.harness import (
    HOST_RELEASE,
    assert_close,
    build,
    feeds_for,
    normal,
    run_stock,
    weights_of,
)

import kpgemm.onnxruntime
from annc_opt import passes

pytestmark = pytest.mark.routing

STATISTICS = {"g": (32,), "beta": (32,), "mean": (32,), "variance": np.full(32, 2, np.float32)}
BRANCH = "{0}_branch = {0} () => (float[] {0}_y) {{ {0}_y = MatMul(x, w) }}"
# Each model, and the tensors that can still be overridden in its optimized form.
MODELS = {
    "a product": (build("p = MatMul(x, w) y = Add(p, b)", w=(7, 5), b=(5,)), {"b"}),
    "a vector": (build("y = MatMul(x, w)", w=(7,)), set()),
    "a left operand": (build("y = MatMul(w, x)", "float[7,N] x", w=(5, 7)), set()),
    "a folded scale": (
        build("p = Gemm<transB=1>(x, w, b) y = Mul(p, s)", w=(5, 7), b=(5,), s=(5,)),
        set(),
    ),
    "a float64 weight": (build("v = Cast<to=1>(w) y = MatMul(x, v)", w=np.ones((7, 5))), set()),
    "a float16 model": (
        build(
            "p = MatMul(x, w) q = Tanh(p) y = Max(q, s)",
            "float16[N,7] x",
            w=np.ones((7, 5), np.float16),
            s=np.ones(5, np.float16),
        ),
        set(),
    ),
    "siblings": (
        build("p = MatMul(x, u) q = MatMul(x, v) y = Mul(p, q)", u=(7, 16), v=(7, 16)),
        set(),
    ),
    "a weight with another reader": (
        build("y = MatMul(x, w) z = ReduceSum(x) t = Mul(z, w)", outputs="y t", w=(7, 5)),
        set(),
    ),
    "a weight that is an output": (
        build("p = MatMul(x, w) y = MatMul(p, v)", outputs="y w", w=(7, 5), v=(5, 5)),
        {"w"},
    ),
    "a convolution and its norm": (
        build(
            "c = Conv<pads=[1,1,1,1]>(x, w, b) y = BatchNormalization(c, g, beta, mean, variance)",
            "float[N,32,28,28] x",
            w=(32, 32, 3, 3),
            b=(32,),
            **STATISTICS,
        ),
        set(),
    ),
    "a branch": (
        build(
            f"y = If<{BRANCH.format('then')}, {BRANCH.format('else')}>(c)",
            "float[N,7] x, bool c",
            w=(7, 5),
        ),
        set(),
    ),
}


def run_without_hooks(path, feed, name, array, how, is_routed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if is_routed:
        options.register_custom_ops_library(str(kpgemm.onnxruntime.library_path()))
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    if how == "add_initializer":
        type(options).add_initializer.__wrapped__(options, name, value)
    else:
        options.add_external_initializers([name], [value])
    return onnxruntime.InferenceSession(path, options).run(None, feed)


@pytest.mark.parametrize("is_routed", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("case", MODELS)
def test_an_override_works_or_fails(bench, case, is_routed):
    model, replaceable = MODELS[case]
    result = bench.optimize(model, names=[passes.ALL])
    assert result.products
    (feed,) = feeds_for(model, (2,))
    for name, old in weights_of(result.source).items():
        new = np.abs(normal(*old.shape, seed=9)).astype(old.dtype)
        given = result.path, feed, name, new
        if name in replaceable:
            edited = onnx.load(result.source)
            (tensor,) = (each for each in edited.graph.initializer if each.name == name)
            tensor.raw_data = new.tobytes()
            (expected,) = run_stock(bench.save(edited), [feed])
            got = run_without_hooks(*given, "add_initializer", is_routed)
            assert_close([got], [expected])
            continue
        with pytest.raises(Exception, match="optimize with --exclude"):
            run_without_hooks(*given, "add_initializer", is_routed)
        with pytest.raises(Exception, match=r"[Rr]eplace"):
            run_without_hooks(*given, "add_external_initializers", is_routed)


@pytest.mark.parametrize("opset", [7, 9, 10, 12, 13, 21, 22, 23])
def test_the_guard_works_in_every_opset(bench, opset):
    if opset > 21 and HOST_RELEASE < (1, 23):
        pytest.skip("this host lacks the opset")
    model = build("y = MatMul(x, w)", opset=opset, w=(7, 5))
    result, (feed,) = bench.check(model), feeds_for(model, (2,))
    with pytest.raises(Exception, match="optimize with --exclude"):
        run_without_hooks(result.path, feed, "w", normal(7, 5), "add_initializer", False)


def test_kpgemm_refuses_at_the_start_and_adds_no_stock_node_to_a_run(bench):
    path = bench.optimize(build("y = MatMul(x, w)", w=(7, 5))).path
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(kpgemm.onnxruntime.library_path()))
    options.optimized_model_filepath = str(loaded := bench.new_path())
    options.log_severity_level = 4
    onnxruntime.InferenceSession(path, options)
    assert {node.op_type for node in onnx.load(loaded).graph.node} == {"Call0", "Guard"}
    with pytest.raises(Exception, match=r"initialization.*packed or folded w:"):
        run_without_hooks(path, {}, "w", normal(7, 5), "add_initializer", is_routed=True)


@pytest.mark.parametrize("is_routed", [True, False], ids=["on", "off"])
def test_a_weight_that_stays_in_a_branch_is_guarded_too(bench, is_routed):
    tied = "then_branch = a () => (float[] t) { p = MatMul(x, w) s = ReduceSum(p) t = Mul(s, w) }"
    other = "else_branch = b () => (float[] e) { e = Neg(x) }"
    model = build(f"y = If<{tied}, {other}>(c)", "float[N,7] x, bool c")
    weight = normal(7, 5)
    model.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    result, (_, feed) = bench.check(model, calls=None), feeds_for(model)
    with pytest.raises(Exception, match="optimize with --exclude"):
        run_without_hooks(result.path, feed, "w", weight, "add_initializer", is_routed)


def test_a_second_pass_keeps_the_first_one_s_guard(bench):
    model = build("p = MatMul(x, u) q = Tanh(p) y = MatMul(q, v)", u=(7, 6), v=(6, 5))
    twice = bench.optimize(bench.optimize(model, exclude=("y",)).path)
    assert len(twice.products) == 1
    (feed,) = feeds_for(model, (2,))
    for name, array in weights_of(bench.save(model)).items():
        with pytest.raises(Exception, match="optimize with --exclude"):
            run_without_hooks(twice.path, feed, name, array, "add_initializer", False)


def test_unpacking_removes_the_guard(bench):
    model, _ = MODELS["a weight with another reader"]
    plain = onnx.load(bench.unpack(bench.optimize(model).path)).graph
    assert [tensor.name for tensor in plain.initializer] == ["w"]
    assert len(plain.node) == len(model.graph.node)

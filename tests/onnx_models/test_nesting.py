"""Products in subgraphs and local functions."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models.harness import build, function, normal, unguarded, weights_of

pytestmark = pytest.mark.routing

LINEAR = function("Linear (x, w, b) => (y)", "p = MatMul(x, w) y = Add(p, b)")


def branches(then, otherwise, result="y"):
    return f"""{result} = If(c) <then_branch = a () => (float[] t) {then},
                                 else_branch = b () => (float[] t) {otherwise}>"""


def conditional(then, otherwise, before="", **options):
    return build(before + branches(then, otherwise), "float[N,7] x, bool c", **options)


def test_branches_share_an_outer_weight(bench):
    model = conditional(
        "{ t = MatMul(x, v) }",
        "{ p = Gemm<transB=1>(x, w) t = Relu(p) }",
        "v = Transpose(w) ",
        w=(5, 7),
    )
    result = bench.check(model)
    assert len(result.stored[0].products) == 2
    assert list(weights_of(result.path)) == ["w:kn4"]


def test_branches_with_the_same_names_for_different_weights(bench):
    then, otherwise = (
        f"<float[7,1] w = {{{first},2,3,4,5,6,7}}> {{ t = MatMul(x, w) }}" for first in (1, 9)
    )
    assert len(bench.check(conditional(then, otherwise)).stored) == 2


def test_value_that_a_branch_reads_is_not_fused_away(bench):
    before = "p = MatMul(x, w) q = Relu(p) "
    result = bench.check(conditional("{ t = Neg(p) }", "{ t = Neg(q) }", before, w=(7, 5)))
    assert result.product.activation is None


def test_nothing_is_fused_across_a_branch(bench):
    model = conditional("{ t = Relu(p) }", "{ t = Neg(x) }", "p = MatMul(x, w) ", w=(7, 7))
    assert bench.check(model).product.activation is None


def loop(body, carried="x", state="float[] h", **options):
    return build(
        f"""y = Loop(trips, , {carried})
            <body = b (int64 i, bool go, {state}) => (bool on, float[] t)
            {{ on = Identity(go) {body} }}>""",
        trips=np.int64(3),
        **options,
    )


def test_loop(bench):
    bench.check(loop("p = MatMul(h, w) q = Add(p, b) t = Tanh(q)", w=(7, 7), b=(7,)), 3)


def test_loop_state_hides_an_outer_weight_of_the_same_name(bench):
    model = loop("t = MatMul(x, w)", "w", "float[] w", inputs="float[7,7] x", w=(7, 7))
    assert bench.check(model, 0).reasons == ["neither operand is constant"]


def test_scan(bench):
    body = """last, y = Scan<num_scan_inputs=1,
              body = b (float[7] h, float[7] row) => (float[7] g, float[7] t)
              { p = MatMul(h, w) g = Add(p, row) t = MatMul(w, g) }>(start, x)"""
    bench.check(build(body, "float[3,7] x", w=normal(7, 7) / 3, start=(7,)), 6)


def test_function_called_with_different_weights(bench):
    model = build(
        "h = local.Linear(x, u, a) g = local.Linear(h, v, b) y = local.Linear(g, z, b)",
        "float[N,7] x, float[3,3] z",
        functions=LINEAR,
        u=(7, 5),
        a=(5,),
        v=(5, 3),
        b=(3,),
    )
    result = bench.check(model, 2)
    assert [(p.weights, p.bias) for p in result.products] == [(("u",), True), (("v",), True)]
    assert result.reasons == ["neither operand is constant"]


def test_constant_in_a_function_is_packed_once(bench):
    values = ",".join(map(str, normal(49)))
    layer = function(
        "Layer (x) => (y)",
        f"w = Constant<value=float[7,7] {{{values}}}>() p = MatMul(x, w)"
        "s = Constant<value_float=0.3>() y = Mul(p, s)",
    )
    twice = function("Twice (x) => (y)", "h = local.Layer(x) y = local.Layer(h)")
    result = bench.check(build("y = local.Twice(x)", functions=layer + twice), 2)
    assert len(result.stored) == 1
    assert [f.domain for f in unguarded(result.path).functions] == ["kpgemm"]


def test_function_attributes_defaults_and_omitted_inputs(bench):
    gemm = function(
        "Product <flip, scale: float = 0.5> (x, w, c) => (y)",
        "y = Gemm<transB: int = @flip, alpha: float = @scale>(x, w, c)",
    )
    body = "h = local.Product<flip=1>(x, w, b) y = local.Product<scale=3.0>(h, w)"
    bench.check(build(body, functions=gemm, ir=9, w=(7, 7), b=(7,)), 2)


def test_branches_in_a_function_called_in_a_loop(bench):
    choose = function(
        "Choose (c, x, w) => (y)", branches("{ t = MatMul(x, w) }", "{ t = Gemm<transB=1>(x, w) }")
    )
    model = loop(
        "t = local.Choose(c, h, w)", inputs="float[N,7] x, bool c", functions=choose, w=(7, 7)
    )
    bench.check(model, 3)


def test_function_without_a_product_stays(bench):
    functions = function("Flip (w) => (v)", "v = Transpose(w)")
    functions += function("Mine (x) => (y)", "y = Softsign(x)")
    body = "v = local.Flip(w) p = MatMul(x, v) y = local.Mine(p)"
    result = bench.check(build(body, functions=functions, w=(5, 7)))
    assert result.ops == ["Call", "Mine"]


def test_function_of_another_opset_is_left_alone(bench):
    old = function("Old (x, w) => (y)", "p = MatMul(x, w) y = Softmax(p)", opset=11)
    result = bench.optimize(build("y = local.Old(x, w)", functions=old, w=(7, 5)))
    assert ["another opset" in reason for reason in result.reasons] == [True]


@pytest.mark.parametrize("precision", ["f32", "f32-fast", "f16-weights", "bf16"])
def test_with_the_flag_off_weights_are_unpacked_once_at_load(bench, precision):
    model = loop("p = MatMul(h, v) t = MatMul(p, w)", v=(7, 21), w=(21, 7))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(loaded := bench.new_path())
    onnxruntime.InferenceSession(str(bench.optimize(model, precision=precision).path), options)
    ((body,),) = (node.attribute for node in onnx.load(loaded).graph.node if node.op_type == "Loop")
    assert [node.op_type for node in body.g.node if node.op_type != "Identity"] == ["MatMul"] * 2


def test_ir_3_loop_lists_its_own_weight_as_an_input(bench):
    model = loop("t = MatMul(h, w)", opset=8, ir=3)
    body = model.graph.node[0].attribute[0].g
    body.initializer.append(onnx.numpy_helper.from_array(normal(7, 7), "w"))
    body.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (7, 7)))
    bench.check(model, 3)


@pytest.mark.parametrize("condition", ["", "c = Greater(one, zero) "], ids=["input", "constant"])
def test_large_tensors_of_subgraphs_move_to_the_data_file(bench, condition):
    large = normal(600)
    values = ",".join(map(str, large))
    branch = f"""<float[600] b = {{{values}}}>
        {{ m = Constant<value=float[600] {{{values}}}>()
           p = MatMul(x, w) q = Add(p, b) t = Max(q, m) }}"""
    inputs = "float[N,500] x" + ("" if condition else ", bool c")
    weights = {"w": (500, 600), "one": np.float32(1), "zero": np.float32(0)}
    result = bench.check(build(condition + branches(branch, branch), inputs, **weights))
    assert large.tobytes() in result.source.read_bytes()
    assert large.tobytes() not in result.path.read_bytes()

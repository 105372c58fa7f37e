"""Every kind of MatMul and Gemm, in every layout, precision and opset."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models.harness import (
    assert_close,
    build,
    dense,
    feeds_for,
    list_as_inputs,
    node_cases,
    normal,
    run_stock,
    unguarded,
    weights_of,
)

from kpgemm.shared.format import PRECISIONS

OPSETS = (7, 8, 9, 10, 11, 12, 13, 18, 21)
TOLERANCES = {"f32": 1e-5, "f32-fast": 1e-5, "f16-weights": 3e-3} | dict.fromkeys(
    ("bf16-weights", "bf16"), 3e-2
)


def declare(name, shape):
    return f"float[{','.join(map(str, shape))}] {name}" if shape else f"float {name}"


def matmul(x, w, left=False, **options):
    return build(f"y = MatMul({'w, x' if left else 'x, w'})", declare("x", x), w=w, **options)


@pytest.mark.routing
@pytest.mark.parametrize("panel", [4, 16])
def test_dense_layer_becomes_one_tagged_node(bench, panel):
    result = bench.check(dense(), panel=panel)
    (node,) = unguarded(result.path).graph.node
    assert (node.domain, node.op_type) == ("kpgemm", "Call0")
    assert {tag.name: tag.s.decode() for tag in node.attribute} == {
        "rhs_format": f"kn{panel}",
        "spec": "v3,op=matmul,k=7,n=5,precision=f32,bias,activation=relu",
    }
    assert {name: w.shape for name, w in weights_of(result.path).items()} == {
        "b": (5,),
        f"w:kn{panel}": (35,),
    }


@pytest.mark.routing
@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_weights_with_different_edges_and_stacks(bench, opset, precision):
    shapes = [(7, 1), (7, 16), (7, 31), (7, 38), (2, 7, 3), (3, 1, 7, 20)]
    shapes += [(6, 7), (2, 9, 7)]
    names = [f"w{i}" for i in range(len(shapes))]
    body = [f"y{w} = MatMul(x, {w})" for w in names[:-2]]
    body += [f"y{w} = MatMul({w}, z)" for w in names[-2:]]
    model = build(
        "\n".join(body),
        "float[N,7] x, float[7,N] z",
        " ".join(f"y{w}" for w in names),
        opset,
        ir=3 if opset < 9 else 7,
        **dict(zip(names, shapes, strict=True)),
    )
    result = bench.check(model, 8, precision=precision, tolerance=TOLERANCES[precision])
    assert [stored.format.precision for stored in result.stored] == [precision] * 6 + ["f32"] * 2


@pytest.mark.routing
def test_precisions_mix_in_one_model(bench):
    names = [precision.replace("-", "_") for precision in PRECISIONS]
    model = build(
        "\n".join(f"y{name} = MatMul(x, {name})" for name in names),
        outputs=" ".join(f"y{name}" for name in names),
        inputs="float[N,40] x",
        **dict.fromkeys(names, (40, 32)),
    )
    source = path = bench.save(model)
    for name, precision in zip(names, PRECISIONS, strict=True):
        others = [other for other in names if other != name]
        path = bench.optimize(path, precision=precision, exclude=others).path
    result = bench.check(path, 7, tolerance=4e-2, oracle=source)
    assert tuple(each.op.format.precision for each in result.findings) == PRECISIONS


def test_stock_body_widens_every_bfloat16(bench):
    result = bench.optimize(matmul(("N", 1), (1, 65536), opset=7), precision="bf16")
    bits = np.arange(65536, dtype=np.uint16)
    bits = np.where(bits & 0x7FFF == 0x7F81, 0x7FC0, bits)  # packing never writes this NaN
    model = onnx.load(result.path)
    model.graph.initializer[0].raw_data = bits.tobytes()
    ((got,),) = run_stock(bench.save(model), [{"x": np.ones((1, 1), np.float32)}])
    np.testing.assert_array_equal(got[0], (bits.astype(np.uint32) << 16).view(np.float32))


@pytest.mark.routing
@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize(
    ("x", "w", "left"),
    [
        ((7,), (7, 5), False),
        ((7,), (2, 7, 5), False),
        (("N", 3, 7), (7, 5), False),
        (("N", 1, 3, 7), (2, 7, 5), False),
        ((7,), (7,), False),
        (("N", 3, 7), (7,), False),
        ((7,), (5, 7), True),
        ((7,), (2, 5, 7), True),
        (("N", 7, 3), (5, 7), True),
        (("N", 1, 7, 3), (2, 5, 7), True),
        ((7,), (7,), True),
        (("N", 7, 3), (7,), True),
    ],
)
def test_ranks_and_broadcasting(bench, x, w, left, opset):
    assert bench.check(matmul(x, w, left, opset=opset)).product.is_left == left


@pytest.mark.parametrize(
    ("x", "w", "left"),
    [(("N", 7), (7, 5), False), (("N", 3, 7), (7, 5), False), ((7, "N"), (5, 7), True)],
)
def test_empty_inputs(bench, x, w, left):
    model = matmul(x, w, left)
    bench.check(model, feeds=feeds_for(model, [0]))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product((0, 1), repeat=2)))
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.3, 1.0), (1.0, -0.7), (2.0, 0.0)])
def test_gemm_attributes(bench, left, flip_a, flip_b, alpha, beta):
    a, b = ((5, 7), (7, "N")) if left else (("N", 7), (7, 5))
    a, b = a[:: -1 if flip_a else 1], b[:: -1 if flip_b else 1]
    attributes = f"transA={flip_a}, transB={flip_b}, alpha={alpha}, beta={beta}"
    model = build(
        f"y = Gemm<{attributes}>({'w, x' if left else 'x, w'}, c)",
        declare("x", b if left else a),
        w=a if left else b,
        c=(5, 1) if left else (5,),
    )
    result = bench.check(model)
    assert not result.product.folded
    restored = weights_of(bench.unpack(result.path))["w"]
    assert restored.tobytes() == weights_of(result.source)["w"].tobytes()


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("c", [(), (1,), (5,), (1, 1), (1, 5), (5, 1), (5, 5)], ids=str)
def test_gemm_addend_shapes(bench, left, is_constant, c):
    model = build(
        f"y = Gemm({'w, x' if left else 'x, w'}, c)",
        "float[5,5] x" + ("" if is_constant else f", {declare('c', c)}"),
        w=(5, 5),
        **({"c": c} if is_constant else {}),
    )
    product = bench.check(model).product
    assert product.bias == (is_constant and c in ([(5, 1)] if left else [(5,), (1, 5)]))
    assert product.residual != product.bias


def test_gemm_with_beta_zero_ignores_its_addend(bench):
    bench.check(build("y = Gemm<beta=0.0>(x, w, c)", w=(7, 5), c=np.full(5, np.nan, np.float32)))


def test_nan_and_infinity_propagate(bench):
    x = normal(4, 7)
    x[0, 0], x[1, 3] = np.nan, np.inf
    bench.check(matmul(("N", 7), (7, 5)), feeds=[{"x": x}])


@pytest.mark.parametrize("opset", [12, 21])
def test_reference_evaluator_runs_the_stock_body(bench, opset):
    model = build("p = MatMul(x, v) y = MatMul(p, w)", opset=opset, v=(7, 6), w=(2, 6, 5))
    result, feeds = bench.optimize(model), feeds_for(model)
    evaluator = ReferenceEvaluator(onnx.load(result.path))
    assert_close([evaluator.run(None, feed) for feed in feeds], run_stock(result.source, feeds))


def test_ir_3_lists_constants_as_inputs(bench):
    result = bench.check(dense(opset=8, ir=3))
    assert [declared.name for declared in onnx.load(result.path).graph.input] == ["x"]


def test_overridable_bias_stays_overridable(bench):
    model = dense()
    list_as_inputs(model)
    del model.graph.input[1]
    feeds = [{"x": normal(3, 7)}, {"x": normal(3, 7), "b": normal(5, seed=9)}]
    assert not bench.check(model, feeds=feeds).product.bias


def with_constants(case, positions):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    feed = {}
    for position, array in reversed(list(enumerate(case.data_sets[0][0]))):
        name = model.graph.input[position].name
        if position in positions:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
            del model.graph.input[position]
        else:
            feed[name] = np.asarray(array)
    return model, feed


@pytest.mark.parametrize("case", node_cases("gemm", "matmul"), ids=lambda case: case.name)
@pytest.mark.parametrize("positions", [(0,), (1,), (0, 2), (1, 2)], ids=str)
def test_backend_case(bench, case, positions):
    model, feed = with_constants(case, positions)
    inputs, expected = case.data_sets[0]
    result = bench.optimize(model)
    if not inputs[positions[0]].size:
        assert result.reasons == ["its weight is empty or a scalar"]
        return
    # The cases may use a newer opset than ONNX Runtime knows, which only Gemm itself needed.
    packed = onnx.load(result.path)
    packed.ir_version = 8
    for entry in (e for holder in (packed, *packed.functions) for e in holder.opset_import):
        entry.version = min(entry.version, 21)
    answers, calls = bench.routed.run(path := bench.save(packed), [feed])
    assert len(calls) == 1
    assert_close(answers + run_stock(path, [feed]), [[np.asarray(expected[0])]] * 2)

"""Where weights come from, who else reads them, and what is left alone."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models.harness import (
    build,
    dense,
    integers,
    list_as_inputs,
    normal,
    unguarded,
    weights_of,
)

VIEWS = {
    "identity": ("v = Identity(w)", {"w": (7, 5)}),
    "transpose": ("v = Transpose(w)", {"w": (5, 7)}),
    "identity perm": ("v = Transpose<perm=[0,1]>(w)", {"w": (7, 7)}),
    "rotation": ("v = Transpose<perm=[2,0,1]>(w)", {"w": (7, 7, 7)}),
    "two rotations": (
        "u = Transpose<perm=[2,0,1]>(w) v = Transpose<perm=[0,2,1]>(u)",
        {"w": (5, 7, 2)},
    ),
    "reshape": ("v = Reshape(w, s)", {"w": (7, 2, 3), "s": integers(0, -1)}),
    "transpose, reshape": (
        "u = Transpose(w) v = Reshape(u, s)",
        {"w": (7, 5), "s": integers(7, 5)},
    ),
    "flatten": ("v = Flatten<axis=-2>(w)", {"w": (7, 2, 3)}),
    "squeeze": ("u = Squeeze(w) v = Unsqueeze(u, s)", {"w": (7, 1, 5), "s": integers(-3)}),
    "slice": (
        "v = Slice(w, a, b, c, d)",
        {"w": (7, 20), "a": integers(-17), "b": integers(99), "c": integers(-1), "d": integers(2)},
    ),
    "float16": ("v = Cast<to=1>(w)", {"w": normal(7, 5).astype(np.float16)}),
    "float64": ("v = Cast<to=1>(w)", {"w": normal(7, 5).astype(np.float64) / 3}),
    "rounded": ("u = Cast<to=10>(w) v = Cast<to=1>(u)", {"w": (7, 5)}),
    "scaled": ("u = Mul(s, w) v = Div(u, t)", {"w": (7, 5), "s": (7, 1), "t": ()}),
    "literal": (
        "u = Constant<value_floats=[1.,2.,3.,4.,5.,6.,7.]>() s = Constant<value_ints=[7,1]>()"
        "v = Reshape(u, s)",
        {},
    ),
    "constant node": ("v = Constant<value=float[7,1] {1,2,3,4,5,6,7}>()", {}),
}


@pytest.mark.parametrize("view", VIEWS)
def test_weight_behind_views_leaves_nothing_behind(bench, view):
    body, weights = VIEWS[view]
    result = bench.check(build(f"{body} y = MatMul(x, v)", **weights))
    assert result.ops == ["Call"]
    assert len(weights_of(result.path)) == 1
    (stored,) = result.stored
    assert not stored.copy_reason
    assert (stored.format.precision == "f16-weights") == (view in ("float16", "rounded"))


def test_bfloat16_behind_a_cast(bench):
    model = build("v = Cast<to=1>(w) y = MatMul(x, v)")
    bits = (normal(7, 5).view(np.uint32) >> 16).reshape(-1).tolist()
    model.graph.initializer.add(
        name="w", data_type=TensorProto.BFLOAT16, dims=(7, 5), int32_data=bits
    )
    bench.check(model)


@pytest.mark.parametrize("opset", [11, 18])
def test_parts_of_a_split_weight_are_not_copies(bench, opset):
    split = "Split<axis=1, split=[6,5]>" if opset < 13 else "Split<axis=1, num_outputs=2>"
    body = f"u, v = {split}(w) y = MatMul(x, u) z = MatMul(x, v)"
    result = bench.check(build(body, outputs="y z", opset=opset, w=(7, 11)), 2)
    assert [stored.copy_reason for stored in result.stored] == [None, None]
    assert result.ops == ["Call"] * 2


def test_one_orientation_is_packed_once_however_it_is_spelt(bench):
    body = """t = Transpose(w) a = MatMul(x, t) b = Gemm<transB=1>(a, w)
              u = Identity(w) v = Transpose<perm=[1,0]>(u) y = MatMul(b, v)"""
    result = bench.check(build(body, w=(7, 7)), 3)
    (stored,) = result.stored
    assert (stored.weight, stored.products, stored.copy_reason) == ("w", ("a", "b", "y"), None)
    assert list(weights_of(result.path)) == ["w:kn4"]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("z = Gather(w, i)", "Gather z also reads it"),
        ("t = Transpose(w) z = Gather(t, i)", "Gather z also reads it"),
        ("z = Identity(w)", "it is also an output"),
    ],
)
def test_weight_with_another_reader_gains_a_copy(bench, other, reason):
    model = build(f"y = MatMul(x, w) {other}", outputs="y z", w=(7, 5), i=integers(1, 3))
    result = bench.check(model)
    assert result.stored[0].copy_reason == reason
    assert set(weights_of(result.path)) == {"w", "w:kn4", "i"}
    assert set(weights_of(bench.unpack(result.path))) == {"w", "i"}


def test_other_orientation_is_a_copy(bench):
    result = bench.check(build("h = MatMul(x, w) y = Gemm<transB=1>(h, w)", w=(7, 5)), 2)
    assert [bool(stored.copy_reason) for stored in result.stored] == [False, True]
    assert list(weights_of(bench.unpack(result.path))) == ["w"]


def test_excluded_product_keeps_the_plain_weight_until_it_is_packed_too(bench):
    model = build("h = MatMul(x, w) y = MatMul(h, w)", w=(7, 7))
    partial = bench.check(model, 1, exclude=["y"])
    assert partial.stored[0].copy_reason == "MatMul y also reads it"
    assert "w" not in weights_of(bench.check(partial.path, 2, panel=16).path)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_unpack_restores_names_shapes_and_bits(bench, axes):
    w = normal(7, 7, 7)
    w.view(np.uint32)[0, 0, :4] = 0x7FA00001, 0x80000000, 1, 0xFF800000
    result = bench.optimize(build(f"v = Transpose<perm={list(axes)}>(w) y = MatMul(x, v)", w=w))
    assert {name: v.tobytes() for name, v in weights_of(bench.unpack(result.path)).items()} == {
        "w": w.tobytes()
    }


def overridable():
    model = build("v = Transpose(w) y = MatMul(x, v)", w=(5, 7))
    list_as_inputs(model)
    return model


def trainable():
    model = dense()
    model.training_info.add().update_binding.add(key="w", value="new_w")
    return model


def sparse():
    model = build("y = MatMul(x, w)")
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [2])
    indices = helper.make_tensor("", TensorProto.INT64, [1], [3])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [7, 5]))
    return model


INT8 = np.ones((7, 5), np.int8)
LEFT_ALONE = [
    ("callers can override", overridable()),
    ("training graph", trainable()),
    ("sparse", sparse()),
    ("opset is 6", dense(opset=6, ir=3)),
    ("float64, not", build("y = MatMul(x, w)", "double[N,7] x", w=np.ones((7, 5)))),
    ("quantized", build("v = DequantizeLinear(w, s) y = MatMul(x, v)", w=INT8, s=())),
    ("quantized", build("u = Cast<to=1>(w) v = Mul(u, s) y = MatMul(x, v)", w=INT8, s=(5,))),
    ("quantized", build("y = MatMulInteger(x, w)", "int8[N,7] x", w=INT8)),
    ("neither operand", build("y = MatMul(x, x)")),
    ("neither operand", build("v = RandomNormalLike(w) y = MatMul(x, v)", w=(7, 5))),
    ("neither operand", build("v = local.Unknown(w) y = MatMul(x, v)", w=(7, 5))),
    ("both operands", build("v = Relu(w) y = MatMul(v, w)", w=(7, 7))),
    ("computed by Relu", build("v = Relu(w) y = MatMul(x, v)", w=(7, 5))),
    ("computed by Transpose", build("v = Transpose<perm=[0,0]>(w) y = MatMul(x, v)", w=(7, 5))),
    ("empty", build("y = MatMul(x, w)", w=(7, 0))),
    ("opset 999", dense(opset=999)),
    ("rank, which is unknown", build("y = MatMul(w, x)", "float[] x", w=(7,))),
]


@pytest.mark.parametrize(("reason", "model"), LEFT_ALONE, ids=[case[0] for case in LEFT_ALONE])
def test_left_alone_with_a_reason_and_copied(bench, reason, model):
    result = bench.optimize(model)
    (finding,) = result.findings
    assert reason in finding.reason
    assert result.path.read_bytes() == result.source.read_bytes()


def test_what_we_do_not_know_passes_through(bench):
    model = sparse()
    model.MergeFrom(
        build('p = MatMul(y, v) z = local.Unknown<a="b">(p, unused)', v=(5, 3), unused=(2,))
    )
    del model.graph.input[1:]
    model.metadata_props.add(key="licence", value="none")
    model.graph.initializer.append(helper.make_tensor("unread", TensorProto.FLOAT, [1], [1]))
    after = unguarded(bench.optimize(model).path)
    assert after.graph.node[-1] == model.graph.node[-1]
    assert after.graph.sparse_initializer == model.graph.sparse_initializer
    assert after.metadata_props == model.metadata_props
    assert [tensor.name for tensor in after.graph.initializer] == ["unused", "unread", "v:kn4"]


def test_nodes_out_of_order_and_names_that_clash_with_ours(bench):
    model = build("y = Add(q, r) q = MatMul(p, w) p = Relu(x)", w=(7, 5), r=(1, 1))
    model.graph.initializer[1].name = model.graph.node[0].input[1] = "w:kn4"
    model.graph.node[2].name = "q"
    assert bench.check(model).product.name == "q_2"


def test_default_domain_by_its_long_name(bench):
    model = dense()
    model.opset_import[0].domain = "ai.onnx"
    bench.check(model)


def test_second_run_finds_nothing_new_although_it_knows_more_ranks(bench):
    body = "p = MatMul(x, w) q = com.microsoft.Gelu(p) y = MatMul(v, q)"
    result = bench.check(build(body, "float[3,7] x", w=(7, 5), v=(3,)))
    assert ["rank" in reason for reason in result.reasons] == [True]

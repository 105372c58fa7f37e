"""Weights that are cut by sizes which the graph computes."""

import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models.harness import build, integers, weights_of

NUMBERS = {
    "zero": integers(0),
    "one": integers(1),
    "two": integers(2),
    "last": integers(-1),
    "second": integers(1)[0],
    "seven": integers(7)[0],
}
# Each makes v, of shape (7, 7), from w, of shape (21, 7), where x has shape (N, 7).
CUTS = {
    "an axis of x": "s = Shape(x) e = Gather(s, one) v = Slice(w, zero, e)",
    "from the end": "s = Shape<start=-1>(x) a = Sub(zero, s) v = Slice(w, a, far)",
    "of a later value": """r = Relu(x) t = Transpose(r) s = Shape(t) i = Slice(s, zero, one)
        j = Squeeze(i, zero) a = Unsqueeze(j, zero) e = Mul(a, two) v = Slice(w, a, e)""",
    "rounded towards zero": """s = Shape<start=1>(x) m = Mul(s, last) h = Div(m, two)
        a = Mul(h, last) e = Add(a, s) v = Slice(w, a, e)""",
    "a chunk": """s = Shape(w) n = Gather(s, zero) three = Add(one, two) a = Div(n, three)
        e = Add(a, a) c = Cast<to=7>(e) v = Slice(w, a, c)""",
    "a split": """s = Shape<start=1>(x) d = Add(s, s) sizes = Concat<axis=0>(d, s)
        u, v = Split(w, sizes)""",
    "a reshape": """s = Shape<start=1>(x) sizes = Concat<axis=0>(last, s, s)
        u = Reshape(w, sizes) v = Slice(u, one, two)""",
    "equal pieces": "q = SplitToSequence(w, seven) v = SequenceAt(q, second)",
    "listed pieces": "q = SplitToSequence(w, pieces) v = SequenceAt(q, back)",
}


def cut(body, **weights):
    extra = {"far": integers(2**63 - 1), "pieces": integers(5, 7, 9), "back": integers(-2)[0]}
    return build(f"{body} y = MatMul(x, v)", w=(21, 7), **NUMBERS, **extra, **weights)


@pytest.mark.parametrize("name", CUTS)
def test_sizes_that_never_vary_are_followed(bench, name):
    result = bench.check(cut(CUTS[name]))
    assert "w" not in weights_of(result.path)
    assert result.stored[0].copy_reason is None


BY_BATCH = "s = Shape(x) a = Gather(s, zero) k = Gather(s, one) e = Add(a, k) v = Slice(w, a, e)"


def test_a_size_that_follows_the_batch_is_not(bench):
    (reason,) = bench.check(cut(BY_BATCH), calls=0).reasons
    assert "sizes depend on the inputs" in reason


def test_a_size_that_is_only_claimed_is_not(bench):
    model = cut("r = Relu(x) " + BY_BATCH.replace("Shape(x)", "Shape(r)"))
    model.graph.value_info.append(helper.make_tensor_value_info("r", TensorProto.FLOAT, [1, 7]))
    assert not bench.optimize(model).products


def test_a_size_that_callers_can_override_is_not(bench):
    model = cut("s = Shape<start=1>(x) e = Add(s, two) v = Slice(w, two, e)")
    model.graph.input.append(helper.make_tensor_value_info("two", TensorProto.INT64, [1]))
    assert not bench.optimize(model).products


def test_a_size_that_changes_in_a_loop_is_not(bench):
    step = """g (int64 i, bool c, float[1,7] h) => (bool d, float[?,7] longer, float[?,7] p) {
        d = Identity(c) longer = Concat<axis=0>(h, row)
        s = Shape(h) a = Gather(s, zero) k = Gather(s, one) e = Add(a, k) u = Slice(w, a, e)
        p = MatMul(x, u) }"""
    model = cut(f'end, all = Loop(seven, "", row) <body={step}> v = ReduceMax(all)', row=(1, 7))
    assert not bench.optimize(model).products


def test_a_second_run_finds_nothing_new_although_it_knows_more_sizes(bench):
    """Only once the first weight is packed does shape inference know the width of h."""
    body = """s = Shape<start=1>(x) u = Slice(first_weight, zero, s, one) h = MatMul(x, u)
        t = Shape<start=1>(h) v = Slice(w, zero, t)"""
    result = bench.check(cut(body, first_weight=(7, 9)))
    assert "w" in [tensor.name for tensor in onnx.load(result.path).graph.initializer]

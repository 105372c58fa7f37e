"""The transformer ops' tags, checks and threads. tests/c/ tries their arithmetic at every edge."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gemm.arrays import normal
from support.transformer_ops import CASES, MERGED, assert_same

from kpgemm.shared import ops as tagged
from kpgemm.shared.ops.attention import Attention, Step
from kpgemm.shared.ops.gate import Gate
from kpgemm.shared.ops.heads import Heads
from kpgemm.shared.ops.norm import Norm
from kpgemm.shared.ops.rotary import Rotary

APART = Attention(2, 1, 4, 4, Heads(0), Heads(1, "bhld"), Heads(2), steps=(Step("bias"),))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_op_gives_its_formula(case):
    assert tagged.parse(case.op.tags) == case.op
    assert_same(tagged.run(case.op, *case.inputs), case.expected)


def test_released_tags_keep_their_spelling():
    op = replace(MERGED, steps=(Step("bias"), Step("keep", -np.inf, adds=True, zeroes=True)))
    assert op.tags["spec"] == (
        "v3,op=attention,heads=4,kv-heads=2,size=8,value-size=8,q=blw:0:0:8,k=blw:0:32:8,"
        "v=blw:0:48:8,out=blw,scale=3e800000,steps=bias+keep:ff800000:adds:zeroes,softmax=plain"
    )
    assert [each.tags["spec"] for each in (Norm(3, 0.5), Gate(3, "silu"), Rotary(2, 6, 4))] == [
        "v3,op=norm,size=3,epsilon=3f000000,centered,scale",
        "v3,op=gate,size=3,activation=silu",
        "v3,op=rotary,heads=2,size=6,rotated=4,x=blw:0:0:6",
    ]


def test_bits_do_not_depend_on_the_threads():
    op = replace(MERGED, steps=(Step("causal", -np.inf),))
    x = normal(3, 301, 64)
    assert tagged.run(op, x, threads=1).tobytes() == tagged.run(op, x, threads=5).tobytes()


@pytest.mark.parametrize(
    "op",
    [
        replace(MERGED, kv_heads=3),
        replace(MERGED, precision="f16-weights"),
        replace(MERGED, size=0),
        replace(MERGED, heads=1 << 25),
        replace(MERGED, q=Heads(3)),
        replace(MERGED, q=Heads(step=7)),
        replace(MERGED, scale=np.nan),
        replace(MERGED, steps=(Step("cap", 0),)),
        replace(MERGED, steps=(Step("keep", np.inf),)),
        replace(MERGED, steps=(Step("floor", adds=True),)),
        replace(MERGED, steps=(Step("bias"),) * 9),
        Norm(0, 1),
        Gate(4, "unheard-of"),
        Rotary(1, 8, 3),
        Rotary(1, 8, 10),
    ],
)
def test_impossible_tag_is_refused(op):
    with pytest.raises(ValueError, match="damaged"):
        tagged.parse(op.tags)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (MERGED, [(1, 5, 63)], "the value does not hold 2 heads of size 8"),
        (MERGED, [(5, 64)], "the query has 2 axes, not 3"),
        (APART, [(1, 3, 8), (1, 2, 5, 4), (1, 5, 4), (5,)], "the key does not hold"),
        (APART, [(2, 3, 8), (3, 1, 5, 4), (2, 5, 4), (5,)], "the key has another batch size"),
        (APART, [(1, 3, 8), (1, 1, 5, 4), (1, 4, 4), (5,)], "differ in length"),
        (APART, [(1, 3, 8), (1, 1, 5, 4), (1, 5, 4), (2, 5)], "does not broadcast to 1x2x3x5"),
        (APART, [(1, 3, 8), (1, 1, 5, 4), (1, 5, 4), (1, 1, 1, 1, 5)], "does not broadcast"),
        (Norm(4, 1), [(2, 5), (4,)], "input 0 must have rows of 4 values"),
        (Norm(4, 1), [(2, 4), (2, 4)], "input 1 must be a vector of 4 values"),
        (Norm(4, 1, residual=True, scale=False), [(2, 4), (3, 4)], "does not broadcast"),
        (Gate(4, None), [(2, 4)], "rows of 8 values"),
        (Rotary(2, 4, 4), [(1, 3, 8), (3, 4), (2, 4)], "do not broadcast"),
        (Rotary(2, 4, 4), [(1, 3, 8), (3, 1), (3, 4)], "do not broadcast"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(op, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tagged.run(op, *(normal(*shape) for shape in shapes))


@pytest.mark.parametrize("queries", [1, 37])
def test_attention_averages_values_near_the_largest_float(queries):
    q, k = np.zeros((1, queries, 4), np.float32), np.zeros((1, 300, 4), np.float32)
    v = np.broadcast_to(np.float32([3e38, -1e36, 1e33, 1]), k.shape).copy()
    steps = (Step("causal-end", -np.inf),)
    op = Attention(1, 1, 4, 4, Heads(0), Heads(1), Heads(2), steps=steps)
    np.testing.assert_allclose(tagged.run(op, q, k, v), v[:, :queries], rtol=1e-5)

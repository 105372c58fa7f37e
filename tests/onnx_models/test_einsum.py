"""Einsums with one constant operand."""

import random

import pytest
from onnx_models.harness import build, normal

SIZES = dict(zip("bsijeoh", (None, 4, 7, 3, 2, 5, 6), strict=True))


def shape(term, batch="N"):
    return tuple(SIZES[label] or batch for label in term.replace("...", "bs"))


def einsum(equation, weight_first=False, then="Neg(p)", declared=None, **weights):
    """The equation has x first, whichever comes first in the model."""
    operands, arrow, result = equation.partition("->")
    x, w = operands.split(",")
    text, inputs = (f"{w},{x}", "w, x") if weight_first else (operands, "x, w")
    axes = ",".join(map(str, shape(x))) if declared is None else declared
    body = f'p = Einsum<equation="{text}{arrow}{result}">({inputs}) y = {then}'
    return build(body, f"float[{axes}] x", **{"w": shape(w), **weights})


# Each with the stock ops that stand beside its product.
PRODUCTS = {
    "bi,io->bo": [],
    "bi,oi": [],
    "i,io->o": [],
    "...i,oi->...o": [],
    "...i,io": [],
    "ib,io->bo": [],
    "sib,oi->sob": [],
    "ebi,eio->ebo": [],
    "sebi,ieo->sebo": [],
    "bi,io->ob": [],
    "sbi,io->sob": ["Transpose"],
    "bi,i->b": ["Reshape"],
    "i,i->": ["Reshape"],
    "bi,eio->beo": ["Reshape"],
    "sbi,ieh->sbeh": ["Reshape"],
    "...ij,oij->...o": ["Reshape"],
    "bei,eio->beo": ["Transpose", "Transpose"],
    "jbi,ieoj->obe": ["Transpose", "Reshape", "Reshape", "Transpose"],
}


@pytest.mark.parametrize("weight_first", [False, True])
@pytest.mark.parametrize("equation", PRODUCTS)
def test_product(bench, equation, weight_first):
    result = bench.check(einsum(equation, weight_first))
    assert [op for op in result.ops if op in ("Transpose", "Reshape")] == PRODUCTS[equation]


@pytest.mark.parametrize("equation", ["bi,eio->beo", "bij,ijo->bo", "bei,eio->beo"])
def test_empty_batch(bench, equation):
    x = normal(*shape(equation.partition(",")[0], batch=0))
    answers, _ = bench.routed.run(bench.optimize(einsum(equation)).path, [{"x": x}])
    assert answers[0][0].shape == shape(equation.partition("->")[2], batch=0)


def test_a_bias_is_fused_only_where_the_result_does_not_move(bench):
    assert bench.check(einsum("bi,io->bo", then="Add(p, c)", c=(5,))).product.bias
    assert not bench.check(einsum("si,io->os", then="Add(p, c)", c=(4,))).product.bias
    assert bench.check(einsum("bi,eio->beo", then="Add(p, c)", c=(5,))).product.bias


def test_an_ellipsis_of_unknown_rank_must_stay_where_it_is(bench):
    feeds = [{"x": normal(*axes, 7)} for axes in [(), (3,), (2, 3)]]
    for equation in ["...i,io->...o", "...i,ieo->...eo"]:
        bench.check(einsum(equation, declared=""), 1, feeds)
    (reason,) = bench.check(einsum("...i,io->o...", declared=""), 0, feeds).reasons
    assert "rank, which is unknown" in reason


@pytest.mark.parametrize(
    ("equation", "options", "cause"),
    [
        ("bi,o->bio", {}, "not a product"),
        ("bi,i->bi", {}, "not a product"),
        ("bii,io->bo", {}, "not a product"),
        ("bsi,io->bo", {}, "not a product"),
        ("bi,ijo->bo", {}, "not a product"),
        ("ei,eio->eo", {}, "a single vector"),
        ("bi,io->bo", {"w": (1, 5)}, "size of a summed axis"),
        ("bi,io->bo", {"declared": "N,1"}, "size of a summed axis"),
    ],
)
def test_others_are_left_alone(bench, equation, options, cause):
    (reason,) = bench.check(einsum(equation, **options), 0).reasons
    assert cause in reason


@pytest.mark.parametrize("seed", range(40))
def test_random_equation(bench, seed):
    """All axes have one size, so that a misplaced one still runs."""
    rng = random.Random(seed)
    terms = ["a", "a", ""]
    for label in "bcde":
        for at in rng.choice([(0, 1), (0, 2), (0, 2), (1, 2), (1, 2), (0, 1, 2), ()]):
            terms[at] += label
    x, w, y = ("".join(rng.sample(term, len(term))) for term in terms)
    equation = f"{x},{w}" + f"->{y}" * (seed % 4 > 0)
    body = f'p = Einsum<equation="{equation}">(x, w) q = Add(p, c) y = Tanh(q)'
    model = build(body, f"float[{','.join('3' * len(x))}] x", w=(3,) * len(w), c=(3,))
    result = bench.check(model, None)
    assert result.products or "a single vector" in result.reasons[0]

"""Each kind of product, and each way that a constant can be rearranged on its way to one."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from tf_models.building import freeze, placeholder, random, save_module, spec, variable
from tf_models.checking import size, variables

FLAGS = list(itertools.product((False, True), repeat=2))


def matrix(stack, rows, columns, transposed):
    return (*stack, columns, rows) if transposed else (*stack, rows, columns)


@pytest.mark.routing
@pytest.mark.parametrize("panel", [4, 16])
@pytest.mark.parametrize(
    ("op", "batch", "stack"),
    [
        ("MatMul", (), ()),
        ("BatchMatMul", (2,), (2,)),
        ("BatchMatMulV2", (None, 1), (3,)),
        ("BatchMatMulV3", (2,), ()),
    ],
)
def test_every_flag_on_either_side(check, tmp_path, op, batch, stack, panel):
    def multiply(a, b, flag_a, flag_b):
        if op == "MatMul":
            return tf.raw_ops.MatMul(a=a, b=b, transpose_a=flag_a, transpose_b=flag_b)
        extra = {"Tout": tf.float32} if op.endswith("V3") else {}
        return getattr(tf.raw_ops, op)(x=a, y=b, adj_x=flag_a, adj_y=flag_b, **extra)

    def build():
        for a, b in FLAGS:
            x = placeholder(*matrix(batch, None, 7, a))
            yield multiply(x, random(*matrix(stack, 7, 19, b)), a, b)
            x = placeholder(*matrix(batch, 7, None, b))
            yield multiply(random(*matrix(stack, 11, 7, a)), x, a, b)

    result = check(freeze(tmp_path / "m.pb", lambda: list(build())), calls=8, panel=panel)
    assert [each.format.layout for each in result.stored] == [f"kn{panel}", "k4m4"] * 4


PLAIN = {
    "ij,jk->ik": ((None, 5), (5, 7)),
    "ij,kj->ik": ((None, 5), (7, 5)),
    "ji,jk->ik": ((5, None), (5, 7)),
    "ij,jk->ki": ((None, 5), (5, 7)),
    "bjm,ij->bim": ((2, 5, None), (7, 5)),
    "j,jk->k": ((5,), (5, 7)),
    "ij,j->i": ((None, 5), (5,)),
    "...j,jk->...k": ((None, 2, 5), (5, 7)),
    "btd,ndh->btnh": ((None, 3, 5), (2, 5, 3)),
    "btnh,hdn->btd": ((None, 3, 2, 3), (3, 7, 2)),
    "hij,hjk->hik": ((3, None, 5), (3, 5, 7)),
    "hbij,jhk->hbik": ((3, 2, None, 5), (5, 3, 7)),
    "...ij,...jk->...ik": ((2, 3, None, 5), (3, 5, 7)),
    "...j,jk->k...": ((2, 3, 5), (5, 7)),
    "bij,jk->ibk": ((None, 3, 5), (5, 7)),
    "bhd,hdk->bhk": ((None, 3, 5), (3, 5, 7)),
    "btd,dnh->bnth": ((None, 3, 5), (5, 2, 3)),
    "bnth,nhd->btd": ((None, 2, 4, 3), (2, 3, 7)),
}


@pytest.mark.parametrize("weight_first", [False, True])
def test_einsums_that_are_plain_products(check, tmp_path, weight_first):
    def einsum(equation, x, w):
        operands, out = equation.split("->")
        order = -1 if weight_first else 1
        equation = f"{','.join(operands.split(',')[::order])}->{out}"
        return tf.raw_ops.Einsum(inputs=[x, w][::order], equation=equation)

    def build():
        return [einsum(key, placeholder(*x), random(*w)) for key, (x, w) in PLAIN.items()]

    check(freeze(tmp_path / "m.pb", build), calls=len(PLAIN))


def test_random_einsums(check):
    """All axes have one size, so that a misplaced one still runs."""
    rng, cases = np.random.default_rng(0), []
    places = [(0, 1), (0, 2), (0, 2), (1, 2), (1, 2), (0, 1, 2), ()]
    for _ in range(30):
        terms = ["ab", "a", "b"]
        for label in "cde":
            for at in places[rng.integers(len(places))]:
                terms[at] += label
        x, w, y = ("".join(rng.permutation(list(term))) for term in terms)
        cases.append((f"{x},{w}->{y}", (3,) * len(x), variable(*(3,) * len(w))))
    scale, bias = variable(3), variable(3)

    def model(seed):
        for equation, shape, w in cases:
            x = tf.reshape(seed[: 3 ** len(shape)], shape) * scale
            yield tf.tanh(tf.raw_ops.Einsum(inputs=[x, w], equation=equation) * scale + bias)

    held = [scale, bias, [w for _, _, w in cases]]
    source = save_module(check.path(), lambda x: list(model(x)), [spec(3**5)], held)
    check(source, calls=len(cases), restores=False)


def test_other_einsums_are_left_alone(check, tmp_path):
    others = {
        "hd,hdk->hk": ((3, 5), (3, 5, 7)),
        "ij,jj->ij": ((3, 5), (5, 5)),
        "ij,kl->ijkl": ((3, 5), (2, 7)),
        "ij,jk->k": ((3, 5), (5, 7)),
        "ij,jk->i": ((3, 5), (5, 7)),
    }

    def build():
        return [tf.einsum(key, placeholder(*x), random(*w)) for key, (x, w) in others.items()]

    result = check(freeze(tmp_path / "m.pb", build), calls=0)
    causes = ["a single vector", *["not a product"] * 4]
    assert all(cause in reason for cause, reason in zip(causes, result.reasons, strict=True))


def test_views_of_a_variable_are_restored_exactly(check):
    cube, flat, half = variable(3, 5, 2), variable(42), variable(7, 6, dtype=np.float16)

    def model(x):
        first = tf.reshape(tf.transpose(tf.identity(cube), (2, 0, 1)), (6, 5))
        second = tf.squeeze(tf.stop_gradient(tf.reshape(flat, (1, 6, -1))))
        return {"a": x @ first, "b": x @ second, "c": x @ tf.transpose(tf.cast(half, tf.float32))}

    result = check(save_module(check.path(), model, [spec(None, 6)], [cube, flat, half]), calls=3)
    assert (result.copies, result.products[2].exact) == ([], "f16-weights")
    assert not any(product.folded for product in result.products)


def test_computed_weights_are_folded_and_say_so(check):
    w, mask, double = variable(6, 8), variable(6, 8), variable(6, 3, dtype=np.float64)

    def model(x):
        left, right = tf.split(w * mask, [3, -1], axis=1)
        return {"a": x @ left, "b": x @ right, "c": x @ tf.cast(double, tf.float32)}

    source = save_module(check.path(), model, [spec(None, 6)], [w, mask, double])
    result = check(source, calls=3, restores=False)
    assert [each.folded for each in result.products] == [
        *[("arithmetic on the weight",)] * 2,
        ("cast",),
    ]
    assert all(product.folding_rounds for product in result.products)
    assert sorted(each.shape for each in variables(result.path).values()) == [(18,), (18,), (30,)]


def test_slices_of_a_constant(check, tmp_path):
    def build():
        x, w = placeholder(None, 5), tf.constant(random(3, 5, 8))
        views = [w[1], w[-1, :, ::-2], w[..., None, 2:7][0, :, 0], tf.unstack(w)[2]]
        views += [tf.slice(w, (0, 0, 1), (2, -1, 3)), tf.stack([w[0], w[2]]), tf.split(w, 2, -1)[1]]
        return [x @ view for view in views]

    check(freeze(tmp_path / "m.pb", build), calls=7, restores=False)


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("f16-weights", "float16", 2e-3),
        ("bf16-weights", "bfloat16", 2e-2),
        ("bf16", "bfloat16", 2e-2),
        ("f32-fast", "float32", 1e-5),
    ],
)
def test_precisions_set_the_stored_type(check, tmp_path, precision, dtype, tolerance):
    w, b = variable(301, 203), variable(203)

    def model(x):
        return tf.nn.relu(x @ w + b)

    values = w.numpy()
    saved = save_module(check.path(), model, [spec(None, 301)], [w, b])
    frozen = freeze(tmp_path / "m.pb", lambda: placeholder(None, 301) @ values)
    for source in saved, frozen:
        exact = dtype == "float32"
        result = check(source, calls=1, precision=precision, tolerance=tolerance, restores=exact)
        assert result.stored[0].format.element == dtype
        assert size(result.path) < size(source) * (1.05 if exact else 0.55)

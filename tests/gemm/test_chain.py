"""Several dense layers as one call."""

import itertools

import pytest
from gemm.arrays import normal
from numpy.testing import assert_allclose, assert_array_equal

from kpgemm.shared import ops, packing
from kpgemm.shared.format import PRECISIONS, Format
from kpgemm.shared.ops.chain import Chain, layers_of
from kpgemm.shared.ops.matmul import Op


def chain(widths, precision="f32", layout="kn4"):
    """The op and its constants. Layers differ in their biases and activations."""
    layers, constants = [], []
    for at, (k, n) in enumerate(itertools.pairwise(widths)):
        stored = Format(layout, k, n, precision)
        layers.append(Op(stored, bias=at != 1, activation=("relu", None, "tanh")[at % 3]))
        constants += [packing.pack(normal(k, n) / k**0.5, stored), normal(n)][: 1 + (at != 1)]
    return Chain(tuple(layers)), constants


def one_by_one(op, *inputs):
    x = inputs[0]
    for layer, own in layers_of(op):
        x = ops.run(layer, x, *inputs[own])
    return x


@pytest.mark.parametrize("rows", [(), (0,), (1,), (64,), (65,), (3, 43), (1000,)], ids=str)
@pytest.mark.parametrize("widths", [(1, 1, 1), (48, 80, 80, 40, 1), (7, 300, 17, 5, 33, 2, 19)])
def test_it_gives_what_its_layers_give_on_any_number_of_threads(widths, rows):
    op, constants = chain(widths)
    x = normal(*rows, widths[0])
    y = ops.run(op, x, *constants, threads=1)
    assert_allclose(y, one_by_one(op, x, *constants), atol=1e-5)
    assert_array_equal(ops.run(op, x, *constants, threads=3), y)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision(precision):
    op, constants = chain((70, 64, 33), precision, "kn16")
    assert ops.parse(op.tags) == op
    x = normal(150, 70)
    assert_allclose(ops.run(op, x, *constants), one_by_one(op, x, *constants), atol=3e-2)


@pytest.mark.parametrize("position", range(4))
def test_an_input_of_the_wrong_size_is_refused(position):
    op, constants = chain((5, 7, 3))
    inputs = [normal(5), *constants]
    inputs[position] = inputs[position][:-1]
    with pytest.raises(ValueError, match="must"):
        ops.run(op, *inputs)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("panel=4", "panel=8"),
        ("5x7x3", "5x0x3"),
        ("5x7x3", "5x7"),
        ("5x7x3", "5x7x3x3"),
        ("precisions=0", "precisions=99"),
        ("biases=1", "biases=2"),
        ("activations=1", "activations=7"),
    ],
)
def test_a_damaged_tag_is_refused(good, bad):
    spec = chain((5, 7, 3))[0].tags["spec"]
    with pytest.raises(ValueError, match="damaged"):
        ops.parse({"spec": spec.replace(good, bad)})

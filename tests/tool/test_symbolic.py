"""Formulas for sizes, and strides, against plain numbers and NumPy."""

import math
import random

import numpy as np
import pytest

from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.equations import Equations
from annc_opt.ir.symbolic.strides import Strided

A, B, C, D = (sizes.of(sizes.FreeSize(key)) for key in range(4))


def test_formulas_have_one_form():
    assert (A + B) * 2 - B == A + B + A
    assert (A + B) - B == A
    assert sizes.ratio(A * 12 * (B + C), (C + B) * 4) == 3 * A
    assert sizes.broadcast([A, sizes.broadcast([1, B, A])]) == sizes.broadcast([B, A]) != A
    assert sizes.broadcast([A, sizes.least([A, 512])]) == A
    assert not sizes.is_natural(A - B)


def test_a_broadcast_that_grew_nothing_says_little_of_its_parts():
    equations = Equations()
    equations.learn(A * B * 8, sizes.broadcast([A, C]) * sizes.broadcast([B, D]) * 8)
    assert equations.same(sizes.broadcast([A, C]), A)
    assert not equations.same(A, C)  # C may be 1


def test_equal_products_do_not_make_equal_factors():
    equations = Equations()
    equations.learn(A * B, C * D)
    assert equations.quotient(A * B * 48, C * D * 12) == 4
    assert not equations.same(A, C)
    assert equations.quotient(A, C) is None


def test_a_copy_learns_alone():
    first = Equations()
    second = Equations(first)
    second.learn(A + C, B + C)
    assert (second.same(A, B), first.same(A, B)) == (True, False)


def positions(x):
    """The source's element at each index."""
    found = np.array(x.offset)
    for run in (run for axis in x.axes for run in axis):
        found = found[..., None] + run.stride * np.arange(run.size)
    return found.reshape(x.shape)


def move(chooser, x, array):
    axis = chooser.randrange(array.ndim)
    match chooser.choice(["transpose", "reshape", "reshape", "slice", "repeat"]):
        case "transpose":
            order = chooser.sample(range(array.ndim), array.ndim)
            return x.transposed(order), array.transpose(order)
        case "reshape":
            first = math.gcd(array.size, chooser.choice([1, 2, 3, 4, 6]))
            last = math.gcd(array.size // first, chooser.choice([2, 3, 4]))
            array = array.reshape(first, -1, last)
            return x.reshaped(array.shape), array
        case "slice":
            taken = range(chooser.randrange(array.shape[axis]), array.shape[axis], 2)
            return x.sliced(axis, taken.start, len(taken), 2), array.take(taken, axis)
    return x.repeated(axis, 2), np.concatenate([array, array], axis)


@pytest.mark.parametrize("seed", range(3))
def test_strides_follow_numpy(seed):
    chooser, followed = random.Random(seed), 0
    for _ in range(100):
        array = np.arange(72).reshape(2, 6, 6)
        x = Strided.whole(array.shape, Equations())
        for _ in range(5):
            x, array = move(chooser, x, array)
            if x is None:
                break
            followed += 1
            np.testing.assert_array_equal(positions(x), array)
            assert x.is_in_order == (np.diff(array.ravel()) == 1).all()
    assert followed > 300

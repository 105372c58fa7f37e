"""The cost model that `all` and `auto` share."""

import math
import os
import subprocess
import sys

import pytest
from gemm.convolutions import square

from annc_opt import cost
from kpgemm.shared.format import Format
from kpgemm.shared.ops.conv import Conv

ESTIMATES = """
from annc_opt.cost import REFERENCE
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.window import Window
for size, precision in ((1, "int8"), (3, "f32"), (5, "f32")):
    window = Window((size, size), (1, 1), (1, 1), "same-upper")
    for width in (4, 8, 20, 64):
        print(REFERENCE.convolution(Conv(window, width, width, 1, precision), (9, 30)))
"""


def test_the_reference_is_the_same_whatever_this_machine_runs():
    own, portable, unmet = (
        subprocess.check_output([sys.executable, "-P", "-c", ESTIMATES], env=os.environ | setting)
        for setting in ({}, {"KPGEMM_ISA": "portable"}, {"KPGEMM_ISA": "none of ours"})
    )
    assert own == portable == unmet
    assert all(0 < float(seconds) < 1 for seconds in own.split())


@pytest.mark.parametrize(
    ("size", "dilation", "gains"), [(3, 1, True), (5, 1, False), (3, 9, False)]
)
def test_only_a_form_that_the_runtime_has_saves_arithmetic(size, dilation, gains):
    op = Conv(square(size, dilation=dilation), 128, 128)
    direct = cost.REFERENCE.seconds(72 * 72 * op.format.size, 0)
    assert (cost.REFERENCE.convolution(op, (72, 72)) < direct) == gains


@pytest.mark.parametrize("side", [2**40, 2**70])
def test_an_image_that_the_runtime_refuses_never_pays(side):
    assert cost.REFERENCE.convolution(Conv(square(3), 8, 8), (side, side)) == math.inf


def test_halving_a_weight_gains_only_on_few_rows():
    def gain(rows):
        full, half = (Format("kn16", 1024, 1024, mode) for mode in ("f32", "f16-weights"))
        return cost.Core().product(full, rows) / cost.Core().product(half, rows)

    assert gain(1) > 1.8
    assert gain(512) < 1.02

"""A region stays with the host unless its shapes promise a gain."""

import numpy as np
import pytest
from onnx_models.harness import build

REASON = "its region would be no faster than in the host, by an estimate from the shapes"


def chain(image, *filters, **attributes):
    given = ", ".join(f"{name}={value}" for name, value in attributes.items())
    names = ["x", *(f"h{at}" for at in range(len(filters) - 1)), "y"]
    conv = f"Conv<{given}>" if given else "Conv"
    body = " ".join(f"{names[at + 1]} = {conv}({names[at]}, w{at})" for at in range(len(filters)))
    return build(body, f"float[N,{image}] x", **{f"w{at}": w for at, w in enumerate(filters)})


@pytest.mark.parametrize(
    ("model", "under_all", "when_named"),
    [
        (chain("64,28,28", (64, 64, 3, 3)), True, True),
        (chain("64,H,W", (64, 64, 3, 3)), True, True),
        (chain("128,T", (128, 128, 3), (128, 128, 3)), True, True),
        (chain("192,T", (384, 192, 5)), True, True),
        (chain("3,T", (3, 1, 3), (3, 1, 3), group=3), False, True),
        (chain("1,28,28", (8, 1, 5, 5)), False, True),
        (chain("1,160000", (1, 1, 9)), False, False),
    ],
    ids=["3x3", "any image", "any signal", "5 taps", "idle lanes", "a small loss", "a clear loss"],
)
def test_what_is_taken(bench, model, under_all, when_named):
    for name, is_taken in (("all", under_all), ("layout_conv", when_named)):
        result = bench.optimize(model, names=[name])
        assert set(result.reasons) == (set() if is_taken else {REASON})
        assert (result.path.read_bytes() != result.source.read_bytes()) == is_taken


@pytest.mark.parametrize(
    ("filter_shape", "groups", "is_taken"),
    [((128, 64, 4, 4), 1, True), ((64, 1, 4, 4), 64, True), ((24, 1, 2, 2), 1, False)],
    ids=["wide", "depthwise", "idle lanes"],
)
def test_which_transposed_layers_are_taken(bench, filter_shape, groups, is_taken):
    body = f"y = ConvTranspose<strides=[2,2], group={groups}>(x, w)"
    model = build(body, f"float[N,{filter_shape[0]},H,W] x", w=filter_shape)
    assert bench.optimize(model, names=["all"]).reasons == ([] if is_taken else [REASON])


def test_a_resize_that_is_slow_in_the_host_pays_for_its_region(bench):
    body = 'p = Conv(x, w) q = Resize<mode="linear">(p, , scales) y = Conv(q, w)'
    model = build(
        body, "float[1,256,20,20] x", w=(256, 256, 1, 1), scales=np.float32([1, 1, 2.5, 2.5])
    )
    assert not bench.optimize(model, names=["all"]).reasons


def test_each_region_is_judged_alone(bench):
    body = "y = Conv(x, large) z = Conv(signal, small)"
    inputs = "float[1,64,20,20] x, float[1,1,4000] signal"
    model = build(body, inputs, "y z", large=(64, 64, 3, 3), small=(1, 1, 9))
    result = bench.check(model, 1, names=["all"], tolerance=1e-4)
    assert (result.product.weights, result.reasons) == (("large",), [REASON])


def test_a_length_that_depends_on_the_data_counts_as_a_usual_one(bench):
    """As in a voice model, whose frames follow from the durations that it predicts."""
    body = (
        "frames = Range(start, count, step) row = Unsqueeze(frames, axes) "
        "x = Mul(row, scales) y = Conv(x, w)"
    )
    constants = {"start": np.float32(0), "step": np.float32(1), "axes": np.array([0, 1])}
    model = build(body, "float count", scales=(1, 192, 1), w=(192, 192, 1), **constants)
    assert bench.optimize(model, names=["all"]).reasons == [REASON]

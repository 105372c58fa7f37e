"""Which precision and form each convolution gets, and that every form is right in ONNX Runtime."""

import numpy as np
import pytest
from onnx_models.harness import build, feeds_for, normal, run_stock
from onnx_models.random_convnets import Network

from annc_opt import optimize
from annc_opt.passes.conv import payoff, precisions

CONV = "Conv<pads=[1,1,1,1]>"


def filter_of(filters, channels, *size):
    return normal(filters, channels, *size) * np.float32((2 / channels / np.prod(size)) ** 0.5)


def chain(layers, channels=64, side=28, ending="Identity", flat=0):
    body = " ".join(f"c{i} = {CONV}(h{i}, w{i}) h{i + 1} = Relu(c{i})" for i in range(layers))
    rng, w = np.random.default_rng(0), filter_of(channels, channels, 3, 3)
    weights = {f"w{i}": rng.permuted(w) + flat * w[:, :, :1, :1] for i in range(layers)}
    image = f"float[N,{channels},{side},{side}] h0"
    return build(f"{body} y = {ending}(h{layers})", image, **weights)


def stored_as(result):
    formats = {each.weight: each.format for each in result.stored}
    return {name: (f.precision, f.form and f.form.name) for name, f in formats.items()}


def first_reason(bench, result):
    report = optimize(result.source, bench.new_path(), passes=["all"], precision="int8")
    return report["products"][0]["precision_reason"]


@pytest.mark.routing
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.12), ("int16", 2e-3)])
@pytest.mark.parametrize(
    ("form", "attributes", "shape"),
    [
        (None, "strides=[2,3]", (40, 6, 5, 4)),
        ("direct", "strides=[2,1], dilations=[1,3], pads=[2,0,1,4]", (70, 24, 2, 3)),
        ("direct", "group=3, pads=[2,2]", (240, 20, 5)),
        ("winograd2", "group=2, dilations=[2,1]", (32, 48, 3, 3)),
        ("winograd2-strided", 'strides=[2,2], auto_pad="SAME_LOWER"', (128, 16, 3, 3)),
        ("winograd4", "pads=[1,1,1,1]", (100, 70, 3, 3)),
        ("winograd4-1d", "dilations=[3]", (64, 64, 3)),
    ],
)
def test_each_form(bench, monkeypatch, form, attributes, shape, precision, tolerance):
    monkeypatch.setattr(payoff, "loses", lambda *_: False)
    monkeypatch.setattr(precisions, "FORMS", (form,) if form else ())
    monkeypatch.setattr(precisions, "_WORTHWHILE", 0)
    groups = int(attributes[6]) if attributes.startswith("group") else 1
    image = f"float[N,{shape[1] * groups},{'11,14' if len(shape) == 4 else '29'}] x"
    model = build(f"y = Conv<{attributes}>(x, w, b)", image, w=filter_of(*shape), b=shape[:1])
    result = bench.check(model, names=["all"], precision=precision, tolerance=tolerance)
    assert stored_as(result) == {"w": (precision, form)}
    _, calls = bench.routed.run(result.path, feeds_for(model))
    assert {(c.layout, c.isa.rpartition("+")[2]) for c in calls} == {
        (f"conv-{form or 'product'}", precision)
    }


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_networks_in_int16(bench, monkeypatch, seed):
    monkeypatch.setattr(payoff, "loses", lambda *_: False)
    network = Network(seed)
    options = {"names": ["layout_conv"], "precision": "int16", "tolerance": 3e-3}
    result = bench.check(network.model(), None, feeds=network.feeds(), **options)
    _, calls = bench.routed.run(result.path, network.feeds()[:1], threads=2)
    integer = [each.products for each in result.stored if each.format.is_integer]
    assert sum("+int16" in call.isa for call in calls) == sum(map(len, integer))


@pytest.mark.parametrize(
    ("image", "attributes", "shape", "expected"),
    [
        ("64,56,56", "", (64, 64, 3, 3), ("int8", "winograd4")),
        ("512,9,9", "", (512, 512, 3, 3), ("int8", "winograd2")),
        ("512,14,14", "<strides=[2,2]>", (512, 512, 3, 3), ("int8", "direct")),
        ("512,T", "<strides=[2]>", (512, 512, 3), ("int8", "direct")),
        ("3,224,224", "<strides=[16,16]>", (768, 3, 16, 16), ("int16", None)),  # raw pixels
        ("16,224,224", "<strides=[16,16]>", (768, 16, 16, 16), ("int8", None)),
        ("256,28,28", "", (256, 256, 1, 1), ("int8", None)),
        ("16,112,112", "", (16, 16, 1, 1), ("f32", None)),
        ("64,56,56", "<group=64>", (64, 1, 3, 3), ("f32", None)),
    ],
)
def test_the_form_follows_the_shapes(bench, image, attributes, shape, expected):
    body = f"h = Conv{attributes}(x, w) y = {CONV if len(shape) == 4 else 'Conv'}(h, u)"
    wide = (64, shape[0], *[3] * (len(shape) - 2))
    result = bench.optimize(
        build(body, f"float[N,{image}] x", w=shape, u=wide), names=["all"], precision="int8"
    )
    assert stored_as(result)["w"] == expected
    assert bool(result.products[0].unavailable.get("int8")) == (expected[0] == "f32")


def test_a_deep_network_keeps_its_error_small(bench):
    """With F(4×4) in int8 throughout, the error would be 0.14."""
    model = chain(16)
    result = bench.optimize(model, names=["all"], precision="int8")
    formats = stored_as(result)
    assert formats["w0"] == ("int16", "winograd4")
    assert formats["w15"] == ("int8", "winograd4")
    assert "too much error" in first_reason(bench, result)
    feeds = [{"h0": normal(1, 64, 28, 28)}]
    ((got,),), _ = bench.routed.run(result.path, feeds)
    ((expected,),) = run_stock(result.source, feeds)
    assert np.linalg.norm(got - expected) < 0.075 * np.linalg.norm(expected)


@pytest.mark.parametrize("is_smooth", [True, False])
def test_an_average_of_smooth_features_leaves_room_for_more_error(bench, is_smooth):
    model = chain(12, ending="GlobalAveragePool", flat=is_smooth)
    result = bench.optimize(model, names=["all"], precision="int8")
    assert (set(stored_as(result).values()) == {("int8", "winograd4")}) == is_smooth


@pytest.mark.parametrize(("width", "precision"), [(64, "f32"), (1024, "int8")])
def test_a_small_part_that_decides_whole_numbers_stays_float32(bench, width, precision):
    body = f"h = {CONV}(x, w) whole = Ceil(h) y = {CONV}(x, u)"
    model = build(body, "float[1,128,20,20] x", "whole y", w=(width, 128, 3, 3), u=(512, 128, 3, 3))
    stored = stored_as(bench.optimize(model, names=["all"], precision="int8"))
    assert (stored["w"][0], stored["u"][0]) == (precision, "int8")


def test_layers_that_share_a_filter_store_it_once(bench):
    body = f"y = {CONV}(x, w) z = {CONV}(small, w)"
    inputs = "float[1,256,40,40] x, float[1,256,10,10] small"
    model = build(body, inputs, "y z", w=filter_of(256, 256, 3, 3))
    (stored,) = bench.optimize(model, names=["all"], precision="int8").stored
    assert (stored.format.precision, len(stored.products)) == ("int8", 2)


def test_a_region_that_pays_only_in_int8_is_taken_only_then(bench):
    model = build("y = Conv(x, w)", "float[1,1024,14,14] x", w=(1024, 1024, 1, 1))
    assert not bench.optimize(model, names=["all"]).stored
    result = bench.optimize(model, names=["all"], precision="int8")
    assert stored_as(result) == {"w": ("int8", None)}


@pytest.mark.parametrize(("size", "precision"), [(1e-12, "int8"), (1e-39, "int8"), (1e24, "f32")])
def test_a_channel_of_extreme_weights(bench, size, precision):
    w = filter_of(64, 64, 3, 3)
    w[:, 3] *= np.float32(size)
    model = build(f"y = {CONV}(x, w)", "float[1,64,20,20] x", w=w)
    result = bench.check(model, names=["all"], precision="int8", tolerance=0.12)
    assert stored_as(result)["w"][0] == precision


def test_a_bottleneck_after_a_depthwise_layer_takes_int16(bench):
    body = "d = Conv<group=480>(x, spread) p = Conv(d, narrow) q = Conv(p, wide) y = Relu(q)"
    weights = {"spread": (480, 1, 3, 3), "narrow": (112, 480, 1, 1), "wide": (672, 112, 1, 1)}
    model = build(body, "float[1,480,16,16] x", **weights)
    stored = stored_as(bench.optimize(model, names=["all"], precision="int8"))
    assert [stored[name][0] for name in weights] == ["f32", "int16", "int8"]

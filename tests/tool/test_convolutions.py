"""Convolutions in the report and in `inspect`."""

import numpy as np
import pytest
from tool.models import INSPECT, node, save_graph, value, weight

from annc_opt import optimize
from kpgemm.shared import runtime
from kpgemm.shared.format import Format

pytestmark = pytest.mark.usefixtures("own_cache", "inspect_shares_a_host")

NAME = "<b>wide"


@pytest.fixture
def model(tmp_path):
    nodes = [
        node("Pad", ["x", "pads"], ["padded"]),
        node("Conv", ["padded", "w"], ["a"], NAME),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["c", "u"], ["d"], "narrow", strides=[2, 2]),
        node("ConvTranspose", ["d", "v"], ["y"], "back"),
    ]
    constants = {"w": weight(64, 48, 3, 3), "u": weight(32, 64, 1, 1), "v": weight(32, 2, 2, 2)}
    constants["pads"] = [0, 0, 1, 1] * 2
    inputs, outputs = [value("x", ["batch", 48, 40, 32])], [value("y", None)]
    return save_graph(tmp_path / "in" / "m.onnx", nodes, inputs, outputs, constants)


def test_the_report_lists_each_convolution(cli, model, out):
    report = optimize(model, out, passes=["all"], precision="int16", check=True)
    wide, narrow, back = report["products"]
    assert {row["kind"] for row in report["products"]} == {"convolution"}
    assert wide["convolution"] == {
        **{"size": [3, 3], "strides": [1, 1], "dilations": [1, 1], "padding": [1, 1, 1, 1]},
        **{"channels": 48, "filters": 64, "groups": 1},
    }
    assert (wide["fused"], wide["precision"], narrow["precision"]) == (["relu"], "int16", "f32")
    assert "no faster in int16" in narrow["precision_reason"]
    assert back["convolution"] == {
        **{"size": [2, 2], "strides": [1, 1], "dilations": [1, 1], "padding": [0, 0, 0, 0]},
        **{"channels": 32, "filters": 2, "groups": 1, "transposed": True, "output_padding": [0, 0]},
    }
    assert (report["format_version"], report["check"]["warnings"]) == (4, [])
    printed = cli("-I", model, "--dry-run", "--verbose", "layout_conv").stdout
    assert all(layer in printed for layer in ("1×1/2 64→32", "2×2↑1 32→2"))


def test_inspect_gives_the_same_tiling_before_and_after(cli, model, out):
    optimize(model, out, passes=["layout_conv"])
    before, after = (cli(*INSPECT, path, "--batch", 2, "--json").json for path in (model, out))
    for result in (before, after):
        wide, narrow, back = result["products"]
        assert (wide["image"], narrow["image"], back["image"]) == (
            [2, 40, 32],
            [2, 20, 16],
            [2, 10, 8],
        )
        assert (back["tiling"]["form"], back["traffic_bytes"]) == ("transposed", back["bytes"])
        assert back["flops"] == 2 * (2 * 10 * 8) * 32 * (4 * 2)
        assert back["bytes"] == 4 * (2 * 10 * 8 * 32 + 2 * 11 * 9 * 2 + 32 * 4 * 2)
        assert wide["flops"] == 2 * (2 * 40 * 32) * (9 * 48) * 64
        assert wide["bytes"] == 4 * (2 * 40 * 32 * (48 + 64) + 9 * 48 * 64)
        tiling = wide["tiling"]
        assert tiling["form"].startswith("winograd")
        assert wide["traffic_bytes"] == tiling["bytes_moved"] >= wide["bytes"]
        assert wide["intensity"] == 2 * tiling["multiplications"] / tiling["bytes_moved"]
        assert result["buffer_bytes"] == result["machine"]["cache_bytes"]["L2"]
        assert result["summary"]["flop_share"] > 0.99
    assert before["products"][0]["tiling"] == after["products"][0]["tiling"]


def test_a_smaller_buffer_moves_more_bytes(cli, model):
    small, large = (cli(*INSPECT, model, "--buffer", n, "--json").json for n in ("128K", "16MiB"))
    assert (small["buffer_bytes"], large["buffer_bytes"]) == (128 << 10, 16 << 20)
    small, large = small["products"][0], large["products"][0]
    assert small["tiling"]["buffer_bytes"] <= 128 << 10 < large["tiling"]["buffer_bytes"]
    assert small["traffic_bytes"] > large["traffic_bytes"]
    assert small["intensity"] < large["intensity"]


def test_the_table_and_the_page(cli, model, tmp_path):
    printed = cli(*INSPECT, model, "-v", "--html", tmp_path / "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert all("3×3 48→64" in text and "winograd" in text for text in (printed, page))
    assert NAME not in page
    assert "&lt;b&gt;wide" in page


@pytest.mark.parametrize("size", ["0", "-1M", "12 apples", "1e99", "9999999G"])
def test_a_bad_buffer_size_is_refused(cli, model, size):
    assert "give a size from 1K" in cli("inspect", model, "--buffer", size).stderr


def test_auto_takes_a_window_in_an_integer_precision(model, out, tmp_path):
    if runtime.blocking(Format("kn16", 64, 64, "int16"), 100).gain < 1.5:
        pytest.skip("this CPU multiplies integers no faster")
    np.savez(inputs := tmp_path / "inputs.npz", x=weight(1, 48, 40, 32))
    report = optimize(model, out, passes=["all"], precision="auto", tolerance=0.2, inputs=inputs)
    assert report["products"][0]["precision"].startswith("int")

from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models.random_attention import Graph
from tool.models import chain, node, save_graph, value, weight

from annc_opt import optimize
from annc_opt.measure import gains
from annc_opt.sessions import NodeProfile

pytestmark = pytest.mark.usefixtures("own_cache")

DEVICE = "peak=67T,bandwidth=3.35TB/s,link=128e9,launch=10us"


def test_costs_are_the_same_before_and_after_packing(cli, model, out):
    optimize(model, out)
    for path, status in ((model, "packable"), (out, "already packed")):
        result = cli("inspect", path, "--batch", 7, "--json").json
        first = result["products"][0]
        assert [first[key] for key in ("status", "m", "k", "n")] == [status, 7, 13, 37]
        assert (first["flops"], first["bytes"]) == (2 * 7 * 13 * 37, 4 * (91 + 481 + 259))
        assert first["intensity"] == first["flops"] / first["bytes"]
        assert first["traffic_bytes"] >= first["bytes"]
        assert result["summary"]["flop_share"] == 1


def test_one_row_is_memory_bound_and_many_are_not(cli, tmp_path):
    path = chain(tmp_path / "m.onnx", [weight(1024, 1024)])
    for batch, bound in ((1, "memory"), (512, "compute")):
        (product,) = cli("inspect", path, "--batch", batch, "--json").json["products"]
        assert product["bound"] == bound


def test_smaller_weights_are_predicted_to_gain_on_one_row(cli, tmp_path):
    path = chain(tmp_path / "m.onnx", [weight(2048, 1024)])
    expected = cli("inspect", path, "--json").json["summary"]["gains"]
    assert 1 <= expected["f32"] <= expected["f16-weights"] < expected["int8"]


def test_fused_attention_takes_its_host_ops_out_of_the_time():
    steps = [
        NodeProfile("MatMul", "scores", 1, 0.3, 700, depth=50),
        NodeProfile("Softmax", None, 1, 0.2),
    ]
    rest = gains.left_outside_products(1.0, 0.4, steps, {"scores"}, peak=1e6)
    assert rest == pytest.approx(0.1 + (0.6 - 0.5) / 2)


def test_a_model_of_other_work_is_not_worth_it(cli, tmp_path):
    nodes = [
        node("ConvTranspose", ["x", "filter"], ["c"], pads=[0, 1, 1] * 2),
        node("ReduceMean", ["c"], ["h"], axes=[2, 3, 4], keepdims=0),
        node("Gemm", ["h", "w"], ["y"]),
    ]
    constants = {"filter": weight(32, 64, 1, 3, 3), "w": weight(64, 10)}
    inputs, outputs = [value("x", [1, 32, 1, 64, 64])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, inputs, outputs, constants)
    result = cli("inspect", path, "--json", "--batch", 4).json
    assert result["other_work"][0] == {"op": "ConvTranspose", "flops": 2 * 64**3 * 32 * 9}
    assert result["summary"]["flop_share"] < 1e-4
    assert "--batch 4 does not apply" in result["warnings"][0]
    assert "Not worth it" in cli("inspect", path).stdout


def test_rows_and_loops_are_counted_as_they_run(cli, tmp_path):
    flags = [value(name, [], TensorProto.BOOL) for name in ("go", "again")]
    body = helper.make_graph(
        [node("MatMul", ["h", "w"], ["next"]), node("Identity", ["go"], ["again"])],
        "body",
        [value("i", [], TensorProto.INT64), flags[0], value("h", None)],
        [flags[1], value("next", None)],
    )
    nodes = [node("Loop", ["trips", "", "x"], ["y"], body=body)]
    inputs, constants = [value("x", ["b", "t", 6])], {"w": weight(6, 6), "trips": np.int64(5)}
    path = save_graph(tmp_path / "m.onnx", nodes, inputs, [value("y", None)], constants)
    (product,) = cli("inspect", path, "--batch", 2, "--length", 9, "--json").json["products"]
    assert (product["calls"], product["m"], product["flops"]) == (5, 18, 5 * 2 * 18 * 36)


def test_a_model_that_cannot_run_still_lists_its_products(cli, tmp_path):
    nodes = [node("Mystery", ["x"], ["h"], domain="acme"), node("MatMul", ["h", "w"], ["y"])]
    inputs, outputs = [value("x", ["b", 6])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, inputs, outputs, {"w": weight(6, 7)})
    result = cli("inspect", path, "--batch", 3, "--html", tmp_path / "page.html")
    assert (result.code, "cannot load" in result.stderr) == (0, True)
    assert "3×6×7" in result.stdout
    assert "gain is unknown" in result.stdout


def test_a_device_gets_its_break_even(cli, tmp_path):
    path = chain(tmp_path / "m.onnx", [weight(256, 128)])
    device = cli("inspect", path, "--batch", 4, "--device", DEVICE, "--json").json["device"]
    assert device["request"] == {"flops": 2 * 256 * 128, "bytes": 1536, "transferred": 1536}
    assert (device["link"], device["launch"]) == (128e9, pytest.approx(1e-5))
    assert 1 < device["break_even_batch"] < 1000


@pytest.mark.parametrize("spec", ["h100", "peak=1T", DEVICE.replace("67T", "0"), DEVICE + ",x"])
def test_a_bad_device_is_bad_usage(cli, model, spec):
    assert cli("inspect", model, "--device", spec).code == 2


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_names_stay_text(cli, tmp_path):
    name = '</title></td><script>alert(1)</script><img src="x">&amp;'
    path = chain(tmp_path / "<b>.onnx", [weight(6, 7)], names=[name])
    assert cli("inspect", path, "--html", tmp_path / "page.html").code == 0
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.tags >= {"svg", "circle", "table"}
    assert not page.tags & {"script", "img", "b", "link"}
    assert not page.attributes & {"src", "href"}
    assert page.texts.count(name) == 2


def test_attention_counts_the_same_in_every_form(cli, tmp_path, out):
    spelled, fused = Graph(), Graph()
    for graph in spelled, fused:
        graph.input("q", "float", 1, 5, 4), graph.input("k", "float", 1, 7, 4)
    scores = spelled.op("MatMul", "q", spelled.transpose("k", 0, 2, 1))
    results = {
        spelled: spelled.op("MatMul", spelled.op("Softmax", scores), "k"),
        fused: fused.op("com.microsoft.MultiHeadAttention", "q", "k", "k", num_heads=2),
    }
    paths = [tmp_path / "spelled.onnx", tmp_path / "fused.onnx"]
    for path, (graph, result) in zip(paths, results.items(), strict=True):
        onnx.save(graph.build(result), path)
    optimize(paths[0], out, passes=["fuse_transformer"])
    for path in (*paths, out):
        summary = cli("inspect", path, "--json").json["summary"]
        assert summary["attention_flops"] == 2 * 2 * 5 * 7 * 4
        assert summary["flops"] >= summary["attention_flops"]

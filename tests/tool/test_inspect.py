import time
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models.random_attention import Graph
from tool.models import INSPECT, chain, node, save_graph, value, weight

from annc_opt import optimize, passes
from annc_opt.cli import findings
from annc_opt.errors import ModelError
from annc_opt.formats.profiles import CpuClock
from annc_opt.measure import shares, trials
from annc_opt.sessions import NodeProfile
from kpgemm.shared.format import PRECISIONS

pytestmark = pytest.mark.usefixtures("own_cache", "inspect_shares_a_host")

DEVICE = "peak=67T,bandwidth=3.35TB/s,link=128e9,launch=10us"


def test_costs_are_the_same_before_and_after_packing(cli, model, out):
    optimize(model, out)
    for path, status in ((model, "packable"), (out, "already packed")):
        result = cli(*INSPECT, path, "--batch", 7, "--json").json
        first = result["products"][0]
        assert [first[key] for key in ("status", "m", "k", "n")] == [status, 7, 13, 37]
        assert (first["flops"], first["bytes"]) == (2 * 7 * 13 * 37, 4 * (91 + 481 + 259))
        assert first["intensity"] == first["flops"] / first["bytes"]
        assert first["traffic_bytes"] >= first["bytes"]
    assert result["summary"]["flop_share"] == 1


def test_one_row_is_memory_bound_and_many_are_not(cli, tmp_path):
    path = chain(tmp_path / "m.onnx", [weight(1024, 1024)])
    for batch, bound in ((1, "memory"), (512, "compute")):
        (product,) = cli(*INSPECT, path, "--batch", batch, "--json").json["products"]
        assert product["bound"] == bound


@pytest.fixture
def fixed_times(monkeypatch):
    """Replace the clock: a model takes a second, and 1/n s if `all` chose the nth precision."""

    def seconds(session, request, needs_warming):
        tagged, _ = passes.survey(session.source.load())
        used = [call.op.format.precision for call in tagged if call.weights]
        return 1 / (PRECISIONS.index(used[0]) + 2) if used else 1.0

    monkeypatch.setattr(trials, "_turn", seconds)


@pytest.mark.usefixtures("fixed_times")
def test_each_gain_is_that_of_the_model_that_all_writes(cli, tmp_path):
    path = chain(tmp_path / "in" / "m.onnx", [weight(256, 256)])
    summary = cli("inspect", path, "--json").json["summary"]
    assert summary["gains"] == pytest.approx({mode: n for n, mode in enumerate(PRECISIONS, 2)})
    assert (summary["seconds"], list(path.parent.iterdir())) == (1, [path])
    only = cli("inspect", path, "--precision", "int8", "--json").json["summary"]["gains"]
    assert only == {"int8": summary["gains"]["int8"]}


@pytest.mark.usefixtures("fixed_times")
def test_a_precision_that_fails_costs_only_its_own_gain(cli, tmp_path, monkeypatch):
    def optimized(source, precision, works=trials.optimized):
        if precision == "f32":
            raise ModelError("no room")
        return works(source, precision)

    monkeypatch.setattr(trials, "optimized", optimized)
    path = chain(tmp_path / "m.onnx", [weight(256, 256)])
    result = cli("inspect", path, "--precision=f32", "--precision=bf16", "--json").json
    assert list(result["summary"]["gains"]) == ["bf16"]
    assert result["warnings"] == ["the gain in f32 is unknown: no room"]


@pytest.mark.usefixtures("fixed_times")
def test_the_verdict_comes_first_and_the_rest_fits_a_screen(cli, tmp_path):
    others = ["Sin", "Cos", "Abs", "Floor", "Ceil", "Sign", "Atan", "Round"] * 5
    nodes, constants = [], {"w": weight(256, 256)}
    for at, op in enumerate(others):
        nodes.append(node("MatMul", [f"h{at}", "w"], [f"p{at}"], f"layer{at}"))
        nodes.append(node(op, [f"p{at}"], [f"h{at + 1}"]))
    ends = [value("h0", ["b", 256])], [value("h40", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, *ends, constants)
    brief = cli("inspect", path).stdout
    assert brief.startswith("Worth trying: at batch 1, `all` gives 2.00× in f32, and 8.00× in")
    assert len(brief.splitlines()) <= 30
    assert "layer39" not in brief
    assert "layer39" in cli(*INSPECT, path, "-v").stdout


@pytest.mark.parametrize(
    ("f32", "int8", "ending"),
    [
        (1.0, 1.05, "gives at most 1.05×."),
        (1.05, 1.12, "gives 1.05× in f32, and 1.12× in int8, which is lossy."),
        (1.5, 1.52, "gives 1.50× in f32."),
    ],
)
def test_the_verdict_names_a_lossy_precision_only_where_it_matters(f32, int8, ending):
    summary = {"gains": {"f32": f32, "int8": int8}, "already_packed": 0}
    result = {"summary": summary, "batch": 1, "cases": [{"cached_tokens": None}]}
    assert findings.verdict(result).endswith(ending)


@pytest.mark.usefixtures("products_may_lose")
def test_only_what_all_takes_is_ours(cli, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Relu", ["h"], ["r"]), node("Sin", "r", "y")]
    ends = [value("x", [3, 256])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, *ends, {"w": weight(256, 256)})
    result = cli(*INSPECT, path, "--json").json
    assert result["other_work"] == [{"op": "Sin", "flops": 3 * 256}]
    assert result["summary"]["our_flops"] == 2 * 3 * 256 * 256 + 3 * 256
    ran = {row["op"]: row["ours"] for row in result["time_by_op"] if row["calls"]}
    assert (ran["Matmul"], ran["Sin"], "Relu" in ran) == (True, False, False)

    result = cli(*INSPECT, chain(tmp_path / "tiny.onnx", [weight(32, 16)]), "--json").json
    (product,) = result["products"]
    assert (product["ours"], bool(product["reason"])) == (False, True)
    summary = result["summary"]
    assert (summary["time_share"], summary["flop_share"], summary["gains"]) == (0, 0, {"f32": 1})


def test_shares_of_time_add_up_to_one():
    steps = [
        NodeProfile("Conv", None, 2, 8.0, outputs=1, is_ours=True),
        NodeProfile("Sin", None, 1, 3.0, outputs=1),
        NodeProfile("Reshape", None, 3, 3.0),
    ]

    def of_call(seconds):
        return {row["op"]: row["time_share"] for row in shares.time_by_op(steps, seconds)}

    assert of_call(2.0) == of_call(9.0) == {"Conv": 0.75, "Sin": 0.25, "Reshape": 0}
    assert of_call(16.0) == {shares.BETWEEN_OPS: 0.5, "Conv": 0.375, "Sin": 0.125, "Reshape": 0}


def test_an_op_is_not_charged_for_the_time_that_its_thread_waits():
    used = time.thread_time()
    with CpuClock() as clock:
        start = time.time_ns()
        time.sleep(0.05)
        duration = time.time_ns() - start
    assert clock.seconds(start, duration) <= time.thread_time() - used


def test_a_model_of_other_work_is_not_worth_it(cli, tmp_path, monkeypatch):
    nodes = [
        node("ConvTranspose", ["x", "filter"], ["c"], pads=[0, 1, 1] * 2),
        node("ReduceMean", ["c"], ["h"], axes=[2, 3, 4], keepdims=0),
        node("Gemm", ["h", "w"], ["y"]),
    ]
    constants = {"filter": weight(32, 64, 1, 3, 3), "w": weight(64, 10)}
    inputs, outputs = [value("x", [1, 32, 1, 64, 64])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, inputs, outputs, constants)
    result = cli(*INSPECT, path, "--json", "--batch", 4).json
    assert result["other_work"][0] == {"op": "ConvTranspose", "flops": 2 * 64**3 * 32 * 9}
    assert result["summary"]["flop_share"] < 1e-4
    assert "--batch 4 does not apply" in result["warnings"][0]
    monkeypatch.setattr(trials, "_turn", lambda *_: 1.0)
    printed = cli(*INSPECT, path).stdout
    assert printed.startswith("Not worth it")
    assert "Not ours: ConvTranspose 99.9% of the arithmetic" in printed


def test_a_product_in_four_bits_counts_as_the_host_s_arithmetic(cli, tmp_path):
    sizes = {"K": 32, "N": 8, "bits": 4, "block_size": 32}
    nodes = [node("MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", **sizes)]
    constants = {"w": np.ones((8, 1, 16), np.uint8), "scales": weight(8)}
    ends = [value("x", [3, 32])], [value("y", None)]
    result = cli(*INSPECT, save_graph(tmp_path / "m.onnx", nodes, *ends, constants), "--json").json
    assert result["other_work"] == [{"op": "MatMulNBits", "flops": 2 * 3 * 32 * 8}]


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
    (product,) = cli(*INSPECT, path, "--batch", 2, "--length", 9, "--json").json["products"]
    assert (product["calls"], product["m"], product["flops"]) == (5, 18, 5 * 2 * 18 * 36)


def test_a_model_that_cannot_run_still_lists_its_products(cli, tmp_path):
    nodes = [node("Mystery", ["x"], ["h"], domain="acme"), node("MatMul", ["h", "w"], ["y"])]
    inputs, outputs = [value("x", ["b", 6])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, inputs, outputs, {"w": weight(6, 7)})
    result = cli(*INSPECT, path, "--batch", 3, "-v", "--html", tmp_path / "page.html")
    assert (result.code, "cannot load" in result.stderr) == (0, True)
    assert "3×6×7" in result.stdout
    assert "gain is unknown" in result.stdout


def test_a_device_gets_its_break_even(cli, tmp_path):
    path = chain(tmp_path / "m.onnx", [weight(256, 128)])
    device = cli(*INSPECT, path, "--batch", 4, "--device", DEVICE, "--json").json["device"]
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
    assert cli(*INSPECT, path, "--html", tmp_path / "page.html").code == 0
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
        summary = cli(*INSPECT, path, "--json").json["summary"]
        assert summary["attention_flops"] == 2 * 2 * 5 * 7 * 4
        assert summary["flops"] >= summary["our_flops"] >= summary["attention_flops"]

"""What an optimization prints for a model of many ops."""

import pytest
from tool.models import chain, mlp, node, save_graph, value, weight

from annc_opt import optimize
from annc_opt.cli.units import percent

NAMES = [f"/encoder/layer.{number}/attention/output/dense/MatMul" for number in range(60)]


@pytest.fixture
def deep(tmp_path):
    weights = [weight(8, 8, seed=seed) for seed in range(len(NAMES))]
    return chain(tmp_path / "in" / "deep.onnx", weights, NAMES)


@pytest.fixture
def terminal(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, text in {"FORCE_COLOR": "1", "TERM": "dumb", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, text)


def test_the_summary_fits_one_screen(cli, deep, terminal):
    words = "all", "--check", "--exclude", "*.1?/*"
    text = cli("-I", "in/deep.onnx", "-O", "my out", *words).stdout
    lines = text.splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert "50 products packed 8×8 kn16" in " ".join(text.split())
    assert "Left alone: 10 products: excluded by --exclude *.1?/*." in lines
    assert "The models agree." in lines
    assert lines[-1] == "Next: annc-opt bench in/deep.onnx 'my out'"


def test_verbose_lists_every_op(cli, deep, out):
    text = cli("-I", deep, "-O", out, "all", "--verbose").stdout
    assert all(name in text for name in NAMES)
    assert text.endswith(f"Next: annc-opt verify {deep} {out}\n")


def test_a_folder_gets_one_table(cli, deep, out):
    mlp(deep.with_name("head.onnx"))
    deep.with_name("broken.onnx").write_text("<html>")
    text = cli("-I", deep.parent, "-O", out, "all").stdout
    rows = {row[0]: row[1:] for row in map(str.split, text.splitlines()) if row}
    assert rows["deep.onnx"][:3] == ["60", "0", "0"]
    assert rows["head.onnx"][:3] == ["2", "0", "0"]
    assert rows["broken.onnx"][0] == "copied;"
    assert text.count("Skipped") == 1


def test_only_all_or_nothing_rounds_to_that():
    shares = 0, 1e-9, 0.004, 0.5, 0.9999, 1
    assert list(map(percent, shares)) == ["0%", "0.1%", "0.4%", "50%", "99.9%", "100%"]


def test_the_share_weighs_each_product_by_its_size(cli, tmp_path, out):
    path = chain(tmp_path / "m.onnx", [weight(8, 10), weight(10, 24)])
    assert optimize(path, dry_run=True)["arithmetic_share"] == 1
    assert optimize(path, dry_run=True, exclude="*")["arithmetic_share"] == 0
    assert "about 25% of" in cli("-I", path, "-O", out, "all", "--exclude", "dense1").stdout
    assert optimize(out, dry_run=True, exclude="dense1")["arithmetic_share"] == 0.25


def test_the_share_counts_products_of_two_inputs(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["q"]),
        node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
        node("MatMul", ["q", "k"], ["y"]),
    ]
    ends = [value("x", ["batch", "tokens", 32])], [value("y", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, *ends, {"w": weight(32, 32)})
    assert optimize(path, dry_run=True)["arithmetic_share"] == 32 / (32 + 128)


@pytest.mark.parametrize("side", [128, "side"])
def test_the_share_counts_convolutions_by_their_output(tmp_path, side):
    nodes = [
        node("Conv", ["x", "f"], ["a"], strides=[2, 2], pads=[1] * 4),
        node("Transpose", ["a"], ["b"], perm=[0, 2, 3, 1]),
        node("MatMul", ["b", "w"], ["y"]),
    ]
    ends = [value("x", ["batch", 4, side, side])], [value("y", None)]
    weights = {"f": weight(16, 4, 3, 3), "w": weight(16, 12)}
    path = save_graph(tmp_path / "m.onnx", nodes, *ends, weights)
    assert optimize(path, dry_run=True)["arithmetic_share"] == 12 / (12 + 36)


def test_the_summary_counts_fused_ops(cli, tmp_path, out):
    nodes = [node("LayerNormalization", [f"h{at}", "g"], [f"h{at + 1}"]) for at in range(5)]
    ends = [value("h0", ["batch", 32])], [value("h5", None)]
    path = save_graph(tmp_path / "m.onnx", nodes, *ends, {"g": weight(32)})
    text = cli("-I", path, "-O", out, "all").stdout
    assert "Fused: 5 normalizations." in text
    assert f"Wrote {out}." in text

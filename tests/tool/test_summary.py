"""What an optimization prints for a model of many ops."""

import pytest
from tool.models import chain, mlp, weight

from annc_opt.cli.units import percent

NAMES = [f"/encoder/layer.{number}/attention/output/dense/MatMul" for number in range(60)]


@pytest.fixture
def deep(tmp_path):
    weights = [weight(8, 8, seed=seed) for seed in range(len(NAMES))]
    return chain(tmp_path / "in" / "deep.onnx", weights, NAMES)


@pytest.fixture
def terminal(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"FORCE_COLOR": "1", "TERM": "dumb", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


def test_the_summary_fits_one_screen(cli, deep, terminal):
    words = "all", "--check", "--exclude", "*.1?/*"
    text = cli("-I", "in/deep.onnx", "-O", "my out", *words).stdout
    lines = text.splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert "50 products packed 8×8 kn4" in " ".join(text.split())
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

import hashlib
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import python, tree
from tool.models import chain, mlp, node, save_graph, value, weight

import annc_opt
from annc_opt.cli import COMMANDS

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def test_help_imports_no_framework():
    script = """
import sys
from annc_opt.cli import COMMANDS, main
for words in [[], *([name] for name in COMMANDS)]:
    try:
        main([*words, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert not {"onnx", "onnxruntime", "tensorflow"} & sys.modules.keys()
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert all(f"\n    {name} " in result.stdout for name in COMMANDS)


def test_options_and_passes_come_in_any_order(cli, model, tmp_path):
    assert cli("-I", model, "-O", tmp_path / "a", "layout_matmul").code == 0
    assert cli("layout_matmul", f"--output={tmp_path / 'b'}", "--input", model).code == 0
    assert list(tree(tmp_path / "a")) == ["annc-report.json", "model.onnx"]
    assert tree(tmp_path / "a") == tree(tmp_path / "b")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["lookup_embedding_hash"],
            "are: fuse_recurrent, fuse_transformer, layout_conv, layout_matmul, all",
        ),
        ([], "are: fuse_recurrent, fuse_transformer, layout_conv, layout_matmul, all"),
        (["layout_matmul", "--panel", "8"], "--panel"),
        (["layout_matmul", "--rtol", "nan"], "--rtol must be"),
        (["layout_matmul", "--tolerance", "1"], "is for --precision auto"),
        (["layout_matmul", "--precision", "auto", "--tolerance", "1"], "real inputs"),
        (["layout_matmul", "--precision", "auto", "--inputs", "x.npz"], "--tolerance"),
        (["layout_matmul", "-O", "wrong.pb"], "a folder or a .onnx file"),
    ],
)
def test_bad_usage_exits_2(cli, model, out, words, message):
    result = cli("-I", model, "-O", out, *words)
    assert (result.code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.onnx", None, "no such file"),
        ("empty.onnx", b"", "empty"),
        ("saved_model.pb", b"", "empty"),
        ("pointer.onnx", LFS_POINTER, "git lfs pull"),
        ("pointer.pb", LFS_POINTER, "git lfs pull"),
        ("model.keras", b"PK", ".export("),
        ("model.h5", b"\x89HDF", ".export("),
        ("model.pt", b"PK", "torch.onnx.export"),
        ("notes.txt", b"hello", "not a SavedModel"),
        ("page.onnx", b"<html>", "not an ONNX model"),
    ],
)
def test_bad_input_gets_one_line(cli, tmp_path, out, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    line = cli("-I", tmp_path / name, "-O", out, "layout_matmul").error
    assert name in line
    assert cause in line
    assert not out.exists()


def test_missing_tensorflow_says_how_to_get_it(cli, tmp_path, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (tmp_path / "graph.pb").write_bytes(b"\n\0")
    line = cli("-I", tmp_path / "graph.pb", "-O", out, "layout_matmul").error
    assert "graph.pb" in line
    assert "pip install tensorflow" in line


def test_a_folder_of_several_models_is_ambiguous_for_one_file(cli, model, out):
    mlp(model.with_name("other.onnx"))
    assert "name one model" in cli("-I", model.parent, "-O", out / "m.onnx", "layout_matmul").error


def test_json_is_the_report(cli, model, out):
    printed = cli("-I", model, "-O", out, "layout_matmul", "--json").json
    assert printed == json.loads((out / "annc-report.json").read_text())
    assert printed == annc_opt.optimize(model, out)


def test_json_holds_an_error_too(cli, tmp_path):
    result = cli("verify", tmp_path / "a.onnx", tmp_path / "b.onnx", "--json")
    assert result.error == f"Error: {result.json['error']}"


def test_the_promised_report_keys(model, out):
    report = annc_opt.optimize(model, out, panel=16)
    assert report.keys() >= {
        *("command", "format", "format_version", "options", "summary", "products", "weights"),
        *("warnings", "auto", "check", "model", "files"),
    }
    summary = {"packed": 2, "already_packed": 0, "skipped": 0, "growth_bytes": 0}
    assert report["summary"].items() >= (summary | {"packed_bytes": 4 * 37 * 18}).items()
    storage = {"shape": [13, 37], "layout": "kn16", "precision": "f32"}
    product = {"name": "dense0", "status": "packed", "reason": None, "weights": ["w0"]}
    extras = {"precision_reason": None, "fused": [], "folded": [], "folding_rounds": False}
    assert report["products"][0].items() >= (product | storage | extras).items()
    stored = {"name": "w0", "bytes": 4 * 13 * 37, "products": ["dense0"], "copy_reason": None}
    assert report["weights"][0].items() >= (stored | storage).items()


def test_a_dry_run_writes_nothing(cli, model, tmp_path, out):
    before = tree(tmp_path)
    assert "Would pack 2 of 2" in cli("-I", model, "-O", out, "layout_matmul", "--dry-run").stdout
    assert annc_opt.optimize(model, dry_run=True, check=True)["check"]["passed"]
    assert tree(tmp_path) == before
    assert not out.exists()


@pytest.mark.parametrize("glob", ["dense0", "w0", "*[0]"])
def test_exclude_matches_products_and_weights(model, out, glob):
    first, second = annc_opt.optimize(model, out, exclude=glob)["products"]
    assert (first["status"], second["status"]) == ("skipped", "packed")
    assert glob in first["reason"]


def test_an_exclude_that_matches_nothing_warns(cli, model, out):
    result = cli("-I", model, "-O", out, "layout_matmul", "--exclude", "dens")
    assert (result.code, result.stderr.count("dens matches no")) == (0, 1)


def test_growth_is_shown_and_exclude_avoids_it(cli, tmp_path, out):
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("Neg", ["w"], ["z"])]
    outputs = [value("y", None), value("z", [10, 25])]
    path = save_graph(
        tmp_path / "m.onnx", nodes, [value("x", [1, 10])], outputs, {"w": weight(10, 25)}
    )
    assert "copies add 1.00 kB" in cli("-I", path, "-O", out, "layout_matmul").stdout
    assert "Nothing to pack" in cli("-I", path, "-O", out, "layout_matmul", "--exclude=w").stdout
    assert (out / "m.onnx").read_bytes() == path.read_bytes()


def test_a_second_run_changes_nothing(cli, model, out, tmp_path):
    annc_opt.optimize(model, out)
    assert "already optimized" in cli("-I", out, "-O", tmp_path / "again", "layout_matmul").stdout
    assert tree(tmp_path / "again")["model.onnx"] == tree(out)["model.onnx"]


def test_unpack_gives_the_weights_back(cli, model, out, tmp_path):
    annc_opt.optimize(model, out)
    result = cli("unpack", "-I", out, "-O", tmp_path / "plain.onnx")
    assert "Unpacked 2 products" in result.stdout
    assert weight(13, 37).tobytes() in (tmp_path / "plain.onnx").read_bytes()
    assert weight(13, 37).tobytes() not in (out / "model.onnx").read_bytes()


def test_names_stay_text(cli, tmp_path, out):
    path = chain(tmp_path / "m.onnx", [weight(3, 3)], names=["[/bold]:smile:\x1b[2J\n"])
    assert r"[/bold]:smile:\x1b[2J\n" in cli("-I", path, "-O", out, "layout_matmul").stdout


@pytest.mark.parametrize("columns", [30, 80])
def test_a_terminal_gets_progress_and_lines_that_fit(tmp_path, out, columns):
    path = chain(tmp_path / "m.onnx", [weight(384, 1536)], names=["encoder/" * 12])
    screen, device = pty.openpty()
    command = [sys.executable, "-P", "-m", "annc_opt", "-I", path, "-O", out, "layout_matmul"]
    env = os.environ | {"COLUMNS": str(columns), "TERM": "xterm", "NO_COLOR": "1"}
    shown = b""
    with subprocess.Popen(command, stdout=device, stderr=device, env=env) as process:
        os.close(device)
        with open(screen, "rb", buffering=0) as stream, suppress(OSError):  # noqa: PTH123
            while chunk := stream.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert "Reading" in shown.decode()
    assert "384×1536" in shown.decode()
    assert "encoder/" * 12 not in shown.decode()


def test_the_report_has_each_file_s_size_and_hash(tmp_path, out):
    source = chain(tmp_path / "in" / "m.onnx", [weight(13, 37), weight(37, 11)], external=True)
    listed = annc_opt.optimize(source, out)["files"]
    written = {name: data for name, data in tree(out).items() if name != "annc-report.json"}
    assert len(written) == 2
    assert listed == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in written.items()
    }


def test_names_on_a_latin_1_terminal(tmp_path, out):
    path = chain(tmp_path / "m.onnx", [weight(3, 3)], names=["层"])
    command = [sys.executable, "-P", "-m", "annc_opt", "-I", path, "-O", out, "layout_matmul"]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert rb"\u5c42" in shown


@pytest.mark.parametrize("words", [["layout_matmul"], ["layout_matmul", "--json"], ["--help"]])
def test_stdout_on_a_full_disk(model, out, words):
    command = [sys.executable, "-P", "-m", "annc_opt", "-I", model, "-O", out, *words]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.stderr == "Error: cannot print the result: No space left on device\n"
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("command", "option"),
    [
        *(("bench", option) for option in ("--batch", "--threads", "--seconds", "--min-speedup")),
        *(("inspect", option) for option in ("--batch", "--length")),
    ],
)
@pytest.mark.parametrize("number", ["99999999999999999999", "nan", "inf", "0", "-1"])
def test_numbers_out_of_range_are_bad_usage(cli, model, command, option, number):
    result = cli(command, *[model] * (2 if command == "bench" else 1), option, number)
    assert (result.code, option in result.stderr) == (2, True)

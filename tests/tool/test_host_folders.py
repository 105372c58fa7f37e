"""Folders for onnxruntime-genai and transformers.js, and those that need an export first."""

import json
import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.external_data_helper import set_external_data
from support import parse_trace, python, tree
from tool.models import X, answer, chain, mlp, weight

from annc_opt import ModelError, optimize
from annc_opt.folder import transformers_js
from kpgemm.onnxruntime import library_path

LIBRARY = "libkpgemm_onnxruntime.so"
NAMED = {"custom_ops_library": LIBRARY}
SERVE = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[2])
onnxruntime.InferenceSession(sys.argv[1], options).run(None, {"x": numpy.ones((3, 13), "f")})
"""


def read(file):
    return json.loads(file.read_bytes())


def for_genai(model, **sections):
    sections = {"decoder": {"filename": model.name, "session_options": {"log_id": "é"}}} | sections
    text = json.dumps({"model": sections}, ensure_ascii=False)
    model.with_name("genai_config.json").write_text(text, "utf-8")
    return model.parent


@pytest.mark.parametrize("flags", ["", "--layout-matmul"], ids=["alone", "beside ours"])
def test_the_bundled_library_runs_the_model(model, out, flags):
    assert optimize(model, out, bundle_runtime=True)["bundled_runtime"] == [LIBRARY]
    env = {"KPGEMM_VERBOSE": "1", "ANNC_FLAGS": flags}
    result = python("-c", SERVE, out / "model.onnx", out / LIBRARY, env=env)
    assert (result.returncode, len(parse_trace(result.stderr))) == (0, 2), result.stderr


def test_every_session_of_genai_names_the_library(model, out):
    stages = [{"first": {"session_options": {}}, "second": {"filename": "b.onnx"}}]
    vision, speech = {"session_options": {"custom_ops_library": "theirs.so"}}, {"filename": "s"}
    folder = for_genai(model, decoder={"pipeline": stages}, vision=vision, speech=speech)
    mlp(folder / "parts/vision.onnx")
    before = tree(folder)
    report = optimize(folder, out, bundle_runtime=True)
    stages[0]["first"]["session_options"] = NAMED
    decoder = {"pipeline": stages, "session_options": NAMED}
    written = read(out / "genai_config.json")["model"]
    assert written == {"decoder": decoder, "vision": vision, "speech": speech}
    assert (report["bundled_runtime"], report["needs_bundled_runtime"]) == ([LIBRARY], [])
    assert ["another custom_ops_library" in line for line in report["warnings"]] == [True]
    assert tree(folder) == before


def test_the_summary_asks_for_the_bundle_until_there_is_one(cli, model, out, tmp_path):
    folder = for_genai(model)
    plain = cli("-I", folder, "-O", out, "layout_matmul").stdout
    assert "needs --bundle-runtime" in plain and "Serve it with" not in plain
    assert tree(out)["genai_config.json"] == tree(folder)["genai_config.json"]
    assert "--bundle-runtime" in cli("-I", model, "layout_matmul", "--dry-run").stderr
    bundled = cli("-I", out, "-O", tmp_path / "bundled", "layout_matmul", "--bundle-runtime")
    assert "needs" not in bundled.stdout and LIBRARY in bundled.stdout
    assert "é".encode() in tree(tmp_path / "bundled")["genai_config.json"]
    assert "needs" not in cli("-I", tmp_path / "bundled", "all", "--dry-run").stdout


def test_a_bundle_comes_and_goes_with_its_output(cli, model, out, tmp_path):
    folder = for_genai(model)
    (folder / LIBRARY).write_bytes(b"of another release")
    optimize(folder, out, bundle_runtime=True)
    bundled = tree(out)
    assert bundled[LIBRARY] == library_path().read_bytes()
    assert cli("unpack", "-I", out, "-O", tmp_path / "plain").code == 0
    assert LIBRARY not in tree(tmp_path / "plain")
    assert read(tmp_path / "plain/genai_config.json") == read(folder / "genai_config.json")

    (folder / LIBRARY).unlink()
    optimize(folder, out)
    assert tree(out).keys() == {*tree(folder), "annc-report.json"}
    assert tree(out)["genai_config.json"] == tree(folder)["genai_config.json"]
    (out / LIBRARY).write_bytes(b"mine")
    before = tree(out)
    with pytest.raises(ModelError, match="not as annc-opt wrote it"):
        optimize(folder, out, bundle_runtime=True)
    assert tree(out) == before


def test_models_outside_genai_get_a_library_in_each_folder(tmp_path, out):
    for name in ("a/one.onnx", "a/two.onnx", "b/three.onnx"):
        mlp(tmp_path / "in" / name)
    report = optimize(tmp_path / "in", out, bundle_runtime=True)
    assert report["bundled_runtime"] == [f"a/{LIBRARY}", f"b/{LIBRARY}"]
    assert report["files"].keys() >= set(report["bundled_runtime"])


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"model": {"decoder": 3}}',
        '{"model": {"decoder": {"session_options": {"custom_ops_library": "theirs.so"}}}}',
    ],
)
def test_a_config_that_cannot_name_the_library_is_refused(model, out, text):
    model.with_name("genai_config.json").write_text(text)
    with pytest.raises(ModelError, match=r"genai_config\.json"):
        optimize(model.parent, out, bundle_runtime=True)
    assert not out.exists()
    optimize(model.parent, out)
    assert (out / "genai_config.json").read_text() == text


def test_the_library_never_takes_the_place_of_data(model, out):
    with pytest.raises(ModelError, match="our library's name"):
        optimize(model, out, bundle_runtime=True, data_file=LIBRARY)
    assert not out.exists()


def test_genai_reads_no_weight_from_where_it_used_to_lie(tmp_path, out):
    shared = [{"name": "w0", "data_file": "w.data", "offset": "0"}]
    model = mlp(tmp_path / "in/model.onnx", external=True)
    report = optimize(for_genai(model, mtp={"shared_initializers": shared}), out)
    assert read(out / "genai_config.json")["model"]["mtp"] == {}
    assert "shared_initializers" in report["warnings"][0]


def data_names(model, count):
    return [f"{model}_data{f'_{number}' if number else ''}" for number in range(count)]


def for_js(folder, files, counts=None, seed=0, **settings):
    """A model of 2 MB with this many data files, and a small one beside it."""
    weights = [weight(13, 512, seed=seed), weight(512, 512, seed=seed), weight(512, 512, seed=9)]
    path = chain(folder / "onnx/model.onnx", weights)
    model = onnx.load(path)
    for tensor, name in zip(
        model.graph.initializer[1:], data_names(path.name, files), strict=False
    ):
        path.with_name(name).write_bytes(tensor.raw_data)
        set_external_data(tensor, name)
        tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    mlp(folder / "onnx/small.onnx")
    settings |= {} if counts is None else {"use_external_data_format": counts}
    config = {"model_type": "bert"} | ({"transformers.js_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def browser_answer(folder, name="model", device="wasm"):
    """Loads a model from the bytes of the files that transformers.js would fetch, and no others."""
    settings = read(folder / "config.json").get("transformers.js_config", {})
    settings |= settings.get("device_config", {}).get(device, {})
    count = settings.get("use_external_data_format") or 0
    count = count.get(f"{name}.onnx", count.get(name, 0)) if isinstance(count, dict) else count
    files, names = tree(folder / "onnx"), data_names(f"{name}.onnx", count)
    options, data = onnxruntime.SessionOptions(), [files[each] for each in names]
    if names:
        options.add_external_initializers_from_files_in_memory(names, data, [*map(len, data)])
    return onnxruntime.InferenceSession(files[f"{name}.onnx"], options).run(None, {"x": X})[0]


def assert_loads_in_a_browser(out, folder, device="wasm"):
    for name in ("model", "small"):
        expected = answer(folder / f"onnx/{name}.onnx")
        np.testing.assert_allclose(browser_answer(out, name, device), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("files", "counts", "options", "written"),
    [
        (0, None, {}, 1),
        (0, False, {}, 1),
        (1, {"model": True}, {}, 1),
        (2, {"model.onnx": 2}, {}, 3),  # the first weight, which was inline, fits neither file
        (2, {"model": 2}, {"single_file": True}, 0),
    ],
)
def test_transformers_js_finds_every_data_file(tmp_path, out, files, counts, options, written):
    folder = for_js(tmp_path / "in", files, counts)
    assert optimize(folder, out, **options)["warnings"] == []
    assert_loads_in_a_browser(out, folder)
    assert sorted(tree(out / "onnx")) == [
        "model.onnx",
        *data_names("model.onnx", written),
        "small.onnx",
    ]
    assert (tree(out)["config.json"] == tree(folder)["config.json"]) == (files == written)


def test_each_device_has_the_right_count(tmp_path, out):
    devices = {"webgpu": {"use_external_data_format": False}, "cpu": {"dtype": "fp32"}}
    folder = for_js(tmp_path / "in", 0, device_config=devices)
    optimize(folder, out)
    for device in devices:
        assert_loads_in_a_browser(out, folder, device)


def test_a_count_for_all_models_stays_with_the_others(tmp_path, out):
    folder = for_js(tmp_path / "in", 2, 2)
    optimize(folder, out)
    counts = read(out / "config.json")["transformers.js_config"]["use_external_data_format"]
    assert counts == {"model.onnx": 3, "small.onnx": 2}


def test_a_numbered_name_that_is_taken_stays_with_its_file(tmp_path, out):
    folder = for_js(tmp_path / "in", 2, {"model": 2})
    (folder / "onnx/model.onnx_data_2").write_bytes(b"mine")
    optimize(folder, out)
    assert tree(out)["onnx/model.onnx_data_2"] == b"mine"
    assert_loads_in_a_browser(out, folder)


@pytest.mark.parametrize("files", [0, 1, 2])
def test_a_replacement_loads_too_and_reuses_no_name(tmp_path, out, files):
    counts = {"model": files}
    folder = for_js(tmp_path / "in", files, counts)
    assert optimize(folder, out) == optimize(folder, out)
    report = optimize(for_js(folder, files, counts, seed=1), out)
    assert_loads_in_a_browser(out, folder)
    assert sorted(tree(out / "onnx")) == ["model.onnx", "small.onnx"]
    assert report == optimize(folder, out)  # so the checksums are those of the files
    assert b"kpgemm" in tree(out)["onnx/model.onnx"]


def test_a_replacement_that_is_too_large_for_one_file_says_so(tmp_path, out, monkeypatch):
    monkeypatch.setattr(transformers_js, "_MOST_FETCHED_BYTES", 1 << 20)
    folder = for_js(tmp_path / "in", 2, {"model": 2})
    optimize(folder, out)
    (warning,) = optimize(for_js(folder, 2, {"model": 2}, seed=1), out)["warnings"]
    assert "write to a new folder" in warning
    model = "onnx/model.onnx"
    np.testing.assert_allclose(answer(out / model), answer(folder / model), atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "architecture", "beside", "task"),
    [
        ("model.safetensors", "LlamaForCausalLM", "tf_model.h5", "text-generation-with-past"),
        ("pytorch_model.bin", "BertForSequenceClassification", "a.txt", "text-classification"),
        ("model.safetensors", "MPNetForMaskedLM", "modules.json", "feature-extraction"),
        ("model-00001-of-00002.safetensors", "BertModel", "a.txt", "feature-extraction"),
    ],
)
def test_bare_weights_get_their_export_command(cli, tmp_path, weights, architecture, beside, task):
    (folder := tmp_path / "my model").mkdir()
    config = {"model_type": "any", "architectures": [architecture]}
    for name in (weights, beside, "config.json"):
        (folder / name).write_text(json.dumps(config))
    for path in (folder, folder / weights):
        command = cli("-I", path, "--dry-run", "all").error.rpartition("&&")[2]
        expected = ["optimum-cli", "export", "onnx", "--model", str(folder), "--task", task]
        assert shlex.split(command) == [*expected, "exported"]


@pytest.mark.parametrize("name", ["best.pt", "model.safetensors", "pytorch_model.bin"])
def test_weights_without_a_config_need_their_own_code(cli, tmp_path, name):
    (tmp_path / name).write_text("weights")
    error = cli("-I", tmp_path, "--dry-run", "all").error
    assert name in error and "torch.onnx.export(" in error

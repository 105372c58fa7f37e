"""Folder in, folder out; and where an ONNX model's data goes."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from support import tree
from tool.models import X, answer, chain, mlp, same_answer, weight

from annc_opt import CheckError, ModelError, formats, optimize
from annc_opt.formats.onnx.io import writing

SIDE_FILES = {"config.json": b"{}", "1_Pooling/config.json": b"[]", "onnx/config.pbtxt": b"a: 1"}
MODELS = ("onnx/decoder.onnx", "onnx/model.onnx")


@pytest.fixture
def hub(tmp_path):
    """Two models with side files. One has a data file, and the other is large enough for one."""
    folder = tmp_path / "hub"
    mlp(folder / "onnx/decoder.onnx", external=True)
    chain(folder / "onnx/model.onnx", [weight(13, 512), weight(512, 512)])
    for name, content in {**SIDE_FILES, ".gitattributes": b"", ".git/HEAD": b""}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "2_Normalize").mkdir()
    return folder


def as_hub_cache(folder):
    """Each file becomes a link to a blob elsewhere."""
    (blobs := folder.with_name("blobs")).mkdir()
    for number, name in enumerate(tree(folder)):
        (folder / name).symlink_to((folder / name).rename(blobs / str(number)))
    return folder


@pytest.mark.parametrize("arrange", [lambda folder: folder, as_hub_cache], ids=["files", "links"])
def test_a_folder_is_mirrored(hub, out, arrange):
    expected = {name: answer(hub / name) for name in MODELS}
    report = optimize(arrange(hub), out)
    written = tree(out)
    assert written.keys() == {
        *(*SIDE_FILES, *MODELS, "onnx/w.data", "onnx/model.onnx_data", "annc-report.json")
    }
    assert written.items() >= SIDE_FILES.items()
    assert (out / "2_Normalize").is_dir()
    assert not any(path.is_symlink() for path in out.rglob("*"))
    for name in MODELS:
        assert b"kpgemm" in written[name]
        np.testing.assert_allclose(answer(out / name), expected[name], atol=1e-4)
    assert report == json.loads(written["annc-report.json"])
    assert [row["model"] for row in report["models"]] == list(MODELS)
    assert [row["model"] for row in report["products"]] == sorted(MODELS * 2)
    assert (report["summary"]["packed"], report["warnings"]) == (4, [])


def test_a_folder_of_one_model_has_that_model_s_report(model, out, tmp_path):
    model.with_name("tokenizer.json").write_text("{}")
    report, alone = optimize(model.parent, out), optimize(model, tmp_path / "alone")
    assert report.pop("files").keys() == {*alone.pop("files"), "tokenizer.json"}
    assert report.items() >= alone.items()


def test_a_file_output_says_what_it_leaves(model, tmp_path):
    (warning,) = optimize(model.parent, tmp_path / "m.onnx")["warnings"]
    assert "only the model" in warning


def test_a_model_that_cannot_be_read_is_copied(hub, out):
    (hub / "onnx/w.data").write_bytes(b"short")
    (hub / "broken.onnx").write_bytes(b"<html>")
    report = optimize(hub, out)
    reasons = {row["model"]: row["reason"] for row in report["models"]}
    assert reasons["broken.onnx"].startswith("not an ONNX model")
    assert reasons["onnx/decoder.onnx"].startswith("onnx/w.data: the file is too short")
    assert (reasons["onnx/model.onnx"], len(report["warnings"])) == (None, 2)
    for name in ("broken.onnx", "onnx/decoder.onnx", "onnx/w.data"):
        assert tree(out)[name] == tree(hub)[name]


def test_a_folder_with_no_usable_model_is_refused(model, out):
    model.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        optimize(model.parent, out)
    assert not out.exists()


def test_one_failed_check_writes_nothing(hub, out):
    with pytest.raises(CheckError) as failure:
        optimize(hub, out, precision="bf16", rtol=1e-9)
    assert failure.value.report["check"]["failures"][0].startswith("onnx/")
    assert not out.exists()


def test_a_glob_needs_to_match_in_one_model_only(hub, out):
    chain(hub / "other.onnx", [weight(13, 3)], names=["head"])
    report = optimize(hub, out, exclude=["head", "typo"])
    assert [line.split()[1] for line in report["warnings"]] == ["typo"]


@pytest.mark.parametrize("exclude", [(), "other*", "dense*"])
@pytest.mark.parametrize("location", ["model.onnx_data", "weights/all.bin"])
def test_models_that_share_a_data_file(tmp_path, out, exclude, location):
    plain, folder = mlp(tmp_path / "plain.onnx"), tmp_path / "in"
    (folder / "weights").mkdir(parents=True)
    model = onnx.load(plain)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)
    for node in model.graph.node:
        node.name = f"other/{node.name}"
    (folder / "other.onnx").write_bytes(model.SerializeToString())
    optimize(folder, out, exclude=exclude)
    assert same_answer(out / "model.onnx", plain)
    assert same_answer(out / "other.onnx", plain)
    assert (out / location).exists()


def test_a_second_run_mirrors_the_folder_again(hub, out, tmp_path):
    optimize(hub, out)
    server = onnxruntime.InferenceSession(out / "onnx/model.onnx")
    first = server.run(None, {"x": X})
    (out / "notes.txt").write_text("mine")
    chain(hub / "onnx/model.onnx", [weight(13, 512, seed=1), weight(512, 512, seed=1)])
    shutil.rmtree(hub / "1_Pooling")
    optimize(hub, out)
    optimize(hub, tmp_path / "fresh")
    now, fresh = tree(out), tree(tmp_path / "fresh")
    (data,) = now.keys() - fresh.keys() - {"notes.txt"}
    assert fresh.keys() - now.keys() == {"onnx/model.onnx_data"}
    assert (now[data], now["notes.txt"]) == (fresh["onnx/model.onnx_data"], b"mine")
    assert all(same_answer(out / name, hub / name) for name in MODELS)
    assert not (out / "1_Pooling").exists()
    np.testing.assert_array_equal(server.run(None, {"x": X}), first)


def test_one_model_does_not_replace_its_folder(model, out):
    other = mlp(model.with_name("other.onnx"), seed=1)
    optimize(model.parent, out)
    optimize(model, out, panel=16)
    assert same_answer(out / "other.onnx", other)
    optimize(model.parent, out, panel=16)
    assert list(tree(out)) == ["annc-report.json", "model.onnx", "other.onnx"]


def test_another_folder_cannot_take_a_side_file(tmp_path, out):
    for name in ("a", "b"):
        mlp(tmp_path / name / f"{name}.onnx").with_name("config.json").write_text(name)
    optimize(tmp_path / "a", out)
    with pytest.raises(ModelError, match=r"a\.onnx needs this file"):
        optimize(tmp_path / "b", out, force=True)
    assert tree(out)["config.json"] == b"a"


@pytest.mark.parametrize("inner", ["fast", "builds/fast"])
def test_an_output_inside_the_input_is_no_part_of_it(hub, out, tmp_path, inner):
    def names(folder):
        return {path.relative_to(folder) for path in folder.rglob("*")}

    optimize(hub, before := tmp_path / "before")
    assert optimize(hub, hub / inner) == optimize(hub, hub / inner)
    optimize(hub, out)
    assert tree(out) == tree(before)
    assert names(out) == names(hub / inner) == names(before)


def test_verify_passes_over_an_output_inside_the_input(cli, hub):
    optimize(hub, hub / "fast")
    rows = cli("verify", hub, hub / "fast", "--json").json["models"]
    assert {row["model"]: row["check"]["passed"] for row in rows} == dict.fromkeys(MODELS, True)


@pytest.mark.parametrize(
    ("input", "output", "renamed"),
    [
        (".", "fast.onnx", None),
        ("model.onnx", "fast", None),
        (".", "fast", "fast"),
        (".", "fast", "model.onnx"),
    ],
)
def test_other_outputs_inside_the_input(model, out, input, output, renamed):
    folder = model.parent
    optimize(folder / input, folder / output)
    assert formats.locate_pair(folder, folder / output)[0].entry == model
    if renamed:
        (folder / renamed).rename(folder / f"old-{renamed}")
    assert len(optimize(folder, out)["models"]) == 1
    assert len(list(out.iterdir())) == 2


def test_an_output_that_was_made_elsewhere_is_a_model_like_any_other(model, out, tmp_path):
    optimize(model, tmp_path / "repository/a")
    mlp(tmp_path / "repository/b/model.onnx")
    report = optimize(tmp_path / "repository", out)
    assert [row["model"] for row in report["models"]] == ["a/model.onnx", "b/model.onnx"]


@pytest.mark.parametrize("output", [".", "onnx", "1_Pooling"])
def test_the_input_folder_is_never_overwritten(hub, output):
    before = tree(hub)
    with pytest.raises(ModelError, match="overwrite the input"):
        optimize(hub, hub / output, force=True)
    assert tree(hub) == before


def test_an_output_is_not_optimized_into_itself(hub, out):
    optimize(hub, out)
    with pytest.raises(ModelError, match="overwrite the input"):
        optimize(out, out)


def test_verify_takes_both_folders(cli, hub, out):
    (hub / "broken.onnx").write_bytes(b"<html>")
    optimize(hub, out)
    shutil.copy(out / "onnx/decoder.onnx", out / "onnx/model.onnx")
    result = cli("verify", hub, out, "--json")
    verdicts = [row["check"] and row["check"]["passed"] for row in result.json["models"]]
    assert verdicts == [None, True, False]
    assert "onnx/model.onnx" in result.error


def test_a_folder_unpacks(cli, hub, out, tmp_path):
    optimize(hub, out)
    assert "Unpacked 4 products" in cli("unpack", "-I", out, "-O", tmp_path / "plain").stdout
    assert tree(tmp_path / "plain").keys() == tree(out).keys()
    assert b"kpgemm" not in tree(tmp_path / "plain")["onnx/model.onnx"]


def test_saved_models_at_any_depth(hub, out):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.w = tf.Variable(weight(13, 7))
    module.f = tf.function(lambda x: x @ module.w, input_signature=[tf.TensorSpec([None, 13])])
    for version in ("1", "2"):
        tf.saved_model.save(module, str(hub / "tf" / version))
    assert optimize(hub, out)["summary"]["packed"] == 6
    loaded = tf.saved_model.load(str(out / "tf/2"))
    np.testing.assert_allclose(loaded.f(X), X @ weight(13, 7), atol=1e-5)
    shutil.rmtree(hub / "tf/1")
    optimize(hub, out)
    assert [path.name for path in (out / "tf").iterdir()] == ["2"]


@pytest.mark.parametrize("exclude", [(), "*"], ids=["packed", "copied"])
def test_a_single_file_loads_from_bytes(hub, out, exclude):
    optimize(hub, out, single_file=True, exclude=exclude)
    assert tree(out).keys() == {*SIDE_FILES, *MODELS, "annc-report.json"}
    for name in MODELS:
        np.testing.assert_allclose(answer(tree(out)[name]), answer(hub / name), atol=1e-4)


def test_a_single_file_has_a_limit(hub, out, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(ModelError, match=r"model\.onnx.* at most 2 GiB; leave out --single-file"):
        optimize(hub, out, single_file=True)
    assert not out.exists()


@pytest.mark.parametrize("exclude", [(), "*"], ids=["packed", "copied"])
def test_the_data_file_has_the_name_given(model, out, exclude):
    optimize(model, out, data_file="weights.bin", exclude=exclude)
    assert list(tree(out)) == ["annc-report.json", "model.onnx", "weights.bin"]
    assert same_answer(out / "model.onnx", model)


@pytest.mark.parametrize(
    "words",
    [
        *(["--data-file", name] for name in ("", "../x", "/x", "model.onnx", "annc-report.json")),
        ["--data-file", "config.json"],
        ["--data-file", "x", "--single-file"],
    ],
    ids=" ".join,
)
def test_bad_data_file_names(cli, model, out, words):
    model.with_name("config.json").write_text("{}")
    result = cli("-I", model.parent, "-O", out, "layout_matmul", *words)
    assert (result.code, "--data-file" in result.stderr, out.exists()) == (2, True, False)

"""Staging is tested on real ONNX files, and on stand-ins shaped like a SavedModel."""

import errno
import json
import os

import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import tree
from tool.models import X, mlp

from annc_opt import ModelError, formats, optimize
from annc_opt.output import destination, staging

OUTPUTS = ["out", "out.onnx"]


def session(path):
    return onnxruntime.InferenceSession(formats.locate(path).path)


def answer(path):
    return session(path).run(None, {"x": X})[0]


@pytest.fixture
def versions(tmp_path):
    return [mlp(tmp_path / f"v{seed}" / "m.onnx", seed, external=True) for seed in (1, 2)]


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.mark.parametrize("name", OUTPUTS)
def test_replacing_leaves_a_server_undisturbed_and_nothing_stale(versions, served, tmp_path, name):
    optimize(versions[0], served / name)
    before = tree(served)
    held = {file: (served / file).open("rb") for file in before}
    server = session(served / name)
    first = server.run(None, {"x": X})
    optimize(versions[1], served / name)
    assert_array_equal(server.run(None, {"x": X}), first)
    for file, stream in held.items():
        with stream:
            assert stream.read() == before[file]
    optimize(versions[1], tmp_path / "fresh" / name)
    assert tree(served) == tree(tmp_path / "fresh")


def test_a_foreign_folder_needs_force_and_keeps_its_files(model, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(ModelError, match="--force"):
        optimize(model, out)
    assert tree(out) == {"notes.txt": b"mine"}
    optimize(model, out, force=True)
    optimize(model, out, panel=16)
    assert list(tree(out)) == ["annc-report.json", "model.onnx", "notes.txt"]


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_changed_since_is_no_longer_ours(model, tmp_path, name):
    optimize(model, tmp_path / name)
    file = formats.locate(tmp_path / name).entry
    edited = file.read_bytes()[::-1]
    file.write_bytes(edited)
    with pytest.raises(ModelError, match="--force"):
        optimize(model, tmp_path / name)
    assert file.read_bytes() == edited
    optimize(model, tmp_path / name, force=True)
    assert_allclose(answer(file), answer(model), atol=1e-5)


def test_two_outputs_share_a_folder(versions, served):
    for _ in range(2):
        optimize(versions[0], served / "a.onnx")
        optimize(versions[1], served / "b.onnx")
    assert_allclose(answer(served / "a.onnx"), answer(versions[0]), atol=1e-5)


@pytest.mark.parametrize("output", ["in", "in/model.onnx", "in/../in", "link", "hard.onnx"])
def test_the_input_is_never_overwritten(model, tmp_path, output):
    (tmp_path / "link").symlink_to(model.parent)
    (tmp_path / "hard.onnx").hardlink_to(model)
    before = tree(tmp_path)
    with pytest.raises(ModelError, match="overwrite the input"):
        optimize(model, tmp_path / output, force=True)
    assert tree(tmp_path) == before


def test_a_copy_beside_the_input_never_takes_over_its_data(versions):
    source, before = versions[0], tree(versions[0].parent)
    optimize(source, source.with_name("copy.onnx"), exclude="*")
    optimize(versions[1], source.with_name("copy.onnx"))
    assert tree(source.parent).items() >= before.items()


def test_a_report_cannot_claim_files_outside_its_folder(model, out):
    report = optimize(model, out)
    (out / "link").symlink_to(model.parent)
    twin = model.with_name("twin.onnx")
    twin.write_bytes((out / "model.onnx").read_bytes())
    for claimed in ("../in/twin.onnx", "link/twin.onnx", str(twin)):
        files = report["files"] | {claimed: report["files"]["model.onnx"]}
        (out / "annc-report.json").write_text(json.dumps(report | {"files": files}))
        optimize(model, out, force=True)
        assert twin.exists()


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_full_disk_leaves_the_old_output(versions, served, monkeypatch, name):
    optimize(versions[0], served / name)
    before = tree(served)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match="No space left"):
        optimize(versions[1], served / name)
    assert tree(served) == before
    assert not list(served.glob(".*"))


@pytest.fixture
def publish(tmp_path):
    """Publishes files as a SavedModel made from the folder `saved`."""
    source = formats.ModelFile("savedmodel", tmp_path / "saved" / "saved_model.pb")
    source.path.mkdir()
    source.entry.write_bytes(b"input")

    def publish(output, files, force=False):
        with staging.staged(destination.for_model(output, source, [], force)) as draft:
            for name, content in files.items():
                (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft.folder / name).write_bytes(content)
            draft.publish({}, {})

    return publish


OLD = {"saved_model.pb": b"old", "extra/data": b"old", "notes/old": b"old"}
NEW = {"saved_model.pb": b"new", "extra/data": b"new"}


def test_a_second_run_changes_only_our_files(publish, out):
    def identity(path):
        status = path.lstat()
        return status.st_ino, status.st_uid, status.st_gid, status.st_mode

    publish(out, OLD)
    for name in ("assets.extra", "logs", "notes/mine"):
        (out / name).mkdir()
    (out / "assets.extra" / "warmup").write_bytes(b"mine")
    (out / "latest").symlink_to("nowhere")
    out.chmod(0o2750)
    theirs = [out, *(path for path in out.rglob("*") if not path.is_file())]
    before = list(map(identity, theirs))
    publish(out, NEW)
    assert list(map(identity, theirs)) == before
    assert tree(out).keys() == {*NEW, "assets.extra/warmup", "annc-report.json"}
    assert tree(out).items() >= NEW.items()


def test_the_working_directory_survives_as_an_output(publish, out, monkeypatch):
    publish(out, OLD)
    monkeypatch.chdir(out)
    publish(type(out)(), NEW)
    assert tree(".").items() >= NEW.items()


@pytest.mark.parametrize("output", ["saved", "saved/saved_model.pb", "saved/inner", "."])
def test_a_saved_model_s_folder_is_never_written(publish, tmp_path, output):
    with pytest.raises(ModelError, match="overwrite the input"):
        publish(tmp_path / output, NEW, force=True)


def test_two_runs_cannot_write_one_output(model, out):
    target = destination.for_model(out, formats.locate(model), [], force=False)
    with staging.staged(target), pytest.raises(ModelError, match="another annc-opt"):
        optimize(model, out)

"""No command changes or removes a file that another model needs, wherever it is stopped."""

import errno
import fcntl
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import python, tree
from tool.models import answer, mlp, same_answer

from annc_opt import ModelError, formats, optimize
from annc_opt.output import switching


@pytest.fixture
def versions(tmp_path):
    """Three trainings of one model, each with its data in w.data."""
    return [mlp(tmp_path / f"v{seed}" / "m.onnx", seed, external=True) for seed in range(3)]


def reported_models(folder):
    reports = folder.glob("*annc-report.json")
    return {file.name: json.loads(file.read_text())["model"] for file in reports}


@pytest.mark.parametrize("exclude", [(), "*"], ids=["packed", "copied"])
def test_a_loop_over_models_keeps_them_all(tmp_path, out, exclude):
    for training in range(2):
        sources = [
            mlp(tmp_path / f"{name}{training}" / name, 2 * training + seed, external=True)
            for seed, name in enumerate(("encoder.onnx", "decoder.onnx"))
        ]
        for source in sources:
            optimize(source, out, exclude=exclude)
            assert reported_models(out)["annc-report.json"] == source.name
        assert all(same_answer(out / source.name, source) for source in sources)
        assert reported_models(out) == {
            "encoder.onnx.annc-report.json": "encoder.onnx",
            "annc-report.json": "decoder.onnx",
        }
        assert len(tree(out)) == 6
        assert formats.locate_pair(sources[0], out)[1].entry == out / "encoder.onnx"


def test_a_data_file_goes_with_its_last_reader(versions, out):
    optimize(versions[0], out / "latest.onnx")
    optimize(out / "latest.onnx", out / "kept.onnx")
    optimize(versions[1], out / "latest.onnx")
    assert same_answer(out / "kept.onnx", versions[0])
    optimize(versions[2], out / "kept.onnx")
    assert len(list(out.glob("*.data"))) == 2


@pytest.mark.parametrize("keep", [shutil.copy, os.link, os.rename])
def test_a_model_that_the_user_set_aside_keeps_its_data(versions, out, keep):
    optimize(versions[0], out)
    keep(out / "m.onnx", out / "backup.onnx")
    optimize(versions[1], out)
    assert same_answer(out / "backup.onnx", versions[0])


def test_a_link_to_the_model_does_not_hold_old_data(versions, out):
    optimize(versions[0], out)
    (out / "live.onnx").symlink_to("m.onnx")
    optimize(versions[1], out)
    assert len(list(out.glob("*.data"))) == 1


@pytest.mark.parametrize("force", [False, True])
def test_a_copy_leaves_shared_data_alone(versions, out, force):
    for name in ("a.onnx", "b.onnx"):
        optimize(versions[0], out / name, exclude="*")
    optimize(versions[1], out / "a.onnx", exclude="*", force=force)
    assert same_answer(out / "a.onnx", versions[1])
    assert same_answer(out / "b.onnx", versions[0])


def test_force_does_not_take_a_foreign_model_s_data(versions):
    before = tree(versions[0].parent)
    new = versions[0].with_name("new.onnx")
    (warning,) = optimize(versions[1], new, data_file="w.data", force=True)["warnings"]
    assert warning.startswith("the data is in new.onnx.")
    assert tree(versions[0].parent).items() >= before.items()
    assert same_answer(new, versions[1])


@pytest.mark.parametrize(
    "page", ["v0/w.data", "link", "hard", "v1/w.data", "x.npz", "out/annc-report.json", "other"]
)
def test_a_page_overwrites_nothing_that_is_needed(cli, versions, tmp_path, out, page):
    (tmp_path / "link").symlink_to(versions[0])
    (tmp_path / "hard").hardlink_to(versions[0])
    (tmp_path / "other").symlink_to(versions[1])
    np.savez(tmp_path / "x.npz", x=np.ones((1, 13), np.float32))
    optimize(versions[2], out)
    before = tree(tmp_path)
    words = "--inputs", tmp_path / "x.npz", "--html", tmp_path / page
    assert "choose another name" in cli("inspect", versions[0], *words).error
    assert tree(tmp_path) == before


def test_a_loop_of_links_where_a_file_was(versions, out):
    (data,) = optimize(versions[0], out)["files"].keys() - {"m.onnx"}
    for name in (data, "m.onnx"):
        (out / name).unlink()
        (out / name).symlink_to(name)
    with pytest.raises(ModelError, match="--force"):
        optimize(versions[0], out)
    optimize(versions[0], out, force=True)
    assert same_answer(out / "m.onnx", versions[0])


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "x" * 5000, "", "m.onnx/x"], ids=ascii)
def test_any_name_in_an_old_report(cli, versions, out, name):
    report = optimize(versions[0], out)
    report["files"][name] = report["files"]["m.onnx"]
    (out / "annc-report.json").write_text(json.dumps(report))
    assert cli("-I", versions[1], "-O", out, "layout_matmul", "--force").code == 0
    assert same_answer(out / "m.onnx", versions[1])


def test_a_file_system_without_links(versions, out, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.EPERM, "as on FAT")

    monkeypatch.setattr(os, "symlink", unsupported)
    for version in versions:
        optimize(version, out / "m.onnx", data_file="d")
    assert same_answer(out / "m.onnx", versions[-1])
    assert len(tree(out)) == 3


def test_runs_side_by_side_share_a_new_folder(versions, out):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda m: optimize(m, out / f"{m.parent.name}.onnx"), versions))
    assert all(same_answer(out / f"{m.parent.name}.onnx", m) for m in versions)
    assert len(tree(out)) == 9


def test_the_caller_may_hold_a_lock_on_the_folder(versions, out):
    out.mkdir()
    with switching.opened(out) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        optimize(versions[0], out / "m.onnx")
    assert same_answer(out / "m.onnx", versions[0])


def visible(folder):
    return {name: data for name, data in tree(folder).items() if "/." not in f"/{name}"}


@pytest.mark.parametrize(
    ("number", "input", "output", "cwd", "exclude"),
    [
        pytest.param(signal.SIGTERM, "onnx/m.onnx", "out", ".", "none", id="one model, SIGTERM"),
        pytest.param(signal.SIGKILL, "onnx/m.onnx", "out", ".", "none", id="one model, SIGKILL"),
        pytest.param(signal.SIGTERM, "onnx/m.onnx", "out/m.onnx", ".", "*", id="a copy, SIGTERM"),
        pytest.param(signal.SIGKILL, ".", ".", "out", "none", id="the working directory, SIGKILL"),
    ],
)
@pytest.mark.slow
def test_a_stop_at_any_step(tmp_path, monkeypatch, number, input, output, cwd, exclude):
    old, new, newer = (tmp_path / f"v{seed}" for seed in range(3))
    answers = []
    for seed, folder in enumerate((old, new, newer)):
        answers.append(answer(mlp(folder / "onnx" / "m.onnx", seed, external=True)))
        (folder / f"only-{seed}.json").write_text("{}")

    def write(version, root):
        (root / "out").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(root / cwd)
        optimize(version / input, output, exclude=exclude)
        return visible(root)

    states = [write(old, first := tmp_path / "clean-v0")]
    states += [write(v, shutil.copytree(first, v.with_suffix(".clean"))) for v in (new, newer)]
    script, runs = Path(__file__).with_name("stopping.py"), tmp_path / "runs"
    args = "-I", new / input, "-O", output, "layout_matmul", "--exclude", exclude
    result = python(script, int(number), first, runs, cwd, *args)
    assert result.returncode == 0, result.stderr

    seen = set()
    for run in runs.iterdir():
        got = answer(run / "out" / ("onnx/m.onnx" if input == "." else "m.onnx"))
        (version,) = (at for at in (0, 1) if np.allclose(got, answers[at], atol=1e-5))
        seen.add(version)
        if input == ".":
            assert visible(run) == states[version]
        assert write(newer, run) == states[2]
        assert not list(run.rglob(".*"))
    assert seen == {0, 1}

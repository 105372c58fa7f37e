"""Programs that were written against a release keep working."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from releases import programs

import kpgemm
from annc_opt.options import Options
from kpgemm.shared import runtime

pytestmark = pytest.mark.parametrize("release", programs.RECORDED, ids=lambda folder: folder.name)


def recorded(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def test_functions_take_the_same_arguments(release):
    functions = programs.functions()
    for name, then in recorded(release, "functions").items():
        now = functions[name]
        assert now["positional"][: len(then["positional"])] == then["positional"], name
        # Since 0.2.0 the passes choose the panel, and the default one still chooses 4.
        if (release.name, name) == ("0.1.0", "annc_opt.optimize"):
            assert then["defaults"].pop("panel") == str(Options().panel_width)
        assert now["defaults"].items() >= then["defaults"].items(), name
        added = now["defaults"].keys() - then["defaults"].keys()
        assert "required" not in [now["defaults"][parameter] for parameter in added], name


def test_pickled_matrices_load_and_multiply(release):
    records = pickle.loads((release / "matrices.pickle").read_bytes())
    assert records
    for function, w, options, packed, attributes, plain in records:
        assert (packed.shape, packed.layout, packed.precision) == attributes
        np.testing.assert_array_equal(kpgemm.unpack(packed), plain)
        again = getattr(kpgemm, function)(w, **options).data
        assert (again.dtype, again.tobytes()) == (packed.data.dtype, packed.data.tobytes())
        if function == "pack_lhs":
            x = programs.eighths(w.shape[1], 5)
            np.testing.assert_allclose(packed @ x, plain @ x, atol=1e-5)
        else:
            x = programs.eighths(5, w.shape[0])
            np.testing.assert_allclose(x @ packed, x @ plain, atol=1e-5)


@pytest.mark.parametrize("header", ["released", "current"])
def test_c_program_runs_on_this_library(release, header, tmp_path):
    """With the released header this is an old binary, and with the current one a rebuilt one."""
    include = release if header == "released" else runtime.include_dir()
    source, folder = Path(__file__).with_name("program.c"), runtime.library_dir()
    options = [f"-I{include}", f"-L{folder}", "-lkpgemm", f"-Wl,-rpath,{folder}", "-lm"]
    subprocess.run(["cc", "-Wall", "-Werror", source, *options, "-o", tmp_path / "a"], check=True)
    result = subprocess.run(tmp_path / "a", capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", f"{runtime.isa()}\n")


def test_help_lists_every_flag(release):
    for command, flags in recorded(release, "flags").items():
        assert set(flags) <= set(programs.flags(command)), command


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each release's lines begin with those of the one before it, so the newest has them all."""
    folder = tmp_path_factory.mktemp("commands")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        # Without TensorFlow the doctor prints the same keys, in a fraction of the time.
        patch.setitem(sys.modules, "tensorflow", None)
        return programs.run_commands(recorded(programs.RECORDED[-1], "lines"))


def test_commands_give_the_same_exit_codes_and_keys(release, outcomes):
    for line, then in recorded(release, "lines").items():
        now = outcomes[line]
        lost = set(then["json"]) - set(now["json"])
        assert (now["exit"], lost) == (then["exit"], set()), line

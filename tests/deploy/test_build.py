"""The build refuses a compiler that is too old, before it compiles anything."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("compiler", "macro", "version"), [("gcc", "__GNUC__", 10), ("clang", "__clang_major__", 11)]
)
def test_old_compiler_is_refused_with_the_oldest_that_works(tmp_path, compiler, macro, version):
    scripts = Path(sysconfig.get_path("scripts"))
    if not (shutil.which(compiler) and (scripts / "cmake").exists()):
        pytest.skip(f"needs {compiler} and cmake")
    # CMake reads a compiler's version from its macros.
    disguise = [f"-DCMAKE_C_COMPILER={compiler}", f"-DCMAKE_C_FLAGS=-U{macro} -D{macro}={version}"]
    command = [scripts / "cmake", "-S", Path(__file__).parents[2], "-B", tmp_path, *disguise]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    message = " ".join(result.stderr.split())
    assert result.returncode == 1
    assert "needs GCC 11 or Clang 12, or later" in message
    assert f"is version {version}." in message

import pytest
from releases.programs import save_onnx

import annc_opt
from _kpgemm_hooks import flags


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    save_onnx(path := tmp_path_factory.mktemp("models") / "original.onnx")
    return path


@pytest.fixture(scope="session")
def optimized(original):
    annc_opt.optimize(original, path := original.with_name("optimized.onnx"))
    return path


@pytest.fixture
def warned(capfd):
    """Gives our warnings since it was last called, in a process that has printed none yet."""
    flags.warn.cache_clear()
    return lambda: [line for line in capfd.readouterr().err.splitlines() if "kpgemm: " in line]

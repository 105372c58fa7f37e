from functools import partial

import pytest
from tool.models import mlp, run_cli


@pytest.fixture
def cli(capfd):
    return partial(run_cli, capfd)


@pytest.fixture
def model(tmp_path):
    return mlp(tmp_path / "in" / "model.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def own_cache(cache_home, monkeypatch):
    """Keeps a roofline measured on a busy machine out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))

from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
from tool.models import mlp, run_cli

from annc_opt.check import host
from annc_opt.measure import inspection, trials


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
    """Keeps a roofline measured on a busy machine out of the user's cache, and timings short."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    monkeypatch.setattr(trials, "TURN_SECONDS", 0)


@pytest.fixture(scope="module")
def shared_host():
    """One host of each kind for a whole file, since each takes a while to import its framework."""
    hosts = {}

    def started(source, variables):
        key = source.host, *variables.items()
        if key not in hosts:
            hosts[key] = stack.enter_context(host.started(source, variables))
        return nullcontext(hosts[key])

    with ExitStack() as stack:
        yield started


@pytest.fixture
def inspect_shares_a_host(shared_host, monkeypatch):
    monkeypatch.setattr(inspection, "started", shared_host)

from contextlib import ExitStack, nullcontext

import pytest
from tool.conftest import cache_home, cli, model, out, own_cache  # noqa: F401

from annc_opt.check import auto, host, verify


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


@pytest.fixture(autouse=True)
def share_hosts(shared_host, monkeypatch):
    for module in (auto, verify):
        monkeypatch.setattr(module, "started", shared_host)

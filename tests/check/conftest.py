import pytest
from tool.conftest import cache_home, cli, model, out, own_cache, shared_host  # noqa: F401

from annc_opt.check import auto, verify


@pytest.fixture(autouse=True)
def share_hosts(shared_host, monkeypatch):  # noqa: F811
    for module in (auto, verify):
        monkeypatch.setattr(module, "started", shared_host)

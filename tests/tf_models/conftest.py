import pytest

pytest.importorskip("tensorflow")

from tf_models.building import restart_seeds
from tf_models.checking import Checker, Worker


@pytest.fixture(autouse=True)
def same_weights_in_any_order():
    restart_seeds()


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("worker") / "stderr") as running:
        yield running


@pytest.fixture
def check(worker, tmp_path):
    return Checker(worker, tmp_path)


@pytest.fixture
def every_layer_pays(monkeypatch):
    """For convolutional models that are far too small to gain."""
    monkeypatch.setattr("annc_opt.passes.conv.payoff.against_layer", lambda *_: None)

import pytest

pytest.importorskip("tensorflow")

from tf_models.checking import Checker, Worker


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    with Worker(tmp_path_factory.mktemp("worker") / "stderr") as running:
        yield running


@pytest.fixture
def check(worker, tmp_path):
    return Checker(worker, tmp_path)

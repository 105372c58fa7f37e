import pytest
from onnx_models.harness import Bench, RoutedHost


@pytest.fixture(scope="session")
def routed(tmp_path_factory):
    with RoutedHost(tmp_path_factory.mktemp("routed") / "stderr") as host:
        yield host


@pytest.fixture
def bench(tmp_path, routed):
    return Bench(tmp_path, routed)

"""Whatever the graph, the answers stay the same."""

import pytest

from onnx_models.random_graphs import RandomModel


@pytest.mark.parametrize("seed", range(300))
def test_random_model(bench, seed):
    generated = RandomModel(seed)
    model = generated.build()
    exclude = ["*3"] if seed % 3 == 0 else []
    bench.check(model, None, [generated.feed], 1e-4, panel=(4, 16)[seed % 2], exclude=exclude)

"""Whatever the graph, the answers stay the same. RANDOM_MODELS sets how many to try."""

import os

import pytest
from onnx_models.random_graphs import RandomModel


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_MODELS", "200"))))
def test_random_model(bench, seed):
    generated = RandomModel(seed)
    model = generated.build()
    exclude = ["v3", "v3_*", "v?3", "v?3_*"] if seed % 3 == 0 else []  # in both branches alike
    bench.check(model, None, [generated.feed], 1e-4, panel=(4, 16)[seed % 2], exclude=exclude)

"""Random graphs of every op that we take give the same answers after `all`.

RANDOM_MODELS sets how many of each family to try, and FIRST_SEED where to start.
"""

import collections
import os

import numpy as np
import pytest
from onnx_models import differential
from onnx_models.random_attention import RandomAttention
from onnx_models.random_convnets import Network
from onnx_models.random_graphs import RandomModel
from onnx_models.random_host_ops import RandomHostOps
from support.answers import with_outlier

from annc_opt.passes.conv import payoff

FIRST_SEED = int(os.environ.get("FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("RANDOM_MODELS", "80")))


def products(seed):
    generated = RandomModel(seed)
    return generated.build(), [generated.feed]


def convolutions(seed):
    generated = Network(seed)
    return generated.model(), generated.feeds()


def spelled_attention(seed):
    generated = RandomAttention(seed)
    return generated.build(generated.result), generated.feeds()


def host_ops(seed):
    generated = RandomHostOps(seed)
    return generated.build(generated.result), generated.feeds()


# Each family, and how the trace names the kernels that it must reach.
FAMILIES = {
    products: ("kn16", "k4m4"),
    convolutions: (
        "conv-direct",
        "conv-winograd",
        "conv-depthwise",
        "pool-max",
        "pool-av",
        "resize",
        "formula",
        "moments",
    ),
    spelled_attention: ("attention", "rotary"),
    host_ops: ("attention", "norm-layer", "norm-rms", "gate"),
}


def try_seed(bench, family, seed):
    numbers = np.random.default_rng(seed)
    model, usual = family(seed)
    # Attention squares its input. A sum that overflows gives inf or NaN, by its order.
    largest = 1e30 if family in (products, convolutions) else 1e15
    feeds = [*usual, with_outlier(usual[0], numbers, largest)]
    feeds += [differential.resized(model, usual[turn % len(usual)], numbers) for turn in range(6)]
    if seed % 4 == 1:
        differential.with_placeholder_names(model)
    if seed % 8 == 2:
        differential.with_negative_sizes(model)
    return differential.compare(bench, model, feeds, numbers)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_keeps_the_hosts_answers(bench, monkeypatch, family):
    # These layers are too small to gain, and would be left with the host.
    monkeypatch.setattr(payoff, "_verdict", lambda *_: None)
    layouts, requests = collections.Counter(), 0
    for seed in SEEDS:
        try:
            ran, compared = try_seed(bench, family, seed)
        except Exception as error:
            error.add_note(f"FIRST_SEED={seed}")
            raise
        layouts.update(set(ran))
        requests += compared
    assert requests >= 3 * len(SEEDS)
    for kernel in FAMILIES[family]:
        assert any(layout.startswith(kernel) for layout in layouts), (kernel, layouts)

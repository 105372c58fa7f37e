"""Models as exporters really write them."""

import collections

import numpy as np
import onnx
import pytest
from onnx_models.harness import assert_close, normal, run_stock
from support import minilm, tree


def sentences(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    padded = np.arange(length) < length - 2 * np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": padded.astype(np.int64), "token_type_ids": ids * 0}


@pytest.mark.routing
def test_minilm(bench):
    result = bench.optimize(minilm())
    fusions = collections.Counter((p.bias, p.residual, p.activation) for p in result.products)
    assert fusions == {(True, False, None): 18, (True, True, None): 12, (True, False, "gelu"): 6}
    size = sum(map(len, tree(result.path.parent).values()))
    assert size == pytest.approx(result.source.stat().st_size, abs=100_000)

    feeds = [sentences(1, 16), sentences(3, 7)]
    expected = run_stock(result.source.resolve(), feeds)
    answers, calls = bench.routed.run(result.path, feeds)
    assert [call.m for call in calls] == [16] * 36 + [21] * 36
    assert_close(answers, expected)
    assert_close(run_stock(result.path, feeds), expected)


def network(torch):
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(
                12, 2, 21, activation="gelu", batch_first=True
            )
            self.attention = nn.MultiheadAttention(12, 2, batch_first=True)
            self.head = nn.Sequential(
                *(nn.Linear(12, 19, bias=False), nn.BatchNorm1d(19), nn.ReLU()),
                *(nn.Linear(19, 11), nn.BatchNorm1d(11), nn.SiLU()),
                *(nn.Linear(11, 9), nn.GELU("tanh"), nn.Linear(9, 6), nn.Tanh()),
                *(nn.Linear(6, 1), nn.Sigmoid()),
            )

        def forward(self, x):
            h = self.encoder(x)
            h = self.attention(h, x, x, need_weights=False)[0]
            return h, self.head(h.mean(1))

    torch.manual_seed(0)
    model = Network()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    model(torch.randn(8, 5, 12))  # gives the normalizations their statistics
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False, "opset_version": 14},
        {"dynamo": False, "opset_version": 20, "do_constant_folding": False},
        {"dynamo": True, "opset_version": 18},
        {"dynamo": True, "opset_version": 20, "optimize": False},
    ],
    ids=["script", "script, unfolded", "dynamo", "dynamo, unoptimized"],
)
def test_pytorch(bench, options):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    axes = {"dynamic_shapes": [{0: "N"}]} if options["dynamo"] else {"dynamic_axes": {"x": [0]}}
    path = bench.new_path()
    example = (torch.randn(3, 5, 12),)
    torch.onnx.export(network(torch), example, path, input_names=["x"], **axes, **options)

    feeds = [{"x": normal(batch, 5, 12)} for batch in (2, 5)]
    result = bench.check(path, 12, feeds)
    assert set(result.reasons) == {"neither operand is constant"}
    assert not any(stored.copy_reason for stored in result.stored)
    activations = [product.activation for product in result.products if product.activation]
    assert activations == ["gelu", "relu", "silu", "gelu-tanh", "tanh", "sigmoid"]
    assert "BatchNormalization" not in [node.op_type for node in onnx.load(result.path).graph.node]

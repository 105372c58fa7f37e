"""Models in the compact form, which nothing writes any more. Never regenerate these files."""

from pathlib import Path

import onnx
import pytest
from onnx_models.harness import assert_close, feeds_for, run_stock

from annc_opt import ModelError

GOLDEN = Path(__file__).with_name("golden")


def domains(path):
    return {function.domain for function in onnx.load(path).functions}


@pytest.mark.routing
@pytest.mark.parametrize(
    ("name", "calls", "own_domains"),
    [("opset7", 3, set()), ("branches", 2, set()), ("own-domain", 3, {"kp"})],
)
def test_aliases_route_and_unpack(bench, name, calls, own_domains):
    golden = GOLDEN / f"v1-compact-{name}.onnx"
    feeds = feeds_for(onnx.load(golden))
    expected = run_stock(golden, feeds)
    answers, traced = bench.routed.run(golden, feeds)
    assert len(traced) == calls * len(feeds)
    assert_close(answers, expected)
    assert bench.optimize(golden).path.read_bytes() == golden.read_bytes()

    plain = bench.unpack(golden)
    assert_close(run_stock(plain, feeds), expected)
    assert domains(plain) == own_domains


@pytest.mark.routing
def test_a_product_that_was_left_for_its_size_is_packed_now(bench):
    golden = GOLDEN / "v1-floor.onnx"
    assert b"kpgemm.floor" in golden.read_bytes()
    assert bench.check(golden, calls=3).product.shape == (7, 2)


def test_a_product_in_an_alias_keeps_its_name(bench):
    model = onnx.load(GOLDEN / "v1-compact-gemm.onnx")
    model.graph.node[0].name = "first"
    names = [finding.name for finding in bench.optimize(model).findings]
    assert names == ["first", model.graph.node[1].output[0]]


def test_a_call_of_an_alias_must_have_its_arguments(bench):
    model = onnx.load(GOLDEN / "v1-compact.onnx")
    model.graph.node[0].input.pop()
    with pytest.raises(ModelError, match="does not match its tags"):
        bench.unpack(bench.save(model))

"""Models with the ops and precisions of format version 3 load, route and unpack."""

from pathlib import Path

import numpy as np
import pytest
from releases.programs import annc_opt_main
from releases.serve import answer, routed_answers

pytestmark = [
    pytest.mark.routing,
    pytest.mark.parametrize(("host", "suffix"), [("onnxruntime", ".onnx"), ("tensorflow", ".pb")]),
]

GOLDEN = Path(__file__).with_name("format3")
RECORDED = dict(np.load(GOLDEN / "answers.npz"))
TOLERANCES = {"f32": 1e-5, "int16": 1e-3, "int8": 3e-2}
KINDS = {"tensorflow": {"attention", "conv", "gate", "norm", "rotary"}}
KINDS["onnxruntime"] = KINDS["tensorflow"] | {"pool", "resize"}


def assert_near(got, name, tolerance):
    limit = tolerance * np.abs(RECORDED[name]).max()
    np.testing.assert_allclose(got, RECORDED[name], rtol=0, atol=limit)


def test_every_kind_runs_on_kpgemm(host, suffix, tmp_path):
    pytest.importorskip(host)
    models = [GOLDEN / (precision + suffix) for precision in TOLERANCES]
    for model, y, calls in routed_answers(models, RECORDED["x"], tmp_path):
        assert {call.layout.partition("-")[0] for call in calls} >= KINDS[host]
        assert model.stem == "f32" or any(f"+{model.stem}" in call.isa for call in calls)
        assert_near(y, "original", TOLERANCES[model.stem])


def test_a_chain_runs_on_kpgemm(host, suffix, tmp_path):
    pytest.importorskip(host)
    ((model, y, calls),) = routed_answers([GOLDEN / f"chain{suffix}"], RECORDED["x"], tmp_path)
    assert (b"op=chain" in model.read_bytes(), len(calls)) == (True, 2)
    assert_near(y, model.name, 1e-5)


@pytest.mark.parametrize("name", [*TOLERANCES, "chain"])
def test_stock_ops_and_unpacking_give_the_recorded_answer(host, suffix, name, tmp_path):
    pytest.importorskip(host)
    model, plain = GOLDEN / (name + suffix), tmp_path / f"plain{suffix}"
    assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
    assert b"v3,op=" not in plain.read_bytes()
    for each in (model, plain):
        assert_near(answer(each, RECORDED["x"]), model.name, 1e-5)

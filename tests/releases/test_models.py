"""Models that a release wrote, in every precision, load, route and unpack."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from releases.programs import PRODUCTS, RECORDED, WEIGHTS, X, annc_opt_main, network, save_onnx
from releases.serve import answer, routed_answers

import annc_opt

pytestmark = [
    pytest.mark.routing,
    pytest.mark.parametrize("release", RECORDED, ids=lambda folder: folder.name),
]
each_host = pytest.mark.parametrize("host", ["onnxruntime", "tensorflow"])


def models_for(host, release):
    pytest.importorskip(host)
    suffixes = {".onnx"} if host == "onnxruntime" else {".pb", ".savedmodel"}
    models = sorted(path for path in (release / "models").iterdir() if path.suffix in suffixes)
    assert models
    return models


def assert_right(got, model, tolerance=1e-5):
    expected = network(X, **WEIGHTS)
    limit = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(got, expected, rtol=0, atol=limit, err_msg=model.name)


@each_host
def test_models_run_on_kpgemm(release, host, tmp_path):
    for model, y, calls in routed_answers(models_for(host, release), X, tmp_path):
        assert [call.host for call in calls] == [host] * PRODUCTS, model.name
        # On some CPUs this mode rounds x too.
        tolerance = 1e-2 if model.stem == "bf16" else 1e-5
        assert_right(y, model, tolerance)


@each_host
def test_models_run_on_stock_ops_and_unpack(release, host, tmp_path):
    for model in models_for(host, release):
        assert_right(answer(model, X), model)
        plain = tmp_path / model.name
        assert annc_opt_main("unpack", "-I", str(model), "-O", str(plain))[0] == 0
        assert_right(answer(plain, X), model)
        summary = annc_opt.optimize(plain, dry_run=True)["summary"]
        assert (summary["packed"], summary["already_packed"]) == (PRODUCTS, 0), model.name
        if host == "onnxruntime":
            weights = {t.name: numpy_helper.to_array(t) for t in onnx.load(plain).graph.initializer}
            np.testing.assert_equal(weights, WEIGHTS)


def test_an_earlier_output_is_replaced_without_force(release, tmp_path):
    for file in (release / "models").glob("external.onnx*"):
        shutil.copy(file, tmp_path)
    (old_data,) = tmp_path.glob("*.data")
    save_onnx(tmp_path / "new.onnx")
    annc_opt.optimize(tmp_path / "new.onnx", model := tmp_path / "external.onnx", panel=16)
    assert not old_data.exists()
    assert_right(answer(model, X), model)

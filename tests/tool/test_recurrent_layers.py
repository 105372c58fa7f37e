"""The tool's commands on a model with a recurrent layer."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models.test_recurrent import feeds_of, layer
from tool.models import INSPECT

from annc_opt import formats, optimize
from annc_opt.check import weights
from annc_opt.check.provenance import Provenance


@pytest.fixture
def model(tmp_path):
    onnx.save(built := layer("lstm", "bidirectional", 64, 48), path := tmp_path / "model.onnx")
    np.savez(path.with_suffix(".npz"), **feeds_of(built, [(9, 4)])[0])
    return path


def test_auto_reaches_both_weights_and_the_check_passes(cli, model, out):
    choosing = "--precision", "auto", "--tolerance", 0.1, "--inputs", model.with_suffix(".npz")
    report = cli("-I", model, "-O", out, "all", *choosing, "--json").json
    rows = [(row["name"], row["kind"], row["weights"]) for row in report["products"]]
    assert rows == [("rnn", "recurrent", ["w"]), ("rnn[1]", "recurrent", ["r"])]
    assert "f32" not in [row["precision"] for row in report["products"]]
    assert (report["format_version"], report["arithmetic_share"]) == (4, 1)
    assert report["check"]["passed"]
    assert report["check"]["kpgemm"]["not_run"] == []


@pytest.mark.parametrize(("position", "named"), [(None, []), (0, ["rnn"]), (1, ["rnn[1]"])])
def test_the_comparison_of_weights_names_a_changed_one(model, tmp_path, position, named):
    optimize(model, fast := tmp_path / "fast" / model.name, passes=["all"], precision="int8")
    if position is not None:
        changed = onnx.load(model)
        tensor = changed.graph.initializer[position]
        values = numpy_helper.to_array(tensor).copy()
        values[1, 5, 7] += 1
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        onnx.save(changed, model)
    pair = (formats.locate(path).load() for path in (model, fast))
    assert weights.differing(*pair, Provenance())[0] == named


@pytest.mark.usefixtures("own_cache")
def test_inspect_counts_the_same_work_before_and_after(cli, model, out):
    optimize(model, out, passes=["fuse_recurrent"])
    for path, status in ((model, "packable"), (out, "already packed")):
        result = cli(*INSPECT, path, "--inputs", model.with_suffix(".npz"), "--json").json
        keys = "status", "calls", "m", "k", "n", "flops"
        assert [[row[key] for key in keys] for row in result["products"]] == [
            [status, 1, 9 * 4, 64, 192, 2 * 2 * 9 * 4 * 64 * 192],
            [status, 9, 4, 48, 192, 2 * 2 * 9 * 4 * 48 * 192],
        ]

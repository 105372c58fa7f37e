"""verify, inspect and bench on each kind of TensorFlow model."""

import numpy as np
import pytest
from tool.models import INSPECT, weight

from annc_opt import optimize
from annc_opt.check import auto, verify
from annc_opt.measure import inspection

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def share_hosts(shared_host, monkeypatch):
    for module in (auto, inspection, verify):
        monkeypatch.setattr(module, "started", shared_host)


class Towers(tf.Module):
    def __init__(self, seed=0):
        self.u, self.v = tf.Variable(weight(6, 7)), tf.Variable(weight(6, 9, seed=seed))

    @tf.function(input_signature=[tf.TensorSpec([None, 6], name="x")])
    def user(self, x):
        return {"y": x @ self.u}

    @tf.function(input_signature=[tf.TensorSpec([None, None, 6], name="x")])
    def item(self, x):
        return {"y": x @ self.v}


def save_towers(path, seed=0, signatures=("user", "item")):
    towers = Towers(seed)
    tf.saved_model.save(towers, str(path), {name: getattr(towers, name) for name in signatures})
    return path


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    keras = pytest.importorskip("keras", minversion="3")
    layers = keras.layers
    keras.utils.set_random_seed(0)
    inputs = {
        "city": keras.Input((1,), dtype="string", name="city"),
        "user": keras.Input((1,), dtype="int64", name="user"),
        "history": keras.Input((None, 5), name="history"),
    }
    city = layers.StringLookup(vocabulary=["oslo", "lima"])(inputs["city"])
    features = [
        layers.Flatten()(layers.Embedding(3, 4)(city)),
        layers.Flatten()(layers.Embedding(10, 4)(inputs["user"])),
        layers.GRU(3)(layers.Conv1D(6, 2)(inputs["history"])),
    ]
    hidden = layers.Dense(17, "relu", name="hidden")(layers.Concatenate()(features))
    path = tmp_path_factory.mktemp("keras") / "ranker"
    keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden)).export(path, verbose=False)
    return path


def test_a_keras_ranker_passes_on_generated_strings_and_ids(ranker, out):
    check = optimize(ranker, out, check=True)["check"]
    assert {run["signature"] for run in check["runs"]} == {"serve", "serving_default"}
    assert (check["kpgemm"]["packed_products"], check["kpgemm"]["not_run"]) == (6, [])


@pytest.mark.usefixtures("own_cache")
def test_inspect_sees_through_calls_and_loops_before_and_after(cli, ranker, out):
    optimize(ranker, out)
    for path in (ranker, out):
        result = cli(*INSPECT, path, "--batch", 2, "--length", 8, "--json").json
        shapes = sorted(
            tuple(p[key] for key in ("k", "n", "m", "calls"))
            for p in result["products"]
            if p["calls"]
        )
        assert shapes == [(3, 9, 2, 7), (6, 9, 2, 7), (10, 6, 14, 1), (11, 17, 2, 1), (17, 1, 2, 1)]
        (convolution,) = (p for p in result["products"] if p["kind"] == "convolution")
        assert convolution["flops"] == 2 * (2 * 7 * 6) * (2 * 5)


def test_every_signature_is_checked(cli, tmp_path, out):
    optimize(save_towers(tmp_path / "other", seed=1), out)
    result = cli("verify", save_towers(tmp_path / "a") / "saved_model.pb", out, "--json")
    verdicts = {output["signature"]: output["passed"] for output in result.json["outputs"]}
    assert (result.code, verdicts) == (1, {"item": False, "user": True})


def test_given_inputs_go_to_the_signature_that_they_fit(tmp_path, out):
    np.savez(tmp_path / "f.npz", x=weight(1, 6))
    options = {"precision": "auto", "tolerance": 0.05, "inputs": tmp_path / "f.npz"}
    report = optimize(save_towers(tmp_path / "a"), out, **options)
    origins = {run["signature"]: run["inputs"] for run in report["check"]["runs"]}
    assert origins == {"user": "given", "item": "generated"}
    reasons = {p["shape"][-1]: p["precision_reason"] for p in report["products"]}
    assert reasons == {7: None, 9: "these inputs do not reach it"}


def test_a_model_without_signatures_is_run_through_its_functions(tmp_path, out):
    check = optimize(save_towers(tmp_path / "a", signatures=()), out, check=True)["check"]
    assert {run["signature"] for run in check["runs"]} == {"user", "item"}


def test_a_tf1_model_is_checked_under_each_tag_set(tmp_path, out):
    with tf.Graph().as_default(), v1.Session() as session:
        examples = v1.placeholder(tf.string, [None])
        feature = tf.io.FixedLenFeature([6], tf.float32, default_value=[1.0] * 6)
        x = tf.io.parse_example(examples, {"x": feature})["x"]
        y = x @ v1.Variable(weight(6, 7), use_resource=False)
        session.run(v1.global_variables_initializer())
        signatures = {"score": v1.saved_model.predict_signature_def({"in": examples}, {"y": y})}
        builder = v1.saved_model.Builder(str(tmp_path / "a"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.add_meta_graph(["eval"], signatures)
        builder.save()
    check = optimize(tmp_path / "a", out, check=True)["check"]
    assert [output["signature"] for output in check["outputs"]] == ["serve:score", "eval:score"]


@pytest.fixture
def frozen(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, None, name="x")
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1"], [2.0]), 1.0)
        scale = table.lookup(v1.placeholder(tf.string, [], name="key"))
        tf.multiply(tf.raw_ops.MatMul(a=x, b=weight(6, 7)), scale, name="y")
    tf.io.write_graph(graph, str(tmp_path), "graph.pbtxt")
    return tmp_path / "graph.pbtxt"


@pytest.mark.usefixtures("own_cache")
def test_a_frozen_graph_is_fed_through_its_placeholders(cli, frozen, tmp_path):
    check = optimize(frozen, tmp_path / "fast.pb", check=True)["check"]
    assert [output["name"] for output in check["outputs"]] == ["y"]
    assert [run["shapes"]["x"] for run in check["runs"]] == [[1, 6], [3, 6], [19, 6]]
    result = cli(*INSPECT, frozen, "--batch", 5, "--json").json
    assert result["shapes"] == {"key": [], "x": [5, 6]}
    assert result["products"][0]["flops"] == 2 * 5 * 6 * 7


@pytest.mark.usefixtures("own_cache")
def test_inspect_gives_a_compiled_model_s_work_to_its_products(cli, tmp_path):
    root = tf.Module()
    root.w = tf.Variable(weight(6, 7))
    signature = [tf.TensorSpec([None, 6])]
    root.f = tf.function(lambda x: x @ root.w, input_signature=signature, jit_compile=True)
    tf.saved_model.save(root, str(tmp_path / "a"))
    summary = cli(*INSPECT, tmp_path / "a", "--json").json["summary"]
    assert summary["flops"] == summary["our_flops"] == 2 * 6 * 7


def test_bench_runs_in_tensorflow(cli, ranker, out):
    optimize(ranker, out)
    result = cli(
        "bench", ranker, out, "--batch", 2, "--length", 3, "--seconds", 0.02, "--json"
    ).json
    assert (result["host"], result["signature"]) == ("TensorFlow", "serving_default")
    assert result["kpgemm_calls"] == 2 + 2 * 2


def test_models_of_two_hosts_cannot_be_compared(cli, frozen, model):
    assert "runs in ONNX Runtime" in cli("verify", frozen, model).error

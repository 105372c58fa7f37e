"""A load that has read one version's graph never gets another version's weights.

The tests stand for a load that pauses after reading the graph: they put the graph of every earlier
version beside the files that are there now.
"""

import shutil

import numpy as np
import onnx
import pytest
from support import tree
from tool.models import X, answer, mlp, weight

from annc_opt import ModelError, optimize

SEEDS = (0, 1, 0, 2, 2)  # back to the first version, on to a third, and the same again


def with_graph(folder, name, graph, tmp_path):
    """A copy of the folder in which the file `name` holds an earlier graph."""
    shutil.rmtree(copy := tmp_path / "paused", ignore_errors=True)
    (shutil.copytree(folder, copy) / name).write_bytes(graph)
    return copy


def save_onnx_folder(folder, seed):
    """Two models that share a data file, and one with a file for each tensor."""
    mlp(folder / "m.onnx", seed, external=True)
    shutil.copy(folder / "m.onnx", folder / "twin.onnx")
    model = onnx.load(folder / "m.onnx")
    (folder / "parts").mkdir()
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, folder / "parts/m.onnx", save_as_external_data=True, **apart)


@pytest.mark.parametrize("exclude", [(), "*"], ids=["packed", "copied"])
@pytest.mark.parametrize(
    ("input", "options"),
    [(".", {}), ("m.onnx", {}), ("m.onnx", {"data_file": "d"}), ("parts", {"data_file": "d"})],
    ids=["folder", "file", "file with --data-file", "folder with --data-file"],
)
def test_an_earlier_onnx_graph_finds_its_own_data_or_none(tmp_path, out, input, options, exclude):
    earlier, refused = {}, 0
    for number, seed in enumerate(SEEDS):
        save_onnx_folder(source := tmp_path / str(number), seed)
        report = optimize(source / input, out, exclude=exclude, **options)
        assert tree(out).keys() == {*report["files"], "annc-report.json"}
        expected = answer(source / "m.onnx")
        for (name, graph), its_own in earlier.items():
            try:
                got = answer(with_graph(out, name, graph, tmp_path) / name)
            except Exception:  # the host has no base class for its errors
                refused += 1
            else:
                np.testing.assert_allclose(got, its_own, atol=1e-5)
        for name in (name for name in report["files"] if name.endswith(".onnx")):
            np.testing.assert_allclose(answer(out / name), expected, atol=1e-5)
            earlier[name, (out / name).read_bytes()] = expected
    assert refused


def test_verify_knows_a_copy_whose_data_was_renamed(cli, tmp_path, out):
    for seed in (0, 1):
        mlp(tmp_path / f"v{seed}/fast.onnx", seed, names=["a", "b"])
        mlp(tmp_path / f"v{seed}/copied.onnx", seed, external=True)
        optimize(tmp_path / f"v{seed}", out, exclude="dense*")
    rows = cli("verify", tmp_path / "v1", out, "--json").json["models"]
    assert [row["check"] and row["check"]["passed"] for row in rows] == [None, True]
    shutil.copy(tmp_path / "v0/w.data", tmp_path / "v1/w.data")
    assert "copied.onnx" in cli("verify", tmp_path / "v1", out).error


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def save_objects(tf, folder, seed, asset_seed):
    """x @ w + b, plus a constant that is in the graph and a number that is in an asset."""
    (number := folder.with_suffix(".dir")).mkdir()
    (number / "n.txt").write_text(str(10 * asset_seed))
    module = tf.Module()
    module.layer = tf.Module()
    module.layer.w, module.b = tf.Variable(weight(13, 7, seed=seed)), tf.Variable(1.0 * seed)
    module.asset = tf.saved_model.Asset(str(number / "n.txt"))

    def serve(x):
        read = tf.strings.to_number(tf.io.read_file(module.asset))
        return {"y": x @ module.layer.w + module.b + 100.0 * seed + read}

    module.serve = tf.function(serve, input_signature=[tf.TensorSpec([None, 13])])
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return X @ weight(13, 7, seed=seed) + 101 * seed + 10 * asset_seed


def save_session(tf, folder, seed, _):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 13])
        y = x @ v1.Variable(weight(13, 7, seed=seed)) + 100.0 * seed
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
    return X @ weight(13, 7, seed=seed) + 100 * seed


def load_objects(tf, folder):
    lenient = tf.saved_model.LoadOptions(allow_partial_checkpoint=True)
    loaded = tf.saved_model.load(str(folder), options=lenient)
    return loaded.signatures["serving_default"](x=tf.constant(X))["y"].numpy()


def load_session(tf, folder):
    """Runs the graph's restore op and feeds its assets, as the C++ loader does."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = meta.signature_def["serving_default"]
        feeds = {signature.inputs["x"].name: X}
        for asset in meta.asset_file_def:
            feeds[asset.tensor_info.name] = str(folder / "assets" / asset.filename)
        return session.run(signature.outputs["y"].name, feeds)


@pytest.mark.parametrize(
    ("save", "exclude"),
    [(save_objects, ()), (save_objects, "*"), (save_session, ())],
    ids=["packed", "copied", "TensorFlow 1"],
)
def test_an_earlier_saved_model_graph_finds_its_own_variables_or_none(
    tf, tmp_path, out, save, exclude
):
    earlier, refused = [], 0
    for number, seeds in enumerate([(0, 0), (0, 1), (1, 1), (0, 0)]):
        expected = save(tf, source := tmp_path / str(number), *seeds)
        report = optimize(source, out, exclude=exclude)
        assert tree(out).keys() == {*report["files"], "annc-report.json"}
        for load in (load_objects, load_session):
            np.testing.assert_allclose(load(tf, out), expected, atol=1e-4)
            for graph, its_own in earlier:
                try:
                    got = load(tf, with_graph(out, "saved_model.pb", graph, tmp_path))
                except (AssertionError, FileNotFoundError, ValueError, tf.errors.NotFoundError):
                    refused += 1
                else:
                    np.testing.assert_allclose(got, its_own, atol=1e-4)
        earlier.append(((out / "saved_model.pb").read_bytes(), expected))
    assert refused


def test_a_saved_model_that_replaced_another_is_a_model_like_any_other(tf, cli, tmp_path, out):
    for seed in (0, 1):
        expected = save_objects(tf, tmp_path / f"v{seed}", seed, seed)
        optimize(tmp_path / f"v{seed}", out)
    before = tree(out)
    optimize(tmp_path / "v1", out)
    assert tree(out) == before
    assert cli("verify", tmp_path / "v1", out).code == 0
    assert cli("unpack", "-I", out, "-O", tmp_path / "plain").code == 0
    assert optimize(tmp_path / "plain", tmp_path / "again")["summary"]["packed"] == 1
    loaded = tf.saved_model.load(str(out))
    assert loaded.layer.w.numpy().size == 13 * 7
    tf.saved_model.save(loaded, str(tmp_path / "resaved"), signatures=loaded.serve)
    for name in ("plain", "again", "resaved"):
        np.testing.assert_allclose(load_objects(tf, tmp_path / name), expected, atol=1e-4)


def test_a_saved_model_that_cannot_be_tied_replaces_nothing(tf, tmp_path, out):
    for seed in (0, 1):
        mlp(tmp_path / f"v{seed}/m.onnx")
        save_session(tf, tmp_path / f"v{seed}/tf", seed, None)
    (tmp_path / "v1/tf/saved_model.pb").write_bytes(b"damaged")
    optimize(tmp_path / "v0", out)
    before = tree(out)
    with pytest.raises(ModelError, match="tf: cannot be replaced safely, so write to a new folder"):
        optimize(tmp_path / "v1", out)
    assert tree(out) == before

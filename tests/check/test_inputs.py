"""Generated inputs for decoders, images and sound; damaged files of given ones."""

import zipfile

import numpy as np
import pytest
from onnx import TensorProto, helper
from tool.models import node, save_graph, value, weight

from annc_opt import CheckError, ModelError, optimize
from annc_opt.check import inputs
from annc_opt.check.inputs import Sizes, cache, decoder
from annc_opt.check.messages import one_line
from annc_opt.sessions import TensorSpec

INT64 = TensorProto.INT64


def specs(**shapes):
    def dtype(name):
        is_integer = any(word in name for word in ("ids", "mask", "position"))
        return np.dtype(bool if name.startswith("use") else np.int64 if is_integer else np.float32)

    return {name: TensorSpec(dtype(name), shape) for name, shape in shapes.items()}


def first_guess(signature, sizes):
    return next(inputs.guesses(signature, sizes, (), seed=0))


def shapes_of(feed):
    return [array.shape for array in feed.values()]


LATER = Sizes(2, 5, step=(9, 3))


@pytest.mark.parametrize(
    ("mask", "past", "expected"),
    [
        (("b", "past + 1"), ("b", 4, "past", 8), (2, 4, 9, 8)),
        (("b", "seq"), ("b", 4, "seq", 8), (2, 4, 9, 8)),
        ((None, None), (None, 4, None, 8), (2, 4, 9, 8)),
        (("s0", "s1 + s2"), (2, "s0", 4, "s2", 8), (2, 2, 4, 9, 8)),
        (("b", "total"), ("past_len", "b", 4, 8), (9, 2, 4, 8)),
    ],
)
def test_a_mask_covers_the_cache_and_the_new_tokens(mask, past, expected):
    signature = specs(attention_mask=mask, input_ids=("b", "seq"), past_0=past)
    assert shapes_of(first_guess(signature, LATER)) == [(2, 12), (2, 3), expected]


def test_a_cache_is_known_by_its_shape_alone():
    past = (None, 4, None, 8)
    feed = first_guess(specs(a_ids=(None, None), b=past, c=past), LATER)
    assert shapes_of(feed) == [(2, 3), (2, 4, 9, 8), (2, 4, 9, 8)]


@pytest.mark.parametrize(("step", "positions"), [(None, [0, 1, 2, 3, 4]), ((9, 1), [9])])
def test_positions_and_the_branch_follow_the_step(step, positions):
    signature = specs(
        cache_position=("seq",),
        encoder_attention_mask=("b", "source"),
        encoder_hidden_states=("b", 30, 6),
        past_decoder_key=("b", 4, "past", 8),
        past_encoder_key=("b", 4, "encoder_out", 8),
        position_ids=("b", "seq"),
        use_cache_branch=(1,),
    )
    feed = first_guess(signature, Sizes(2, 5, step))
    assert feed["cache_position"].tolist() == feed["position_ids"][1].tolist() == positions
    assert feed["use_cache_branch"].tolist() == [step is not None]
    assert feed["past_decoder_key"].shape[2] == positions[0]
    assert feed["past_encoder_key"].shape[2] == feed["encoder_attention_mask"].shape[1] == 30


def test_padding_leaves_every_row_a_token():
    signature = specs(attention_mask=("b", "t"), past=("b", 4, "past", 8))
    first = first_guess(signature, Sizes(50, 5, is_padded=True))["attention_mask"]
    later = first_guess(signature, Sizes(50, 5, (9, 1), is_padded=True))["attention_mask"]
    assert (first.min(), first[:, 0].min(), later.min(), later[:, [0, -1]].min()) == (0, 1, 0, 1)


@pytest.fixture
def merged_decoder(tmp_path):
    """Like optimum's: one branch for the first step and one for the others, of one token each."""

    def branch(name, *nodes):
        return helper.make_graph(nodes, name, [], [value(nodes[-1].output[0], None)])

    first = branch("first", node("MatMul", ["x", "w"], ["keys"], "first"))
    later = branch(
        "later",
        node("Squeeze", ["x", "one"], ["token"]),
        node("MatMul", ["token", "w"], ["key"], "later"),
        node("Unsqueeze", ["key", "one"], ["new"]),
        node("Concat", ["past_key", "new"], ["joined"], axis=1),
    )
    nodes = [
        node("Gather", ["tokens", "input_ids"], ["embedded"]),
        node("Gather", ["positions", "position_ids"], ["placed"]),
        node("Add", ["embedded", "placed"], ["x"]),
        node("If", ["use_cache_branch"], ["present"], then_branch=later, else_branch=first),
        node("Cast", ["attention_mask"], ["kept"], to=TensorProto.FLOAT),
        node("Einsum", ["kept", "present"], ["y"], equation="bt,btd->bd"),
    ]
    graph_inputs = [
        value("input_ids", ["batch", "sequence"], INT64),
        value("position_ids", ["batch", "sequence"], INT64),
        value("attention_mask", ["batch", "past + 1"], INT64),
        value("past_key", ["batch", "past", 6]),
        value("use_cache_branch", [1], TensorProto.BOOL),
    ]
    constants = {"tokens": weight(500, 6), "positions": weight(32, 6), "w": weight(6, 6)}
    outputs = [value("y", None), value("present", None)]
    return save_graph(tmp_path / "m.onnx", nodes, graph_inputs, outputs, {**constants, "one": [1]})


def test_a_merged_decoder_is_checked_in_both_steps(merged_decoder, out):
    check = optimize(merged_decoder, out, check=True)["check"]
    steps = [(run["shapes"]["past_key"][1], run["shapes"]["input_ids"][1]) for run in check["runs"]]
    assert (steps, check["warnings"]) == ([(0, 5), (16, 1), (9, 1)], [])


@pytest.mark.parametrize("at_once", [9, 1])
@pytest.mark.parametrize("names", [("present.0.value", "present.0.key"), ("a", "b")])
def test_a_cache_is_filled_by_the_model_itself(at_once, names):
    shape = ("b", 4, "past", 8)
    signature = specs(input_ids=("b", "seq"), past_0_key=shape, past_0_value=shape)

    def run(feed):
        rows, tokens = feed["input_ids"].shape
        new = np.ones((rows, 4, tokens, 8), np.float32)
        keys = np.concatenate([feed["past_0_key"], new], axis=2)
        values = np.concatenate([feed["past_0_value"], 2 * new], axis=2)
        ordered = (values, keys) if "value" in names[0] else (keys, values)
        return dict(zip(names, ordered, strict=True)) if tokens <= at_once else None

    feed = cache.filled(signature, first_guess(signature, LATER), LATER, run)
    assert feed["past_0_key"].tolist() == np.full((2, 4, 9, 8), 1).tolist()
    assert feed["past_0_value"].tolist() == np.full((2, 4, 9, 8), 2).tolist()


@pytest.mark.parametrize(
    ("past", "new", "expected"),
    [(0, 4, [(0, 4), (4, 1)]), (3, 1, [(3, 1), (0, 1)])],
)
def test_a_given_step_is_joined_by_the_other_kind(merged_decoder, out, past, new, expected):
    np.savez(
        file := merged_decoder.with_suffix(".npz"),
        input_ids=np.full((2, new), 7),
        position_ids=np.tile(past + np.arange(new), (2, 1)),
        attention_mask=np.ones((2, past + new)),
        past_key=weight(2, past, 6),
        use_cache_branch=[past > 0],
    )
    check = optimize(merged_decoder, out, inputs=file)["check"]
    steps = [(run["shapes"]["past_key"][1], run["shapes"]["input_ids"][1]) for run in check["runs"]]
    assert (steps, check["warnings"]) == (expected, [])


def open_headed_decoder(path, declared, heads, size):
    nodes = [
        node("Gather", ["tokens", "input_ids"], ["x"]),
        node("MatMul", ["x", "w"], ["keys"]),
        node("Reshape", ["keys", "split"], ["by_token"]),
        node("Transpose", ["by_token"], ["new"], perm=[0, 2, 1, 3]),
        node("Concat", ["past_key", "new"], ["present"], axis=2),
    ]
    graph_inputs = [value("input_ids", ["batch", "sequence"], INT64), value("past_key", declared)]
    constants = {
        "tokens": weight(50, 6),
        "w": weight(6, heads * size),
        "split": [0, 0, heads, size],
    }
    return save_graph(path, nodes, graph_inputs, [value("present", None)], constants)


@pytest.mark.parametrize(
    ("declared", "size"),
    [
        (["batch", 3, "past", "kv_cache_dim"], 20),
        (["batch", "heads", "past", "size"], 32),
        ([None, 3, None, None], 64),
    ],
)
def test_the_size_of_a_cache_s_heads_is_found(cli, tmp_path, out, declared, size):
    path = open_headed_decoder(tmp_path / "m.onnx", declared, 3, size)
    check = optimize(path, out, check=True)["check"]
    assert check["runs"][1]["shapes"] == {"input_ids": [3, 1], "past_key": [3, 3, 16, size]}
    cases = cli("bench", path, out, "--batch=1", "--seconds=.01", "--json").json["cases"]
    assert [case["cached_tokens"] for case in cases] == [0, 16]


def test_a_step_that_was_not_run_is_named():
    signature = specs(input_ids=("b", "seq"), past=("b", 4, "past", 8))
    first, later = (first_guess(signature, sizes) for sizes in (Sizes(1, 5), Sizes(1, 5, (9, 1))))
    assert "one-token step" in decoder.missing_steps(signature, [first])[0]
    assert decoder.missing_steps(signature, [first, later]) == []


@pytest.mark.parametrize("name", ["scales", "length_scale", "speed", "temperature"])
def test_a_factor_gets_an_ordinary_value(name):
    (values,) = first_guess(specs(**{name: (3,)}), LATER).values()
    assert 0.8 <= values.min() <= values.max() <= 1.2


def test_bench_times_a_decoder_in_both_steps(cli, merged_decoder, out):
    optimize(merged_decoder, out)
    result = cli("bench", merged_decoder, out, "--batch=2", "--length=7", "--seconds=.01", "--json")
    steps = [(case["cached_tokens"], case["shapes"]["input_ids"]) for case in result.json["cases"]]
    assert steps == [(0, [2, 7]), (7, [2, 1])]


@pytest.mark.parametrize(
    ("name", "declared", "valid"),
    [
        ("pixel_values", ["b", "channels", "height", "width"], (3, 384, 384)),
        ("x", ["b", "h", "w", "c"], (224, 224, 1)),
        ("x", ["b", "h", "w", 3], (256, 256, 3)),
        ("input_features", ["b", "feature_size", "frames"], (128, 3000)),
        ("input_values", ["b", "samples"], (16_000,)),
        ("audio", ["b", 1, "t"], (1, 16_000)),
    ],
)
def test_images_and_sound_get_the_size_that_the_model_needs(tmp_path, out, name, declared, valid):
    nodes = [
        node("Add", [name, "positions"], ["placed"]),
        node("Reshape", ["placed", "rows"], ["h"]),
        node("MatMul", ["h", "w"], ["y"]),
    ]
    constants = {
        "positions": weight(*valid),
        "rows": [0, np.prod(valid) // 8, 8],
        "w": weight(8, 2),
    }
    path = save_graph(
        tmp_path / "m.onnx", nodes, [value(name, declared)], [value("y", None)], constants
    )
    runs = optimize(path, out, check=True)["check"]["runs"]
    assert [np.prod(run["shapes"][name][1:]) for run in runs] == [np.prod(valid)] * 3


def test_an_image_of_any_size_is_not_tested_on_a_few_pixels():
    feed = first_guess(specs(x=("b", 3, "h", "w")), Sizes(19, 7, budget=2**19))
    assert shapes_of(feed) == [(3, 3, 224, 224)]


@pytest.mark.parametrize(
    "damage",
    [
        (b"(2, 13), }", b"(2, 13, (("),
        (b"(2, 13), }" + b" " * 12, b"(99999999999999, 13),}"),
        (b"'<f4'", b"'<?7'"),
        (b"'descr'", b"[1,2,3]"),
        (b"NUMPY", b"NUMBY"),
        (b"NUMPY\x01", b"NUMPY\x09"),
    ],
)
def test_a_damaged_npz_header_gets_one_line(tmp_path, damage):
    np.save(tmp_path / "x.npy", weight(2, 13))
    with zipfile.ZipFile(tmp_path / "f.npz", "w") as archive:
        archive.writestr("x.npy", (tmp_path / "x.npy").read_bytes().replace(*damage))
    with pytest.raises(ModelError, match=r"\A.*f\.npz: .*damaged.*\Z"):
        inputs.read(tmp_path / "f.npz", {"main": specs(x=("b", 13))})


def test_a_huge_batch_of_given_inputs_is_refused():
    with pytest.raises(ModelError, match="input values"):
        inputs.with_batch({"x": weight(2, 13)}, specs(x=("b", 13)), 10**20)


def test_a_long_cause_loses_whole_words_from_its_middle():
    words = [f"word{number}" for number in range(200)]
    kept = one_line(ValueError(" ".join(words))).split()
    assert (kept[0], kept[-1], set(kept) - set(words)) == ("word0", "word199", {"..."})


def test_the_reason_for_refused_inputs_is_the_host_s_whole_cause(tmp_path, out):
    nodes = [node("Reshape", ["x", "shape"], ["h"], "fold"), node("MatMul", ["h", "w"], ["y"])]
    constants = {"shape": [101, 6], "w": weight(6, 7)}
    path = save_graph(
        tmp_path / "m.onnx", nodes, [value("x", ["n"])], [value("y", None)], constants
    )
    with pytest.raises(CheckError, match=r"\(Non-zero .*'fold' Status Message: The input tensor"):
        optimize(path, out, check=True)

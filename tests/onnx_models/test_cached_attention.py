"""GroupQueryAttention, for which ONNX Runtime's own kernel gives the right answers."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx_models.harness import HOST_RELEASE, assert_close, build, normal
from support import ROUTED, parse_trace, python

from kpgemm.shared import runtime

pytestmark = pytest.mark.skipif(HOST_RELEASE < (1, 28), reason="older hosts keep their own op")
NAMES = ("fuse_transformer",)
HEADS, KV_HEADS, SIZE, WIDTH = 6, 2, 32, 24
# The new tokens, the room in the past cache, and each sequence's keys.
PROMPTS = [(1, 0, [1]), (7, 0, [7, 2, 1]), (150, 0, [40, 150])]
LATER_STEPS = [(5, 9, [3, 5]), (1, 8, [9, 4]), (1, 200, [1, 140]), (3, 99, [80]), (70, 99, [169])]


def decoder(form="apart", has_past=True, rotated=0, more="", extra=""):
    """`form` tells whether q, k and v come from products that are apart, packed, or scaled."""
    widths = {"q": HEADS * SIZE, "k": KV_HEADS * SIZE, "v": KV_HEADS * SIZE}
    widths = {"q": sum(widths.values())} if form == "packed" else widths
    weights = {f"w{e}": normal(WIDTH, widths[e], seed=ord(e)) / WIDTH**0.5 for e in widths}
    body = " ".join(f"{name} = MatMul(x, w{name})" for name in widths) + " r = Add(q, q)"
    operands = {"apart": "q, k, v", "packed": 'q, "", ""', "scaled": "r, k, v"}[form]
    operands += ", pk, pv, last, total" if has_past else ', "", "", last, total'
    if rotated:
        angles = normal(200, rotated // 2)
        weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        operands, more = f"{operands}, cos, sin", f"{more}, do_rotary = 1"
    body = body if form == "scaled" else body.removesuffix(" r = Add(q, q)")
    body += f""" y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}{more}> ({operands}{extra})"""
    caches = [f"float[B,{KV_HEADS},P,{SIZE}] {name}" for name in ("pk", "pv") if has_past]
    inputs = ", ".join([f"float[B,L,{WIDTH}] x", *caches, "int32[B] last", "int32[1] total"])
    return build(body, inputs, "y keys values", **weights)


def feed(new, room, keys, has_past=True):
    caches = zip(("pk", "pv"), normal(2, len(keys), KV_HEADS, room, SIZE), strict=True)
    lengths = {"last": np.int32(keys) - 1, "total": np.int32([max(keys)])}
    return {"x": normal(len(keys), new, WIDTH), **lengths, **dict(caches if has_past else ())}


@pytest.mark.parametrize("seed", range(18))
def test_random_layers(bench, seed):
    random = np.random.default_rng(seed)
    form, has_past = ("apart", "packed", "scaled")[seed % 3], seed % 4 > 0
    choices = [
        f"local_window_size = {random.choice([1, 4, 66])}",
        "softcap = 1.5",
        "scale = 0.1",
        "rotary_interleaved = 1",
    ]
    more = "".join(f", {each}" for each in choices if random.random() < 0.5)
    model = decoder(form, has_past, random.choice([0, 16, SIZE]), more)
    feeds = [feed(*step, has_past) for step in PROMPTS + LATER_STEPS * has_past]
    result = bench.check(model, 2 if form == "apart" else 1, feeds, names=NAMES)
    assert "GroupQueryAttention" not in result.ops


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_prompts_take_the_precision(bench, precision):
    feeds, model = [feed(*PROMPTS[-1]), feed(*LATER_STEPS[1])], decoder("packed", rotated=SIZE)
    tolerance = 5e-2 if precision == "int8" else 2e-3
    result = bench.check(model, 1, feeds, tolerance, names=NAMES, precision=precision)
    prompt, token = bench.routed.run(result.path, feeds)[1]
    assert (prompt.layout, token.layout) == ("attention", "attention-single")
    # Without a dot product of bytes, int8 takes int16's kernel, and some CPUs have neither.
    gain = runtime.attention_gain(precision)
    kernel = "int16" if gain == runtime.attention_gain("int16") else precision
    assert prompt.isa.endswith(f"+{kernel}") == (gain > 1)


@pytest.mark.parametrize(
    ("more", "extra", "reason"),
    [
        (", smooth_softmax = 1", "", "smooth_softmax"),
        (", kv_cache_bit_width = 8", "", "kv_cache_bit_width"),
        (", causal = 0", "", "causal"),
        (", local_window_size = 0", "", "empty window"),
        (", softcap = -1.0", "", "out of range"),
        (", do_rotary = 1", "", "missing"),
        ("", ', "", "", "", "", x', "head sinks"),
    ],
)
def test_other_forms_stay_with_a_reason(bench, more, extra, reason):
    result = bench.optimize(decoder(more=more, extra=extra), names=NAMES)
    assert "GroupQueryAttention" in result.ops
    assert reason in result.reasons[0]


def with_rotary_ops(domain, rotated, more="", positions="int64[B,L] at", of_keys="", outputs=""):
    """`of_keys` holds attributes that only the op on the keys has."""
    operands = "at, cos, sin" if domain else "cos, sin, at"
    body = "a = MatMul(x, wq) b = MatMul(x, wk) v = MatMul(x, wv)"
    for result, x, heads, own in (("q", "a", HEADS, ""), ("k", "b", KV_HEADS, of_keys)):
        counted = heads if rotated or not domain else 0
        body += f""" {result} = {domain}RotaryEmbedding
            <num_heads = {counted}, rotary_embedding_dim = {rotated}{more}{own}>
            ({x}, {operands})"""
    body += f""" y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}> (q, k, v, pk, pv, last, total)"""
    plain, angles = decoder().graph, normal(160, (rotated or SIZE) // 2)
    weights = {each.name: numpy_helper.to_array(each) for each in plain.initializer}
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    model = build(body, positions, f"y keys values {outputs}", 17 if domain else 23, **weights)
    model.graph.input.extend(plain.input)
    return model


def positioned(new, room, keys):
    at = np.random.default_rng(new).integers(160, size=(len(keys), new))
    return {**feed(new, room, keys), "at": at}


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize(("rotated", "interleaved"), [(0, 0), (0, 1), (12, 0), (16, 1)])
def test_rotary_ops_become_part_of_the_call(bench, domain, rotated, interleaved):
    model = with_rotary_ops(domain, rotated, f", interleaved = {interleaved}")
    feeds = [positioned(*step) for step in PROMPTS + LATER_STEPS]
    assert bench.check(model, 2, feeds, names=NAMES).ops == ["Call", "Call"]


@pytest.mark.parametrize(
    "change", [{"positions": "int64[1] at"}, {"of_keys": ", interleaved = 1"}, {"outputs": "k"}]
)
def test_other_rotary_ops_stay(bench, change):
    given = positioned(*LATER_STEPS[-1]) | ({"at": np.int64([3])} if "positions" in change else {})
    result = bench.check(with_rotary_ops("com.microsoft.", 0, **change), 1, [given], names=NAMES)
    assert result.ops.count("RotaryEmbedding") == 2


@pytest.mark.parametrize("operands", ["at, cos, sin", "cos, sin, at", "cos_of, sin_of"])
@pytest.mark.parametrize(("rotated", "interleaved"), [(0, 0), (0, 1), (6, 0), (12, 1)])
def test_a_rotary_op_on_heads(bench, operands, rotated, interleaved):
    """The first op reads through a transpose, and the second reads the first."""
    domain, half = "com.microsoft." * operands.startswith("at"), (rotated or 16) // 2
    op = f"""{domain}RotaryEmbedding
        <num_heads = 3, rotary_embedding_dim = {rotated}, interleaved = {interleaved}>"""
    body = f"""a = Reshape(x, sizes) b = Transpose <perm = [0, 2, 1, 3]> (a)
        c = {op} (b, {operands}) y = {op} (c, {operands})"""
    inputs = f"float[B,L,48] x, int64[B,L] at, float[B,L,{half}] cos_of, float[B,L,{half}] sin_of"
    tables = {"cos": (9, half), "sin": (9, half), "sizes": np.int64([0, 0, 3, 16])}
    feeds = [
        {"x": normal(*size, 48), "at": np.random.default_rng(0).integers(9, size=size)}
        | dict(zip(("cos_of", "sin_of"), normal(2, *size, half), strict=True))
        for size in ((1, 1), (3, 3), (2, 7))
    ]
    result = bench.check(build(body, inputs, opset=23, **tables), 2, feeds, names=NAMES)
    assert not {"RotaryEmbedding", "Transpose"} & set(result.ops)
    assert result.ops.count("Concat") == 2


def test_rotary_ops_read_a_merged_product_before_onnxs_attention(bench):
    body = " ".join(
        f"""{e}0 = MatMul(x, w{e}) {e}1 = Reshape({e}0, sizes)
        {e}2 = Transpose <perm = [0, 2, 1, 3]> ({e}1)"""
        for e in "qkv"
    )
    body += """ q = RotaryEmbedding(q2, cos, sin, at) k = RotaryEmbedding(k2, cos, sin, at)
        y = Attention <is_causal = 1> (q, k, v2)"""
    weights = {f"w{e}": normal(WIDTH, 32, seed=ord(e)) / 8 for e in "qkv"}
    weights |= {"cos": (160, 8), "sin": (160, 8), "sizes": np.int64([0, 0, 2, 16])}
    model = build(body, f"float[B,L,{WIDTH}] x, int64[B,L] at", opset=23, **weights)
    feeds = [{name: positioned(*step)[name] for name in ("x", "at")} for step in PROMPTS]
    assert "Slice" not in bench.check(model, 4, feeds, names=NAMES).ops


def test_the_cache_need_not_be_an_output(bench):
    model = decoder("packed", rotated=SIZE)
    del model.graph.output[1:]
    bench.check(model, 1, [feed(*step) for step in PROMPTS + LATER_STEPS], names=NAMES)


def generate(path):
    """A prompt and two tokens on one buffer for each cache. Gives each y, and then the buffers."""
    session, results = onnxruntime.InferenceSession(path), []
    caches = normal(2, 2, KV_HEADS, 20, SIZE)
    for new, keys in ((6, [6, 3]), (1, [7, 4]), (1, [8, 5])):
        binding = session.io_binding()
        for name, array in feed(new, 0, keys, has_past=False).items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for past, present, cache in zip(("pk", "pv"), ("keys", "values"), caches, strict=True):
            place = "cpu", 0, np.float32, cache.shape, cache.ctypes.data
            binding.bind_input(past, *place)
            binding.bind_output(present, *place)
        session.run_with_iobinding(binding)
        results.append(binding.copy_outputs_to_cpu()[0])
    return [*results, caches]


def test_a_shared_cache_is_updated_in_place(bench, tmp_path):
    result = bench.optimize(decoder("packed", True, 16, ", local_window_size = 5"), names=NAMES)
    env = {**ROUTED, "PYTHONPATH": str(Path(__file__).parents[1])}
    process = python(__file__, result.path, tmp_path / "routed.npz", env=env)
    assert process.returncode == 0, process.stderr
    assert [call.n for call in parse_trace(process.stderr)] == [6, 7, 8]
    with np.load(tmp_path / "routed.npz") as routed:
        assert_close([routed.values(), generate(result.path)], [generate(result.source)] * 2)


if __name__ == "__main__":
    np.savez(sys.argv[2], *generate(sys.argv[1]))

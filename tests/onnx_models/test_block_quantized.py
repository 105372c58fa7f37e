"""Products and tables in four bits stay with the host, and the ops around them are fused."""

import numpy as np
import onnx
import pytest
from onnx_models import fusing
from onnx_models.harness import HOST_RELEASE, assert_close, build, integers, normal, run_stock

from annc_opt import optimize

WIDTH, HEADS, WORDS = 64, 2, 50
RANDOM = np.random.default_rng(0)
NIBBLES = RANDOM.integers(0, 256, (WIDTH, 2, 16), np.uint8)
SCALES = np.full((WIDTH, 2), 0.02, np.float32)
PRODUCTS = {
    "MatMulNBits": ("K=64, N=64, bits=4, block_size=32", NIBBLES, SCALES),
    "MatMulBnb4": ("K=64, N=64, quant_type=1, block_size=32", NIBBLES.ravel(), SCALES.ravel() * 9),
}


def block(op="MatMulNBits", start="", inputs="float[B,T,64] x", extra="", **weights):
    attributes, packed, scales = PRODUCTS[op]
    dense = f"com.microsoft.{op}<{attributes}{extra}>"
    body = f"""{start}
        q = {dense}(x, wq, s) q4 = Reshape(q, split) qh = Transpose<perm=[0,2,1,3]>(q4)
        k = {dense}(x, wk, s) k4 = Reshape(k, split) kh = Transpose<perm=[0,2,3,1]>(k4)
        v = {dense}(x, wv, s) v4 = Reshape(v, split) vh = Transpose<perm=[0,2,1,3]>(v4)
        scores = MatMul(qh, kh) scaled = Mul(scores, scale) p = Softmax<axis=-1>(scaled)
        mixed = MatMul(p, vh) back = Transpose<perm=[0,2,1,3]>(mixed) joined = Reshape(back, join)
        o = {dense}(joined, wo, s) total = Add(x, o) y = LayerNormalization(total, gain)"""
    model = build(
        body,
        inputs,
        **{f"w{name}": np.roll(packed, at) for at, name in enumerate("qkvo")},
        s=scales,
        split=integers(0, 0, HEADS, WIDTH // HEADS),
        join=integers(0, 0, WIDTH),
        scale=np.float32(0.17),
        gain=(WIDTH,),
        **weights,
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("op", PRODUCTS)
def test_attention_and_norms_are_fused_around_the_products(bench, tmp_path, op):
    result = fusing.check(bench, block(op), [{"x": normal(2, 7, WIDTH)}])
    assert fusing.fusions(result) == {"attention": 1, "norm": 1}
    assert result.ops.count(op) == 4
    # For 128 tokens, attention's two products do as much work as the four of the host.
    assert optimize(result.source, passes="all", dry_run=True)["arithmetic_share"] == 0.5


def test_products_that_round_their_activations_need_int8(bench):
    source = bench.save(block(extra=", accuracy_level=4"))
    exact = optimize(source, passes="all", dry_run=True)
    assert exact["summary"]["fused"] == 0
    assert ["int8` would fuse 2 of its ops" in line for line in exact["warnings"]] == [True]
    feeds = [{"x": normal(2, 7, WIDTH)}]
    result = bench.optimize(source, names=["all"], precision="int8")
    answers, calls = bench.routed.run(result.path, feeds)
    assert fusing.traced(calls) == {"attention": 1, "norm": 1}
    assert_close(answers, run_stock(source, feeds), 5e-2)


def test_the_share_counts_only_the_queries_of_attention_with_a_cache(bench):
    body = """
        qkv = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32>(x, w, s)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
            qkv, , , , , last, total, cos, sin)"""
    inputs = "float[B,T,64] x, int32[B] last, int32 total"
    model = build(body, inputs, w=NIBBLES, s=SCALES, cos=(512, 8), sin=(512, 8))
    report = optimize(bench.save(model), passes="all", dry_run=True)
    # For each of 128 tokens: 2 * 128 * 32 multiplications in attention, and 64 * 64 before it.
    assert report["arithmetic_share"] == (0.6667 if HOST_RELEASE >= (1, 28) else 0)


@pytest.mark.skipif(HOST_RELEASE < (1, 23), reason="the host lacks these tables")
@pytest.mark.parametrize("element", ["UINT8", "UINT4"])
def test_a_table_in_blocks_gives_its_shape(bench, element):
    start = "x = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, steps)"
    table = RANDOM.integers(0, 256, (WORDS, WIDTH // 2), np.uint8)
    model = block(start=start, inputs="int64[B,T] ids", steps=SCALES[:WORDS] * 9, table=table)
    if element == "UINT4":
        model.graph.initializer[-1].data_type = onnx.TensorProto.UINT4
        model.graph.initializer[-1].dims[1] = WIDTH
    result = fusing.check(bench, model, [{"ids": RANDOM.integers(0, WORDS, (2, 7))}])
    assert fusing.fusions(result) == {"attention": 1, "norm": 1}

"""Records models with the transformer ops, image ops and precisions of format version 3.

Usage: python tests/releases/record_ops.py FOLDER. Never record a released folder again.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx.parser
import tensorflow as tf
from onnx import numpy_helper
from serve import answer

import annc_opt

random = np.random.default_rng(0)
X = random.standard_normal((1, 12, 12, 16), np.float32)
SHAPES = {
    "filter": (3, 3, 16, 16),
    **dict.fromkeys(("wq", "wk", "wv", "up", "gate"), (16, 16)),
    **dict.fromkeys(("cos", "sin"), (144, 8)),
    **dict.fromkeys(("scale", "shift"), (16,)),
}
WEIGHTS = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in SHAPES.items()}


def save_onnx(path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        block (float[1,12,12,16] x) => (float[1,144,16] y)
        <int64[3] tokens = {1, 144, 16}, int64[4] heads = {1, 144, 2, 8},
         float[4] two = {1, 1, 2, 2},
         int64[1] start = {0}, int64[1] half = {4}, int64[1] end = {8}, int64[1] last = {-1}> {
            image = Transpose<perm = [0, 3, 1, 2]>(x)
            kernel = Transpose<perm = [3, 2, 0, 1]>(filter)
            c = Conv<pads = [1, 1, 1, 1]>(image, kernel)  r = Relu(c)
            small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
            large = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
                (small, , two)
            again = Conv<pads = [1, 1, 1, 1]>(large, kernel)
            pixels = Transpose<perm = [0, 2, 3, 1]>(again)  t = Reshape(pixels, tokens)
            n = LayerNormalization(t, scale, shift)
            q0 = MatMul(n, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
            k0 = MatMul(n, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
            v0 = MatMul(n, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
            low = Slice(q, start, half, last)  high = Slice(q, half, end, last)
            negated = Neg(high)  turned = Concat<axis = -1>(negated, low)
            a = Mul(q, cos)  b = Mul(turned, sin)  rotated = Add(a, b)
            scores = MatMul(rotated, k)  p = Softmax(scores)  mixed = MatMul(p, v)
            joined = Transpose<perm = [0, 2, 1, 3]>(mixed)  h = Reshape(joined, tokens)
            g = MatMul(h, gate)  s = Sigmoid(g)  silu = Mul(g, s)
            u = MatMul(h, up)  y = Mul(silu, u)
        }""")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in WEIGHTS.items())
    onnx.save(model, path)


def save_graph_def(path):
    with tf.Graph().as_default() as graph:
        w = {name: tf.constant(value, name=name) for name, value in WEIGHTS.items()}
        x = tf.compat.v1.placeholder(tf.float32, X.shape, "x")
        x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, w["filter"], 1, "SAME")), 2, 2, "VALID")
        x = tf.compat.v1.image.resize_nearest_neighbor(x, (12, 12))
        x = tf.reshape(tf.nn.conv2d(x, w["filter"], 1, "SAME"), (1, 144, 16))
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        x = tf.nn.batch_normalization(x, mean, variance, w["shift"], w["scale"], 1e-5)
        q, k, v = (
            tf.transpose(tf.reshape(x @ w[name], (1, 144, 2, 8)), (0, 2, 1, 3))
            for name in ("wq", "wk", "wv")
        )
        q = q * w["cos"] + tf.concat([-q[..., 4:], q[..., :4]], -1) * w["sin"]
        x = tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v
        x = tf.reshape(tf.transpose(x, (0, 2, 1, 3)), (1, 144, 16))
        gate = x @ w["gate"]
        tf.identity(gate * tf.sigmoid(gate) * (x @ w["up"]), name="y")
    path.write_bytes(graph.as_graph_def().SerializeToString())


def save_layers(path):
    """Two small dense layers, which become a chain."""
    if path.suffix == ".pb":
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, X.shape, "x")
            tf.identity(
                tf.nn.relu(x @ WEIGHTS["up"] + WEIGHTS["shift"]) @ WEIGHTS["gate"], name="y"
            )
        path.write_bytes(graph.as_graph_def().SerializeToString())
        return
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        layers (float[1,12,12,16] x) => (float[1,12,12,16] y) {
            p = MatMul(x, up)  q = Add(p, shift)  h = Relu(q)  y = MatMul(h, gate)
        }""")
    names = ("up", "shift", "gate")
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHTS[name], name) for name in names)
    onnx.save(model, path)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    answers = {"x": X}
    with TemporaryDirectory() as scratch:
        for suffix, save in ((".onnx", save_onnx), (".pb", save_graph_def)):
            save(original := Path(scratch, "original" + suffix))
            answers.setdefault("original", answer(original, X))
            # Among all the passes, this one would leave such small layers to the host.
            annc_opt.optimize(original, half := original.with_stem("half"), passes=["layout_conv"])
            for precision in ("f32", "int16", "int8"):
                model = folder / (precision + suffix)
                annc_opt.optimize(half, model, passes=["all"], precision=precision)
                model.with_name(f"{model.name}.annc-report.json").unlink()
                answers[model.name] = answer(model, X)
            save_layers(original)
            annc_opt.optimize(original, model := folder / f"chain{suffix}", passes=["all"])
            model.with_name(f"{model.name}.annc-report.json").unlink()
            answers[model.name] = answer(original, X)
    np.savez(folder / "answers.npz", **answers)

"""Chains of like 3x3 layers in ONNX Runtime beside OpenVINO, and the same on larger images."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import annc_opt
from benchmarks import convnets, hosts
from benchmarks.builders import OnnxBuilder
from benchmarks.timing import race
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.window import Window

LAYERS = 6
# (side, channels): the stages of ResNet, and of detectors and VGG.
SHAPES = (
    (56, 64),
    (28, 128),
    (14, 256),
    (7, 512),
    (80, 128),
    (40, 256),
    (20, 128),
    (28, 512),
    (14, 512),
)
# (channels, sides): a usual area, and about ten times that.
GROWING = ((64, (56, 177)), (128, (28, 88)), (256, (14, 44)))


def _save_chain(side: int, channels: int, path: Path) -> Path:
    builder, y = OnnxBuilder(use_gemm=False), "x"
    for _ in range(LAYERS):
        w = builder.normal((channels, channels, 3, 3), (2 / 9 / channels) ** 0.5)
        y = builder.relu(builder.op("Conv", y, w, builder.normal((channels,), 0.1), pads=[1] * 4))
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, channels, side, side))]
        for name in ("x", y)
    )
    graph = helper.make_graph(builder.nodes, "chain", *ends, builder.initializers)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def _measure(side: int, channels: int, threads: int, folder: Path) -> dict:
    model, optimized = _save_chain(side, channels, folder / "chain.onnx"), folder / "packed.onnx"
    report = annc_opt.optimize(model, optimized, passes=["layout_conv"], force=True)
    if report["summary"]["packed"] != LAYERS:
        raise RuntimeError(f"not every layer of {side}x{side}x{channels} was packed")
    x = np.random.default_rng(0).standard_normal((1, channels, side, side), np.float32)
    sessions = {
        "ort": hosts.open_session(model, hosts.session_options(threads)),
        "ours": hosts.our_session(optimized, threads),
    }
    expected, got = (session.run(None, {"x": x})[0] for session in sessions.values())
    calls = {host: hosts.bound_call(session, {"x": x}) for host, session in sessions.items()}
    calls["openvino"] = hosts.openvino_call(model, {"x": x}, threads)
    layer = Conv(Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)), channels, channels)
    tiling = layer.tiling((1, side, side, channels))
    return {
        "side": side,
        "channels": channels,
        "form": tiling.form,
        "buffer_bytes": tiling.buffer_bytes,
        "error": convnets.error(got, expected),
        "seconds": race(calls, threads, 13, turn=0.01),
    }


def run(threads: int, folder: Path) -> Iterator[dict]:
    for side, channels in SHAPES:
        yield {"grows": False, **_measure(side, channels, threads, folder)}
    for channels, sides in GROWING:
        for side in sides:
            yield {"grows": True, **_measure(side, channels, threads, folder)}

"""What `annc-opt inspect` predicts for `all`, beside what `annc-opt bench` then measures."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from annc_opt import formats, optimize
from annc_opt.measure.bench import BenchOptions, bench
from annc_opt.measure.inspection import InspectOptions, inspect
from annc_opt.measure.sample import SampleOptions
from annc_opt.progress import Observer
from benchmarks import convnets, models

PRECISIONS = ("f32", "bf16", "int8")
ROWS = (1, 512)

# A label, the original, and a request for each batch size or token count.
Subject = tuple[str, Path, dict[int, dict[str, np.ndarray]]]


def _subjects(folder: Path) -> Iterator[Subject]:
    for name, sizes in (("DLRM", ROWS), ("Wide & Deep", ROWS), (models.MINILM, models.TOKENS)):
        requests = {size: models.inputs(name, size) for size in sizes}
        yield name, models.save_onnx(name, folder / f"{name}.onnx"), requests
    yield "ResNet-18", models.exported("resnet18"), {1: convnets.example("resnet18")}
    requests = {size: models.inputs("two-tower", size) for size in ROWS}
    yield "two-tower, TensorFlow", models.save_tensorflow("two-tower", folder / "tower"), requests


def run(threads: int, folder: Path) -> Iterator[dict]:
    sampling = SampleOptions(folder / "inputs.npz")
    for name, path, requests in _subjects(folder):
        original = formats.locate(path)
        outputs = {precision: folder / f"{name} in {precision}" for precision in PRECISIONS}
        for precision, output in outputs.items():
            optimize(path, output, passes=["all"], precision=precision)
        for size, feeds in requests.items():
            np.savez(folder / "inputs.npz", **feeds)
            gains = inspect(original, InspectOptions(sampling), Observer())["summary"]["gains"]
            options = BenchOptions(sampling, seconds=0.5)
            timed = {
                precision: bench(original, formats.locate(output), options, Observer())
                for precision, output in outputs.items()
            }
            yield {
                "model": name,
                "size": size,
                "predicted": {precision: gains[precision] for precision in PRECISIONS},
                "measured": {precision: timed[precision]["lowest_speedup"] for precision in timed},
            }

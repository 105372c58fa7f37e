"""What `annc-opt inspect` predicts against what `annc-opt bench` measures, as a Markdown table.

python -m benchmarks.predictions [--hosts onnx tensorflow] [--models NAME ...]
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from annc_opt import formats, optimize
from annc_opt.measure.bench import BenchOptions, bench
from annc_opt.measure.inspection import InspectOptions, inspect
from annc_opt.measure.sample import SampleOptions
from annc_opt.progress import Observer
from benchmarks import models, networks

HOSTS = ("onnx", "tensorflow")
BATCHES = (1, 16, 512)


def compare(host: str, name: str, folder: Path) -> Iterator[tuple[int, float, float]]:
    """For each batch size or token count, the best gain predicted and the gain measured."""
    if host == "onnx":
        path = models.save_onnx(name, folder / "model.onnx")
    else:
        path = models.save_tensorflow(name, folder / "model")
    optimize(path, folder / "optimized")
    original, optimized = formats.locate(path), formats.locate(folder / "optimized")
    sampling = SampleOptions(folder / "inputs.npz")
    is_ranker = name in networks.RANKERS
    batches = BATCHES if is_ranker else (1,)
    for size in (max(BATCHES),) if is_ranker else models.TOKENS:
        np.savez(folder / "inputs.npz", **models.inputs(name, size))
        timed = bench(original, optimized, BenchOptions(sampling, batches, seconds=0.5), Observer())
        for case in timed["cases"]:
            summary = inspect(original, InspectOptions(sampling, case["batch"]), Observer())[
                "summary"
            ]
            yield case["batch"] if is_ranker else size, summary["best_gain"], case["speedup"]


def main() -> None:
    names = [*networks.NETWORKS, models.MINILM]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    options = parser.parse_args()

    print("| Host | Model | Batch or tokens | Predicted | Measured |\n|---|---|---|---|---|")
    ratios = []
    for host in options.hosts:
        for name in options.models:
            if (host, name) == ("tensorflow", models.MINILM):
                continue
            with tempfile.TemporaryDirectory() as folder:
                for size, predicted, measured in compare(host, name, Path(folder)):
                    print(f"| {host} | {name} | {size} | {predicted:.2f}× | {measured:.2f}× |")
                    ratios.append(predicted / measured)
    mean = statistics.geometric_mean(ratios)
    print(
        f"\nPredicted over measured: {mean:.2f} on average, {min(ratios):.2f} to {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()

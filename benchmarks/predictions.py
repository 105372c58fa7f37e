"""What `annc-opt inspect` predicts against what `annc-opt bench` measures, as a Markdown table.

python -m benchmarks.predictions [--models NAME ...] [--precisions P ...] [--keep FOLDER]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from annc_opt import formats, optimize
from annc_opt.measure.bench import BenchOptions, bench
from annc_opt.measure.inspection import InspectOptions, inspect
from annc_opt.measure.sample import SampleOptions
from annc_opt.progress import Observer
from benchmarks import convnets, models, networks

CONVNET = "resnet18"
IN_TENSORFLOW = " in TensorFlow"
# For each model, its batch sizes or token counts.
CASES = {
    **dict.fromkeys(networks.RANKERS, (1, 512)),
    **dict.fromkeys((name + IN_TENSORFLOW for name in networks.RANKERS), (1, 512)),
    models.MINILM: models.TOKENS,
    CONVNET: (1,),
}


def save(name: str, folder: Path) -> Path:
    """Write the original model, unless an earlier run has left it there."""
    path = folder / ("model" if name.endswith(IN_TENSORFLOW) else "model.onnx")
    if path.exists():
        return path
    if name == CONVNET:
        return convnets.save(name, path)
    writer = models.save_tensorflow if name.endswith(IN_TENSORFLOW) else models.save_onnx
    return writer(name.removesuffix(IN_TENSORFLOW), path)


def compare(name: str, size: int, precisions: list[str], folder: Path) -> list[tuple[float, float]]:
    """For each precision, the gain that is predicted for `all` and the gain that is measured."""
    original = formats.locate(save(name, folder))
    plain = name.removesuffix(IN_TENSORFLOW)
    feed = convnets.example(name) if name == CONVNET else models.inputs(plain, size)
    np.savez(folder / "inputs.npz", **feed)
    sampling = SampleOptions(folder / "inputs.npz")
    gains = inspect(original, InspectOptions(sampling), Observer())["summary"]["gains"]
    pairs = []
    for precision in precisions:
        if not (folder / precision).exists():
            optimize(original.path, folder / precision, passes=["all"], precision=precision)
        optimized = formats.locate(folder / precision)
        timed = bench(original, optimized, BenchOptions(sampling, seconds=0.5), Observer())
        pairs.append((gains[precision], timed["lowest_speedup"]))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--precisions", nargs="+", default=["f32", "int16", "int8"])
    parser.add_argument("--keep", type=Path, help="where to keep the models for another run")
    options = parser.parse_args()

    print(f"| Model | Batch or tokens | {' | '.join(f'`{p}`' for p in options.precisions)} |")
    print("|---" * (2 + len(options.precisions)) + "|")
    ratios = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.models:
            folder = (options.keep or Path(temporary)) / name
            folder.mkdir(parents=True, exist_ok=True)
            for size in CASES[name]:
                pairs = compare(name, size, options.precisions, folder)
                cells = (f"{predicted:.2f}, {measured:.2f}" for predicted, measured in pairs)
                print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)
                ratios += (predicted / measured for predicted, measured in pairs)
    mean = statistics.geometric_mean(ratios)
    print(
        f"\nPredicted over measured: {mean:.2f} on average, {min(ratios):.2f} to {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()

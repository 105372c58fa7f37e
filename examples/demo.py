"""Optimize a ranker, a CNN and a transformer, then run each in its stock host on KPGEMM.

python examples/demo.py [FOLDER]

The models stay in FOLDER, build/demo by default. Each step is a command that you can run yourself.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from rich import box
from rich.console import Console
from rich.table import Table

console = Console(highlight=False)


def annc_opt(*args: object, capture: bool = False) -> Any:
    words = [str(arg) for arg in args]
    console.print(f"$ annc-opt {shlex.join(words)}", style="cyan", markup=False, soft_wrap=True)
    command = [sys.executable, "-P", "-m", "annc_opt", *words]
    result = subprocess.run(command, stdout=subprocess.PIPE if capture else None, check=False)
    if result.returncode:
        sys.exit(result.returncode)
    return json.loads(result.stdout) if capture else None


def export_ranker(folder: Path) -> Path:
    import keras_ranker

    keras_ranker.export(folder / "ranker")
    np.savez(folder / "ranker.npz", **keras_ranker.candidates(32))
    return folder / "ranker"


def download_transformer(folder: Path) -> Path:
    tokens = np.random.default_rng(0).integers(1000, 30_000, (4, 128))
    np.savez(
        folder / "transformer.npz",
        input_ids=tokens,
        attention_mask=np.ones_like(tokens),
        token_type_ids=np.zeros_like(tokens),
    )
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def export_cnn(folder: Path) -> Path:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    x = image = keras.Input((64, 64, 3), name="image")
    for width in (64, 128, 256):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.MaxPooling2D()(x)
    scores = layers.Dense(10)(layers.GlobalAveragePooling2D()(x))
    keras.Model(image, scores).export(str(folder / "cnn"), verbose=False)
    np.savez(folder / "cnn.npz", image=np.random.default_rng(0).random((4, 64, 64, 3), np.float32))
    return folder / "cnn"


def optimize_and_time(
    name: str, model: Path, precision: str, batches: str, folder: Path, table: Table
) -> None:
    inputs, optimized = ("--inputs", folder / f"{name}.npz"), folder / f"{name}-{precision}"
    annc_opt("-I", model, "-O", optimized, "all", "--precision", precision, "--check", *inputs)
    options = ("--batch", batches, "--seconds", 1, "--json")
    timing = annc_opt("bench", model, optimized, *inputs, *options, capture=True)
    check = json.loads((optimized / "annc-report.json").read_text())["check"]
    for case in timing["cases"]:
        times = (case[side]["p50_seconds"] for side in ("original", "optimized"))
        table.add_row(
            name,
            timing["host"],
            precision,
            str(case["batch"]),
            *(f"{seconds * 1e3:.3g} ms" for seconds in times),
            f"{case['speedup']:.2f}×",
            f"{max(output['error'] for output in check['outputs']):.0e}",
        )


def main(folder: Path) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    folder.mkdir(parents=True, exist_ok=True)
    table = Table("Model", "Host", "Mode", box=box.SIMPLE_HEAD, collapse_padding=True)
    for header in ("Batch", "Original", "KPGEMM", "Speed-up", "Error"):
        table.add_column(header, justify="right")

    console.rule("ranker: Keras 3, with string features and embedding tables")
    optimize_and_time("ranker", export_ranker(folder), "f32", "1,32", folder, table)
    console.rule("cnn: Keras 3, six 3×3 convolutions with random weights, on 64×64 images")
    optimize_and_time("cnn", export_cnn(folder), "int8", "1,4", folder, table)
    console.rule("transformer: all-MiniLM-L6-v2 from Hugging Face, on 128 random tokens")
    optimize_and_time("transformer", download_transformer(folder), "int8", "1,4", folder, table)

    console.rule("Side by side")
    console.print(table)
    console.print("Times are medians on one thread, taken in turns.")
    console.print("Errors are shares of the largest output.")
    console.print("To serve an optimized model this way: export ANNC_FLAGS=--layout-matmul")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))

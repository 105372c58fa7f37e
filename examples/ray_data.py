"""Score a Parquet data set with an optimized ONNX model on Ray Data.

python examples/ray_data.py MODEL.onnx INPUT OUTPUT

The model takes one float32 input of shape (batch, features), from the column `features`, which the
output has `score` in place of. Every node must see all three paths.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import ray


class Scorer:
    def __init__(self, model: str, cpus: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cpus  # or each worker starts a thread for every core
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        (self.input,) = self.session.get_inputs()

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        features = np.stack(batch.pop("features"), dtype=np.float32)
        return {**batch, "score": self.session.run(None, {self.input.name: features})[0]}


def score(rows: ray.data.Dataset, model: Path, workers: int = 2, cpus: int = 1) -> ray.data.Dataset:
    return rows.map_batches(
        Scorer,
        fn_constructor_args=(str(model.resolve()), cpus),
        batch_size=256,
        # A pool that may shrink leaves a small cluster a CPU for reading and writing.
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers),
        num_cpus=cpus,
        runtime_env={"env_vars": {"ANNC_FLAGS": "--layout-matmul"}},
    )


if __name__ == "__main__":
    model, source, destination = sys.argv[1:]
    score(ray.data.read_parquet(source), Path(model)).write_parquet(destination)

"""Serve an optimized ONNX model with Ray Serve, from replicas that batch their requests.

python examples/ray_serve.py MODEL.onnx
curl localhost:8000 --json '[0.5, 1.5, ...]'

The model takes one float32 input of shape (batch, features). Every node must see it at this path.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse


@serve.deployment(max_ongoing_requests=64)
class Scorer:
    def __init__(self, model: str, cpus: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cpus  # or each replica starts a thread for every core
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        (self.input,) = self.session.get_inputs()

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.002)
    async def score(self, rows: list[np.ndarray]) -> list[list[float]]:
        return self.session.run(None, {self.input.name: np.stack(rows)})[0].tolist()

    async def __call__(self, request: Request) -> JSONResponse:
        # A bad row must fail here, alone, and not with the rest of its batch.
        try:
            row = np.array(await request.json(), np.float32).reshape(self.input.shape[1])
        except (TypeError, ValueError):
            return JSONResponse({"error": f"send a list of {self.input.shape[1]} numbers"}, 400)
        return JSONResponse(await self.score(row))


def application(model: Path, replicas: int = 2, cpus: int = 1) -> serve.Application:
    actor = {"num_cpus": cpus, "runtime_env": {"env_vars": {"ANNC_FLAGS": "--layout-matmul"}}}
    scorer = Scorer.options(num_replicas=replicas, ray_actor_options=actor)
    return scorer.bind(str(model.resolve()), cpus)


if __name__ == "__main__":
    serve.run(application(Path(sys.argv[1])), blocking=True)

"""Runs one suite in this process, and prints each result as a line of JSON."""

import importlib
import json
import sys
import tempfile
from pathlib import Path

from threadpoolctl import threadpool_limits


def main(suite: str, threads: int, *models: str) -> None:
    module = importlib.import_module(f"benchmarks.{suite}")
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(threads, user_api="blas"):
        for result in module.run(threads, Path(folder), *models):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])

"""Runs models of one suite in this process, and prints each one's cases as a line of JSON."""

import json
import os
import sys
import time
import traceback

from threadpoolctl import threadpool_limits

from benchmarks import suites


def main(suite: str, threads: int, models: list[str]) -> None:
    # Libraries print too, some from C, so the results get a copy of stdout to themselves.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    subjects = suites.subjects(suite)
    for model in models:
        start, labels = time.monotonic(), {"suite": suite, "model": model, "threads": threads}
        try:
            with threadpool_limits(threads, user_api="blas"):
                cases = [labels | case for case in subjects[model]().measure(threads)]
        except Exception:  # one broken model must not cost the results of the others
            traceback.print_exc()
            continue
        print(json.dumps(cases), file=results, flush=True)
        print(f"{suite}, {model}, threads: {threads}: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])

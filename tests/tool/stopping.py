"""`stopping.py SIGNAL START RUNS CWD ARGS...` stops annc-opt before each step of its publishing.

Run N works in RUNS/N, a copy of the folder START, and gets the signal before its Nth step. The last
run is the one that had no step left.
"""

import itertools
import os
import shutil
import sys
from pathlib import Path

import annc_opt.formats.onnx.model  # noqa: F401 (once, not in each run)
from annc_opt.cli import main

STEPS = {"os.rename", "os.remove", "os.symlink"}


def run_until(step, number, args):
    steps = itertools.count()

    def audit(event, _):
        if event in STEPS and next(steps) == step:
            os.kill(os.getpid(), number)

    sys.addaudithook(audit)
    main(args)


if __name__ == "__main__":
    number, start, runs, cwd, *args = sys.argv[1:]
    for step in itertools.count():
        os.chdir(shutil.copytree(start, Path(runs, str(step))) / cwd)
        if not (child := os.fork()):
            try:
                run_until(step, int(number), args)
            except SystemExit as stop:
                os._exit(stop.code)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (-int(number), 128 + int(number)):
            sys.exit(status)

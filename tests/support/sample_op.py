"""Builds a binding around the op of tests/c/sample_kind.c, and says what that op computes."""

import subprocess
from pathlib import Path

import numpy as np

SOURCES = Path(__file__).parents[2] / "kpgemm/csrc"
OUTPUTS = 20
SPEC = f"v3,op=sample,outputs={OUTPUTS}"


def build(library, *arguments):
    """`arguments` are the binding's sources and flags."""
    core = [*SOURCES.glob("base/*.c"), "ops/op.c", "ops/tags.c", "formats/format.c"]
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-I.", "-Iinclude"]
    kinds = Path(__file__).parents[1] / "c/sample_kind.c"
    subprocess.run(["cc", *flags, *core, kinds, *arguments, "-o", library], cwd=SOURCES, check=True)
    return library


def inputs(count):
    rng = np.random.default_rng(count)
    x = rng.integers(-9, 9, (7, OUTPUTS)).astype(np.float32)
    return x, rng.integers(7, size=count, dtype=np.int32), rng.integers(-9, 9, OUTPUTS) << 32


def assert_right(outputs, x, picks, shifts):
    assert len(outputs) == OUTPUTS
    for i, output in enumerate(outputs):
        expected = (x[picks, : i + 1] + (shifts[i] >> 32) + i).astype(np.float32)
        np.testing.assert_array_equal(output, expected, strict=True)

"""Builds the C tests as released, under sanitizers, and for CPUs that this machine is not."""

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from gemm.arrays import machine_isas

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parents[1] / "c"
SANITIZED = ["-DCMAKE_BUILD_TYPE=MinSizeRel", "-DSANITIZERS=address,undefined"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64")


def run(*command, isa=""):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "KPGEMM_ISA": isa}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(folder, *options):
    run("cmake", "-S", SOURCE, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder)


def check(folder, isa, *, effort, step, runner=(), forced=True):
    """Runs every C test; `step` is the gap between the floats that activations are tried on."""
    tests = [
        ("test_api",),
        ("test_activations", str(step)),
        ("test_attention", str(effort)),
        ("test_conv", str(effort)),
        ("test_conv_transposed", str(effort)),
        ("test_images",),
        ("test_rowwise",),
        ("test_products", str(effort)),
        ("test_staged", str(effort)),
    ]
    reports = ""
    for name, *arguments in tests:
        report = run(*runner, folder / name, *arguments, isa=isa if forced else "")
        assert report.startswith(f"{isa}:")
        reports += report
    return reports


def test_as_released(tmp_path):
    build(tmp_path, "-DCMAKE_BUILD_TYPE=Release")
    for isa in machine_isas():
        check(tmp_path, isa, effort=24, step=499)
    # These do not depend on the kernels, and whole layers are slow on the portable ones.
    assert "sharing ok" in run(tmp_path / "test_sharing")
    assert "pool ok" in run(tmp_path / "test_ort_pool")


def test_under_sanitizers(tmp_path):
    build(tmp_path, *SANITIZED)
    for isa in machine_isas():
        check(tmp_path, isa, effort=2, step=100_003)


@on_x86
def test_avx512_with_emulated_intrinsics(tmp_path):
    build(tmp_path, "-DCMAKE_BUILD_TYPE=MinSizeRel", "-DEMULATED_AVX512=ON")
    report = check(tmp_path, "avx512", effort=4, step=20_011, forced=False)
    for kernel in ("bf16 dot", "VNNI+int8", "VNNI+int16", "AVX-512 pairs+int8"):
        assert kernel in report
    for precision in ("int8", "bf16", "f32-fast"):
        assert f"AMX+amx+{precision}" in report
    for arithmetic in ("amx+int8", "amx+bf16", "int8", "int16", "bf16"):
        assert f"attention+{arithmetic}" in report


@on_x86
@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs Debian's gcc-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_qemu(tmp_path):
    build(
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    for cpu, is_new in (("cortex-a53", False), ("max", True)):
        report = check(
            tmp_path, "neon", effort=2, step=50_021, runner=("qemu-aarch64", "-cpu", cpu)
        )
        assert "smlal+int8" in report
        for kernel in ("bf16 dot", "sdot+int8", "smmla+int8", "attention+int8", "attention+bf16"):
            assert (kernel in report) == is_new

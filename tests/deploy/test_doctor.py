"""`annc-opt doctor`. With the XLA extension built, it is tested in tf_runtime/test_xla.py."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import annc_opt_command

from annc_opt import doctor
from annc_opt.cli import COMMANDS
from annc_opt.doctor.trial import Reach, try_host
from kpgemm.shared import runtime
from kpgemm.shared.format import PRECISIONS


@pytest.mark.routing
def test_fresh_installation_is_told_its_next_steps(tmp_path):
    result = annc_opt_command("doctor", env={"KPGEMM_XLA_DIR": str(tmp_path)})
    assert result.returncode == 0, result.stdout
    assert re.search(rf"Kernel +{runtime.isa()}\n", result.stdout)
    assert "unset: routing is off" in result.stdout
    for host in ("ONNX Runtime", "TensorFlow"):
        assert re.search(rf"{host} \d\S+ +does not .* flag is set\n +export ANNC_", result.stdout)
    assert re.search(r"XLA \d\S+ +does not reach KPGEMM\n.*annc-opt build-xla", result.stdout)
    paths = re.findall(r"  (/.*)", result.stdout)
    assert [Path(path).is_file() for path in paths] == [True] * 4


def test_trial_reports_the_hosts_own_error():
    trial = try_host("onnxruntime", KPGEMM_ISA="abacus")
    assert not trial.reached
    assert "KPGEMM_ISA" in trial.error


def report_and_status():
    result = CliRunner().invoke(COMMANDS["doctor"], ["--json"], catch_exceptions=False)
    return json.loads(result.stdout), result.exit_code


@pytest.mark.parametrize(
    ("trial", "fix"),
    [(Reach(False), "kpgemm.onnxruntime.register"), (Reach(False, "it crashed"), "it crashed")],
)
def test_host_that_misses_kpgemm_fails_with_a_fix(monkeypatch, trial, fix):
    monkeypatch.setattr(doctor, "try_host", lambda _: trial)
    report, status = report_and_status()
    assert (status, report["ok"], report["hosts"]["onnxruntime"]["status"]) == (1, False, "failed")
    assert fix in report["hosts"]["onnxruntime"]["fix"]


def test_absent_host_is_no_fault(monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    report, status = report_and_status()
    assert status == 0
    assert report["hosts"]["tensorflow"]["status"] == "not installed"


def test_two_builds_of_onnxruntime_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "try_host", lambda _: Reach(True))
    assert report_and_status()[0]["warnings"] == []
    (record := tmp_path / "onnxruntime_gpu-1.22.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.22.0\n")
    (record / "top_level.txt").write_text("onnxruntime\n")
    monkeypatch.syspath_prepend(tmp_path)
    printed = " ".join(CliRunner().invoke(COMMANDS["doctor"]).stdout.split())
    assert "onnxruntime and onnxruntime-gpu have overwritten each other's files" in printed
    assert "-y onnxruntime && pip install --force-reinstall --no-deps onnxruntime-gpu" in printed


def test_each_precision_has_its_kernel(monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    kernels = report_and_status()[0]["cpu"]["kernels"]
    assert tuple(kernels) == PRECISIONS
    assert kernels["int8"] != kernels["f32"]
    printed = CliRunner().invoke(COMMANDS["doctor"]).stdout
    assert re.search(rf"  int8 +{re.escape(kernels['int8'])}\n", printed)


@pytest.mark.parametrize(
    ("features", "kernel", "amx"),
    [("avx2", "plain", "absent"), ("amx_int8", "plain", "unused"), ("amx_int8", "AMX", "in use")],
)
def test_amx_is_reported(monkeypatch, tmp_path, features, kernel, amx):
    (tmp_path / "cpuinfo").write_text(f"flags : fpu {features}\n")
    monkeypatch.setattr(doctor, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(doctor, "_kernels", lambda: {"int8": kernel})
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    assert report_and_status()[0]["cpu"]["amx"] == amx

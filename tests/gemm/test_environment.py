from pathlib import Path

import pytest
from gemm.arrays import machine_isas
from support import parse_trace, python

from kpgemm import _native
from kpgemm.shared import ops, runtime
from kpgemm.shared.format import ACTIVATIONS, PRECISIONS, Format
from kpgemm.shared.ops.matmul import Op

PRODUCTS = """
import kpgemm, numpy as np
w = np.ones((3, 5), "f")
np.ones((4, 2, 3), "f") @ kpgemm.pack_rhs(w)
kpgemm.pack_lhs(w) @ np.ones((5, 7), "f")
np.ones((1, 3), "f") @ kpgemm.pack_rhs(w, precision="bf16")
"""


@pytest.mark.parametrize("isa", ["", *machine_isas()])
def test_trace_names_the_kernel_and_the_shape(isa):
    result = python("-c", PRODUCTS, env={"KPGEMM_VERBOSE": "1", "KPGEMM_ISA": isa})
    isa = isa or machine_isas()[0]
    assert [(c.host, c.isa, c.layout, c.m, c.k, c.n) for c in parse_trace(result.stderr)] == [
        ("numpy", isa, "kn4", 8, 3, 5),
        ("numpy", isa, "k4m4", 3, 5, 7),
        ("numpy", f"{isa}+bf16-weights", "kn16", 1, 3, 5),
    ]


def test_nothing_is_printed_unasked():
    result = python("-c", PRODUCTS, env={"KPGEMM_VERBOSE": "0"})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("isa", sorted({"avx512", "neon", "sse9"} - set(machine_isas())))
def test_an_instruction_set_that_is_missing_is_an_error(isa):
    result = python("-c", PRODUCTS, env={"KPGEMM_ISA": isa})
    assert result.returncode == 1
    assert "RuntimeError: KPGEMM_ISA must be" in result.stderr


@pytest.mark.parametrize("isa", machine_isas()[1:])
def test_the_other_instruction_sets_pass_too(isa):
    files = [Path(__file__).with_name(name) for name in ("test_matmul.py", "test_precision.py")]
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, env={"KPGEMM_ISA": isa})
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("text", "enabled", "ignored"),
    [
        ("", False, []),
        ("--layout-matmul", True, []),
        ("\t--gemm-opt\r\n", True, []),
        ("--layout-matmul=true", True, []),
        ("--gemm-opt=1 --graph-opt", True, ["--graph-opt"]),
        ("--layout-matmul --layout-matmul=0", False, []),
        ("--layout-matmul=false --gemm-opt", False, []),
        ("--gemm-opt=false --layout-matmul", True, []),
        ("--layout-matmul=maybe", False, ["--layout-matmul=maybe"]),
        ("--layout-matmuls x--gemm-opt é", False, ["--layout-matmuls", "x--gemm-opt", "é"]),
    ],
)
def test_flags(text, enabled, ignored):
    assert runtime.parse_flags(text) == (enabled, ignored)


def test_an_unknown_flag_draws_one_warning():
    script = "from kpgemm.shared.runtime import routing_enabled as on; print(on(), on())"
    result = python("-c", script, env={"ANNC_FLAGS": "--graph-opt --gemm-opt"})
    assert result.stdout == "True True\n"
    assert result.stderr.count("--graph-opt") == 1


def test_python_and_c_read_the_same_tags():
    for precision in PRECISIONS:
        for activation in ACTIVATIONS:
            op = Op(Format("kn16", 3, 5, precision, (2, 1)), True, True, True, activation)
            assert ops.parse(op.tags) == op
            assert _native.parse_op("kn16", None, op.spec)


@pytest.mark.parametrize(
    ("layout", "spec"),
    [
        ("kn4", "v3,k=3,n=5,precision=f32"),
        ("kn4", "v2,k=3,n=5,precision=f32"),
        ("kn4", "v2,precision=f32,stack=2"),
        ("kn8", "v1,k=3,n=5,precision=f32"),
        ("kn4", "v1,k=3,n=5,precision=bf16"),
        ("kn4", "v1,k=-3,n=5,precision=f32"),
        ("kn4", "v1,k=3,n=5,precision=f32,biased"),
        ("kn4", "v1,k=3,n=5,precision=f32,activation=elu"),
        ("kn4", "v1,k=3,n=5,precision=f32,stack="),
    ],
)
def test_python_and_c_refuse_the_same_tags(layout, spec):
    with pytest.raises(ValueError, match=r"tag|layout|activation"):
        ops.parse({"rhs_format": layout, "spec": spec})
    with pytest.raises(ValueError, match=r"tag|layout|activation"):
        _native.parse_op(layout, None, spec)

"""Our declarations of ONNX Runtime's C API against the real header, which `make test` fetches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BINDING = Path(__file__).parents[2] / "kpgemm/csrc/bindings/onnxruntime"
HEADERS = Path(sys.prefix, "host-headers")
INCLUDE = HEADERS / "include/onnxruntime/core/session"

pytestmark = pytest.mark.skipif(not HEADERS.exists(), reason="`make test` needs micromamba for it")


def run_c(folder, header, statements):
    source = folder / "probe.c"
    source.write_text(
        f'#include <stdbool.h>\n#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\n'
        f"int main(void) {{\n{statements}\n}}"
    )
    command = ["cc", f"-I{INCLUDE}", f"-I{BINDING}", source, "-o", folder / "probe"]
    subprocess.run(command, check=True)
    return subprocess.run([folder / "probe"], check=True, capture_output=True, text=True).stdout


def test_slots_have_the_right_positions_and_types(tmp_path):
    statements = """
        #define SLOT(position, result, name, ...) printf("%s %d\\n", #name, \\
            offsetof(OrtApi, name) == position * sizeof(void *) && __builtin_types_compatible_p( \\
                __typeof__(((OrtApi){0}).name), result (*)(__VA_ARGS__)));
        #include "ort_slots.inc"
    """
    verdicts = dict(map(str.split, run_c(tmp_path, "onnxruntime_c_api.h", statements).splitlines()))
    assert "CreateStatus" in verdicts
    assert verdicts == dict.fromkeys(verdicts, "1")


def test_enums_and_struct_fields_agree(tmp_path):
    ours = (BINDING / "ort_types.h").read_text()
    base, custom_op = ours.split("struct OrtCustomOp {")
    numbers = re.findall(r"(\w+) = \d+", ours)
    for struct, text in (("OrtApiBase", base), ("OrtCustomOp", custom_op)):
        numbers += [f"offsetof({struct}, {field})" for field in re.findall(r"\(\*(\w+)\)", text)]
    assert "offsetof(OrtCustomOp, InferOutputShapeFn)" in numbers
    statements = "\n".join(f'printf("{number} %d\\n", (int){number});' for number in numbers)
    real = run_c(tmp_path, "onnxruntime_c_api.h", statements)
    assert run_c(tmp_path, "ort_types.h", statements) == real

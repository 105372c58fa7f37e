"""What a user's programs do with a release. `record.py` and the tests run the same code.

It uses the public surface alone, so that it runs on any release.
"""

import contextlib
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import annc_opt
import kpgemm
from annc_opt.cli import main

RECORDED = sorted(folder.parent for folder in Path(__file__).parent.glob("*/surface.json"))


def eighths(*shape):
    """Values that every floating-point precision holds exactly."""
    return (np.arange(np.prod(shape)) * 7 % 11 - 5).reshape(shape).astype(np.float32) / 8


X = eighths(6, 15)
WEIGHTS = {
    "first": eighths(15, 19),
    "bias": eighths(19),
    "second": eighths(19, 15),
    "left": eighths(7, 6),
}
PRODUCTS = 3


def network(x, first, bias, second, left, relu=lambda x: np.maximum(x, 0)):
    """What every recorded model computes. It takes NumPy's arrays or TensorFlow's."""
    return left @ (relu(x @ first + bias) @ second + x)


def save_onnx(path, **options):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        network (float[6,15] x) => (float[7,15] y) {
            a = MatMul(x, first)  b = Add(a, bias)  c = Relu(b)
            d = MatMul(c, second)  e = Add(d, x)  y = MatMul(left, e)
        }""")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in WEIGHTS.items())
    onnx.save(model, path, **options)


def _save_command_inputs():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        tied (float[N,15] x) => (float[N,19] y, float[N,19] z) {
            a = MatMul(x, first)  b = Add(a, bias)  y = Relu(b)
            c = MatMul(y, second)  z = MatMul(c, first)
        }""")
    names = ("first", "bias", "second")
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHTS[name], name) for name in names)
    onnx.save(model, "model.onnx")
    np.savez("x.npz", x=X)


def annc_opt_main(*args):
    """The exit code and stdout of the command, run in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        try:
            main(list(args))
        except SystemExit as stop:
            return stop.code, stdout.getvalue()
    raise AssertionError("the command did not exit")


def flags(command):
    """The flags that the help of a command lists. Optimizing is the command ""."""
    _, text = annc_opt_main(*command.split(), "--help")
    listed = re.findall(r"(?m)^  (-[\w-]+)(?:, (-[\w-]+))?", text)
    return sorted(flag for pair in listed for flag in pair if flag)


def run_commands(lines):
    """Run each line in the working folder, and describe its exit code and its JSON."""
    _save_command_inputs()
    outcomes = {}
    for line in lines:
        code, stdout = annc_opt_main(*line.split())
        printed = json.loads(stdout) if "--json" in line else {}
        outcomes[line] = {"exit": code, "json": sorted(set(_facts(printed)))}
    return outcomes


# Programs branch on the values of these keys. For any other, only the type is promised.
_ENUMERATED = re.compile(r"\.(command|format|products\[]\.status|passed)$")
_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "text",
    list: "list",
    dict: "object",
}


def _facts(value, path=""):
    yield path
    if _ENUMERATED.search(path):
        yield f"{path} = {value}"
    elif value is not None:
        yield f"{path}: {_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _facts(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from _facts(member, f"{path}[]")


def functions():
    """For each public function, its positional parameters in order and all their defaults."""
    modules = (annc_opt, kpgemm, kpgemm.onnxruntime, kpgemm.tensorflow)
    return {
        f"{module.__name__}.{name}": _parameters(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


def _parameters(function):
    every = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {
        "positional": [name for name, each in every.items() if each.kind != each.KEYWORD_ONLY],
        "defaults": {
            name: "required" if each.default is each.empty else repr(each.default)
            for name, each in every.items()
        },
    }

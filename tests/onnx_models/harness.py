"""Builds small models, and compares them with their optimized forms in ONNX Runtime."""

import contextlib
import importlib
import itertools
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper
from support import ROUTED, parse_trace, pipeline

from annc_opt.findings import Product, Skip
from annc_opt.formats.onnx import load
from annc_opt.formats.onnx.io import overrides

BATCHES = (1, 5)


HOST_RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def _loads(opset):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": {opset}]>
        main (float[1] x) => (float[1] y) {{ y = Neg(x) }}""")
    try:
        onnxruntime.InferenceSession(model.SerializeToString())
    except Exception:
        return False
    return True


NEWEST_OPSET = next(filter(_loads, range(onnx.defs.onnx_opset_version(), 0, -1)))


class HostError(Exception):
    pass


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def integers(*values):
    return np.array(values, np.int64)


def build(body, inputs="float[N,7] x", outputs="y", opset=17, ir=8, functions="", **weights):
    """A model from ONNX's text form. A weight is an array, or the shape of a random one."""
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir}, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>
        main ({inputs}) => ({results}) {{ {body} }} {functions}""")
    for seed, (name, weight) in enumerate(weights.items()):
        array = normal(*weight, seed=seed) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    if ir < 4:
        list_as_inputs(model)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
        for output, typed in zip(model.graph.output, inferred, strict=True):
            output.CopyFrom(typed)
    return model


def function(signature, body, opset=17):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {signature} {{ {body} }}\n'


def list_as_inputs(model):
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
    )


def dense(**options):
    return build("p = MatMul(x, w) q = Add(p, b) y = Relu(q)", w=(7, 5), b=(5,), **options)


def feeds_for(model, batches=BATCHES):
    """Random inputs for each batch size. Booleans alternate."""
    stored = {tensor.name for tensor in model.graph.initializer}
    feeds = [{} for _ in batches]
    for (turn, batch), (seed, declared) in itertools.product(
        enumerate(batches), enumerate(model.graph.input)
    ):
        kind = declared.type.tensor_type
        shape = [axis.dim_value if axis.HasField("dim_value") else batch for axis in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = turn % 2 if dtype.kind == "b" else normal(*shape, seed=100 + seed)
        if declared.name not in stored:
            feeds[turn][declared.name] = np.full(shape, values, dtype)
    return feeds


def run_stock(path, feeds, optimize=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    return [session.run(None, feed) for feed in feeds]


def assert_close(got, expected, tolerance=1e-5):
    """Each output of each run is within a share of its largest value."""
    for a, b in zip(itertools.chain(*got), itertools.chain(*expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest + 1e-6)


def unguarded(path):
    """The model without the nodes and placeholders that refuse overrides."""
    overrides.remove_guard(model := onnx.load(path))
    return model


def weights_of(path):
    return {t.name: numpy_helper.to_array(t) for t in unguarded(path).graph.initializer}


def is_valid(path):
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


class RoutedHost:
    """One long-lived ONNX Runtime process with ANNC_FLAGS set."""

    def __init__(self, log):
        with log.open("w") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, **ROUTED},
            )
        self._log = log.open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._log.close()

    def run(self, path, feeds, threads=1):
        """The outputs of each run, and all the KPGEMM calls."""
        pickle.dump((str(path), feeds, threads), self._process.stdin)
        self._process.stdin.flush()
        answer = pickle.load(self._process.stdout)
        calls = parse_trace(self._log.read())
        if isinstance(answer, str):
            raise HostError(answer)
        return answer, calls


@dataclass
class Optimized:
    source: Path
    path: Path
    findings: list
    stored: list

    @property
    def products(self):
        return [finding for finding in self.findings if isinstance(finding, Product)]

    @property
    def product(self):
        (only,) = self.products
        return only

    @property
    def reasons(self):
        return [finding.reason for finding in self.findings if isinstance(finding, Skip)]

    @property
    def ops(self):
        nodes = unguarded(self.path).graph.node
        return ["Call" if node.domain == "kpgemm" else node.op_type for node in nodes]


class Bench:
    def __init__(self, folder, routed):
        self.routed = routed
        self._paths = (folder / str(number) / "model.onnx" for number in itertools.count())

    def new_path(self):
        path = next(self._paths)
        path.parent.mkdir()
        return path

    def save(self, model, **options):
        if isinstance(model, Path):
            return model
        onnx.save(model, path := self.new_path(), **options)
        return path

    def optimize(self, model, **options):
        source, path = self.save(model), self.new_path()
        return Optimized(source, path, *pipeline.optimize(source, path, **options))

    def unpack(self, path):
        loaded = load(path)
        loaded.unpack()
        loaded.save(plain := self.new_path(), lambda done, total: None)
        return plain

    def check(self, model, calls=1, feeds=None, tolerance=1e-5, oracle=None, **options):
        """Optimize, then compare with the flag on, with it off, and after unpacking.

        `calls` is the number of KPGEMM calls in each run; None asks only for some if any product
        was packed. `oracle` stands in for an original that ONNX Runtime cannot load.
        """
        result = self.optimize(model, **options)
        feeds = feeds or feeds_for(onnx.load(result.source))
        expected = run_stock(oracle or result.source, feeds, optimize=False)
        answers, traced = self.routed.run(result.path, feeds)
        if calls is None:
            assert bool(traced) == bool(result.products)
        else:
            assert len(traced) == len(feeds) * calls
        assert {call.host for call in traced} <= {"onnxruntime"}
        assert_close(answers, expected, tolerance)
        assert_close(run_stock(result.path, feeds), expected, tolerance)

        plain = self.unpack(result.path)
        assert b"kpgemm" not in onnx.load(plain, load_external_data=False).SerializeToString()
        assert_close(run_stock(plain, feeds), expected, tolerance)
        if is_valid(result.source):
            onnx.checker.check_model(result.path, full_check=True)
            onnx.checker.check_model(plain, full_check=True)
        again = self.optimize(result.path, **options)
        assert again.path.read_bytes() == result.path.read_bytes()
        return result


def node_cases(*ops):
    """ONNX's own tests of these ops. Importing an op's module collects them, and no other op's."""
    for op in ops:
        importlib.import_module(f"onnx.backend.test.case.node.{op}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    single = (case for case in cases if len(case.model.graph.node) == 1)
    return [case for case in single if case.model.graph.node[0].op_type.lower() in ops]

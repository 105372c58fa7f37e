"""What runs inside a Host. Arguments and results are plain Python and NumPy."""

import ctypes
import os
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import numpy as np
import tensorflow as tf
from click.testing import CliRunner
from support import sample_op
from tensorflow.python.eager.context import collect_graphs
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from annc_opt.cli import COMMANDS
from annc_opt.formats.tensorflow.ops import body, call

tf.config.threading.set_intra_op_parallelism_threads(3)
tf.get_logger().setLevel("ERROR")


def _graph(op, tamper):
    """The op's nodes, on the inputs input0, input1 and so on, which the importer supplies."""
    names = [f"input{i}" for i in range(len(op.inputs))]
    graph = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    graph.node.extend(call.call_nodes("y", op, names))
    function, *called = body.functions(op).values()
    if tamper:
        function.signature.name += f"_tampered{uuid4().hex}"
        graph.node[-1].attr["f"].func.name = function.signature.name
    for node in (graph.node[-1], function.node_def[-1]):
        for name, value in tamper.items():
            if value is None:
                del node.attr[name]
            elif node.op == "PartitionedCall" or name.startswith("_"):
                node.attr[name].s = value
    graph.library.function.extend([function, *called])
    return graph


def _golden_graph(op):
    """As `_graph`, in format version 2, which nothing writes any more."""
    archive = Path(__file__).with_name("golden") / "v2.zip"
    member = zipfile.Path(archive, f"{op.format.layout},{op.spec}.pb")
    return tf.compat.v1.GraphDef.FromString(member.read_bytes())


def _import_functions(graph):
    """Unlike a plain tf.function, this makes an imported graph's functions known to the runtime."""
    library = tf.compat.v1.GraphDef(library=graph.library)
    tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(library), [])


class Layer(tf.Module):
    """A case's op as a function of x, with its other inputs in variables or frozen."""

    def __init__(self, case, frozen=False, tamper=None):
        weight, *others = case.constants
        values = [tf.bitcast(weight, case.op.format.element), *map(tf.constant, others)]
        self.inputs = values if frozen else [tf.Variable(value) for value in values]
        graph = _golden_graph(case.op) if case.compact else _graph(case.op, tamper or {})
        _import_functions(graph)

        def apply(x):
            # A frozen input becomes a Const node, where a captured tensor would be an argument.
            inputs = [tf.constant(value.numpy()) for value in values] if frozen else self.inputs
            feeds = {f"input{i}": tf.convert_to_tensor(v) for i, v in enumerate([x, *inputs])}
            return tf.graph_util.import_graph_def(graph, feeds, ["y:0"])[0]

        self.apply = apply


def _function(function, jit=False, **options):
    return tf.function(function, jit_compile=jit, autograph=False, **options)


def _reloaded(layer, rank, jit=False):
    spec = tf.TensorSpec([None] * rank, name="x")
    layer.serve = _function(layer.apply, jit, input_signature=[spec])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(layer, folder, layer.serve)
        return tf.saved_model.load(folder)


def run(case, x=None, jit=False, **options):
    x = tf.constant(case.x if x is None else x)
    spec = tf.TensorSpec(None)
    return _function(Layer(case, **options).apply, jit, input_signature=[spec])(x).numpy()


def run_op(op, inputs, jit=False):
    """Run any tagged op on arguments whose sizes are not known while tracing."""
    graph = _graph(op, {})
    _import_functions(graph)

    def apply(*tensors):
        feeds = {f"input{i}": tensor for i, tensor in enumerate(tensors)}
        return tf.graph_util.import_graph_def(graph, feeds, ["y:0"])[0]

    specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in inputs]
    return _function(apply, jit, input_signature=specs)(*inputs).numpy()


def static_shape(case, x_shape):
    function = _function(Layer(case).apply)
    return function.get_concrete_function(tf.TensorSpec(x_shape)).output_shapes.as_list()


def optimized_hlo(case, **options):
    function = _function(Layer(case, **options).apply, jit=True)
    return function.experimental_get_compiler_ir(tf.constant(case.x))("optimized_hlo")


def run_saved(case, inputs, saved_jit=False, wrapped_jit=False):
    """Save, load, save and load again, then run the signature on each input."""
    model = _reloaded(Layer(case), len(case.x_shape), saved_jit)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(model, folder, model.signatures)
        model = tf.saved_model.load(folder)
    serve = _function(lambda x: model.signatures["serving_default"](x=x)["output_0"], wrapped_jit)
    return [serve(tf.constant(x)).numpy() for x in inputs]


def _control_flow(case):
    """A loop whose even steps apply the layer in a branch, and whose odd steps do not."""
    layer = _function(Layer(case).apply)

    def step(i, x):
        return i + 1, tf.cond(i % 2 == 0, lambda: layer(x), lambda: -x)

    def loop(x, steps):
        return tf.while_loop(lambda i, _: i < steps, step, (0, x))[1]

    return loop


def run_in_control_flow(case, steps, jit=False):
    return _function(_control_flow(case), jit)(tf.constant(case.x), tf.constant(steps)).numpy()


def control_flow_hlo(case):
    function = _function(_control_flow(case), jit=True)
    return function.experimental_get_compiler_ir(tf.constant(case.x), tf.constant(3))(
        "optimized_hlo"
    )


def run_on_chosen(case, mask, axis, within=None):
    """Under XLA, the result on a data-dependent part of x, and its mean, which padding would spoil.
    The layer runs `within` a "loop" or a "branch"."""
    layer = _function(Layer(case).apply)

    def with_mean(x):
        y = layer(x)
        return y, tf.reduce_mean(y)

    def model(x, mask, one):
        x = tf.gather(x, tf.where(mask)[:, 0], axis=axis)
        if within == "branch":
            return tf.cond(one > 0, lambda: with_mean(x), lambda: (x, 0.0))
        if within == "loop":
            start = (0, x, 0.0)
            return tf.while_loop(
                lambda i, *_: i < one, lambda i, x, _: (i + 1, *with_mean(x)), start
            )[1:]
        return with_mean(x)

    return [y.numpy() for y in _function(model, jit=True)(*map(tf.constant, (case.x, mask, 1)))]


def run_for_control_edge_only(case):
    layer = Layer(case)

    def function(x):
        with tf.control_dependencies([layer.apply(x)]):
            return tf.identity(x)

    return _function(function)(tf.constant(case.x)).numpy()


def run_concurrently(case, callers):
    x = tf.constant(case.x)
    function = _function(Layer(case).apply).get_concrete_function(x)
    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(lambda scale: function(x * scale).numpy(), range(callers)))


def run_with_auto_jit(case):
    """The layer between two stretches of stock ops, and the kinds of op that TensorFlow ran."""
    layer = Layer(case)

    def stretch(x):
        return tf.abs(tf.square(x + 1) * 0.5 - 1)

    function = _function(lambda x: stretch(layer.apply(stretch(x))))
    tf.config.optimizer.set_jit("autoclustering")
    try:
        with collect_graphs(optimized=True) as graphs:
            y = function(tf.constant(case.x)).numpy()
    finally:
        tf.config.optimizer.set_jit(False)
    return y, {node.op for graph in graphs for node in graph.node}


def run_in_dataset(case):
    layer = _function(Layer(case).apply)
    return next(iter(tf.data.Dataset.from_tensors(case.x).map(layer))).numpy()


def run_frozen_afterwards(case):
    model, x = _reloaded(Layer(case), len(case.x_shape)), tf.constant(case.x)
    return convert_variables_to_constants_v2(model.signatures["serving_default"])(x)[0].numpy()


def gradients(case, jit=False):
    """Of the output's sum by x: eagerly, and in a graph that has no use for the output itself."""
    model = _reloaded(Layer(case), len(case.x_shape))

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model.serve(x)
        return tape.gradient(y, x)

    return [each(tf.constant(case.x)).numpy() for each in (gradient, _function(gradient, jit))]


def untouched(x):
    """A model of the two ops whose kernels we stand in for: its results under XLA and without,
    and its HLO."""
    inner = _function(lambda x: tf.matmul(x, x, transpose_b=True))

    def model(x):
        mixed = tf.identity_n([x, tf.shape(x)])[0]
        y, empty, half, size = tf.identity_n([inner(mixed), x[:0], tf.cast(x, tf.half), 2.0])
        filled = tf.ones([tf.cast(size, tf.int32)])  # needs `size` to stay a compile-time constant
        return y, tf.concat([empty, x], 0), half, filled

    x, compiled = tf.constant(x), _function(model, jit=True)
    results = [np.asarray(y) for function in (compiled, _function(model)) for y in function(x)]
    return results, compiled.experimental_get_compiler_ir(x)("hlo_no_metadata")


def read_tampered(case, tamper):
    return call.read_call(_graph(case.op, tamper).node[-1])


def build_xla(env):
    result = CliRunner().invoke(COMMANDS["build-xla"], env=env, catch_exceptions=False)
    return result.exit_code, result.output


def selector():
    return call.SELECTOR


def run_sample_op(plugin, inputs, jit, used=slice(None)):
    """The op of tests/c/sample_kind.c. Its stock body gives zeros, so only KPGEMM can be right."""
    os.environ["ANNC_FLAGS"] = "--layout-matmul"
    ctypes.CDLL(plugin)
    tags = {"_annc_spec": tf.compat.v1.AttrValue(s=sample_op.SPEC.encode())}

    def stock(x, picks, shifts):
        zeros = [tf.zeros([tf.size(picks), i + 1]) for i in range(sample_op.OUTPUTS)]
        with tf.compat.v1.get_default_graph()._attr_scope(tags):
            return tf.identity_n([*zeros, x, picks, shifts])[: sample_op.OUTPUTS]

    specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in inputs]
    function = _function(stock, experimental_attributes={"api_implements": "sample"})
    function = function.get_concrete_function(*specs)

    def apply(*tensors):
        function.add_to_graph()
        with tf.compat.v1.get_default_graph()._attr_scope(tags):
            outputs = tf.raw_ops.PartitionedCall(
                args=tensors,
                Tout=[tf.float32] * sample_op.OUTPUTS,
                f=function,
                config_proto=call.SELECTOR,
            )
        # Grappler takes unused outputs away from a call, so one node that it keeps reads them all.
        kept = {"_grappler_do_not_remove": tf.compat.v1.AttrValue(b=True)}
        with tf.compat.v1.get_default_graph()._attr_scope(kept):
            return tf.identity_n(outputs)[used]

    return [y.numpy() for y in _function(apply, jit, input_signature=specs)(*inputs)]

"""Small models, saved in each of TensorFlow's ways."""

import contextlib
import itertools

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

v1 = tf.compat.v1

_seeds = itertools.count()


def restart_seeds():
    global _seeds
    _seeds = itertools.count()


def random(*shape, dtype=np.float32):
    """Different on every call, and small enough for activations not to saturate."""
    return (np.random.default_rng(next(_seeds)).standard_normal(shape) * 0.4).astype(dtype)


def variable(*shape, dtype=np.float32, name=None):
    return tf.Variable(random(*shape, dtype=dtype), name=name)


def spec(*shape, dtype=tf.float32, name="x"):
    return tf.TensorSpec(shape, dtype, name)


def save_module(path, function, specs, tracked, **others):
    """A SavedModel of TensorFlow 2. `others` are more signatures, as (function, specs)."""
    module = tf.Module()
    module.tracked = tracked
    signatures = {}
    for name, (body, inputs) in {"serving_default": (function, specs), **others}.items():
        setattr(module, name, tf.function(body, input_signature=inputs, autograph=False))
        signatures[name] = getattr(module, name)
    tf.saved_model.save(module, str(path), signatures)
    return path


def freeze_function(path, function, specs, lower_control_flow=True):
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=lower_control_flow)
    graph = frozen.graph.as_graph_def()
    for number, output in enumerate(frozen.outputs):
        kind = {"T": v1.AttrValue(type=output.dtype.as_datatype_enum)}
        graph.node.add(name=f"out{number}", op="Identity", input=[output.name], attr=kind)
    return write_graph(path, graph)


def write_graph(path, graph):
    """TensorFlow 2.20's own cannot write text with a newer protobuf."""
    is_text = path.suffix == ".pbtxt"
    path.write_bytes(text_format.MessageToBytes(graph) if is_text else graph.SerializeToString())
    return path


def freeze(path, build):
    """A GraphDef of what `build` makes. What it returns is named out0, out1 and so on."""
    with tf.Graph().as_default() as graph:
        for number, output in enumerate(tf.nest.flatten(build())):
            tf.identity(output, name=f"out{number}")
    return write_graph(path, graph.as_graph_def())


def placeholder(*shape, dtype=tf.float32, name="x"):
    return v1.placeholder(dtype, shape, name)


def signature(inputs, outputs):
    return v1.saved_model.predict_signature_def(inputs, outputs)


def save_session(path, build, tag_sets=(("serve",),), **options):
    """A SavedModel of TensorFlow 1. `build` returns the signatures by name."""
    builder = v1.saved_model.Builder(str(path))
    for number, tags in enumerate(tag_sets):
        with v1.Session(graph=tf.Graph()) as session:
            v1.set_random_seed(0)
            arguments = {
                "signature_def_map": build(*tags) if len(tag_sets) > 1 else build(),
                "assets_collection": v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                "main_op": v1.tables_initializer(),
                "strip_default_attrs": True,
                **options,
            }
            if number:
                builder.add_meta_graph(list(tags), **arguments)
            else:
                # In order: run at once, a moving average's initializer races with its variable's.
                for variable in v1.global_variables():
                    session.run(variable.initializer)
                builder.add_meta_graph_and_variables(session, list(tags), **arguments)
    builder.save()
    return path


def get_variable(name, *shape, use_resource=False, **options):
    initializer = v1.random_normal_initializer(stddev=0.4)
    return v1.get_variable(
        name, shape, initializer=initializer, use_resource=use_resource, **options
    )


@contextlib.contextmanager
def flow_ops():
    """Build loops and branches from Switch and Merge, as TensorFlow 1 did."""
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()

"""A recurrent layer in stock TensorFlow: a While like the one that Keras writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef

from annc_opt.formats.tensorflow.analysis.graph import Output
from annc_opt.formats.tensorflow.edit.builder import shape_proto, type_attr, type_code
from annc_opt.formats.tensorflow.ops.algebra import TensorFlowAlgebra
from annc_opt.formats.tensorflow.ops.function import FunctionWriter
from annc_opt.ir import Sizes
from kpgemm.shared.ops.recurrent import Recurrent

_FLOAT = type_attr(tf.float32)


def write(
    ops: TensorFlowAlgebra, op: Recurrent, inputs: Mapping[str, Output], names: Sequence[str]
) -> Output:
    """Add the loop, on the op's inputs with plain weights. It calls `functions(op, names)`."""
    states = [key for key in ("initial_h", "initial_c") if key in inputs]
    sequences = {key: inputs[key] for key in ("x", "mask") if key in inputs}
    # Any input may have one row for the whole batch, but a loop's values must keep their shapes.
    shape = ops.shape(inputs["initial_h"])
    for key in (*states[1:], *sequences):
        sizes = ops.shape(inputs[key])
        rows = ops.slice(sizes, 0, 1, 2) if key in sequences else ops.slice(sizes, 0, 0, 1)
        shape = ops.add("BroadcastArgs", shape, ops.append(rows, (op.units,)))

    steps = ops.item(ops.shape(inputs["x"]), 0)
    size = ops.integers(1) if op.last else steps
    first = {
        **inputs,
        **{key: ops.expand(inputs[key], shape) for key in states},
        **{
            key: ops.add("TensorListFromTensor", each, _item_shape(ops, op, key))
            for key, each in sequences.items()
        },
        "step": ops.integers(0),
        "steps": steps,
        "y": ops.add("TensorListReserve", shape, size, element_dtype=_FLOAT),
    }
    if op.mask:
        first["hidden_y"] = ops.add("ZerosLike", first["initial_h"])
    carried = _carried(op)
    loop = ops.add(
        "StatelessWhile",
        *(first[key] for key in carried),
        T=AttrValue(list={"type": [code for code, _ in carried.values()]}),
        output_shapes=AttrValue(list={"shape": [shape_proto(e) for _, e in carried.values()]}),
        body=AttrValue(func={"name": names[0]}),
        cond=AttrValue(func={"name": names[1]}),
        _lower_using_switch_merge=True,
    )
    final = {key: loop._replace(position=at) for at, key in enumerate(carried)}
    y = ops.add("TensorListStack", final["y"], shape, element_dtype=_FLOAT)
    return ops.concat(y, *(ops.unsqueeze(final[key], (0,)) for key in states), axis=0)


def function_names(stem: str) -> list[str]:
    return [f"{stem}_body", f"{stem}_cond"]


def functions(op: Recurrent, names: Sequence[str]) -> dict[str, FunctionDef]:
    """The loop's body and its condition."""
    types = {key: code for key, (code, _) in _carried(op).items()}
    body, test = (FunctionWriter(name, types) for name in names)
    after = body.parameters | _step(body, op, body.parameters)
    goes_on = test.apply("less", test.parameters["step"], test.parameters["steps"])
    return {
        body.name: body.finish({f"next_{key}": each for key, each in after.items()}),
        test.name: test.finish({"goes_on": goes_on}),
    }


def _carried(op: Recurrent) -> dict[str, tuple[int, Sizes]]:
    """The type and shape of each of the loop's values. Gradients expect the counters first."""
    integer, floats, lists = map(type_code, (tf.int32, tf.float32, tf.variant))
    state = floats, (None, op.units)
    given: dict[str, tuple[int, Sizes]] = {
        "x": (lists, ()),
        "weight0": (floats, (op.features, op.width)),
        "weight1": (floats, (op.units, op.width)),
        "bias": (floats, (2, op.width) if op.cell == "gru-linear" else (op.width,)),
        "initial_h": state,
        "initial_c": state,
        "mask": (lists, ()),
    }
    own: dict[str, tuple[int, Sizes]] = {
        "step": (integer, ()),
        "steps": (integer, ()),
        "y": (lists, ()),
    }
    return own | {key: given[key] for key in op.inputs} | ({"hidden_y": state} if op.mask else {})


def _item_shape(ops: TensorFlowAlgebra, op: Recurrent, sequence: str) -> Output:
    return ops.integers((-1, op.features if sequence == "x" else 1))


def _step(ops: TensorFlowAlgebra, op: Recurrent, now: Mapping[str, Output]) -> dict[str, Output]:
    """The values that one step changes."""

    def item(key: str) -> Output:
        operands = now[key], now["step"], _item_shape(ops, op, key)
        return ops.add("TensorListGetItem", *operands, element_dtype=type_attr(op.inputs[key]))

    new = (_lstm if op.cell == "lstm" else _gru)(ops, op, item("x"), now)
    y = new["initial_h"]
    if op.mask:
        mask = item("mask")
        new = {key: ops.apply("where", mask, each, now[key]) for key, each in new.items()}
        y = ops.apply("where", mask, y, now["hidden_y"])
    if op.mask == "previous":
        new["hidden_y"] = y
    return new | {
        "y": ops.add("TensorListSetItem", now["y"], ops.integers(0) if op.last else now["step"], y),
        "step": ops.apply("add", now["step"], ops.integers(1)),
    }


def _lstm(
    ops: TensorFlowAlgebra, op: Recurrent, x: Output, now: Mapping[str, Output]
) -> dict[str, Output]:
    apply = ops.apply
    from_h = ops.add("MatMul", now["initial_h"], now["weight1"])
    sums = apply("add", ops.add("MatMul", x, now["weight0"]), from_h)
    i, f, g, o = _gates(ops, ops.add("BiasAdd", sums, now["bias"]) if op.bias else sums, 4)
    kept = apply("mul", apply("sigmoid", f), now["initial_c"])
    c = apply("add", kept, apply("mul", apply("sigmoid", i), apply("tanh", g)))
    return {"initial_h": apply("mul", apply("sigmoid", o), apply("tanh", c)), "initial_c": c}


def _gru(
    ops: TensorFlowAlgebra, op: Recurrent, x: Output, now: Mapping[str, Output]
) -> dict[str, Output]:
    apply, h, r, is_linear = ops.apply, now["initial_h"], now["weight1"], op.cell == "gru-linear"
    from_x = ops.add("MatMul", x, now["weight0"])
    from_h = ops.add("MatMul", h, r if is_linear else ops.slice(r, 1, 0, 2 * op.units))
    if op.bias:
        from_x = ops.add("BiasAdd", from_x, ops.item(now["bias"], 0) if is_linear else now["bias"])
        from_h = ops.add("BiasAdd", from_h, ops.item(now["bias"], 1)) if is_linear else from_h
    of_x, of_h = _gates(ops, from_x, 3), _gates(ops, from_h, 3 if is_linear else 2)
    update, reset = (apply("sigmoid", apply("add", of_x[at], of_h[at])) for at in (0, 1))
    if is_linear:
        recalled = apply("mul", reset, of_h[2])
    else:
        recalled = ops.add("MatMul", apply("mul", reset, h), ops.slice(r, 1, 2 * op.units, None))
    candidate = apply("tanh", apply("add", of_x[2], recalled))
    added = apply("mul", apply("sub", ops.floats(1), update), candidate)
    return {"initial_h": apply("add", apply("mul", update, h), added)}


def _gates(ops: TensorFlowAlgebra, sums: Output, count: int) -> list[Output]:
    first = ops.add("Split", ops.integers(1), sums, num_split=count)
    return [first._replace(position=at) for at in range(count)]

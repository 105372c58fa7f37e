"""A decoder in the form that OpenVINO runs fastest, which keeps its cache as the model's state.

It is what optimum-intel exports. OpenVINO fuses this pattern into one op with a compact cache,
whereas it would copy the whole cache of a `GroupQueryAttention` at each step.
"""

from pathlib import Path

import numpy as np

from benchmarks import hosts


def save(model: Path, path: Path) -> None:
    """Replace each `GroupQueryAttention` of a decoder that takes one sequence at a time."""
    graph = hosts.openvino_core().read_model(str(model))  # first, because it turns telemetry off
    import openvino
    from openvino import opset13 as ops
    from openvino.op.util import Variable, VariableInfo

    beams, sinks = ops.parameter([-1], np.int32, name="beam_idx"), []
    ids, mask, *_ = graph.get_parameters()
    tokens, total = (ops.gather(ops.shape_of(each), 1, 0) for each in (ids, mask))
    positions = ops.range(ops.subtract(total, tokens), total, ops.constant(1, np.int64), "i64")

    def rotated(x, cos, sin):
        half = x.partial_shape[3].get_length() // 2
        first, second = ops.variadic_split(x, 3, [half, half]).outputs()
        turned = ops.concat([ops.multiply(second, np.float32(-1)), first], -1)
        return ops.add(ops.multiply(x, cos), ops.multiply(turned, sin))

    def cached(x, past, heads: int):
        """The state with `x` appended, and with each of its heads repeated for the queries'."""
        own_heads, depth = (past.partial_shape[axis].get_length() for axis in (1, 3))
        info = VariableInfo()
        info.variable_id, info.data_type = past.any_name, openvino.Type.f32
        info.data_shape = openvino.PartialShape([-1, own_heads, -1, depth])
        state = Variable(info)
        shape = ops.concat([ops.shape_of(beams), np.int64([own_heads, 0, depth])], 0)
        empty = ops.broadcast(np.float32(0), shape)
        longer = ops.concat([ops.gather(ops.read_value(empty, state), beams, 0), x], 2)
        sinks.append(ops.assign(longer, state))
        copies = np.ones((1, 1, heads // own_heads, 1, 1), np.float32)
        repeated = ops.multiply(ops.unsqueeze(longer, 2), copies)
        return ops.reshape(repeated, [0, heads, -1, depth], True)

    layers = [op for op in graph.get_ordered_ops() if op.get_type_name() == "GroupQueryAttention"]
    # The angles are computed, since NNCF would round a table of them as if it were an embedding.
    cos, sin = (table.node.data[1] for table in layers[0].input_values()[7:9])
    steps = ops.unsqueeze(ops.convert(positions, "f32"), [0, 1, 3])
    angles = ops.multiply(steps, np.tile(np.arctan2(sin, cos), 2))
    turn = ops.cos(angles), ops.sin(angles)
    for layer in layers:
        q, k, v, past_keys, past_values = layer.input_values()[:5]
        heads, depth = (q.partial_shape[axis].get_length() for axis in (1, 3))
        keys, values = cached(rotated(k, *turn), past_keys, heads), cached(v, past_values, heads)
        y = ops.scaled_dot_product_attention(rotated(q, *turn), keys, values, causal=True)
        y = ops.reshape(ops.transpose(y, [0, 2, 1, 3]), [0, 0, heads * depth], True)
        layer.output(0).replace(y.output(0))
    stateful = openvino.Model(graph.get_results()[:1], sinks, [ids, mask, beams])
    openvino.save_model(stateful, path, compress_to_fp16=False)

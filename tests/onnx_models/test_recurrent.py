"""fuse_recurrent in ONNX Runtime, whose own LSTM and GRU give the right answers."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_models.harness import HostError, assert_close, build, node_cases, normal, run_stock

from annc_opt.findings import Tagged
from kpgemm.shared.format import PRECISIONS

NAMES = ("fuse_recurrent",)
CELLS = ("lstm", "gru", "gru-linear")
DIRECTIONS = ("forward", "reverse", "bidirectional")
TOLERANCES = {"f32": 1e-5, "f32-fast": 1e-4, "f16-weights": 2e-3, "int16": 2e-3, "int8": 8e-2}
OPTIONAL = ("b", "lengths", "h0", "c0")


def layer(
    cell="lstm",
    direction="forward",
    features=24,
    units=20,
    given=OPTIONAL,
    outputs=("y", "h", "c"),
    more="",
    around="{}",
    dtype=np.float32,
    **options,
):
    """A model of one layer. `around` is a graph's text, with a place for the layer's node."""
    gates, sides = 3 + (cell == "lstm"), 1 + (direction == "bidirectional")
    optional = [name if name in given else '""' for name in OPTIONAL[:gates]]
    results = outputs[: gates - 1]
    more += ", linear_before_reset = 1" * (cell == "gru-linear")
    node = f"""[rnn] {", ".join(name or '""' for name in results)} = {cell.split("-")[0].upper()}
        <hidden_size = {units}, direction = "{direction}"{more}> (x, w, r, {", ".join(optional)})"""
    element = "float" if dtype == np.float32 else "float16"
    types = {"lengths": "int32[N]", **dict.fromkeys(("h0", "c0"), f"{element}[{sides},N,{units}]")}
    inputs = [f"{element}[T,N,{features}] x", *(f"{types[e]} {e}" for e in optional if e in types)]
    weights = {
        "w": normal(sides, gates * units, features, seed=1) / features**0.5,
        "r": normal(sides, gates * units, units, seed=2) / units**0.5,
        **({"b": normal(sides, 2 * gates * units) / 2} if "b" in given else {}),
    }
    options = {"outputs": " ".join(results)} | options
    options |= {name: weight.astype(dtype) for name, weight in weights.items()}
    return build(around.replace("{}", node), ", ".join(inputs), **options)


def feeds_of(model, sizes=((1, 1), (7, 5))):
    """For each count of steps and of sequences. The lengths run down from the steps to 0."""
    feeds = []
    for steps, batch in sizes:
        feeds.append(feed := {})
        for seed, declared in enumerate(model.graph.input):
            kind, free = declared.type.tensor_type, {"T": steps, "N": batch}
            values = normal(*(e.dim_value or free[e.dim_param] for e in kind.shape.dim), seed=seed)
            if declared.name == "lengths":
                values = np.linspace(steps, 0, batch)
            feed[declared.name] = values.astype(
                onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            )
    return feeds


def check(bench, model, feeds=None, **options):
    return bench.check(model, feeds=feeds or feeds_of(model), **{"names": NAMES} | options)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_every_precision(bench, cell, precision):
    model = layer(cell, "bidirectional", 40, 36)
    result = check(bench, model, precision=precision, tolerance=TOLERANCES.get(precision, 2e-2))
    assert result.ops == ["Call"]
    assert [each.format.precision for each in result.stored] == [precision] * 2
    _, (call,) = bench.routed.run(result.path, feeds_of(model, [(7, 5)]))
    assert (call.layout, call.m, call.k) == (cell, 7 * 5 * 2, 40 + 36)
    assert ("+int" in call.isa) == precision.startswith("int")
    assert precision in call.isa or not precision.startswith("int")


@pytest.mark.parametrize("seed", range(27))
def test_random_layers(bench, seed):
    random = np.random.default_rng(seed)
    cell, direction = list(itertools.product(CELLS, DIRECTIONS))[seed % 9]
    given = [name for name in OPTIONAL if random.random() < 0.6]
    outputs = [name if random.random() < 0.7 else "" for name in "yhc"]
    outputs[seed % 2] = "yh"[seed % 2]
    sizes = random.choice([1, 3, 15, 16, 17, 70], 2).tolist()
    model = layer(cell, direction, *sizes, given, outputs, opset=(7, 11, 14, 17)[seed % 4])
    # The inputs of a long sequence are multiplied in several chunks, and a large batch in shares.
    check(bench, model, feeds_of(model, [(1, 1), (200, 2), (30, 19), (3, 100)]))


def test_a_small_input_weight_stays_float32_beside_an_integer_recurrent_one(bench):
    result = check(bench, layer(features=2, units=32), precision="int8", tolerance=8e-2)
    assert [each.format.precision for each in result.stored] == ["f32", "int8"]
    _, calls = bench.routed.run(result.path, feeds_of(onnx.load(result.source)))
    assert all("+int8" in call.isa for call in calls)


@pytest.mark.parametrize("cell", CELLS)
def test_a_float16_layer(bench, cell):
    model = layer(cell, dtype=np.float16)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    result = check(bench, model, tolerance=2e-3)
    assert {each.format.precision for each in result.stored} == {"f16-weights"}


IN_BRANCH = """yes = Constant <value = float {-1e9}> () sum = ReduceSum <keepdims = 0> (x)
    go = Greater(sum, yes)
    out, last = If (go) <then_branch = g () => (float[] y, float[] c) { {} },
        else_branch = g () => (float[] a, float[] d) { a = Unsqueeze(h0, zero) d = Neg(c0) }>"""
IN_LOOP = """last, out = Loop (three, "", start) <body = g (int64 i, bool go, float[] h0)
    => (bool again, float[] h, float[] y) { again = Identity(go) {} }>"""


def test_inside_a_branch(bench):
    model = layer(around=IN_BRANCH, zero=np.zeros(1, np.int64))
    set_outputs(model, "out", "last")
    assert len(check(bench, model).products) == 2


def test_inside_a_loop_that_carries_the_state(bench):
    model = layer("gru-linear", around=IN_LOOP, three=np.int64(3))
    model.graph.input[-1].name = "start"
    set_outputs(model, "out", "last")
    check(bench, model, calls=3)


def set_outputs(model, *names):
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(e, 1, None) for e in names)


def test_stacked_layers_share_a_body_and_feed_products(bench):
    body = """a, ah, ac = LSTM <hidden_size = 8> (x, w0, r0) s = Squeeze(a, one)
        t, th, tc = LSTM <hidden_size = 4, direction = "reverse"> (s, w1, r1) y = MatMul(th, w2)"""
    weights = {"w0": (1, 32, 6), "r0": (1, 32, 8), "w1": (1, 16, 8), "r1": (1, 16, 4), "w2": (4, 9)}
    model = build(body, "float[T,N,6] x", "y ac", one=np.ones(1, np.int64), **weights)
    check(bench, model, calls=3, names=["all"], tolerance=1e-4)


def test_weights_whose_gates_the_graph_reorders(bench):
    """PyTorch exports these nodes when it does not fold constants."""
    body = """i, f, g, o = Split(stored) joined = Concat <axis = 0> (i, o, f, g)
        w = Unsqueeze(joined, zero) y = LSTM <hidden_size = 6> (x, w, w)"""
    model = build(body, "float[T,N,6] x", stored=(24, 6), zero=np.zeros(1, np.int64))
    result = check(bench, model, tolerance=1e-4)
    assert (result.ops, len(result.stored)) == (["Call"], 1)


def test_unpacking_gives_the_node_and_the_weights_back(bench):
    model = layer(direction="bidirectional")
    result = bench.optimize(model, names=NAMES)
    again = bench.optimize(result.path, names=NAMES).findings
    assert [(type(e), e.kind, e.weights) for e in again] == [
        (Tagged, "recurrent", (name,)) for name in "wr"
    ]
    plain = onnx.load(bench.unpack(result.path)).graph
    assert [(node.name, node.input) for node in plain.node] == [("rnn", model.graph.node[0].input)]
    assert sorted(plain.initializer, key=str) == sorted(model.graph.initializer, key=str)


@pytest.mark.parametrize("length", [-1, 8])
def test_a_length_out_of_range_fails_as_in_the_host(bench, length):
    result = bench.optimize(model := layer(), names=NAMES)
    (feed,) = feeds_of(model, [(7, 5)])
    feed["lengths"][3] = length
    with pytest.raises(HostError, match="is negative, or more than the number of steps"):
        bench.routed.run(result.path, [feed])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"more": ", clip = 0.5"}, "it sets clip"),
        ({"more": ", input_forget = 1"}, "it sets input_forget"),
        ({"more": ", layout = 1"}, "it sets layout"),
        ({"more": ', activations = ["Sigmoid", "Relu", "Tanh"]'}, "other activations"),
        ({"direction": "sideways"}, "direction"),
        ({"dtype": np.float64}, "float64"),
    ],
)
def test_rare_layers_stay_with_the_host(bench, options, reason):
    result = bench.optimize(layer(**options), names=["all"])
    (given,) = result.reasons
    assert reason in given
    assert result.ops == ["LSTM"]


@pytest.mark.parametrize(
    ("cell", "units", "steps", "precision", "is_taken"),
    [
        ("gru", 32, 9, "f32", False),
        ("gru", 63, 9, "f32", False),
        ("gru", 48, 9, "f32", True),
        ("gru", 32, 1, "f32", True),
        ("gru", 32, 9, "int8", True),
        ("gru-linear", 4, 9, "f32", True),
    ],
)
def test_all_leaves_a_gru_that_would_lose(bench, cell, units, steps, precision, is_taken):
    model = layer(cell, units=units)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = steps
    result = bench.optimize(model, names=["all"], precision=precision)
    assert result.ops == ["Call" if is_taken else "GRU"]
    assert ["runs it faster" in each for each in result.reasons] == [True] * (not is_taken)


def test_other_reasons(bench):
    def reasons(model, names=NAMES, **options):
        return bench.optimize(model, names=names, **options).reasons

    for glob in ("rnn", "w", "r", "rnn[1]"):
        assert set(reasons(layer(), exclude=[glob])) == {f"excluded by --exclude {glob}"}
    assert "see fuse_recurrent" in reasons(layer(), ["layout_matmul"])[0]
    wrong = layer()
    wrong.graph.node[0].attribute[0].i += 1
    assert "do not match" in reasons(wrong)[0]


def test_onnx_node_tests(bench):
    """Their weights are inputs, which we make constant."""
    cases = node_cases("gru", "lstm")
    left = []
    for case in cases:
        ((inputs, outputs),) = case.data_sets
        model, feed = onnx.ModelProto(), {}
        model.CopyFrom(case.model)
        model.ir_version, model.opset_import[0].version = 8, 14
        for declared, array in zip(case.model.graph.input, inputs, strict=True):
            if declared.name in ("W", "R"):
                model.graph.input.remove(declared)
                model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
            else:
                feed[declared.name] = array
        result = bench.optimize(model, names=NAMES)
        if result.reasons:
            left.append(case.name)
            continue
        answers, (_,) = bench.routed.run(result.path, [feed])
        assert_close(answers + run_stock(result.path, [feed]), [outputs] * 2)
    assert all("batchwise" in name or "peepholes" in name for name in left)
    assert len(cases) - len(left) >= 5

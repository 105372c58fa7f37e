"""Without KPGEMM, large weights are unpacked at load, with few copies alive at a time."""

import onnx
import onnxruntime
import pytest
from onnx_models.harness import HOST_RELEASE, NEWEST_OPSET, build, normal, unguarded
from support import python

pytestmark = pytest.mark.routing

TOLERANCES = {"f32": 1e-5, "f32-fast": 1e-4, "f16-weights": 3e-3, "bf16": 3e-2, "int8": 6e-2}
TOLERANCES["int16"] = 1e-3
PEAK_OF_LOADING = """
import re, sys, onnxruntime
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
start = peak()
for path in sys.argv[1:]:
    onnxruntime.InferenceSession(path, options)
    print(peak() - start)
"""


def ops_after_loading(bench, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(loaded := bench.new_path())
    onnxruntime.InferenceSession(str(path), options)
    nodes = onnx.load(loaded, load_external_data=False).graph.node
    return [node.op_type for node in nodes if "Guard" not in node.output[0]]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("shape", "opset"), [((128, 192), 17), ((210, 131), 7), ((4100, 20), 11), ((3, 80, 90), 21)]
)
def test_every_pause_is_gone_once_the_model_has_loaded(bench, precision, shape, opset):
    model = build("y = MatMul(x, w)", f"float[N,{shape[-2]}] x", opset=opset, w=shape)
    result = bench.check(model, precision=precision, tolerance=TOLERANCES[precision], calls=None)
    assert b"pause" in result.path.read_bytes()
    assert ops_after_loading(bench, result.path) == ["MatMul"]


def stack(depth, side, opset=17):
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(depth))
    weights = {f"w{i}": normal(side, side, seed=i) / side**0.5 for i in range(depth)}
    return build(body, f"float[N,{side}] h0", f"h{depth}", opset, **weights)


@pytest.mark.parametrize(
    ("precision", "opset"), [("f32", 11), ("bf16", 17), ("int8", 10), ("int8", NEWEST_OPSET)]
)
def test_weights_that_take_turns_share_a_body_and_are_all_unpacked(bench, precision, opset):
    model = stack(9, 140, opset)
    result = bench.check(model, 9, precision=precision, tolerance=3 * TOLERANCES[precision])
    assert len(unguarded(result.path).functions) == 1
    # Hosts before 1.25 keep some unread Dropouts of opset 22.
    assert [op for op in ops_after_loading(bench, result.path) if op != "Dropout"] == ["MatMul"] * 9


@pytest.mark.parametrize("precision", ["f32", "int8", "int16"])
def test_a_filter_is_unpacked_at_load_too(bench, precision):
    """Odd sizes need the most steps."""
    side = 3 if precision == "f32" else 1
    model = build("y = Conv(x, w)", "float[N,140,28,28] x", w=(141, 140, side, side))
    options = {"precision": precision, "names": ("layout_conv",)}
    result = bench.check(model, tolerance=max(TOLERANCES[precision], 1e-4), calls=None, **options)
    assert b"pause" in result.path.read_bytes()
    assert ops_after_loading(bench, result.path) == ["Conv"]


@pytest.mark.parametrize(
    ("precision", "sizes"),
    [
        *((precision, (24, 500)) for precision in ("f32", "bf16", "int16", "int8")),
        ("int8", (24, 500, 9)),
        ("int8", (1, 2900)),
    ],
    ids=str,
)
def test_loading_takes_at_most_three_times_the_original_s_memory(bench, precision, sizes):
    source = bench.save(stack(*sizes), save_as_external_data=True)
    path = bench.optimize(source, precision=precision).path
    settings = {"ANNC_FLAGS": "--layout-matmul=false"}
    result = python("-c", PEAK_OF_LOADING, source, path, env=settings)
    original, optimized = map(int, result.stdout.split())
    # Old hosts keep one more copy of a weight, which shows if the model has no other.
    most = 4 if HOST_RELEASE <= (1, 22) and sizes[0] == 1 else 3
    assert optimized < most * original

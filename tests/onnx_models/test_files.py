"""Reading and writing: external data, damage, limits."""

import os
import re
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models.harness import build, dense, function, integers, normal
from support import python, tree

from annc_opt import passes
from annc_opt.errors import ModelError
from annc_opt.formats.onnx import load

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def wide(n=513, **options):
    body = "h = MatMul(x, v) p = MatMul(h, w) y = Add(p, b)"
    return build(body, v=(7, n), w=(n, n), b=(n,), **options)


def entries(path):
    model = onnx.load(path, load_external_data=False)
    return {
        tensor.name: {entry.key: entry.value for entry in tensor.external_data}
        for tensor in model.graph.initializer
        if tensor.external_data
    }


def refusal(path):
    with pytest.raises(ModelError) as caught:
        passes.match(load(path))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.routing
@pytest.mark.parametrize("options", [{}, EXTERNAL], ids=["inline", "external"])
def test_large_model_gets_aligned_external_data(bench, options):
    result = bench.check(bench.save(wide(), **options), 2)
    (data,) = set(tree(result.path.parent)) - {"model.onnx"}
    assert re.fullmatch(r"model\.onnx\.[0-9a-f]{16}\.data", data)
    places = entries(result.path)
    assert set(places) == {"b", "v:kn4", "w:kn4"}
    assert all(
        place["location"] == data and int(place["offset"]) % 64 == 0 for place in places.values()
    )
    before, after = (sum(map(len, tree(p.parent).values())) for p in (result.source, result.path))
    assert after < before + 8000


def test_small_model_stays_one_file(bench):
    assert list(tree(bench.optimize(wide(100)).path.parent)) == ["model.onnx"]


def test_same_input_gives_the_same_bytes_and_other_data_another_name(bench):
    first, second, other = (tree(bench.optimize(wide(), panel=n).path.parent) for n in (4, 4, 16))
    assert first == second
    assert set(first) & set(other) == {"model.onnx"}


@pytest.mark.routing
def test_external_data_in_constants_functions_and_shapes(bench):
    values = ",".join(map(str, normal(300)))
    shift = function(
        "Shift (x) => (y)", f"c = Constant<value=float[300] {{{values}}}>() y = Sub(x, c)"
    )
    model = build(
        f"""c = Constant<value=float[300] {{{values}}}>() v = Reshape(w, s) p = MatMul(x, v)
            q = Max(p, c) y = local.Shift(q)""",
        functions=shift,
        w=(2100,),
        s=integers(7, 300),
    )
    inline = bench.save(model)
    source = bench.save(model, **EXTERNAL, convert_attribute=True)
    bench.check(source, oracle=inline)


def test_unchanged_model_is_copied_with_its_data(bench):
    path = bench.new_path()
    (path.parent / "data").mkdir()
    onnx.save(build("y = Add(x, b)", b=(7,)), path, **{**EXTERNAL, "location": "data/w é.bin"})
    assert tree(bench.optimize(path).path.parent) == tree(path.parent)
    assert load(path).files == [path, path.parent / "data/w é.bin"]


@pytest.mark.parametrize("data_is_linked", [True, False])
def test_model_behind_symlinks(bench, data_is_linked):
    blob = bench.save(wide(), **EXTERNAL)
    link = bench.new_path()
    link.symlink_to(blob)
    expected = tree(bench.optimize(blob).path.parent)
    if data_is_linked:
        (link.parent / "weights.bin").symlink_to(
            (blob.parent / "weights.bin").rename(blob.parent / "0123")
        )
    assert tree(bench.optimize(link).path.parent) == expected


def test_memory_is_bounded_by_the_largest_tensor(bench):
    body = "h0 = Relu(x) " + " ".join(
        f"p{i} = Gemm<transB=1>(h{i}, w{i}) h{i + 1} = Mul(p{i}, s)" for i in range(12)
    )
    weights = {f"w{i}": (512, 512) for i in range(12)}
    source = bench.save(build(body, "float[N,512] x", "h12", s=(512,), **weights), **EXTERNAL)
    tracemalloc.start()
    try:
        bench.unpack(bench.optimize(source, precision="f16-weights").path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * 512 * 512 * 4


def added_memory(imports, statement, *arguments):
    """The kilobytes that a statement adds to a new process's peak."""
    show = "print(open('/proc/self/status').read())"
    script = f"import sys, {imports}; {show}; {statement}; {show}"
    result = python("-c", script, *arguments)
    assert result.returncode == 0, result.stderr
    before, after = map(int, re.findall(r"VmHWM:\s*(\d+)", result.stdout))
    return after - before


def test_many_nodes_take_about_the_memory_of_a_session(bench):
    layers = range(2000)
    body = "h0 = Relu(x) " + " ".join(
        f"p{i} = MatMul(h{i}, w{i}) s{i} = Add(p{i}, b{i}) h{i + 1} = Relu(s{i})" for i in layers
    )
    weights = {f"w{i}": (8, 8) for i in layers} | {f"b{i}": (8,) for i in layers}
    source = bench.save(build(body, "float[N,8] x", f"h{len(layers)}", **weights), **EXTERNAL)
    output = bench.new_path()
    ours = added_memory("annc_opt.formats.onnx", "annc_opt.optimize(*sys.argv[1:])", source, output)
    hosts = added_memory("onnxruntime", "onnxruntime.InferenceSession(sys.argv[1])", source)
    assert output.exists()
    assert ours < 1.5 * hosts  # 1.3 with glibc, and allocators differ


def with_entry(bench, **changes):
    path = bench.save(dense(), **EXTERNAL)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = changes.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_outside_the_folder_is_refused(bench):
    outside = bench.save(dense(), **EXTERNAL).with_name("weights.bin")
    for location in (
        str(outside),
        f"../{outside.parent.name}/weights.bin",
        "link",
        "dir/weights.bin",
    ):
        path = with_entry(bench, location=location)
        (path.parent / "link").symlink_to(outside)
        (path.parent / "dir").symlink_to(outside.parent)
        assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"location": "absent"}, "absent: no such file"),
        ({"location": "."}, "not a regular file"),
        ({"location": "pipe"}, "pipe: not a regular file"),
        ({"location": "loop"}, "loop: no such file"),
        ({"location": "x" * 5000}, "name too long"),
        ({"location": ""}, "damaged"),
        ({"location": "a\0b"}, "damaged"),
        ({"offset": "-4"}, "damaged"),
        ({"offset": "9" * 5000}, "damaged"),
        ({"offset": "100"}, "weights.bin: the file is too short"),
        ({"length": "8"}, "does not match its shape"),
    ],
)
def test_bad_external_data_entry(bench, changes, cause):
    path = with_entry(bench, **changes)
    os.mkfifo(path.parent / "pipe")
    (path.parent / "loop").symlink_to("loop")
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1\n" + b" " * 200, "Git LFS")],
)
def test_data_file_that_is_a_stand_in(bench, content, cause):
    path = with_entry(bench)
    path.with_name("weights.bin").write_bytes(content)
    assert re.search(f"weights.bin: .*{cause}", refusal(path))


def test_every_truncation_is_refused(bench):
    model = dense()
    del model.opset_import[1:]
    whole, path = model.SerializeToString(), bench.new_path()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert refusal(path).startswith(f"{path}: ")


def test_file_past_the_limit_is_refused_unread(bench):
    path = bench.save(dense())
    os.truncate(path, 2**31)
    assert "2 GiB" in refusal(path)


def nested_ifs(depth):
    body = "t = MatMul(x, w)"
    for _ in range(depth):
        body = f"t = If(c) <then_branch = a () => (float[] t) {{ {body} }}>"
    return build(body, "float[N,7] x, bool c", "t", w=(7, 5))


def call_chain(depth, calls):
    functions = function("F0 (x) => (y)", "y = MatMul(x, x)")
    for level in range(1, depth):
        body = " ".join(f"y{i} = local.F{level - 1}(x)" for i in range(calls))
        functions += function(f"F{level} (x) => (y0)", body)
    return calling(f"F{depth - 1}", functions)


def calling(name, functions):
    """The call is named last, so that `build` does not expand it to infer shapes."""
    model = build("y = local.Later(x)", functions=functions)
    model.graph.node[0].op_type = name
    return model


def edited(model, edit):
    edit(model.graph)
    return model


DAMAGED = [
    ("cycle", lambda: build("a = MatMul(y, w) y = Relu(a)", w=(7, 7))),
    (
        "cycle",
        lambda: build("y = If(c) <then_branch = a () => (float[] t) { t = Relu(y) }>", "bool c"),
    ),
    ("nothing defines", lambda: build("y = MatMul(x, w)")),
    ("twice", lambda: build("y = Relu(x) y = Neg(x)")),
    ("wrong inputs", lambda: build("y = MatMul(x)")),
    ("wrong type", lambda: build('y = Gemm<transB="no">(x, w)', w=(7, 7))),
    ("another tool", lambda: build('y = MatMul<rhs_format="kn4">(x, w)', w=(7, 7))),
    ("match its shape", lambda: edited(dense(), lambda graph: graph.initializer[0].dims.append(2))),
    ("negative", lambda: edited(dense(), lambda graph: graph.initializer[0].dims.extend([-1, -1]))),
    ("more than 24 deep", lambda: nested_ifs(25)),
    ("more than 32 deep", lambda: call_chain(33, 1)),
    ("1,000,000 nodes", lambda: call_chain(30, 2)),
    (
        "call themselves",
        lambda: calling("F", function("F (x) => (y)", "y = local.F(x)")),
    ),
]


@pytest.mark.parametrize(("cause", "make"), DAMAGED, ids=[cause for cause, _ in DAMAGED])
def test_damaged_model_is_refused(bench, cause, make):
    path = bench.save(make())
    assert re.match(f"{re.escape(str(path))}: .*{cause}", refusal(path))


def test_models_at_the_limits_are_read(bench):
    assert len(bench.optimize(nested_ifs(24)).products) == 1
    assert len(bench.optimize(call_chain(32, 1)).findings) == 1


def test_weights_that_are_not_raw_data(bench):
    model = build("v = Cast<to=1>(h) p = MatMul(x, w) y = MatMul(p, v)")
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, (7, 5), normal(35)))
    model.graph.initializer.append(helper.make_tensor("h", TensorProto.FLOAT16, (5, 2), normal(10)))
    bench.check(model, 2)


def test_corrupted_bytes_give_a_model_or_a_model_error(bench):
    layer = function(
        "Layer (x, w) => (y)", "v = Transpose<perm=[1,0]>(w) y = Gemm<alpha=1.0>(x, v)"
    )
    body = """u = Reshape(w, s) h = local.Layer(x, u) p = MatMul(h, u) q = Add(p, b)
              r = BatchNormalization(q, c, c, c, c) y = Relu(r)"""
    weights = {"w": (2,), "s": integers(1, 2), "b": (1, 2), "c": np.ones(2, np.float32)}
    source = bench.save(build(body, "float[N,2] x", functions=layer, **weights))
    rng, outcomes = np.random.default_rng(0), set()
    for whole in (source.read_bytes(), bench.optimize(source).path.read_bytes()):
        for _ in range(300):
            damaged = bytearray(whole)
            damaged[rng.integers(len(whole))] = rng.integers(rng.choice([16, 256]))
            source.write_bytes(damaged)
            try:
                bench.unpack(bench.optimize(source).path)
                outcomes.add("read")
            except ModelError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}

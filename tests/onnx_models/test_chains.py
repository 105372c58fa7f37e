"""Under `all`, small layers in a row become one call."""

import itertools
import json

import pytest
from onnx_models.harness import build, normal, unguarded, weights_of
from support import python

import annc_opt

ALL = ["all"]


def mlp(*widths, extra="", outputs="", opset=17):
    layers = list(enumerate(itertools.pairwise(widths)))
    body = " ".join(
        f"p{i} = Gemm<transB=1>(h{i}, w{i}, b{i}) h{i + 1} = Relu(p{i})" for i, _ in layers
    )
    weights = {f"w{i}": normal(n, k, seed=i) / k**0.5 for i, (k, n) in layers}
    weights |= {f"b{i}": (n,) for i, (_, n) in layers}
    results = f"h{len(layers)} {outputs}"
    return build(f"{body} {extra}", f"float[N,{widths[0]}] h0", results, opset, **weights)


def calls(result):
    nodes = unguarded(result.path).graph.node
    return [len(node.input) for node in nodes if node.domain == "kpgemm"]


@pytest.mark.routing
@pytest.mark.parametrize(("opset", "precision"), [(7, "f32"), (17, "f32"), (17, "int16")])
def test_small_layers_become_one_call(bench, opset, precision):
    model = mlp(48, 80, 80, 80, 1, opset=opset)
    result = bench.check(model, 4, tolerance=2e-3, names=ALL, precision=precision)
    assert calls(result) == [9]
    if precision == "f32":
        before, after = (weights_of(path) for path in (result.source, bench.unpack(result.path)))
        assert {n: w.tobytes() for n, w in after.items()} == {
            n: w.tobytes() for n, w in before.items()
        }


@pytest.mark.parametrize(
    ("model", "options", "inputs"),
    [
        (mlp(*[9] * 9), {}, [13, 5]),
        (mlp(9, 9, 9, 9, 9, outputs="h2"), {}, [5, 5]),
        (mlp(9, 9, 9, 9, extra="z = Neg(h1)", outputs="z"), {}, [3, 5]),
        (mlp(9, 9, 300, 300, 9), {}, [5, 3, 3]),
        (mlp(9, 9, 9, 9, 9), {"exclude": ["w2"]}, [5, 3]),
        (mlp(9, 9, 9), {"names": ["layout_matmul"]}, [3, 3]),
    ],
)
def test_where_a_chain_ends(bench, model, options, inputs):
    assert calls(bench.check(model, None, **{"names": ALL, **options})) == inputs


@pytest.mark.parametrize(
    ("passes", "panel", "width"),
    [(ALL, None, 16), (ALL, 4, 4), (["layout_matmul"], None, 4), (["layout_matmul"], 16, 16)],
)
def test_only_layout_matmul_alone_defaults_to_narrow_panels(bench, passes, panel, width):
    report = annc_opt.optimize(bench.save(mlp(48, 80, 9)), dry_run=True, passes=passes, panel=panel)
    assert [row["layout"] for row in report["products"]] == [f"kn{width}"] * 2
    assert report["options"]["panel"] == width


def test_each_layer_has_its_row_and_its_proof(bench):
    output = bench.new_path()
    report = annc_opt.optimize(bench.save(mlp(9, 9, 9, 9)), output, passes=ALL, check=True)
    assert (report["summary"]["packed"], report["format_version"]) == (3, 3)
    assert (report["check"]["kpgemm"]["not_run"], report["check"]["warnings"]) == ([], [])
    again = annc_opt.optimize(output, dry_run=True, passes=ALL)["products"]
    assert [(row["status"], row["weights"]) for row in again] == [
        ("already packed", [f"w{i}"]) for i in range(3)
    ]


def test_inspect_shows_each_layer(bench):
    path = bench.optimize(mlp(9, 20, 5), names=ALL).path
    result = python("-m", "annc_opt", "inspect", path, "--batch", "3", "--json")
    rows = json.loads(result.stdout)["products"]
    assert [(row["m"], row["k"], row["n"]) for row in rows] == [(3, 9, 20), (3, 20, 5)]

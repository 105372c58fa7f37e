"""One line for each family of cases: the mean and the worst of our speed over a peer's."""

from statistics import geometric_mean

from benchmarks import ratios
from benchmarks.markdown import table
from benchmarks.networks import RANKERS, SMALL_MLPS
from benchmarks.ratios import Case, Ratio, over, where


def _comparisons(results: dict, threads: int, isa: str) -> dict[str, tuple[list[Case], Ratio]]:
    def suite(name: str) -> list[Case]:
        return where(results.get(name, []), threads=threads, isa=isa)

    onnx = [case for case in suite("onnx_models") if "ort" in case["seconds"]]
    small = [case for case in onnx if case["model"] in SMALL_MLPS]
    others = [case for case in onnx if case["model"] not in SMALL_MLPS]
    encoders = [case for case in suite("transformer_models") if "tokens" in case]
    decoders = [case for case in suite("transformer_models") if "prompt" in case]
    tensorflow = where(suite("tensorflow_models"), onednn=results["machine"]["onednn"])
    products = suite("products")
    over_ort, over_quantized = over(["ort"], "ours"), over(["ort-int8"], "int8")
    return {
        "Small MLPs, over ONNX Runtime": (small, over_ort),
        "Larger MLPs, rankers and MiniLM, over ONNX Runtime": (others, over_ort),
        "Encoders, over ONNX Runtime": (encoders, over(["ort"], "f32")),
        "MLPs, rankers and MiniLM in `int8`, over `quantize_dynamic`": (
            suite("integer_models"),
            over_quantized,
        ),
        "Encoders in `int8`, over `quantize_dynamic`": (encoders, over_quantized),
        "SmolLM2 in `int8`, over `quantize_dynamic`": (decoders, over_quantized),
        "MLPs, rankers and BERT, over TensorFlow": (
            tensorflow,
            over(["variables"], "ours-variables"),
        ),
        "MLPs and rankers, over TensorFlow's fastest set-up": (
            ratios.best_tensorflow_runs(suite("tensorflow_models")),
            ratios.over_best_tensorflow,
        ),
        "Rankers, over XLA": (
            [case for case in tensorflow if case["model"] in RANKERS],
            over(["xla"], "ours-xla"),
        ),
        "Rankers in `int8`, over TensorFlow": (
            suite("integer_tensorflow"),
            over(["tensorflow"], "int8"),
        ),
        "Single products, over OpenBLAS": (products, ratios.over_openblas),
        "Single products, over the faster of ONNX Runtime and OpenVINO": (
            products,
            ratios.over_best_host,
        ),
        "Single products, `--panel 4` over `--panel 16`": (
            where(products, left=False),
            over(["ours-kn16"], "ours"),
        ),
        "Noise: ONNX Runtime over itself": (onnx, over(["ort"], "ort-twin")),
        "Noise: TensorFlow over itself": (tensorflow, over(["variables"], "twin")),
    }


def _cell(cases: list[Case], ratio: Ratio) -> str:
    speeds = [ratio(case) for case in cases]
    return f"{geometric_mean(speeds):.2f} ({min(speeds):.2f})" if speeds else ""


def markdown(results: dict) -> str:
    """A column for one thread, one for all cores, and one for the rerun that is held to AVX2."""
    isa, cores = results["machine"]["isa"], results["machine"]["cores"]
    settings = {"1 thread": (1, isa)}
    if cores > 1:
        settings[f"{cores} threads"] = (cores, isa)
    if isa != "avx2":
        settings["1 thread, AVX2"] = (1, "avx2")
    columns = {}
    for heading, setting in settings.items():
        cells = {name: _cell(*each) for name, each in _comparisons(results, *setting).items()}
        if any(cells.values()):
            columns[heading] = cells
    names = dict.fromkeys(name for cells in columns.values() for name in cells if cells[name])
    rows = [[name, *(cells[name] for cells in columns.values())] for name in names]
    return table("Our speed: geometric mean (worst case)", ["", *columns], rows) if rows else ""

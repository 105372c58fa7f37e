"""What is read from the results: who is compared with whom, and the targets."""

from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.networks import RANKERS, SMALL_MLPS
from kpgemm.shared.format import PRECISIONS

Case = dict
Ratio = Callable[[Case], float]

ORT_MODES = ("ort", "ort-unpacked", "ort-saved")
TENSORFLOW_FORMS = ("variables", "frozen", "xla")


def fastest(case: Case, names: Iterable[str]) -> float:
    return min(case["seconds"][name] for name in names if name in case["seconds"])


def over(peers: Iterable[str], *ours: str) -> Ratio:
    """Our speed over that of the fastest of `peers`."""
    return lambda case: fastest(case, peers) / fastest(case, ours)


over_openblas = over(["openblas"], "ours")
over_best_host = over([*ORT_MODES, "openvino"], "ours-ort")
over_best_tensorflow = over(TENSORFLOW_FORMS, *(f"ours-{form}" for form in TENSORFLOW_FORMS))


def share_of_peak(case: Case) -> float:
    return case["compute_seconds"] / case["seconds"]["ours"]


def share_of_roofline(case: Case) -> float:
    return max(case["compute_seconds"], case["read_seconds"]) / case["seconds"]["ours"]


def where(cases: Iterable[Case], **fields: object) -> list[Case]:
    return [case for case in cases if all(case.get(key) == fields[key] for key in fields)]


def best_tensorflow_runs(cases: list[Case]) -> list[Case]:
    """For each model and size, the run (oneDNN on or off) in which stock TensorFlow was fastest."""
    in_every_form = (case for case in cases if case["seconds"].keys() >= {*TENSORFLOW_FORMS})
    by_speed = sorted(in_every_form, key=lambda case: -fastest(case, TENSORFLOW_FORMS))
    return list({(case["model"], case["size"]): case for case in by_speed}.values())


class Target(NamedTuple):
    name: str
    cases: list[Case]
    ratio: Ratio
    mean: float | None = None
    worst: float | None = None

    def measured(self) -> tuple[float, float]:
        ratios = [self.ratio(case) for case in self.cases]
        return geometric_mean(ratios), min(ratios)

    def goal(self) -> str:
        """Empty for a row that is only there to be compared with."""
        if self.mean is None:
            return f"worst {self.worst:g}" if self.worst else ""
        return f"{self.mean:g}" + (f"; {self.worst:g}" if self.worst else "")

    def is_met(self) -> bool:
        mean, worst = self.measured()
        return mean >= (self.mean or 0) and worst >= (self.worst or 0)


def _product_targets(products: list[Case], threads: int) -> Iterator[Target]:
    yield Target("Products, over OpenBLAS", products, over_openblas, 1.8, 1.0)
    yield Target(
        "Products, over the faster of ONNX Runtime and OpenVINO",
        products,
        over_best_host,
        1.15,
        0.97,
    )
    right = where(products, left=False)
    yield Target("`kn4` over `kn16`", right, over(["ours-kn16"], "ours"), 0.97)
    if threads > 1:
        large = [case for case in right if case["m"] * case["k"] * case["n"] >= 1 << 25]
        yield Target(
            "Large products, over one thread", large, over(["ours-alone"], "ours"), 0.9 * threads
        )
        return
    warm = where(right, evicted=False)
    reference = where(warm, k=768, n=768)
    yield Target("128×768×768, share of FMA peak", where(reference, m=128), share_of_peak, 0.85)
    few_rows = [case for case in reference if case["m"] in (1, 8, 32)]
    yield Target("1, 8 and 32 rows × 768×768, over OpenBLAS", few_rows, over_openblas, 1.0, 1.0)
    # With n = 1, each value of x is used once, so reading x is the limit.
    many_rows = [case for case in warm if case["m"] >= 64 and case["n"] > 1]
    yield Target("64 rows up, warm, n > 1: share of FMA peak", many_rows, share_of_peak, 0.92)
    # Below this, the call itself takes most of the time.
    one_row = [case for case in where(right, m=1) if case["k"] * case["n"] >= 1 << 16]
    yield Target("One row, 256×256 up: share of bandwidth", one_row, share_of_roofline, 0.9)


def _onnx_targets(cases: list[Case], threads: int) -> Iterator[Target]:
    small = [case for case in cases if case["model"] in SMALL_MLPS]
    others = [case for case in cases if case["model"] not in SMALL_MLPS]
    gain, is_alone = over(["ort"], "ours"), threads == 1
    yield Target("Small layers, over ONNX Runtime", small, gain, *(1.05, 0.95) * is_alone)
    goal = (1.2, 0.97) if is_alone else (1.1, 0.95)
    yield Target("Other MLPs, rankers and MiniLM, over ONNX Runtime", others, gain, *goal)
    yield Target("Noise: two identical sessions of ONNX Runtime", cases, over(["ort"], "ort-twin"))


def _lossy_targets(cases: list[Case]) -> Iterator[Target]:
    for mode in PRECISIONS[1:]:
        name = f"`{mode}` products and models, over our `f32`"
        yield Target(name, cases, over(["f32"], mode), worst=0.95)


def targets(results: dict, threads: int, isa: str) -> list[Target]:
    products, onnx, tensorflow, precisions, overview = (
        where(results.get(suite, []), threads=threads, isa=isa)
        for suite in ("products", "onnx_models", "tensorflow_models", "precisions", "overview")
    )
    onnx = [case for case in onnx if "ort" in case["seconds"]]
    installed = where(tensorflow, onednn=results["machine"]["onednn"])
    rankers = [case for case in installed if case["model"] in RANKERS]
    found = [
        *_product_targets(products, threads),
        *_onnx_targets(onnx, threads),
        Target(
            "Models, over TensorFlow as installed",
            installed,
            over(["variables"], "ours-variables"),
            1.4,
            1.0,
        ),
        Target(
            "Noise: two identical sessions of TensorFlow", installed, over(["variables"], "twin")
        ),
        Target(
            "Models, over the best TensorFlow set-up",
            best_tensorflow_runs(tensorflow),
            over_best_tensorflow,
            1.1,
            0.97,
        ),
        Target("Rankers, over XLA", rankers, over(["xla"], "ours-xla"), 1.15, 0.97),
        *_lossy_targets(precisions + overview),
    ]
    return [target for target in found if target.cases]

"""What is read from the results: who is compared with whom."""

from collections.abc import Callable, Iterable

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


def share_of_roofline(case: Case) -> float:
    """The limits are measured on a noisy machine too, so a share can pass 1."""
    return max(case["compute_seconds"], case["read_seconds"]) / case["seconds"]["ours"]


def where(cases: Iterable[Case], **fields: object) -> list[Case]:
    return [case for case in cases if all(case.get(key) == fields[key] for key in fields)]


def by_threads(cases: list[Case]) -> dict[str, list[Case]]:
    """The cases of each run, under a heading such as "2 threads"."""
    counts = sorted({case["threads"] for case in cases})
    return {f"{n} thread{'s' * (n > 1)}": where(cases, threads=n) for n in counts}


def best_tensorflow_runs(cases: list[Case]) -> list[Case]:
    """For each model and size, the run (oneDNN on or off) in which stock TensorFlow was fastest."""
    in_every_form = (case for case in cases if case["seconds"].keys() >= {*TENSORFLOW_FORMS})
    by_speed = sorted(in_every_form, key=lambda case: -fastest(case, TENSORFLOW_FORMS))
    return list({(case["model"], case["size"]): case for case in by_speed}.values())

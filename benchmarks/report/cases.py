"""What is read from the results: which cases, and who is compared with whom.

A case is one request to one model on one thread count. It has the keys "suite", "model", "title"
and "threads", and "seconds" and "error" for each mode.
"""

from collections.abc import Callable, Iterable

from kpgemm.shared.format import PRECISIONS

Case = dict
Ratio = Callable[[Case], float]
# Picks one mode of a case.
Choice = Callable[[Case], str]

# A mode with a larger error than this is of no use, however fast it is.
ERROR_LIMIT = 0.1


def is_usable(case: Case, mode: str) -> bool:
    return case["error"][mode] < ERROR_LIMIT


def _side(case: Case, mode: str) -> str:
    """Whose mode it is. The original counts as a mode of its own host."""
    if mode == "original":
        return "tensorflow" if case["suite"] == "tensorflow" else "ort"
    return "ours" if mode.removesuffix("-xla") in PRECISIONS else mode.partition("-")[0]


def fastest(*sides: str, usable: bool = True) -> Choice:
    """Of the modes of "ours", "ort", "openvino" or "tensorflow"."""

    def choose(case: Case) -> str:
        modes = [mode for mode in case["seconds"] if _side(case, mode) in sides]
        fit = [mode for mode in modes if is_usable(case, mode) or not usable]
        return min(fit, key=case["seconds"].get)

    return choose


def chosen(case: Case, mode: str | Choice) -> str:
    return mode if isinstance(mode, str) else mode(case)


def speed(mode: str | Choice, over: str | Choice = "original") -> Ratio:
    return lambda case: case["seconds"][chosen(case, over)] / case["seconds"][chosen(case, mode)]


def where(cases: Iterable[Case], **fields: object) -> list[Case]:
    return [case for case in cases if all(case[key] == fields[key] for key in fields)]


def by_threads(cases: list[Case]) -> dict[str, list[Case]]:
    """The cases of each thread count, under a heading such as "2 threads"."""
    counts = sorted({case["threads"] for case in cases})
    return {f"{n} thread{'s' * (n > 1)}": where(cases, threads=n) for n in counts}


def by_request(cases: list[Case]) -> list[list[Case]]:
    """For each request, its cases from the fewest threads to the most."""
    keys = dict.fromkeys((case["suite"], case["title"]) for case in cases)
    groups = (where(cases, suite=suite, title=title) for suite, title in keys)
    return [sorted(group, key=lambda case: case["threads"]) for group in groups]

"""Tables, and the forms that a figure takes in them."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from benchmarks.report.cases import Case, Choice, Ratio, chosen, is_usable, speed


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    first, *others = (f"| {' | '.join(map(str, line))} |\n" for line in (header, *rows))
    return first + "|---" * len(header) + "|\n" + "".join(others)


def error(value: float) -> str:
    if 0 < value < 0.01:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:.3f}" if 0 < value < 0.11 else f"{value:.2g}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def ratios(cases: Sequence[Case], ratio: Ratio) -> str:
    """One for each thread count."""
    return "/".join(f"{ratio(case):.2f}" for case in cases)


def cell(cases: Sequence[Case], mode: str | Choice) -> str:
    """A mode's speed over the original's and its error, struck out if that is past the limit."""
    if any(chosen(case, mode) not in case["seconds"] for case in cases):
        return ""
    largest = max(case["error"][chosen(case, mode)] for case in cases)
    text = f"{ratios(cases, speed(mode))} ({error(largest)})"
    return text if all(is_usable(case, chosen(case, mode)) for case in cases) else f"~~{text}~~"


def mean_and_worst(values: Sequence[float]) -> str:
    if not values:
        return ""
    return f"{geometric_mean(values):.2f}" + f" ({min(values):.2f})" * (len(values) > 1)


def span(values: Sequence[float]) -> str:
    return f"{min(values):.2f}–{max(values):.2f}"

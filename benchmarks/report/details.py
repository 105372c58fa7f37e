"""The full report: what the docs show, more comparisons, and every case of every suite."""

from collections.abc import Iterator

from benchmarks.report import comparisons, docs
from benchmarks.report import markdown as md
from benchmarks.report.cases import Case, by_threads, speed, where


def _every_case(cases: list[Case]) -> str:
    modes = list(dict.fromkeys(mode for case in cases for mode in case["seconds"]))
    modes.remove("original")
    rows = [
        [
            case["title"],
            md.milliseconds(case["seconds"]["original"]),
            *(md.cell([case], mode) for mode in modes),
        ]
        for case in cases
    ]
    return md.table(["", "original, ms", *modes], rows)


def _predictions(cases: list[Case]) -> str:
    def cell(case: Case, mode: str) -> str:
        if mode not in case["seconds"] or mode not in case["predicted"]:
            return ""
        predicted, measured = case["predicted"][mode], speed(mode)(case)
        return f"{predicted:.2f}, {measured:.2f} ({predicted / measured - 1:+.0%})"

    modes = dict.fromkeys(mode for case in cases for mode in case["predicted"])
    return md.table(["", *modes], ([c["title"], *(cell(c, mode) for mode in modes)] for c in cases))


def _trials(cases: list[Case]) -> str:
    def cell(tried: dict | None) -> str:
        return f"{md.milliseconds(tried['seconds'])} ({md.error(tried['error'])})" if tried else ""

    modes = dict.fromkeys(mode for case in cases for mode in case["trial"])
    rows = ([case["title"], *(cell(case["trial"].get(mode)) for mode in modes)] for case in cases)
    return md.table(["", *modes], rows)


def _sections(results: dict) -> Iterator[tuple[str, str]]:
    cases, parts = results["cases"], docs.parts(results)
    every_comparison = (*comparisons.FOR_THE_PAGE, *comparisons.FOR_THE_REPORT)
    yield "Machine", parts["machine"]
    yield "Published models: speed over the original (error)", parts["published"]
    yield "Summary", comparisons.summary(cases, every_comparison)
    yield "Threads", parts["scaling"]
    predicted = _predictions([case for case in cases if case.get("predicted")])
    yield "The gain that `inspect` predicts, and the measured one", predicted
    for suite in dict.fromkeys(case["suite"] for case in cases):
        for heading, run in by_threads(where(cases, suite=suite)).items():
            yield f"`{suite}` on {heading}: speed over the original (error)", _every_case(run)
    tried = [case for case in where(cases, threads=1) if len(case.get("trial", ())) > 1]
    yield "The trials that chose the peers' modes: rough milliseconds (error)", _trials(tried)


def markdown(results: dict) -> str:
    return "\n".join(f"## {title}\n\n{text}" for title, text in _sections(results))

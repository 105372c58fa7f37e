"""Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.ratios import Target


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def targets_table(title: str, targets: Iterable[Target]) -> str:
    rows = [
        (
            target.name,
            len(target.cases),
            *(f"{ratio:.2f}" for ratio in target.measured()),
            target.goal(),
            ("yes" if target.is_met() else "**no**") if target.goal() else "",
        )
        for target in targets
    ]
    return table(title, ["", "Cases", "Geometric mean", "Worst", "Target", "Met"], rows)

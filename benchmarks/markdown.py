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
            f"{target.mean:g}" + (f"; {target.worst:g}" if target.worst else ""),
            "yes" if target.is_met() else "**no**",
        )
        for target in targets
    ]
    return table(title, ["", "Cases", "Geometric mean", "Worst", "Target", "Met"], rows)

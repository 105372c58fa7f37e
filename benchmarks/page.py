"""Writes all the tables and the plot, and updates those parts of docs/benchmarks.md that it can."""

import re
import shutil
from pathlib import Path

from benchmarks import (
    conv_tables,
    integer_tables,
    overview_tables,
    sequence_tables,
    summary,
    tables,
    tool_tables,
)

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
# These parts name their own CPU, so they need no other suite's results.
_SELF_CONTAINED = {"overview", "convolutions", "sequences"}
_MARKED = re.compile(r"(<!-- make bench: (\w+) -->\n).*?(<!-- end -->)", re.S)


def _page_parts(results: dict) -> dict[str, str]:
    """Each part stands in the page between two markers, under its name."""
    about = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    machine = f"{about['cpu']}, {about['cores']} cores, `{about['isa']}` kernels"
    parts = {"machine": f"Measured on {machine}, with {versions}.\n"}
    if cases := results.get("overview"):
        table = overview_tables.markdown(cases, about["cpu"])
        parts["overview"] = f"{table}\n![Speed against error](overview.svg)\n"
    if cases := results.get("convolutions"):
        parts["convolutions"] = conv_tables.markdown(cases, about)
    if cases := results.get("sequences"):
        parts["sequences"] = sequence_tables.summary(cases, about)
    parts["summary"] = summary.markdown(results)
    if cases := results.get("embeddings"):
        parts["embeddings"] = integer_tables.embeddings(cases)
    if cases := results.get("overheads"):
        parts["loading"] = tables.loading(cases[1])
    if cases := results.get("scaling"):
        parts["scaling"] = tool_tables.scaling(cases)
    return parts


def write(results: dict, output: Path, has_every_suite: bool) -> str:
    """Return the page's tables, followed by those with every case."""
    parts, plot = _page_parts(results), output / "overview.svg"
    if cases := results.get("overview"):
        overview_tables.save_plot(cases, results["machine"]["cpu"], plot)
    text = "\n".join([*parts.values(), tables.markdown(results)])
    (output / "tables.md").write_text(text)
    if not has_every_suite:
        parts = {name: parts[name] for name in parts.keys() & _SELF_CONTAINED}
    if not conv_tables.has_every_model(results.get("convolutions", [])):
        parts.pop("convolutions", None)

    def replaced(part: re.Match) -> str:
        return f"{part[1]}\n{parts[part[2]]}\n{part[3]}" if part[2] in parts else part[0]

    PAGE.write_text(_MARKED.sub(replaced, PAGE.read_text()))
    if "overview" in parts:
        shutil.copy(plot, PAGE.parent)
    return text

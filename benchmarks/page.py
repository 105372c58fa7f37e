"""Writes all the tables and the plot, and after a whole run updates docs/benchmarks.md."""

import re
import shutil
from pathlib import Path

from benchmarks import integer_tables, overview_tables, summary, tables, tool_tables

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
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
    parts["summary"] = summary.markdown(results)
    if cases := results.get("embeddings"):
        parts["embeddings"] = integer_tables.embeddings(cases)
    if cases := results.get("overheads"):
        parts["loading"] = tables.loading(cases[1])
    if cases := results.get("scaling"):
        parts["scaling"] = tool_tables.scaling(cases)
    return parts


def write(results: dict, output: Path, updates_docs: bool) -> str:
    """Return the page's tables, followed by those with every case."""
    parts, plot = _page_parts(results), output / "overview.svg"
    if cases := results.get("overview"):
        overview_tables.save_plot(cases, results["machine"]["cpu"], plot)
    text = "\n".join([*parts.values(), tables.markdown(results)])
    (output / "tables.md").write_text(text)
    if updates_docs:
        PAGE.write_text(_MARKED.sub(lambda m: f"{m[1]}\n{parts[m[2]]}\n{m[3]}", PAGE.read_text()))
        shutil.copy(plot, PAGE.parent)
    return text

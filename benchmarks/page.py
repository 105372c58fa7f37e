"""Writes the results: the tables and the plots, and docs/benchmarks.md after a whole run."""

import re
import shutil
from pathlib import Path

from benchmarks import overview_tables, plot, tables

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"


def write(results: dict, output: Path, updates_docs: bool) -> str:
    """Return all the tables. In the page, each part stands between two markers with its name."""
    parts, plots, cpu = {}, [], results["machine"]["cpu"]
    if cases := results.get("overview"):
        parts["overview"] = overview_tables.markdown(cases, cpu)
        plots.append(output / "overview.svg")
        overview_tables.save_plot(cases, cpu, plots[-1])
        parts["overview"] += "\n![Speed against error](overview.svg)\n"
    parts["tables"] = tables.markdown(results)
    if "products" in results:
        plots.append(output / "products.svg")
        plot.save(results, plots[-1])
    text = "\n".join(parts.values())
    (output / "tables.md").write_text(text)
    if updates_docs:
        marked = r"(<!-- make bench: (\w+) -->\n).*?(<!-- end -->)"
        page = re.sub(
            marked, lambda m: f"{m[1]}\n{parts[m[2]]}\n{m[3]}", PAGE.read_text(), flags=re.S
        )
        PAGE.write_text(page)
        for file in plots:
            shutil.copy(file, PAGE.parent)
    return text

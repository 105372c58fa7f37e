"""An inspection as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from annc_opt.cli import findings
from annc_opt.cli.console import printable
from annc_opt.cli.units import si
from annc_opt.report import Report

_WIDTH, _HEIGHT = 860, 400
_STYLE = """
:root { color-scheme: light dark; --ours: #2a7de1; --other: #c77700; --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h1, dd, td:first-child { overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-top: 2rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem }
dt { font-weight: 600 } dd { margin: 0 }
.scroll { overflow-x: auto } .ours { color: var(--ours) } .other { color: var(--other) }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--rule); text-align: left }
td:first-child { min-width: 12rem }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
svg { width: 100%; min-width: 36rem; max-width: 860px; font-size: 12px; fill: currentColor }
line { stroke: var(--rule) }
polyline { fill: none; stroke: currentColor; stroke-dasharray: 4 4; opacity: .45 }
polyline.solid { stroke-width: 2; stroke-dasharray: none; opacity: 1 }
circle { fill-opacity: .6; stroke: currentColor }
"""


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, from one power of ten to another."""

    first: int
    last: int
    start: float
    end: float

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.first, self.last + 1)]

    def at(self, value: float) -> float:
        share = (math.log10(value) - self.first) / (self.last - self.first)
        return round(self.start + share * (self.end - self.start), 1)


def render(name: str, result: Report) -> str:
    facts = [*findings.facts(result), *findings.detailed_facts(result)]
    facts += [("Warning", text) for text in result["warnings"]]
    terms = "\n".join(f"<dt>{term}</dt><dd>{_text(fact)}</dd>" for term, fact in facts)
    overview = "\n".join(map(_table, findings.overview(result)))
    details = "\n".join(map(_table, findings.details(result)))
    plot = "\n".join(_plot(result))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(name)} - annc-opt inspect</title>
<style>{_STYLE}</style>
<h1>{_text(name)}</h1>
<p><strong>{_text(findings.verdict(result))}</strong></p>
<dl>{terms}</dl>
{overview}
<h2>Roofline</h2>
<p>Each circle is the best speed that this core allows a product: <span class="ours">ours</span> or
<span class="other">left alone</span>. Larger circles hold more of the work.</p>
<div class="scroll">
<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Roofline plot">{plot}</svg>
</div>
{details}
</html>
"""


def _table(table: findings.Table) -> str:
    names = tuple(header.removeprefix(">") for header in table.headers)
    rows = "\n".join(_row("td", table.headers, cells) for cells in table.rows)
    return f"""<h2>{table.title}</h2>
<div class="scroll"><table>
<thead>{_row("th", table.headers, names)}</thead>
<tbody>{rows}</tbody>
</table></div>"""


def _text(text: str) -> str:
    return escape(printable(text))


def _row(tag: str, headers: tuple[str, ...], cells: tuple[str, ...]) -> str:
    kinds = ("number" if header.startswith(">") else "text" for header in headers)
    pairs = zip(kinds, cells, strict=True)
    content = "".join(f'<{tag} class="{kind}">{_text(cell)}</{tag}>' for kind, cell in pairs)
    return f"<tr>{content}</tr>"


def _plot(result: Report) -> Iterator[str]:
    machine = result["machine"]
    peak, bandwidths = machine["peak"], machine["bandwidth"]
    points: dict[tuple[float, str], list[Report]] = defaultdict(list)
    for product in result["products"]:
        if product["intensity"]:
            points[product["intensity"], "ours" if product["ours"] else "other"].append(product)
    powers = [math.log10(intensity) for intensity, _ in points]
    x = _Axis(math.floor(min([-1, *powers])), math.ceil(max([2, *powers])), 90, _WIDTH - 20)
    left, right = x.ticks[0], x.ticks[-1]
    lowest = math.floor(math.log10(min(peak / 10, left * min(bandwidths.values()))))
    y = _Axis(lowest, math.ceil(math.log10(peak * 1.3)), _HEIGHT - 45, 15)

    for tick in x.ticks:
        yield f'<line x1="{x.at(tick)}" x2="{x.at(tick)}" y1="{y.start}" y2="{y.end}"/>'
        yield _label(x.at(tick), y.start + 18, "middle", f"{tick:g}")
    for tick in y.ticks:
        yield f'<line x1="{x.start}" x2="{x.end}" y1="{y.at(tick)}" y2="{y.at(tick)}"/>'
        yield _label(x.start - 6, y.at(tick) + 4, "end", si(tick, "FLOP/s"))
    yield _label((x.start + x.end) / 2, _HEIGHT - 6, "middle", "Arithmetic intensity, FLOP/B")
    yield _label(x.end - 6, y.at(peak) - 16, "end", f"peak {si(peak, 'FLOP/s')}")

    for index, (level, bandwidth) in enumerate(bandwidths.items()):
        ridge = min(max(peak / bandwidth, left), right)
        corners = (f"{x.at(at)},{y.at(min(peak, at * bandwidth))}" for at in (left, ridge, right))
        stroke = "solid" if level == machine["level"] else "dashed"
        yield f'<polyline class="{stroke}" points="{" ".join(corners)}"/>'
        legend = f"{stroke}: {level}, {si(bandwidth, 'B/s')}"
        yield _label(x.end - 10, y.start - 64 + 17 * index, "end", legend)

    total = sum(product["flops"] for products in points.values() for product in products)
    for (intensity, owner), products in points.items():
        speed = min(peak, intensity * bandwidths[machine["level"]])
        radius = 3 + 9 * math.sqrt(sum(product["flops"] for product in products) / total)
        names = "\n".join(_text(product["name"]) for product in products[:12])
        yield (
            f'<circle class="{owner}" cx="{x.at(intensity)}" cy="{y.at(speed)}" r="{radius:.1f}">'
            f"<title>{names}</title></circle>"
        )


def _label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'

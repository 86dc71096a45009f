"""The parts of a self-contained HTML page. Every text is escaped unless it is wrapped in `Html`."""

import html
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from samestep import atomic

STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1d2430; --faint: #556070; --rule: #d8dde5; --grid: #e6eaef;
  --panel: #f3f5f8; --alarm: #fdf0e0; --blue: #0072b2; --red: #d55e00 }
@media (prefers-color-scheme: dark) { :root { --page: #14181f; --ink: #e2e6ec; --faint: #a3adbb; --rule: #3a4350;
  --grid: #2a313c; --panel: #1f2630; --alarm: #3a2814; --blue: #3a8fe0; --red: #f0702a } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1120px;
  margin: 2em auto; padding: 0 1em }
h1, p, figcaption { overflow-wrap: anywhere } h2 { margin-top: 1.8em; border-bottom: 1px solid var(--rule) }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: left; white-space: nowrap; vertical-align: baseline }
.long { white-space: normal; overflow-wrap: anywhere; min-width: 14em; max-width: 28em }
tr + tr { border-top: 1px solid var(--grid) } thead th { position: sticky; top: 0; background: var(--panel) }
.scroll { max-height: 36em; overflow: auto; width: fit-content; max-width: 100% } .scroll + .scroll { margin-top: 1em }
.whole { font-size: 13px } .whole .scroll { max-height: none }
.whole tr > :first-child { position: sticky; left: 0; background: var(--panel); white-space: nowrap; max-width: none }
.whole thead th:first-child { z-index: 1 } .row { display: flex; flex-wrap: wrap; gap: 14px }
.alarm { background: var(--alarm); border-left: 4px solid var(--red); padding: 8px 12px; white-space: pre-wrap }
.bar { display: inline-flex; vertical-align: middle; width: 280px; height: 15px }
.key { margin-right: 1em; display: inline-block }
.key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
.key i.line { width: 24px; height: 3px; vertical-align: middle }
.share { display: inline-block; width: 90px; height: 9px; margin-left: 8px; background: var(--grid) }
.share i { display: block; height: 100%; background: var(--blue) }
.matrix td { text-align: center; padding: 0; min-width: 34px; font-size: 12px; vertical-align: middle }
.matrix th { max-width: 14em; font-weight: 400; overflow: hidden; text-overflow: ellipsis }
.matrix thead th { position: static; background: none; padding: 4px 0; vertical-align: bottom }
.matrix thead div { writing-mode: vertical-rl; text-orientation: sideways; max-height: 11em; overflow: hidden;
  text-overflow: ellipsis; margin: auto }
figure { margin: 0; max-width: 100% } figcaption { font-size: 13px } .chart { width: 360px } .square { width: 460px }
.picture { width: 144px } .picture img { width: 144px; height: 144px; object-fit: contain }
.text { width: 330px; padding: 10px; background: var(--panel) } .text p { margin: 0 0 6px; white-space: pre-wrap }
svg { width: 100% } svg text { font-size: 11px; fill: var(--faint) } svg line { stroke: var(--grid) }
svg polyline { fill: none; stroke: currentColor; stroke-width: 1.6 } svg circle { fill: currentColor }
svg line.best { stroke: var(--ink); stroke-dasharray: 4 3; opacity: .6 }
svg text.mark { fill: var(--ink); stroke: var(--page); stroke-width: 3px; paint-order: stroke }
svg .ring, svg .failed { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-dasharray: none }
svg .failed { color: var(--faint) } figcaption p { display: inline; margin-left: 1em }
svg g:hover polyline { stroke-width: 3.5 } small { color: var(--faint) } pre { overflow: auto }
"""
LONG = 28  # characters, beyond which a table's cell may wrap


class Html(str):
    """Markup that is already safe."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`class_` and `stroke_width` stand for class and stroke-width."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for key, v in attributes.items())
    inner = "".join(child if isinstance(child, Html) else html.escape(cell(child)) for child in children)
    return Html(f"<{name}{pairs}>" if name in ("img", "br") else f"<{name}{pairs}>{inner}</{name}>")


def paragraph(text: str, alarm: bool) -> Html:
    return tag("p", text, class_="alarm" if alarm else "")


def cell(value: object) -> str:
    if isinstance(value, float):
        return _number(value)
    return "" if value is None else str(value)


def _number(value: float) -> str:
    """Four decimals, unless that would hide a small number's digits or bury a large one's."""
    size = abs(value)
    if math.isnan(value):
        return "n/a"
    if size == 0 or 0.01 <= size < 1000:
        return f"{value:.4f}"
    if 1000 <= size < 1e12:
        return f"{value:,.1f}" if size < 1e5 else f"{value:,.0f}"
    return f"{value:#.4g}"


def grid(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", name, **_wrapping(name)) for name in header)))
    body = (tag("tr", *(tag("td", value, **_wrapping(value)) for value in row)) for row in rows)
    return tag("div", tag("table", head, tag("tbody", *body)), class_="scroll")


def _wrapping(value: object) -> dict[str, str]:
    """A long text is never cut short, because two names or paths may differ only at their ends."""
    return {"class_": "long"} if type(value) is str and len(value) > LONG else {}


def write_page(path: Path, title: str, parts: Iterable[Html]) -> None:
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    page = "\n".join([head, tag("title", title), f"<style>{STYLE}</style>", tag("h1", title), *parts, "</html>\n"])
    atomic.write_text(path, page.encode(errors="replace").decode())

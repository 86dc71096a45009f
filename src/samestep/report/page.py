"""The parts of a self-contained HTML page. Every text is escaped unless it is wrapped in `Html`."""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path

from samestep import atomic

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1, p, figcaption { overflow-wrap: anywhere } h2 { margin-top: 1.8em; border-bottom: 1px solid #d8dde5 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: left; white-space: nowrap; max-width: 22em; overflow: hidden; text-overflow: ellipsis }
tr + tr { border-top: 1px solid #edf0f4 } thead th { position: sticky; top: 0; background: #f3f5f8 }
.scroll { max-height: 36em; overflow: auto } .row { display: flex; flex-wrap: wrap; gap: 14px }
.alarm { background: #fdf0e0; border-left: 4px solid #d55e00; padding: 8px 12px; white-space: pre-wrap }
.bar { display: flex; width: 280px; height: 15px } .key { white-space: nowrap; margin-right: 1em; display: inline-block }
.key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
.matrix td { text-align: center; padding: 0; min-width: 34px; font-size: 12px } .matrix th { max-width: 14em; font-weight: 400 }
.matrix thead th { position: static; background: none; padding: 4px 0; vertical-align: bottom }
.matrix thead div { writing-mode: vertical-rl; text-orientation: sideways; max-height: 11em; overflow: hidden; text-overflow: ellipsis; margin: auto }
figure { margin: 0 } figcaption { font-size: 13px } .picture { width: 144px } .picture img { width: 144px; height: 144px; object-fit: contain }
.text { width: 330px; padding: 10px; background: #f3f5f8 } .text p { margin: 0 0 6px; white-space: pre-wrap }
svg { width: 360px; max-width: 100% } svg text { font-size: 11px; fill: #556 } small { color: #667 } pre { overflow: auto }
"""


class Html(str):
    """Markup that is already safe."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`class_` and `stroke_width` stand for class and stroke-width."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for key, v in attributes.items())
    inner = "".join(child if isinstance(child, Html) else html.escape(cell(child)) for child in children)
    return Html(f"<{name}{pairs}>" if name in ("img", "br") else f"<{name}{pairs}>{inner}</{name}>")


def cell(value: object) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def grid(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", name) for name in header)))
    body = (tag("tr", *(tag("td", value, **_tip(value)) for value in row)) for row in rows)
    return tag("div", tag("table", head, tag("tbody", *body)), class_="scroll")


def _tip(value: object) -> dict[str, object]:
    return {"title": value} if type(value) is str and len(value) > 20 else {}


def write_page(path: Path, title: str, parts: Iterable[Html]) -> None:
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    page = "\n".join([head, tag("title", title), f"<style>{STYLE}</style>", tag("h1", title), *parts, "</html>\n"])
    atomic.write_text(path, page.encode(errors="replace").decode())

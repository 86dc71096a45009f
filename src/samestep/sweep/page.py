"""Showing means.csv, on the console and in the sweep's report.html."""

import csv
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from samestep.errors import check_format
from samestep.report.console import table
from samestep.report.page import Html, grid, tag
from samestep.report.scores import COUNTS
from samestep.sweep import means, out_of_fold

FINAL = "mean and std are of the final weights (for the test, of best.ckpt)"
WHOSE = {  # by what the means are ranked
    "best_mean": f"{FINAL}. best mean, which gives the rank, is of the best.ckpt that each job loads",
    "mean": f"{FINAL}, and give the rank. best mean is of each job's best.ckpt, chosen by the same fold",
    None: FINAL,
}


class Shown(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Any]]
    notes: list[str]
    whose: str  # which weights the means are of


def means_section(folder: Path) -> Iterator[Html]:
    """Nothing, unless `folder` holds a sweep over folds or seeds."""
    shown = _read(folder)
    if not shown:
        return
    yield tag("h2", shown.title)
    yield from (tag("p", note[0].upper() + note[1:], class_="alarm") for note in shown.notes)
    yield grid(shown.header, shown.rows)
    yield tag("p", f"The {shown.whose}.")
    yield tag("p", tag("small", "std is the sample standard deviation. ", _link(means.NAME), " has these numbers."))
    if (folder / out_of_fold.NAME).exists():
        yield tag("p", _link(out_of_fold.NAME), " has each row's prediction by the model that was not trained on it.")
    yield tag("h2", "Jobs")


def means_text(folder: Path) -> str:
    shown = _read(folder)
    if not shown:
        return ""
    files = [str(folder / means.NAME), *([out_of_fold.NAME] if (folder / out_of_fold.NAME).exists() else [])]
    notes = f"scores   {shown.whose}\n" + "".join(f"note     {note}\n" for note in shown.notes)
    return f"\n{shown.title}\n\n{table([shown.header, *shown.rows])}\n\n{notes}written to {' and '.join(files)}\n"


def _link(name: str) -> Html:
    return tag("a", name, href=name)


def _read(folder: Path) -> Shown | None:
    if not ((folder / means.NAME).exists() and (folder / "sweep.json").exists()):
        return None
    with (folder / means.NAME).open(encoding="utf-8", newline="") as file:
        lines = list(csv.DictReader(file))
    check_format(folder / means.NAME, int(lines[0]["format"]), means.FORMAT)
    keys = [name for name in lines[0] if name not in ("rank", *means.COLUMNS)]
    over = [name for name in ("folds", "seeds") if any(int(line[name]) > 1 for line in lines)]
    about, numbers = [*(["rank"] if keys else []), *keys, *over], ["mean", *(f"std_over_{name}" for name in over)]
    ranked_by = lines[0].get("ranked_by")
    if ranked_by:
        numbers.append("best_mean")
    rows, notes = [], []
    for values, same in groupby(lines, lambda line: [line[key] for key in keys]):
        first, *rest = same
        rest = [line for line in rest if line["score"] not in COUNTS and not line["score"].endswith("/samples")]
        for line in (first, *rest):
            cells = [line[name] if line is first else "" for name in about]
            rows.append([*cells, line["score"], *(float(line[name]) if line[name] else None for name in numbers)])
        which = " ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True) if value)
        if first["notes"]:
            notes.append(f"for {which}, {first['notes']}" if which else first["notes"])
    header = [name.replace("_", " ") if name in numbers else name for name in (*about, "score", *numbers)]
    return Shown(f"Means over {' and '.join(over) or 'the finished jobs'}", header, rows, notes, WHOSE[ranked_by])

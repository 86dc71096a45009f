"""`samestep compare`."""

import textwrap
from pathlib import Path
from typing import Any

from samestep import output_rule
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.console import table, visible
from samestep.report.page import cell
from samestep.report.records import best_step_of
from samestep.tools.compare.page import Verdict, comparison_rows, is_comparison, write_comparison
from samestep.tools.compare.stored import read_runs
from samestep.tools.compare.verdicts import verdicts

USAGE = "compare takes the directories of two or more runs, or of a sweep, and output=PAGE.html"
WIDTH, LONGEST_CELL = 120, 36  # characters


def main(arguments: list[str], stop: StopRequest) -> int:
    overwrite, arguments = output_rule.split_overwrite(arguments)
    paths, output = _parse(arguments)
    runs, notes = read_runs(paths)
    if len(runs) < 2:
        raise UserError(" ".join([f"{USAGE}. It was given {'one' if runs else 'no'} run.", *notes]))
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"output={output} must name an .html file.")
    output_rule.check(output, output_rule.COMPARISON, overwrite, is_comparison)
    said = verdicts(runs)
    said += [Verdict(f"{run.name} failed: {run.result['error']}", True) for run in runs if "error" in run.result]
    said += map(Verdict, notes)
    rows = comparison_rows(runs)
    best_steps = {run.name: best_step_of(run.result) for run in runs}
    write_comparison(output, _narrower(rows), said, {run.name: run.lines for run in runs}, best_steps)
    parts = [table(_narrower([_for_console(row) for row in rows])), *(_wrapped(verdict.text) for verdict in said)]
    print("\n\n".join([*parts, f"written to {output}\n"]), end="")  # In one write, which `| head` cannot cut off.
    return 0


def _parse(arguments: list[str]) -> tuple[list[Path], Path]:
    paths, pages = [], []
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if equals and key == "output":
            pages.append(Path(value).expanduser())
        elif equals and key == "run_dir":
            paths.append(Path(value).expanduser())
        elif argument.startswith("-") or (equals and "/" not in key and not Path(argument).exists()):
            raise UserError(f"{USAGE}, and not {argument}.")
        else:
            paths.append(Path(argument).expanduser())
    if len(pages) > 1:
        raise UserError("output is given twice, and compare writes one page.")
    return paths, pages[0] if pages else Path("compare.html")


def _wrapped(text: str) -> str:
    wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(visible(line)) for line in text.splitlines())


def _for_console(row: list[Any]) -> list[str]:
    """Long paths and names keep only their ends, as long as those tell them apart. The page has them whole."""
    name, *values = (visible(cell(value)) for value in row)
    short = [
        value if len(value) <= LONGEST_CELL or " " in value else f"...{value[3 - LONGEST_CELL :]}" for value in values
    ]
    return [name, *(short if len(set(short)) == len(set(values)) else values)]


def _narrower(rows: list[list[Any]]) -> list[list[Any]]:
    """A few runs with many differences get a column each, and many runs get a row each."""
    turned = [list(column) for column in zip(*rows, strict=True)]
    return min(rows, turned, key=lambda chosen: len(table(chosen).split("\n")[1]))

"""The warnings of a job, for its result.json: from before its ranks start, and from each rank and loader worker.

A warning is a record of one of samestep's loggers whose text begins with "warning: ". Each rank appends its own to a
file of this start, so that they reach the result without a collective, even if the job fails. Rank 0 adds them to
those of the run's earlier starts.
"""

import contextlib
import json
import logging
import re
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from samestep import atomic, redact
from samestep.report.records import read_json, read_lines

log = logging.getLogger(__name__)

ABOUT_THE_MODEL = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.(core|callbacks|loops)\.")
NOISE = re.compile(  # of what samestep does in Lightning's place
    r"smaller than the logging interval|resuming from a checkpoint that ended before|`max_epochs` was not set"
    r"|predict returned None|Couldn't infer the batch indices|You need to call `lr_scheduler\.step"
)
BROADCAST = "Using a target size"  # torch's warning that a loss compares each prediction with every target
FORMAT = 1
PREFIX = "warning: "
THIS_START = ".ranks"  # the folder that each start empties
KEPT = "logs/warnings.json"
MOST_OF_A_KIND = 20  # from one place in the code, so that a flood of unreadable files hides no other warning
LONGEST = 1000  # characters
LEFT_OUT = "more warnings like some of these are only in logs/."
Entry = dict[str, str]  # a warning's text, and its kind
early: list[str] = []  # what this process said before it had a run directory


def pass_on_lightnings_warnings() -> None:
    """Those about the user's model, optimizer and callbacks become ours. All others stay in the log."""
    show = warnings.showwarning

    def showwarning(message: Warning | str, category: type[Warning], *arguments: Any, **options: Any) -> None:
        show(message, category, *arguments, **options)
        text = " ".join(str(message).split())
        if text.startswith(BROADCAST):
            log.warning(f"warning: torch says: {text}")
        elif ABOUT_THE_MODEL.match(_speaker()) and not NOISE.search(text):
            log.warning(f"warning: Lightning says: {text}")

    warnings.showwarning = showwarning


def _speaker() -> str:
    """The module that gives the warning under way. Its own file name is that of some caller further up."""
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_globals.get("__name__", "")
        if name not in (__name__, "samestep.observers.kernels", "warnings", "_py_warnings") and not name.endswith(
            ".rank_zero"
        ):
            return name
    return ""


def warn_early(warning: str, file: TextIO | None = None) -> None:
    """Print a warning from before the ranks start, and keep it for each job that this process goes on to start."""
    print(warning, file=file or sys.stdout, flush=True)
    early.append(redact.text(warning))


def hand_over_early_warnings(run_dir: Path) -> None:
    """By the process that has just claimed the directory."""
    for warning in early:
        _append(run_dir / THIS_START / "warnings-before", _entry(warning, "before the ranks"))


def collect_warnings(run_dir: Path, rank: int) -> None:
    """From now on, in this process and in the loader workers that it forks."""
    logging.getLogger("samestep").addHandler(_Collector(run_dir / THIS_START / f"warnings-rank{rank}"))
    pass_on_lightnings_warnings()


def keep_warnings(run_dir: Path) -> list[str]:
    """Add this start's to those that outlive it, and return the texts of all."""
    earlier = read_json(run_dir / KEPT).get("warnings", [])
    files = sorted((run_dir / THIS_START).glob("warnings-*"))
    entries = _bounded([*earlier, *(entry for path in files for entry in _read(path))])
    if entries != earlier:
        atomic.write_text(run_dir / KEPT, json.dumps({"format": FORMAT, "warnings": entries}, indent=1) + "\n")
    return [entry["text"] for entry in entries]


def print_other_ranks_warnings(run_dir: Path) -> None:
    """The console has only rank 0's, and an image that draws a warning may be loaded by any one rank."""
    shown = {entry["text"] for entry in _read(run_dir / THIS_START / "warnings-rank0")}
    files = sorted((run_dir / THIS_START).glob("warnings-rank*"))
    for entry in _bounded(entry for path in files for entry in _read(path) if entry["text"] not in shown):
        print(f"{PREFIX}{entry['text']}", flush=True)


def forget_earlier_warnings(run_dir: Path) -> None:
    """For a job that does not continue the one that was here."""
    (run_dir / KEPT).unlink(missing_ok=True)


def warnings_of_jobs(jobs: Iterable[Mapping[str, str]]) -> list[str]:
    """From the rows of a sweep's summary.csv: each warning once, with the jobs that have it."""
    found: dict[str, list[str]] = defaultdict(list)
    for job in jobs:
        for text in job.get("warnings", "").splitlines():
            found[text].append(job["job"])
    return [f"{'jobs' if len(names) > 1 else 'job'} {', '.join(names)}: {text}" for text, names in found.items()]


class _Collector(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.seen: dict[str, set[str]] = defaultdict(set)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not message.startswith(PREFIX):
            return
        entry = _entry(message, f"{record.name}.{record.funcName}")
        seen = self.seen[entry["kind"]]
        if entry["text"] in seen or len(seen) > MOST_OF_A_KIND:
            return
        # Workers are forked anew for each epoch, and know of each other only through the file.
        seen.update(other["text"] for other in _read(self.path) if other["kind"] == entry["kind"])
        if entry["text"] not in seen and len(seen) <= MOST_OF_A_KIND:
            seen.add(entry["text"])
            _append(self.path, entry)


def _entry(warning: str, kind: str) -> Entry:
    text = " ".join(redact.text(warning).removeprefix(PREFIX).splitlines()).encode(errors="backslashreplace").decode()
    if len(text) > LONGEST:
        text = f"{text[:LONGEST]}..."
    return {"kind": kind, "text": text}


def _bounded(entries: Iterable[Entry]) -> list[Entry]:
    kept: dict[str, Entry] = {}
    counts: dict[str, int] = defaultdict(int)
    for entry in entries:
        if entry["text"] in kept:
            continue
        counts[entry["kind"]] += 1
        if counts[entry["kind"]] <= MOST_OF_A_KIND:
            kept[entry["text"]] = entry
        else:
            kept[LEFT_OUT] = {"kind": "left out", "text": LEFT_OUT}
    return list(kept.values())


def _append(path: Path, entry: Entry) -> None:
    with contextlib.suppress(OSError), path.open("a") as file:  # A full disk is reported by what needs it more.
        file.write(json.dumps(entry) + "\n")


def _read(path: Path) -> list[Entry]:
    try:
        return read_lines(path)
    except (OSError, ValueError):
        return []

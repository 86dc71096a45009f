"""The table of a comparison, with a row for each thing and a column for each run."""

import json
import math
from typing import Any

from samestep.run.comparison.differences import differing_keys, facts
from samestep.run.comparison.stored import StoredRun

ABSENT = "-"


def comparison_rows(runs: list[StoredRun]) -> list[list[Any]]:
    rows: list[list[Any]] = [["run", *(run.name for run in runs)]]
    rows += [["status", *(run.status for run in runs)], ["step", *(f"{run.step:,}" for run in runs)]]
    for key in differing_keys(runs):
        rows.append([key, *(_setting(run.settings, key) for run in runs)])
    recorded = [facts(run) for run in runs]
    for name in dict.fromkeys(name for own in recorded for name in own):
        if len({own[name] for own in recorded if name in own}) > 1:
            rows.append([name, *(own.get(name, ABSENT) for own in recorded)])
    steps, scores = zip(*(run.scores() for run in runs), strict=True)
    if any(step not in (None, run.step) for step, run in zip(steps, runs, strict=True)):
        rows.append(["scored at step", *(ABSENT if step is None else f"{step:,}" for step in steps)])
    names = dict.fromkeys(name for own in scores for name in own)
    for name in sorted(names, key=lambda name: (not name.startswith("val/"), not name.startswith("test/"))):
        values = [own.get(name, ABSENT) for own in scores]
        if not name.endswith("/samples") or len(set(values) - {ABSENT}) > 1:
            rows.append([name, *(math.nan if value is None else value for value in values)])
    if any(run.digest for run in runs):
        rows.append(["digest", *(run.digest or ABSENT for run in runs)])
    return rows


def _setting(flat: dict[str, Any], key: str) -> str:
    """As it would be typed, so that no digit is lost."""
    if key not in flat:
        return ABSENT
    return flat[key] if isinstance(flat[key], str) else json.dumps(flat[key], ensure_ascii=False, default=str)

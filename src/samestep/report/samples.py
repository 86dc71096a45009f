"""Taking the samples of the data out of a report that has them."""

import json
from pathlib import Path

from samestep import atomic
from samestep.report.html import write_report
from samestep.report.records import read_json, without_samples

NO_SAMPLES = "report.samples=false"


def remove_samples(folder: Path) -> None:
    """From a run's details.json and report.html, or from those of each job of a sweep."""
    jobs = [folder / job["folder"] for job in read_json(folder / "sweep.json").get("jobs", [])]
    for run in (folder, *jobs):
        details = read_json(run / "details.json")
        if details != without_samples(details):
            atomic.write_text(run / "details.json", json.dumps(without_samples(details)))
            write_report(run)

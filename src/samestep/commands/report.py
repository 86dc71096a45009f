"""`samestep report`."""

from pathlib import Path

from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.html import write_report
from samestep.sweep.page import means_section


def main(arguments: list[str], stop: StopRequest) -> int:
    if len(arguments) != 1:
        raise UserError("report takes one directory, of a run or of a sweep.")
    folder = Path(arguments[0].removeprefix("run_dir=")).expanduser()
    print(write_report(folder, means_section(folder)))
    return 0

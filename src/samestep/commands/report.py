"""`samestep report`."""

from pathlib import Path

from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.html import write_report


def main(arguments: list[str], stop: StopRequest) -> int:
    if len(arguments) != 1:
        raise UserError("report takes one directory, of a run or of a sweep.")
    print(write_report(Path(arguments[0].removeprefix("run_dir=")).expanduser()))
    return 0

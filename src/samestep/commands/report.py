"""`samestep report`."""

from pathlib import Path

from samestep import output_rule
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.html import NO_SAMPLES, remove_samples, write_report
from samestep.sweep.means import means_section

HEAD = b'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'


def main(arguments: list[str], stop: StopRequest) -> int:
    overwrite, arguments = output_rule.split_overwrite(arguments)
    no_samples = NO_SAMPLES in arguments
    arguments = [argument for argument in arguments if argument != NO_SAMPLES]
    if len(arguments) != 1:
        raise UserError("report takes one directory, of a run or of a sweep.")
    folder = Path(arguments[0].removeprefix("run_dir=")).expanduser()
    output_rule.check(folder / "report.html", output_rule.REPORT, overwrite, _is_our_page)
    if no_samples:
        remove_samples(folder)
    print(write_report(folder, means_section(folder)))
    return 0


def _is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEAD)) == HEAD

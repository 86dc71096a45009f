"""`samestep examples`."""

import filecmp
import shutil
import tempfile
from pathlib import Path

from samestep import atomic, output_rule
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.tools.examples import write_examples


def main(arguments: list[str], stop: StopRequest) -> int:
    key, _, value = (arguments or ["output=examples"])[0].partition("=")
    if len(arguments) > 1 or key != "output" or not value:
        raise UserError(f"examples takes only output=<a new folder>, and was given {' '.join(arguments)}.")
    folder = Path(value).expanduser()
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch, "examples")
        written = list(write_examples(fresh))
        if not _holds(folder, fresh):  # Many pages of the manual begin with this command.
            output_rule.check_folder(folder)
            with atomic.replacing(folder) as staged:
                shutil.copytree(fresh, staged)
    for name, description in written:
        print(f"{folder / name}: {description}")
    return 0


def _holds(folder: Path, fresh: Path) -> bool:
    files = [str(path.relative_to(fresh)) for path in fresh.rglob("*.*")]
    equal, _, _ = filecmp.cmpfiles(fresh, folder, files, shallow=False)
    return equal == files

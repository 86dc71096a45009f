"""`samestep examples`."""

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
    output_rule.check_folder(folder)
    with atomic.replacing(folder) as staged:
        written = list(write_examples(staged))
    for name, description in written:
        print(f"{folder / name}: {description}")
    return 0

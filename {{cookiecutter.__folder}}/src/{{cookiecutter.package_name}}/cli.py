"""The project's command: samestep's, with this project's conf/."""

from pathlib import Path

import samestep

PACKAGE = Path(__file__).resolve().parent
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # in a wheel, or a checkout


def main(arguments: list[str] | None = None) -> None:
    samestep.main(arguments, command=PACKAGE.name, conf=CONF)

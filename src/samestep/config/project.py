"""The project that runs samestep: its command, and its conf/ folders."""

import re
import sys
from pathlib import Path

from samestep.report.kept_warnings import warn_early

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # installed, or a checkout
STARTS_FROM_OURS = re.compile(rb"(?m)^[^#\n]*[-[,] */?(samestep|config)\b")  # in a defaults list

command = "samestep"
folders: list[Path] = []  # A file in one of these takes the place of the library's file of the same name.


def use_conf(*candidates: Path) -> None:
    """A conf/ whose main config does not start from ours belongs to another Hydra program, and so do its groups."""
    folders.clear()
    for folder in dict.fromkeys(candidate.resolve() for candidate in candidates if candidate.is_dir()):
        mains = [*folder.glob("config.yaml")]
        if not mains:
            mains = [path for path in folder.glob("*.yaml") if b"defaults:" in path.read_bytes()]
        if mains and not any(STARTS_FROM_OURS.search(path.read_bytes()) for path in mains):
            warn_early(f"warning: {mains[0]} is not used, nor its folder: its defaults lack `- samestep`.", sys.stderr)
        else:
            folders.append(folder)

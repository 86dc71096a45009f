"""The project that runs samestep: its command, and its conf/ folders."""

import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # installed, or a checkout

command = "samestep"
folders: list[Path] = []  # A file in one of these takes the place of the library's file of the same name.


def use_conf(*candidates: Path) -> None:
    """A conf/ with a config.yaml of another shape belongs to some other Hydra program, and so do its groups."""
    folders.clear()
    for folder in dict.fromkeys(candidate.resolve() for candidate in candidates if candidate.is_dir()):
        primary = folder / "config.yaml"
        if primary.exists() and not re.search(rb"(?m)^[^#\n]*[-[,] */?samestep\b", primary.read_bytes()):
            print(f"warning: {primary} is not used, because its defaults list lacks `- samestep`.", file=sys.stderr)
        else:
            folders.append(folder)

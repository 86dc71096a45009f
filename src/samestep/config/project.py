"""The project that runs samestep: its command, its conf/ folders, and those that only came with a checkpoint."""

import re
import sys
from pathlib import Path

from samestep.report.kept_warnings import warn_early

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # installed, or a checkout
STARTS_FROM_OURS = re.compile(rb"(?m)^[^#\n]*[-[,] */?(samestep|config)\b")  # in a defaults list
command = "samestep"
folders: list[Path] = []  # A file in one of these takes the place of the library's file of the same name.


def came_with(checkpoint: Path, folder: Path) -> bool:
    """Whether `folder` is the one that holds the checkpoint, or lies in the checkpoint or in its run directory."""
    beside, folder = checkpoint.absolute().parent.resolve(), folder.resolve()
    if beside.name == "checkpoints" and (folder == beside.parent or (beside.parent / "config.yaml").exists()):
        return folder.is_relative_to(beside.parent)
    return folder == beside or folder.is_relative_to(checkpoint.resolve())


def cwd_came_with(arguments: list[str], *keys: str) -> bool:
    """Whether the working directory came with a checkpoint that one of `keys` names, and that is not trusted."""
    given = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    if given.get("trust_checkpoint", "").lower() in ("true", "yes", "on"):
        return False
    return any(came_with(_checkpoint(given[key]), Path.cwd()) for key in keys if key in given)


def _checkpoint(typed: str) -> Path:
    path = Path(typed.strip("'\"")).expanduser().absolute()
    if (path / "checkpoints").is_dir():
        path /= "checkpoints"
    if path.is_dir() and not (path / "meta.pt").exists():  # It holds checkpoints, and is not one of FSDP's.
        path /= "best.ckpt"
    return path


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

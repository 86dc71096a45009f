"""Which folders came with a checkpoint. No code is imported from those. Nothing here imports torch."""

from pathlib import Path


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

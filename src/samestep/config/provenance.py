"""Which folders came with a checkpoint. No code is imported from those. Nothing here imports torch."""

from pathlib import Path


def came_with(checkpoint: Path, folder: Path) -> bool:
    """Whether `folder` is the one that holds the checkpoint, or lies in the checkpoint or in its run directory."""
    beside, folder = checkpoint.absolute().parent.resolve(), folder.resolve()
    if beside.name == "checkpoints" and (folder == beside.parent or (beside.parent / "config.yaml").exists()):
        return folder.is_relative_to(beside.parent)
    return folder == beside or folder.is_relative_to(checkpoint.resolve())


def downloaded_here(command: str, arguments: list[str]) -> bool:
    """Whether the command takes its task from a checkpoint, and the working directory came with that.

    Such a directory stays off Python's path, where any library's optional import would find a file of its name.
    """
    given = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    chosen = given.get("trust_checkpoint", "").lower() == "true" or given.keys() & {"task", "task._target_"}
    if command not in ("eval", "predict", "export") or chosen or "ckpt_path" not in given:
        return False
    path = Path(given["ckpt_path"].strip("'\"")).expanduser().absolute()
    if (path / "checkpoints").is_dir():
        path /= "checkpoints"
    if path.is_dir() and not (path / "meta.pt").exists():  # It holds checkpoints, and is not one of FSDP's.
        path /= "best.ckpt"
    return came_with(path, Path.cwd())

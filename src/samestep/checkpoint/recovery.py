"""Finding the newest whole checkpoint of a run directory, and mending or naming what is damaged there."""

import logging
from pathlib import Path
from typing import Any

from samestep import atomic
from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.format import BEST, LAST, PREVIOUS, outdated_best
from samestep.errors import UserError

log = logging.getLogger(__name__)


def newest_whole(folder: Path, trust: bool) -> Path | None:
    """None for a run that has not saved yet. Otherwise it is made last.ckpt, with its own best.ckpt or none."""
    whole: dict[Path, dict[str, Any]] = {}
    damaged = []
    for path in (folder / name for name in (LAST, BEST, PREVIOUS)):
        if len(whole) == 2:  # Checking one means reading all of it, and the previous is then of no use.
            break
        try:
            if path.exists():
                whole[path] = checkpoint.load_verified_once(path, whole, trust)
        except checkpoint.Damaged:
            damaged.append(path)
    if not whole:
        if damaged:
            names = " and ".join(map(str, damaged))
            raise UserError(f"{names}: damaged, with no other checkpoint. Restore a copy, or choose a new run_dir.")
        return None

    # A kill in the middle of a save can leave best.ckpt ahead of last.ckpt.
    newest = max(whole, key=lambda path: (whole[path]["global_step"], _state(whole[path])["validated"]))
    best, step = folder / BEST, _state(whole[newest])["best_step"]
    spare = next(
        (path for path in whole if whole[path]["global_step"] == _state(whole[path])["validated"] == step), None
    )
    if (folder / outdated_best(step)).exists() and not spare:  # set aside for a change that was then undone
        spare = folder / outdated_best(step)
    # If the best was the last, and both are lost, the steps up to it are taken again and it is written anew.
    if best in damaged and not spare and not checkpoint.is_same(best, folder / LAST):
        raise UserError(
            f"{best} is damaged, and no other checkpoint holds its step. Restore a copy, or delete it to go on "
            f"without: the best is then chosen from the steps that remain. {newest} is whole."
        )
    for path in damaged:  # Set aside, or the next save would put it in the place of a good one.
        atomic.replace(path, path.with_suffix(".damaged"))
        log.warning(f"warning: {path} is damaged, and is set aside as {path.stem}.damaged. Using {newest}.")
    if spare and not best.exists():
        atomic.link(spare, best)
    if newest.name == PREVIOUS:
        atomic.replace(newest, folder / LAST)
    elif newest == best:
        if (folder / LAST).exists():
            atomic.replace(folder / LAST, folder / PREVIOUS)
        atomic.link(best, folder / LAST)
    return folder / LAST


def _state(saved: dict[str, Any]) -> dict[str, Any]:
    return saved["callbacks"]["Checkpoints"]

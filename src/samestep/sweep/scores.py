"""A finished job's scores as a sweep needs them: those of its final weights, and as best/<name> those of best.ckpt."""

import contextlib
from pathlib import Path
from typing import Any

from samestep.errors import UserError
from samestep.processes import importing
from samestep.report.records import BEST, best_scores_of, scores_of
from samestep.run.directory import RunDirectory


def job_scores(folder: Path) -> dict[str, Any]:
    directory = RunDirectory(folder)
    result = directory.result()
    if result.get("status") == "finished" and result.get("best", {}) is None:  # Only the file has its scores.
        result["best"] = _best_in(directory.checkpoints / "best.ckpt")
    return scores_of(result) | best_scores_of(result)


def loaded_score(scores: dict[str, Any], name: str) -> float | None:
    """That of the weights which the job's directory stands for: best.ckpt, or the final ones if there is none."""
    return scores.get(BEST + name if f"{BEST}step" in scores else name)


def ranking_key(score: float | None, loss: float | None, mode: str) -> tuple[float, float]:
    """The best sorts first, and the validation loss breaks a tie."""
    if mode == "min":
        return score or 0, loss or 0
    return -(score or 0), loss or 0


def _best_in(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with importing():
        from samestep.engine.checkpoint import scores_in
    with contextlib.suppress(UserError):  # It is damaged, or names code. The summary then shows no best for the job.
        step, scores = scores_in(path, trust=False)
        return {"step": step, **scores}
    return None

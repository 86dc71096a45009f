"""What a sweep knows of each of its jobs, and which of them repeat one experiment on other folds or seeds."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from samestep.config.schema import Config, rule_of
from samestep.errors import UserError
from samestep.processes import importing
from samestep.report.records import BEST, best_scores_of, scores_of
from samestep.run.directory import RunDirectory
from samestep.settings import FREE

FOLD, SEED = "data.fold", "seed"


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
        from samestep.checkpoint.format import scores_in
    with contextlib.suppress(UserError):  # It is damaged, or names code. The summary then shows no best for the job.
        step, scores = scores_in(path, trust=False)
        return {"step": step, **scores}
    return None


@dataclass(frozen=True)
class JobResult:
    folder: Path
    status: str
    typed: dict[str, str]  # its command line's values
    swept: dict[str, str]  # those of them that were swept
    config: Config | None  # None for a job of an earlier command that did not finish
    error: str = ""
    rerun: str = ""  # the command that runs it by itself
    warnings: list[str] = field(default_factory=list)
    scores: dict[str, Any] = field(default_factory=dict)  # if it has finished
    digest: str | None = None

    @property
    def fold(self) -> str:
        return self._value(FOLD)

    @property
    def seed(self) -> str:
        return self._value(SEED)

    @property
    def folds(self) -> int | None:
        """None unless samestep made them."""
        return self.config.data.folds if self.config else None

    def _value(self, key: str) -> str:
        value = self.config.flat().get(key) if self.config else self.typed.get(key)
        return "" if value is None else str(value)


@dataclass
class Repeats:
    """The jobs that differ in nothing but their fold and their seed."""

    settings: dict[str, str]  # of the other keys that differ within the sweep
    jobs: dict[tuple[str, str], JobResult] = field(default_factory=dict)  # by fold and seed
    notes: list[str] = field(default_factory=list)

    @property
    def finished(self) -> list[JobResult]:
        return [job for job in self.jobs.values() if job.status == "finished"]

    @property
    def folds(self) -> int | None:
        return next((job.folds for job in self.jobs.values() if job.folds), None)

    def note(self, words: str) -> None:
        if words not in self.notes:
            self.notes.append(words)

    def add(self, job: JobResult) -> None:
        place = job.fold, job.seed
        if place in self.jobs and self.jobs[place].status == "finished":
            self.note(f"job {job.folder.name} repeats job {self.jobs[place].folder.name} and is left out")
        else:
            self.jobs[place] = job

    def gaps(self) -> Iterator[str]:
        """The folds and seeds that have no result, and why."""
        folds, seeds = (list(dict.fromkeys(values)) for values in zip(*self.jobs, strict=True))
        absent: dict[str, list[str]] = {}
        for fold, seed in product(map(str, range(self.folds)) if self.folds else folds, seeds):
            job = self.jobs.get((fold, seed))
            names = [f"fold {fold}"] if fold else []
            if len(seeds) > 1 or not fold:
                names.append(f"seed {seed}")
            absent.setdefault(job.status if job else "not in the sweep", []).append(" with ".join(names))
        for status, names in absent.items():
            if status != "finished":
                yield f"left out of the mean: {', '.join(names)} ({status})"


def find_repeats(jobs: list[JobResult]) -> list[Repeats]:
    """Empty unless the jobs differ in their fold or their seed.

    Jobs of several commands can differ in keys that none of them swept. Those set them apart too, unless they alter
    no result.
    """
    swept = [key for job in jobs for key in job.swept]
    typed = [key for job in jobs for key in job.typed if rule_of(key) != FREE]
    keys = [key for key in dict.fromkeys(swept + typed) if len({job.typed.get(key) for job in jobs}) > 1]
    if FOLD not in keys and SEED not in keys:
        return []
    found: dict[tuple[str, ...], Repeats] = {}
    for job in jobs:
        settings = {key: job.typed.get(key, "") for key in keys if key not in (FOLD, SEED)}
        found.setdefault(tuple(settings.values()), Repeats(settings)).add(job)
    for repeats in found.values():
        repeats.notes += repeats.gaps()
    return list(found.values())

"""Several jobs in one directory. Each runs in fresh processes, here or on SLURM, and is known by what was swept."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from samestep import atomic, redact
from samestep.callbacks.settings import CheckpointSettings
from samestep.config import project
from samestep.config.checks import check
from samestep.config.compose import Composed
from samestep.config.outside import with_secrets_of
from samestep.config.overrides import key_of
from samestep.config.schema import Config
from samestep.data.storage.filesystem import is_url
from samestep.errors import UserError, check_format
from samestep.processes import INTERRUPTED, TIME_LIMIT, StopRequest
from samestep.run.directory import RunDirectory
from samestep.run.ownership import check_run_dir, check_sweep_dir
from samestep.run.rerun.finished import has_finished
from samestep.run.start import TRAIN, start
from samestep.sweep.repeats import Member, find_repeats
from samestep.sweep.scores import job_scores, loaded_score
from samestep.sweep.summary import write_summary

FORMAT = 1


@dataclass
class Entry:
    """One job, as sweep.json keeps it."""

    folder: str  # within the sweep's directory, unless the job has a run_dir of its own
    swept: list[str]
    overrides: list[str]
    status: str = "not run"
    error: str = ""
    slurm_id: str | None = None

    def __post_init__(self) -> None:
        redact.learn_arguments(self.overrides)  # Not every file was written without its secrets.
        self.swept, self.overrides = _shown(self.swept), _shown(self.overrides)


Jobs = list[tuple[Entry, Config]]


class Sweep:
    def __init__(self, path: Path, backend: Callable[["Sweep", Jobs, StopRequest], None]) -> None:
        """`backend` runs the jobs that it is given, and settles each one's status."""
        check_sweep_dir(path)
        self.path, self.backend, self.entries = path, backend, []
        if (path / "sweep.json").exists():
            saved = json.loads((path / "sweep.json").read_text(encoding="utf-8"))
            check_format(path, saved["format"], FORMAT)
            self.entries = [Entry(**entry) for entry in saved["jobs"]]
        self.claimed: list[Entry] = []
        self.configs: dict[str, Config] = {}  # of the claimed entries, by folder

    def add(self, job: Composed, swept: list[str], own_dir: bool = False) -> tuple[Entry, Config]:
        """The job's entry from an earlier time, whatever else the sweep now holds, or a new one."""
        swept, overrides = _shown(swept), _shown(job.overrides)
        free = [entry for entry in self.entries if all(entry is not other for other in self.claimed)]
        same = (e for e in free if _are_among(e.swept, overrides) and _are_among(swept, e.overrides))
        entry = next(same, None)
        if entry is None:
            entry = Entry(str(len(self.entries)), swept, [])
            self.entries.append(entry)
        entry.folder, entry.overrides = job.config.run_dir if own_dir else entry.folder, overrides
        self.claimed.append(entry)
        self.configs[entry.folder] = job.config
        return entry, job.config.replace({"run_dir": str(self.path / entry.folder)})

    def run(self, jobs: Jobs, stop: StopRequest) -> None:
        """Finished jobs are skipped, and the others start or resume.

        If a finished job is not the one that this command asks for, the sweep is refused before it writes anything.
        """
        for _, config in jobs:
            check_run_dir(Path(config.run_dir))
        finished, waiting = [has_finished(config) for _, config in jobs], []
        for (entry, config), done in zip(jobs, finished, strict=True):
            entry.status = "finished" if done else "not run"
            entry.error = ""
            if entry.status == "finished":
                print(f"{label(entry)} has already finished.")
            else:
                waiting.append((entry, config))
        self.save()
        if waiting:
            self.backend(self, waiting, stop)

    def settle(self, entry: Entry, status: str, error: str = "") -> None:
        entry.status = status
        if status == "failed":
            failure = RunDirectory(self.path / entry.folder).heartbeats.failure() or "it left no message"
            entry.error = error or failure.rpartition("\nerror: ")[2].removeprefix("error: ")
            print(f"{label(entry)} FAILED: {entry.error}", flush=True)
        self.save()

    def save(self) -> None:
        jobs = [asdict(entry) for entry in self.entries]
        atomic.write_text(self.path / "sweep.json", json.dumps({"format": FORMAT, "jobs": jobs}, indent=2) + "\n")

    @property
    def interrupted(self) -> bool:
        """Whether a job here was signalled, which is meant for the whole sweep. trainer.max_time is for each job."""
        stopped = [entry for entry in self.claimed if entry.status == "interrupted" and entry.slurm_id is None]
        return any(RunDirectory(self.path / entry.folder).result().get("reason") != TIME_LIMIT for entry in stopped)

    def check_others(self, root: str | None) -> None:
        """Jobs that this command leaves out are ranked too, unless their data has changed since.

        If it is no longer where it was, it is looked for at `root`, this command's own.
        """
        for entry in self.entries:
            earlier = RunDirectory(self.path / entry.folder).finished_run()
            # With another status, the entry holds a later command than the one whose result is in its folder.
            ranked = entry.status in ("finished", "outdated")
            if not (earlier and ranked) or any(entry is other for other in self.claimed):
                continue
            stored, live = earlier.config.flat(), next(iter(self.configs.values()), earlier.config).flat()
            moved = {name: value for name, value in with_secrets_of(stored, live).items() if value != stored[name]}
            moved["run_dir"] = str(self.path / entry.folder)
            own = earlier.config.data.root
            if own and not is_url(own) and not Path(own).exists():
                moved["data.root"] = root
            try:
                if has_finished(check(earlier.config.replace(moved), must_exist=())):
                    entry.status, entry.error = "finished", ""
            except UserError as error:
                entry.status, entry.error = "outdated", str(error)
                print(f"{label(entry)} is left out of the ranking: {error}")
        self.save()

    def score(self, entry: Entry, metric: str) -> float | None:
        return loaded_score(job_scores(self.path / entry.folder), metric) if entry.status == "finished" else None

    def mode(self, checkpoint: CheckpointSettings) -> str:
        """min or max. Under `auto`, a job that has finished has asked its metric."""
        runs = (RunDirectory(self.path / entry.folder).finished_run() for entry in self.entries)
        settled = (run.config.checkpoint for run in runs if run and run.config.checkpoint.monitor == checkpoint.monitor)
        return checkpoint.mode if checkpoint.mode != "auto" else next(settled, checkpoint).likely_mode()

    def conclude(self, checkpoint: CheckpointSettings) -> int:
        """Rank the jobs by `checkpoint.monitor`. Returns the command's exit code."""
        searched = any(config.sweep for config in self.configs.values())  # No trial repeats another.
        write_summary(
            self.path / "summary.csv",
            [self._row(entry) for entry in self.entries],
            checkpoint.monitor,
            self.mode(checkpoint),
            [] if searched else find_repeats([self._member(entry) for entry in self.entries]),
        )
        statuses = {entry.status for entry in self.claimed}
        if "failed" in statuses:
            return 1
        return 0 if statuses <= {"finished", "submitted"} else INTERRUPTED

    def _member(self, entry: Entry) -> Member:
        directory = RunDirectory(self.path / entry.folder)
        earlier = directory.finished_run() if entry.status == "finished" else None
        config = self.configs.get(entry.folder) or (earlier.config if earlier else None)
        typed, swept = dict(map(_split, entry.overrides)), list(map(key_of, entry.swept))
        status = "its result is gone" if entry.status == "finished" and not earlier else entry.status
        return Member(directory.path, status, typed, swept, config, job_scores(directory.path))

    def _row(self, entry: Entry) -> dict[str, Any]:
        folder = self.path / entry.folder
        result = RunDirectory(folder).result() if entry.status == "finished" else {}
        own = [text for text in entry.overrides if key_of(text).split(".")[0] not in ("sweep", "run_dir")]
        rerun = shlex.join([project.command, "train", *own, "sweep=none", f"run_dir={folder}"])
        row = {"job": folder.name, "status": entry.status, "swept": dict(map(_split, entry.swept))}
        outcome = {"scores": job_scores(folder) if result else {}, "digest": result.get("digest")}
        return row | outcome | {"run_dir": str(folder), "error": entry.error, "rerun": rerun}


def _shown(overrides: list[str]) -> list[str]:
    return [redact.override(text) for text in overrides]


def _are_among(some: list[str], overrides: list[str]) -> bool:
    """A `+` before a key does not make another job."""
    return {text.lstrip("+") for text in some} <= {text.lstrip("+") for text in overrides}


def _split(override: str) -> tuple[str, str]:
    return key_of(override), override.partition("=")[2]


def label(entry: Entry) -> str:
    return " ".join([f"job {Path(entry.folder).name}", *(text.lstrip("+") for text in entry.swept)])


def run_here(sweep: Sweep, jobs: Jobs, stop: StopRequest) -> None:
    """The backend for this machine, which runs one job after another."""
    for entry, config in jobs:
        if stop.signal or sweep.interrupted:
            return
        print(f"\n{label(entry)}", flush=True)
        try:
            code = start(TRAIN, config, stop, fresh=True)
            sweep.settle(entry, {0: "finished", INTERRUPTED: "interrupted"}.get(code, "failed"))
        except UserError as error:
            sweep.settle(entry, "failed", str(error))

"""Several jobs in one directory. Each runs in fresh processes, here or on SLURM, and is known by what was swept."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from samestep import atomic
from samestep.data.storage import is_url
from samestep.errors import UserError, check_format
from samestep.outputs.summary import write_summary
from samestep.processes import INTERRUPTED, TIME_LIMIT, StopRequest
from samestep.run import launch
from samestep.run.checks import check
from samestep.run.compose import Composed
from samestep.run.directory import RunDirectory
from samestep.run.finished import has_finished
from samestep.run.overrides import key_of
from samestep.settings import Settings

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


Jobs = list[tuple[Entry, Settings]]


class Sweep:
    def __init__(self, path: Path) -> None:
        self.path, self.entries = path, []
        if (path / "sweep.json").exists():
            saved = json.loads((path / "sweep.json").read_text(encoding="utf-8"))
            check_format(path, saved["format"], FORMAT)
            self.entries = [Entry(**entry) for entry in saved["jobs"]]
        self.claimed: list[Entry] = []

    def add(self, job: Composed, swept: list[str], own_dir: bool = False) -> tuple[Entry, Settings]:
        """The job's entry from an earlier time, whatever else the sweep now holds, or a new one."""
        free = [entry for entry in self.entries if all(entry is not other for other in self.claimed)]
        same = (e for e in free if set(e.swept) <= set(job.overrides) and set(swept) <= set(e.overrides))
        if not (entry := next(same, None)):
            self.entries.append(entry := Entry(str(len(self.entries)), swept, []))
        entry.folder, entry.overrides = job.config.run_dir if own_dir else entry.folder, job.overrides
        self.claimed.append(entry)
        return entry, job.config.replace({"run_dir": str(self.path / entry.folder)})

    def run(self, jobs: Jobs, stop: StopRequest) -> None:
        """Finished jobs are skipped, and the others start or resume.

        If a finished job is not the one that this command asks for, the sweep is refused before it writes anything.
        """
        finished, waiting = [has_finished(config) for _, config in jobs], []
        for (entry, config), done in zip(jobs, finished, strict=True):
            entry.status = "finished" if done else "not run"
            entry.error = ""
            if entry.status == "finished":
                print(f"{label(entry)} has already finished.")
            else:
                waiting.append((entry, config))
        self.save()
        if waiting and waiting[0][1].cluster:
            from samestep.run.slurm import run_on_slurm

            return run_on_slurm(self, waiting, stop)
        for entry, config in waiting:
            if stop.signal or self.interrupted:
                return
            print(f"\n{label(entry)}", flush=True)
            try:
                code = launch.start("train", config, stop, fresh=True)
                self.settle(entry, {0: "finished", INTERRUPTED: "interrupted"}.get(code, "failed"))
            except UserError as error:
                self.settle(entry, "failed", str(error))

    def settle(self, entry: Entry, status: str, error: str = "") -> None:
        entry.status = status
        if status == "failed":
            verdict = RunDirectory(self.path / entry.folder).board.verdict() or "it left no message"
            entry.error = error or verdict.rpartition("\nerror: ")[2].removeprefix("error: ")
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
            place: dict[str, Any] = {"run_dir": str(self.path / entry.folder)}
            own = earlier.config.data.root
            if own and not is_url(own) and not Path(own).exists():
                place["data.root"] = root
            try:
                if has_finished(check(earlier.config.replace(place), must_exist=())):
                    entry.status, entry.error = "finished", ""
            except UserError as error:
                entry.status, entry.error = "outdated", str(error)
                print(f"{label(entry)} is left out of the ranking: {error}")
        self.save()

    def score(self, entry: Entry, metric: str) -> float | None:
        return RunDirectory(self.path / entry.folder).result().get(metric) if entry.status == "finished" else None

    def conclude(self, checkpoint: Settings) -> int:
        """Rank the jobs by `checkpoint.monitor`. Returns the command's exit code."""
        write_summary(self.path / "summary.csv", [self._row(entry) for entry in self.entries], checkpoint)
        statuses = {entry.status for entry in self.claimed}
        return 1 if "failed" in statuses else 0 if statuses <= {"finished", "submitted"} else INTERRUPTED

    def _row(self, entry: Entry) -> dict[str, Any]:
        folder = self.path / entry.folder
        result = RunDirectory(folder).result() if entry.status == "finished" else {}
        own = [text for text in entry.overrides if key_of(text).split(".")[0] not in ("sweep", "run_dir")]
        rerun = shlex.join(["samestep", "train", *own, "sweep=none", f"run_dir={folder}"])
        row = {"job": folder.name, "status": entry.status, "swept": dict(map(_split, entry.swept))}
        scores = {key: value for key, value in result.items() if "/" in key}
        return row | {"scores": scores, "run_dir": str(folder), "error": entry.error, "rerun": rerun}


def _split(override: str) -> tuple[str, str]:
    return key_of(override), override.partition("=")[2]


def label(entry: Entry) -> str:
    return " ".join([f"job {Path(entry.folder).name}", *(text.lstrip("+") for text in entry.swept)])


def run_sweep(jobs: list[Composed], recompose: Callable[[list[str]], Composed], stop: StopRequest) -> int:
    """`recompose` gives the job of the command line with further overrides."""
    first = jobs[0]
    folders = {job.config.run_dir for job in jobs}
    own_dirs = None not in folders and len(folders) == len(jobs) and not first.config.sweep
    # One run_dir for several jobs is the sweep's directory. So is that of a lone job, for SLURM's files.
    sweep = Sweep(Path(first.config.run_dir if first.config.run_dir and len(folders) == 1 else first.sweep_dir))
    if len(jobs) == 1 and any(entry.folder.isdigit() for entry in sweep.entries):
        own_dirs = False  # It is one more job of the sweep that is there.
    if first.config.sweep:
        from samestep.run.search import search

        if len(jobs) > 1:
            raise UserError("sweep=optuna searches the space in its YAML. Give every other key one value.")
        search(sweep, first, recompose, stop)
    else:
        shared = set.intersection(*(set(job.overrides) for job in jobs))
        sweep.run([sweep.add(job, [o for o in job.overrides if o not in shared], own_dirs) for job in jobs], stop)
    sweep.check_others(first.config.data.root)
    return sweep.conclude(first.config.checkpoint)

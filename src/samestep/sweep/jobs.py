"""Several jobs in one directory, and their ranking. Each runs here or on SLURM, and is known by what was swept."""

import csv
import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from samestep import atomic, redact
from samestep.atomic import replacing
from samestep.callbacks.settings import CheckpointSettings
from samestep.config import project
from samestep.config.checks import check
from samestep.config.compose import Composed
from samestep.config.overrides import key_of
from samestep.config.schema import Config
from samestep.config.stored_values import with_secrets_of
from samestep.data.storage.filesystem import is_url
from samestep.errors import UserError, check_format
from samestep.processes import INTERRUPTED, TIME_LIMIT, StopRequest
from samestep.report.console import table
from samestep.report.html import write_report
from samestep.report.kept_warnings import warnings_of_jobs
from samestep.report.records import BEST, RANKED_BY_BEST
from samestep.report.rounding import ARE_ROUNDED, rounded_setting, with_rounded_settings
from samestep.run.directory import RunDirectory, check_run_dir, check_sweep_dir
from samestep.run.launch.finished import has_finished
from samestep.run.launch.start import TRAIN, start
from samestep.sweep.means import means_section, means_text, write_means
from samestep.sweep.out_of_fold import write_out_of_fold
from samestep.sweep.results import JobResult, Repeats, find_repeats, job_scores, loaded_score, ranking_key

FORMAT = 1


def write_summary(folder: Path, jobs: list[JobResult], experiments: list[Repeats], metric: str, mode: str) -> None:
    """`experiments` are there if the sweep is over folds or seeds."""

    def order(job: JobResult) -> tuple[float, float]:
        return ranking_key(loaded_score(job.scores, metric), loaded_score(job.scores, "val/loss"), mode)

    scored = sorted((job for job in jobs if loaded_score(job.scores, metric) is not None), key=order)
    unscored = [job for job in jobs if loaded_score(job.scores, metric) is None]
    jobs = scored + unscored
    rows = [_row(job, rank) for rank, job in enumerate(scored, 1)] + [_row(job, None) for job in unscored]
    swept = [key for job in jobs for key in job.swept]
    scores = [name for job in jobs for name in job.scores]
    best = [BEST + name for name in (metric, "val/loss", "step") if BEST + name in scores]
    shown = list(dict.fromkeys(["rank", "job", "status", *swept, *best, metric, "val/loss"]))
    columns = [*shown, *scores, "run_dir", "error", "rerun"]
    if any(job.digest for job in jobs):
        columns.append("digest")
    with replacing(folder / "summary.csv") as staged, staged.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys([*columns, "warnings"]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    notes = write_out_of_fold(folder, experiments)  # It adds to the notes that go with the means.
    write_means(folder, experiments, metric, mode)
    write_report(folder, means_section(folder))

    rounded_rows = with_rounded_settings(rows, dict.fromkeys(swept))
    ranking = table([shown, *([row.get(column) for column in shown] for row in rounded_rows)])
    print(f"\n{ranking}\n")
    if best:
        print(f"jobs     {RANKED_BY_BEST}")
    if rounded_rows != rows:
        print(f"note     {ARE_ROUNDED}")
    for line in warnings_of_jobs(rows):
        print(f"warning: {line}")
    print(f"written to {folder / 'summary.csv'} and report.html")
    print(means_text(folder), end="")
    for note in notes:
        print(f"note     {note}")
    for job in jobs:
        if job.status == "failed":
            print(f"\njob {job.folder.name} failed: {job.error}\nrerun it with: {job.rerun}")


def _row(job: JobResult, rank: int | None) -> dict[str, Any]:
    about = {"rank": rank, "job": job.folder.name, "status": job.status, "run_dir": str(job.folder)}
    outcome = {"error": job.error, "rerun": job.rerun, "digest": job.digest, "warnings": "\n".join(job.warnings)}
    return about | outcome | job.swept | job.scores


@dataclass(eq=False)
class SweepJob:
    folder: str  # within the sweep's directory, unless the job has a run_dir of its own
    swept: list[str]
    overrides: list[str]
    status: str = "not run"
    error: str = ""
    slurm_id: str | None = None

    def __post_init__(self) -> None:
        redact.learn_arguments(self.overrides)  # Not every file was written without its secrets.
        self.swept, self.overrides = _shown(self.swept), _shown(self.overrides)

    def __str__(self) -> str:
        parts = (text.lstrip("+").partition("=") for text in self.swept)
        settings = (key + sign + rounded_setting(value) for key, sign, value in parts)
        return " ".join([f"job {Path(self.folder).name}", *settings])


class Sweep:
    def __init__(self, path: Path, backend: Callable[["Sweep", list[SweepJob]], None], stop: StopRequest) -> None:
        """`backend` runs the jobs that it is given, and settles each one's status."""
        check_sweep_dir(path)
        self.path, self.backend, self.stop = path, backend, stop
        self.jobs: list[SweepJob] = []  # as sweep.json keeps them
        self.configs: dict[SweepJob, Config] = {}  # of those that this command asks for
        if (path / "sweep.json").exists():
            saved = json.loads((path / "sweep.json").read_text(encoding="utf-8"))
            check_format(path, saved["format"], FORMAT)
            self.jobs = [SweepJob(**job) for job in saved["jobs"]]

    def directory(self, job: SweepJob) -> RunDirectory:
        return RunDirectory(self.path / job.folder)

    def add(self, composed: Composed, swept: list[str], own_dir: bool = False) -> SweepJob:
        """The same job from an earlier time, whatever else the sweep now holds, or a new one."""
        swept, overrides = _shown(swept), _shown(composed.overrides)
        for job in self.jobs:
            if job not in self.configs and _are_among(job.swept, overrides) and _are_among(swept, job.overrides):
                break
        else:
            job = SweepJob(folder=str(len(self.jobs)), swept=swept, overrides=[])
            self.jobs.append(job)
        job.overrides = overrides
        if own_dir:
            job.folder = composed.config.run_dir
        self.configs[job] = composed.config.replace({"run_dir": str(self.path / job.folder)})
        return job

    def run(self, jobs: list[SweepJob]) -> None:
        """Finished jobs are skipped, and the others start or resume.

        If a finished job is not the one that this command asks for, the sweep is refused before it writes anything.
        """
        for job in jobs:
            check_run_dir(self.path / job.folder)
        waiting = [job for job in jobs if not has_finished(self.configs[job])]
        for job in jobs:
            job.error = ""
            if job in waiting:
                job.status = "not run"
            else:
                job.status = "finished"
                print(f"{job} has already finished.")
        self.save()
        if waiting:
            self.backend(self, waiting)

    def settle(self, job: SweepJob, status: str, error: str = "") -> None:
        job.status = status
        if status == "failed":
            failure = self.directory(job).heartbeats.failure() or "it left no message"
            job.error = error or failure.rpartition("\nerror: ")[2].removeprefix("error: ")
            print(f"{job} FAILED: {job.error}", flush=True)
        self.save()

    def save(self) -> None:
        jobs = [asdict(job) for job in self.jobs]
        atomic.write_text(self.path / "sweep.json", json.dumps({"format": FORMAT, "jobs": jobs}, indent=2) + "\n")

    @property
    def is_stopped(self) -> bool:
        """A signal to a job here is meant for the whole sweep too. trainer.max_time is for each job."""
        here = [job for job in self.configs if job.status == "interrupted" and job.slurm_id is None]
        return bool(self.stop.signal) or any(self.directory(job).result().get("reason") != TIME_LIMIT for job in here)

    def check_others(self, root: str | None) -> None:
        """Jobs that this command leaves out are ranked too, unless their data has changed since.

        If it is no longer where it was, it is looked for at `root`, this command's own.
        """
        for job in self.jobs:
            earlier = self.directory(job).finished_run()
            # With another status, the job stands for a later command than the one whose result is in its folder.
            if not earlier or job.status not in ("finished", "outdated") or job in self.configs:
                continue
            stored, live = earlier.config.flat(), next(iter(self.configs.values()), earlier.config).flat()
            moved = {name: value for name, value in with_secrets_of(stored, live).items() if value != stored[name]}
            moved["run_dir"] = str(self.path / job.folder)
            own = earlier.config.data.root
            if own and not is_url(own) and not Path(own).exists():
                moved["data.root"] = root
            try:
                if has_finished(check(earlier.config.replace(moved), must_exist=())):
                    job.status, job.error = "finished", ""
            except UserError as error:
                job.status, job.error = "outdated", str(error)
                print(f"{job} is left out of the ranking: {error}")
        self.save()

    def mode(self, checkpoint: CheckpointSettings) -> str:
        """min or max. Under `auto`, a job that has finished has asked its metric."""
        if checkpoint.mode != "auto":
            return checkpoint.mode
        for job in self.jobs:
            earlier = self.directory(job).finished_run()
            if earlier and earlier.config.checkpoint.monitor == checkpoint.monitor:
                return earlier.config.checkpoint.likely_mode()
        return checkpoint.likely_mode()

    def conclude(self, checkpoint: CheckpointSettings) -> int:
        """Rank the jobs by `checkpoint.monitor`. Returns the command's exit code."""
        results = [self.result(job) for job in self.jobs]
        experiments = []
        if not any(config.sweep for config in self.configs.values()):  # No trial of a search repeats another.
            experiments = find_repeats(results)
        write_summary(self.path, results, experiments, checkpoint.monitor, self.mode(checkpoint))
        statuses = {job.status for job in self.configs}
        if "failed" in statuses:
            return 1
        if statuses <= {"finished", "submitted"}:
            return 0
        return INTERRUPTED

    def result(self, job: SweepJob) -> JobResult:
        directory = self.directory(job)
        own = [text for text in job.overrides if key_of(text).split(".")[0] not in ("sweep", "run_dir")]
        result = JobResult(
            folder=directory.path,
            status=job.status,
            typed=_by_key(job.overrides),
            swept=_by_key(job.swept),
            config=self.configs.get(job),
            error=job.error,
            rerun=shlex.join([project.command, "train", *own, "sweep=none", f"run_dir={directory.path}"]),
            warnings=directory.result().get("warnings", []),
        )
        if job.status != "finished":
            return result
        earlier = directory.finished_run()
        if not earlier:
            return replace(result, status="its result is gone")
        digest = directory.result().get("digest")
        return replace(result, config=result.config or earlier.config, scores=job_scores(directory.path), digest=digest)


def _shown(overrides: list[str]) -> list[str]:
    return [redact.override(text) for text in overrides]


def _are_among(some: list[str], overrides: list[str]) -> bool:
    """A `+` before a key does not make another job."""
    return {text.lstrip("+") for text in some} <= {text.lstrip("+") for text in overrides}


def _by_key(overrides: list[str]) -> dict[str, str]:
    return {key_of(text): text.partition("=")[2] for text in overrides}


def run_here(sweep: Sweep, jobs: list[SweepJob]) -> None:
    """The backend for this machine, which runs one job after another."""
    for job in jobs:
        if sweep.is_stopped:
            return
        print(f"\n{job}", flush=True)
        try:
            code = start(TRAIN, sweep.configs[job], sweep.stop, fresh=True)
            sweep.settle(job, {0: "finished", INTERRUPTED: "interrupted"}.get(code, "failed"))
        except UserError as error:
            sweep.settle(job, "failed", str(error))

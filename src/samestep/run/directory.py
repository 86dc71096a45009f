"""The run directory: whether it is ours, its lock, config.yaml and result.json."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from samestep import atomic, migrations, redact
from samestep.config.schema import Config
from samestep.distributed.heartbeats import Heartbeats
from samestep.errors import UserError
from samestep.formats import RUN_FORMAT, Entry, Inputs, RunRecord
from samestep.report.html import write_report
from samestep.report.kept_warnings import (
    forget_earlier_warnings,
    hand_over_early_warnings,
    keep_warnings,
    print_other_ranks_warnings,
    warn_early,
)
from samestep.report.records import SKIPPED, for_json, read_json, skipped_steps_in
from samestep.version import __version__

OF_A_RUN = (
    *("config.yaml", "metrics.jsonl", "result.json", "earlier-result-step*.json", "details.json", "monitor.json"),
    *("report.html", "checkpoints", "fold.json", "val_predictions.jsonl", "digests.jsonl", ".ranks"),
    *("logs/rank*.log", "logs/warnings.json", SKIPPED, "profile/rank*.json", ".wandb_id", ".mlflow_id"),
    *("csv/metrics.csv", "csv/hparams.yaml", "tensorboard/hparams.yaml"),
)
OF_A_SWEEP = ("sweep.json", "summary.csv", "means.csv", "out_of_fold.csv", "report.html")
CHECKPOINTS = ("last.ckpt", "previous.ckpt", "best.ckpt")
FOLD, FOLD_FORMAT = "fold.json", 1  # It and the next are written by a job with data.folds, and read by its sweep.
FOLD_PREDICTIONS = "val_predictions.jsonl"
LIBRARIES = "torch lightning torchmetrics torchvision transformers peft hydra-core numpy pillow"
LOCK_PATIENCE = 3  # seconds; the workers of a run that was just killed hold its lock a moment longer
LEASE_PATIENCE = 100  # seconds; NFS keeps the lock of a lost node for 90. The other ranks wait for at least 120


def check_run_dir(folder: Path) -> None:
    found = _present(folder, OF_A_RUN)  # First, because another rank may be marking the folder meanwhile.
    if _is_a_run(folder):
        found = [path for path in found if _was_put_there(path)]
    elif _is_a_sweep(folder):  # A lone job on SLURM has its sweep's directory.
        found = [path for path in found if path.name not in OF_A_SWEEP]
    _refuse("run_dir=", folder, found)


def check_sweep_dir(folder: Path) -> None:
    if _is_a_sweep(folder):
        return
    found = _present(folder, OF_A_SWEEP)
    if _is_a_run(folder):
        found = [path for path in found if path.name not in OF_A_RUN]
    _refuse("the sweep's directory ", folder, found)


def _refuse(what: str, folder: Path, found: list[Path]) -> None:
    if found:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:5])
        raise UserError(
            f"{what}{folder} holds {names}, which samestep did not write and would replace. "
            f"Choose a new folder, such as {folder / 'run'}."
        )


def _present(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """An empty folder has nothing to lose. One that cannot be read is refused when it is written."""
    with contextlib.suppress(OSError):
        paths = [path for pattern in patterns for path in folder.glob(pattern)]
        return [path for path in paths if not path.is_dir() or any(path.iterdir())]
    return []


def _is_a_run(folder: Path) -> bool:
    """A job makes .lock and .ranks before all else. A copy may lack those, or be only a part of the run."""
    with contextlib.suppress(OSError):
        if (folder / ".lock").is_file() and (folder / ".ranks").is_dir():
            return True
    about = _mapping(folder / "config.yaml", yaml.safe_load).get("about")
    return (
        (isinstance(about, dict) and about.keys() >= {"format", "layout"})
        or read_json(folder / "result.json").keys() >= {"format", "status", "world_size"}
        or any(_is_our_checkpoint(folder / "checkpoints" / name) for name in CHECKPOINTS)
    )


def _is_a_sweep(folder: Path) -> bool:
    return read_json(folder / "sweep.json").keys() >= {"format", "jobs"}


def _was_put_there(path: Path) -> bool:
    """In a run's directory, a file of the user's is told from a damaged one of ours by being whole."""
    if path.name == "config.yaml":
        values = _mapping(path, yaml.safe_load)
        return bool(values) and not ("about" in values or values.keys() >= {"seed", "run_dir"})
    if path.name == "result.json":
        return bool(read_json(path)) and "status" not in read_json(path)
    if path.name == "metrics.jsonl":
        first = _mapping(path, lambda file: json.loads(file.readline()))
        return bool(first) and "step" not in first
    return False


def _mapping(path: Path, read: Callable[[Any], Any]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = read(file)
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return values if isinstance(values, dict) else {}


def _is_our_checkpoint(path: Path) -> bool:
    """Without torch, and without unpickling: each of ours has the state of these two callbacks."""
    try:
        with zipfile.ZipFile(path / "meta.pt" if path.is_dir() else path) as archive:
            pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except (OSError, zipfile.BadZipFile):
        return False
    return all(word in pickled for word in (b"Checkpoints", b"Journal", b"card"))


class Earlier(NamedTuple):
    """What a run was, by its checkpoint or its config.yaml. The fields are those of `RunRecord`."""

    config: Config
    inputs: Inputs
    read_by: str | None = None
    ignores_copies: bool = False
    maybe_unfinished: bool = False
    unordered_by_default: bool = False
    fixed_order: bool = False
    micro_batches: int | None = None
    threads: int | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(
            config=Config(entry.config),
            inputs=entry.inputs,
            read_by=entry.read_by,
            unordered_by_default=entry.unordered_by_default,
            fixed_order=entry.fixed_order,
            micro_batches=entry.micro_batches,
            threads=entry.threads,
        )


def read_config(path: Path) -> tuple[dict[str, Any], RunRecord]:
    """The settings and the record in a config.yaml. Raises ValueError if that is damaged, or is not a run's."""
    try:
        values = yaml.safe_load(path.read_bytes())
        migrations.upgrade_run(values, path.parent)
        return values, RunRecord.of(values.pop("about"))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is no run's") from error


def fresh_run_dir(command: str) -> str:
    return str(Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{command}_{os.urandom(2).hex()}").absolute())


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.heartbeats = Heartbeats(self.path)
        self.record: RunRecord | None = None  # of the job that has begun here

    def claim(self, after_restart: bool = False) -> int:
        """Take the directory for this job. The lock lasts while any process holds the returned descriptor.

        After a restart, it may still be with a rank that is lost, or that has failed and is finishing a save.
        """
        check_run_dir(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            holder = self.heartbeats.read(0)
            is_ours = _lock_within(lock, LOCK_PATIENCE)
            if not is_ours and after_restart and self.heartbeats.read(0).number == holder.number:
                print(f"note     waiting for {holder.who()}, which is silent, to lose its lock", flush=True)
                is_ours = _lock_within(lock, LEASE_PATIENCE)
            if not is_ours:
                os.close(lock)
                holder = self.heartbeats.read(0)
                raise UserError(
                    f"another run is live in {self.path} (pid {holder.pid or 'not yet known'} on {holder.host}). "
                    "Stop it first, or choose another run_dir."
                )
            failure = self.heartbeats.failure()
            if after_restart and failure:
                cause = failure.rpartition("\nerror: ")[2].removeprefix("error: ")
                warn_early(f"warning: the job was started again after this failure: {cause}")
            self.heartbeats.clear()
            hand_over_early_warnings(self.path)
            atomic.tidy(self.path)
            atomic.tidy(self.checkpoints)
        except OSError as error:
            raise UserError(f"cannot write in run_dir={self.path}: {error.strerror}. Choose another.") from error
        return lock

    def begin(self, config: Config, layout: str, more: dict[str, Any] | None = None, resumed: bool = False) -> None:
        """Called once the job is known to work: until then, an earlier job's files stay as they are."""
        record = RunRecord(
            layout=layout,
            samestep=__version__,
            commit=_commit(config.model._target_ or config.task._target_),
            python=sys.version.split()[0],
            libraries=versions(),
            **(more or {}),
        )
        # The old result goes first, so that a kill never leaves it beside the new config.
        result, details = self.path / "result.json", self.path / "details.json"
        if self.finished_run():
            result.replace(self.path / f"earlier-result-step{self.result()['step']}.json")
        result.unlink(missing_ok=True)
        if resumed and details.exists():
            still_true = {key: value for key, value in read_json(details).items() if not key.startswith("test/")}
            atomic.write_text(details, json.dumps(still_true))
        else:
            details.unlink(missing_ok=True)
        if not resumed:
            forget_earlier_warnings(self.path)
        values = redact.stored(config.plain()) | {"about": record.stored()}
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        atomic.write_text(self.path / "config.yaml", text)
        self.record = record

    def result(self) -> dict[str, Any]:
        result = read_json(self.path / "result.json")
        migrations.upgrade_result(result, self.path)
        return result

    def write_result(self, status: str, step: int, ranks: int, values: dict[str, Any]) -> None:
        result = {"format": RUN_FORMAT, "status": status, "step": step, "world_size": ranks}
        result |= for_json(values) | skipped_steps_in(self.path) | {"warnings": keep_warnings(self.path)}
        if status == "finished":
            print_other_ranks_warnings(self.path)
        if self.record and self.record.changes:
            result["changes"] = self.record.changes
        atomic.write_text(self.path / "result.json", json.dumps(result, indent=2) + "\n")
        write_report(self.path)

    def write_interruption(self, reason: str, step: int, ranks: int) -> None:
        if self.record or not self.result():  # A job that had not begun leaves the earlier result.
            self.write_result("interrupted", step, ranks, {"reason": reason})

    def write_failure(self, failure: str, ranks: int) -> None:
        if not read_json(self.path / "result.json"):  # A refused rerun leaves the earlier result.
            step = max(self.heartbeats.read(rank).step for rank in range(ranks))
            with contextlib.suppress(UserError):  # The disk may be what failed.
                self.write_result("failed", step, ranks, {"error": redact.text(failure.rpartition("\nerror: ")[2])})

    def finished_run(self) -> Earlier | None:
        """What the training run here was, if its result says that it is complete."""
        result = self.result()
        if result.get("status") != "finished" or "train/samples_per_second" not in result:
            return None
        return self.recorded_run()

    def recorded_run(self) -> Earlier | None:
        """What the job that last began here was."""
        try:
            values, record = read_config(self.path / "config.yaml")
        except (FileNotFoundError, ValueError):
            return None  # Its checkpoint says the same, and the ranks write both files again.
        return Earlier(
            config=Config(values),
            inputs=record.inputs,
            read_by=record.read_by,
            ignores_copies=record.ignores_copies,
            maybe_unfinished=record.maybe_unfinished,
            unordered_by_default=record.unordered_by_default,
            fixed_order=record.fixed_order,
            micro_batches=record.micro_batches,
            threads=record.threads,
        )

    def holds_training(self) -> bool:
        return self.checkpoints.exists() or (self.path / "metrics.jsonl").exists()


@cache
def versions() -> dict[str, str]:
    return {name: found.version for name in LIBRARIES.split() for found in islice(metadata.distributions(name=name), 1)}


def _lock_within(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not _try_lock(descriptor):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        warn_early("warning: this file system has no locks, so a second run here would go unnoticed.", sys.stderr)
    return True


def _commit(task: str) -> str | None:
    """The commit of the checkout that tracks the task's source. A project's commit also pins its samestep."""
    here = Path(getattr(sys.modules.get(task.rpartition(".")[0]), "__file__", None) or __file__)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        for command in (["ls-files", "--error-unmatch", here.name], ["describe", "--always", "--dirty"]):
            done = subprocess.run(["git", *command], cwd=here.parent, capture_output=True, check=True, timeout=10)
        return done.stdout.decode().strip()
    return None

"""Whether what a folder holds under our names is ours. A job that would replace a file of the user's is refused."""

import contextlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from samestep.errors import UserError
from samestep.report.records import read_json

OF_A_RUN = (
    *("config.yaml", "metrics.jsonl", "result.json", "earlier-result-step*.json", "details.json", "monitor.json"),
    *("report.html", "checkpoints", "fold.json", "val_predictions.jsonl", "digests.jsonl", ".ranks"),
    *("logs/rank*.log", "logs/warnings.json", "profile/rank*.json", ".wandb_id", ".mlflow_id"),
    *("csv/metrics.csv", "csv/hparams.yaml", "tensorboard/hparams.yaml"),
)
OF_A_SWEEP = ("sweep.json", "summary.csv", "means.csv", "out_of_fold.csv", "report.html")
CHECKPOINTS = ("last.ckpt", "previous.ckpt", "best.ckpt")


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

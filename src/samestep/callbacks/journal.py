"""The run's numbers: metrics.jsonl, details.json and the chosen logger. Rank 0 alone writes."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

from lightning import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from samestep import atomic, redact
from samestep.batching.loader import Step, training_data
from samestep.data.extras import preview_of
from samestep.data.samples import Samples
from samestep.distributed.heartbeats import Activity
from samestep.engine.task import Task, output_names
from samestep.report.kept_warnings import keep_warnings
from samestep.report.records import (
    for_json,
    further_sets_in,
    is_of_further_set,
    is_step,
    read_json,
    read_lines,
    without_samples,
)
from samestep.scores.names import numbers


class Journal(Callback):
    def __init__(self, run_dir: Path, activity: Activity) -> None:
        self.run_dir, self.activity = run_dir, activity
        self.path = run_dir / "metrics.jsonl"
        self.samples = self.skipped = 0
        self.earlier_seconds = 0.0  # of training, before this start

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + self.activity.seconds("training")

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.samples else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "skipped": self.skipped, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.samples = state_dict["samples"]
        self.skipped = state_dict["skipped"]
        self.earlier_seconds = state_dict["seconds"]

    def log_settings(self, trainer: Trainer, settings: dict[str, Any]) -> None:
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                with _writing(logger):
                    logger.log_hyperparams(settings)

    def on_fit_start(self, trainer: Trainer, task: Task) -> None:
        """Forget what was written after the checkpoint that this run starts from."""
        if not trainer.is_global_zero:
            return
        step = trainer.global_step
        kept = [line for line in read_lines(self.path) if line["step"] <= step]
        if training_data(trainer).validation_owed:
            kept = [line for line in kept if line["step"] < step or is_step(line)]
        atomic.write_text(self.path, "".join(json.dumps(line) + "\n" for line in kept))
        for logger in trainer.loggers:
            # The CSV logger starts its file anew, and an offline W&B run has lost what a kill cut off.
            logged = 0 if isinstance(logger, CSVLogger) else getattr(logger, "lines_logged", None)
            if logged is not None:
                with _writing(logger):
                    for line in kept[logged:]:
                        logger.log_metrics({key: line[key] for key in line if key != "step"}, line["step"])
                    logger.save()

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, step: Step, *_: Any) -> None:
        self.samples += step.size
        if outputs:
            self.skipped += outputs["skipped"]

    def on_validation_end(self, trainer: Trainer, task: Task) -> None:
        if not trainer.sanity_checking:
            self._write_details(trainer, task)
            if trainer.state.fn == "fit":
                self.write(trainer, numbers(task.scores))

    def on_test_end(self, trainer: Trainer, task: Task) -> None:
        self._write_details(trainer, task)
        _log(trainer, numbers(task.scores))
        self._flush(trainer)

    def on_train_end(self, trainer: Trainer, task: Task) -> None:
        self._flush(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        """What the checkpoint has behind it must reach the disk first."""
        self._flush(trainer)

    def _flush(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero:
            return
        keep_warnings(self.run_dir)
        if self.path.exists():
            with atomic.writing(self.path):
                atomic.sync(self.path)
        for logger in trainer.loggers:
            with _writing(logger):
                logger.save()
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.flush()

    def write(self, trainer: Trainer, values: dict[str, float]) -> None:
        if not trainer.is_global_zero:
            return
        line = {"step": trainer.global_step, "epoch": trainer.current_epoch, **for_json(values)}
        with atomic.writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        unlogged = cast(Task, trainer.lightning_module).logged_values.unlogged
        shown = {name: value for name, value in values.items() if name not in unlogged}
        _log(trainer, {"epoch": trainer.current_epoch, **shown})

    def _write_details(self, trainer: Trainer, task: Task) -> None:
        """The scores that are lists, such as a matrix, which would bury the numbers in result.json."""
        lists = {name: value for name, value in task.scores.items() if isinstance(value, list)}
        if lists and trainer.is_global_zero:
            path = self.run_dir / "details.json"
            names, earlier = output_names(task.card), read_json(path)
            if not task.config["report"].samples:
                earlier, lists = without_samples(earlier), without_samples(lists)
            if "val/samples" in task.scores:  # A resume may have dropped a further set.
                earlier = {name: value for name, value in earlier.items() if not is_of_further_set(name)}
            for split in ("val", "test", *further_sets_in(task.scores)):
                name = f"{split}/mistakes"
                if name in lists:
                    samples = trainer.datamodule.splits[split]  # type: ignore[attr-defined]
                    lists[name] = _mistakes(samples, names or [], lists[name])
            atomic.write_text(path, json.dumps(for_json(earlier | {"labels": names} | lists)))


def _mistakes(samples: Samples, names: list[str], rows: list[list[Any]]) -> list[dict[str, Any]]:
    ascending = sorted(row[-1] for row in rows)  # A table is then read in one pass.
    previews = {index: preview_of(samples, index) for index in ascending}
    mistakes = []
    for confidence, said, true, index in rows:
        name = redact.urls(str(samples.name(index)))
        about = {"id": name, "said": names[said], "true": names[true], "confidence": confidence}
        mistakes.append(about | previews[index])
    return mistakes


def _log(trainer: Trainer, values: dict[str, float]) -> None:
    for logger in trainer.loggers:
        with _writing(logger):
            logger.log_metrics(values, trainer.global_step)


def _writing(logger: Logger) -> AbstractContextManager[None]:
    return atomic.writing(logger.log_dir or f"to {type(logger).__name__}")

"""`samestep verify`: short runs of one config that must agree with each other."""

import math
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from samestep.config.schema import Config
from samestep.distributed import hardware
from samestep.distributed.topology import asked_devices
from samestep.engine.checkpoint import PREVIOUS
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.records import read_lines, step_lines
from samestep.run.job import accumulation
from samestep.run.start import TRAIN, start
from samestep.run.tasks import task_class
from samestep.run.trial_runs import TRIAL, empty_folder, trial_config

TOLERANCE = {"64-true": 1e-9, "32-true": 1e-4, "16-mixed": 1e-2, "bf16-mixed": 5e-2}
MEAN_LOSS = (
    "training_step must return a mean over its samples, or over what `batch_weight` counts. "
    "Noise that `eval()` does not turn off, and a loss that compares samples, also depend on the cut."
)
Lines = dict[int, dict[str, Any]]


class WithoutNoise(Callback):
    """Turns off dropout and batch statistics, after which the step must not depend on the cut."""

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        task.eval()


def main(arguments: list[str], stop: StopRequest) -> int:
    config = trial_config("verify", arguments, "trainer.precision=64-true", "trainer.max_steps=5")
    if config.trainer.max_steps < 2:
        raise UserError("verify needs trainer.max_steps of 2 or more, to resume in between.")
    with tempfile.TemporaryDirectory(prefix="samestep-verify-") as scratch:
        folder = empty_folder("verify", config, scratch)

        def run(name: str, changes: dict[str, Any]) -> Lines:
            settings = _short(config).replace({"run_dir": str(folder / name), **changes})
            code = start(TRAIN, settings, stop, fresh=True, quiet=True)
            if code:
                raise SystemExit(code)
            return {line["step"]: line for line in step_lines(read_lines(folder / name / "metrics.jsonl"))}

        return 0 if _agree(config, folder, run) else 1


def _short(config: Config) -> Config:
    return config.replace(
        {
            **TRIAL,
            "callbacks": {},
            "checkpoint.every_n_steps": config.trainer.max_steps // 2 + config.trainer.max_steps % 2,
            "checkpoint.every_n_minutes": None,
            "trainer.log_every_n_steps": 1,
            "trainer.deterministic": True,
            "trainer.benchmark": False,
        }
    )


def _agree(config: Config, folder: Path, run: Callable[[str, dict[str, Any]], Lines]) -> bool:
    gpus, size = hardware.gpus(config.trainer), config.data.global_batch_size
    ranks = asked_devices(config.trainer) or gpus or 1
    each = max(accumulation(config, ranks), math.ceil(2 / ranks))
    k, tolerance = ranks * each, TOLERANCE[config.trainer.precision]
    own = {"trainer.accumulate_grad_batches": each}
    print(f"{config.trainer.max_steps} steps in {config.trainer.precision}, on {ranks} x {each} (ranks x accumulation)")
    first = run("first", own | {"trainer.enable_checkpointing": True})

    advice = "Draw random numbers from the global generators of torch, NumPy or random, which are seeded."
    if not _report("the same run twice", first, run("again", own), 0, advice):
        return False

    resumed = run("resumed", own | {"ckpt_path": str(folder / "first" / "checkpoints" / PREVIOUS)})
    advice = "Keep what changes during training in a parameter or a buffer, so that checkpoints hold it."
    results = [_report("across a resume", first, resumed, 0, advice)]

    other = 1 if ranks > 1 else next(factor for factor in count(2) if k % factor == 0)
    if 0 < gpus < other:
        print(f"skipped  another layout: it needs {other} GPUs")
    else:
        spread = run("layout", {"trainer.devices": other, "trainer.accumulate_grad_batches": k // other})
        advice = "A micro-batch's loss must not depend on the rank, or on the micro-batch before it."
        results.append(_report(f"on {other} x {k // other}", first, spread, tolerance, advice))

    # Equal micro-batches would hide a mean of means, so the second cut is uneven where the batch allows.
    finer = next((more for more in range(each + 1, each + 8) if size % (ranks * more)), each + 1)
    still = {"callbacks.still._target_": f"{__name__}.{WithoutNoise.__name__}"}
    coarse, fine = (run(f"cut{n}", still | {"trainer.accumulate_grad_batches": n}) for n in (each, finer))
    advice = "Return the summed loss and the count it was summed over, never a mean."
    if task_class(config).brings_loaders:
        advice = MEAN_LOSS
    results.append(_report(f"cut in {k} and in {ranks * finer}, without dropout", coarse, fine, tolerance, advice))
    return all(results)


def _report(what: str, expected: Lines, found: Lines, tolerance: float, advice: str) -> bool:
    for step, line in found.items():
        for key in ("train/loss", "train/grad_norm"):
            ours, theirs = line[key], expected[step][key]  # None after a step that the loss scaler skipped
            if ours != theirs and not math.isclose(ours or 0, theirs or 0, rel_tol=tolerance, abs_tol=tolerance):
                print(f"FAILED   {what}: {key} first differs at step {step}, {theirs} against {ours}. {advice}")
                return False
    print(f"ok       {what}: steps {min(found)} to {max(found)} agree", flush=True)
    return True

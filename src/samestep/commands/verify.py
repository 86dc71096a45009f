"""`samestep verify`: short runs of one config that must agree with each other."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn

from samestep.checkpoint.format import PREVIOUS
from samestep.config.overrides import key_of
from samestep.config.schema import Config
from samestep.distributed.hardware import count_gpus
from samestep.distributed.topology import asked_devices
from samestep.engine.settings import layout_dependent
from samestep.errors import UserError
from samestep.parallel.digest import tensor_digests
from samestep.processes import StopRequest
from samestep.report.records import read_lines, step_lines
from samestep.run.job import accumulation
from samestep.run.launch.start import TRAIN, start
from samestep.run.launch.trial_runs import TRIAL, empty_folder, trial_config
from samestep.run.tasks import wraps_module
from samestep.tools.compare.verdicts import TOLERANCE

DIGESTS = "digests.jsonl"
MEAN_LOSS = (
    "training_step must return a mean over its samples, or over what `batch_weight` counts. "
    "Noise that `eval()` does not turn off, and a loss that compares samples, also depend on how the "
    "global batch is split into micro-batches."
)
Lines = dict[int, dict[str, Any]]


class Digests(Callback):
    """Writes the digest of every weight and buffer after every step."""

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        line = {"step": trainer.global_step, "tensors": dict(tensor_digests(module, module.device))}
        if trainer.is_global_zero:
            with Path(trainer.default_root_dir, DIGESTS).open("a") as file:
                file.write(json.dumps(line) + "\n")


class WithoutNoise(Callback):
    """Turns off dropout and batch statistics, after which the step must not depend on the cut."""

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        task.eval()
        for layer in task.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for one in evaluation mode.
                layer.train().dropout = 0.0


def main(arguments: list[str], stop: StopRequest) -> int:
    config = trial_config("verify", arguments, "trainer.max_steps=5")
    # Where rounding must differ, the comparison is made in float64, unless the command line says otherwise.
    rounded = "64-true"
    if "trainer.precision" in map(key_of, arguments):
        rounded = config.trainer.precision
    if config.trainer.max_steps < 2:
        raise UserError("verify needs trainer.max_steps of 2 or more, to resume in between.")
    with tempfile.TemporaryDirectory(prefix="samestep-verify-") as scratch:
        folder = empty_folder("verify", config, scratch)
        ranks = asked_devices(config.trainer) or count_gpus(config.trainer) or 1
        each = max(accumulation(config, ranks), math.ceil(2 / ranks))
        config = _short(config)

        def run(name: str, changes: dict[str, Any]) -> Lines:
            settings = config.replace({"run_dir": str(folder / name), **changes})
            code = start(TRAIN, settings, stop, fresh=True, quiet=True)
            if code:
                raise SystemExit(code)
            digests = {line["step"]: line for line in read_lines(folder / name / DIGESTS)}
            lines = step_lines(read_lines(folder / name / "metrics.jsonl"))
            return {line["step"]: line | digests.get(line["step"], {}) for line in lines}

        return 0 if _agree(config, (ranks, each), rounded, folder, run) else 1


def _short(config: Config) -> Config:
    return config.replace(
        {
            **TRIAL,
            "callbacks": {"digests": {"_target_": f"{Digests.__module__}.{Digests.__name__}"}},
            "checkpoint.every_n_steps": config.trainer.max_steps // 2 + config.trainer.max_steps % 2,
            "checkpoint.every_n_minutes": None,
            "trainer.log_every_n_steps": 1,
            "trainer.deterministic": config.trainer.deterministic or "auto",
            "trainer.threads": config.trainer.threads or 1,
            "trainer.accumulate_grad_batches": 1,
            "trainer.benchmark": False,
        }
    )


def _agree(
    config: Config, layout: tuple[int, int], rounded: str, folder: Path, run: Callable[[str, dict[str, Any]], Lines]
) -> bool:
    gpus, size = count_gpus(config.trainer), config.data.global_batch_size
    ranks, each = layout
    k = ranks * each
    precision: str = config.trainer.precision
    tolerance = 0.0  # between layouts
    if layout_dependent(config):
        precision, tolerance = rounded, TOLERANCE[rounded]
    own = {"trainer.micro_batches": k, "trainer.precision": precision}
    how = f"in {precision} with trainer.deterministic={config.trainer.deterministic}, on {ranks} x {each}"
    print(f"{config.trainer.max_steps} steps {how} (ranks x accumulation)")
    first = run("first", own | {"trainer.enable_checkpointing": True})

    advice = "Draw random numbers from the global generators of torch, NumPy or random, which are seeded."
    if not _report("the same run twice", first, run("again", own), 0, advice):
        return False

    resumed = run("resumed", own | {"ckpt_path": str(folder / "first" / "checkpoints" / PREVIOUS)})
    advice = "Keep what changes during training in a parameter or a buffer, so that checkpoints hold it."
    results = [_report("across a resume", first, resumed, 0, advice)]

    other = 1
    if ranks == 1:
        other = next(factor for factor in count(2) if k % factor == 0)
    if 0 < gpus < other:
        print(f"skipped  another layout: it needs {other} GPUs")
    else:
        spread = run("layout", own | {"trainer.devices": other})
        advice = "A micro-batch's loss must not depend on the rank, or on the micro-batch before it."
        results.append(_report(f"on {other} x {k // other}", first, spread, tolerance, advice))

    # Equal micro-batches would hide a mean of means, so the second cut is uneven where the batch allows.
    finer = next((more for more in range(each + 1, each + 8) if size % (ranks * more)), each + 1)
    still = {"callbacks": {"still": {"_target_": f"{__name__}.{WithoutNoise.__name__}"}}, "trainer.precision": rounded}
    cuts = [{"trainer.micro_batches": ranks * n} for n in (each, finer)]
    what = f"in {k} and in {ranks * finer} micro-batches, without dropout"
    if config.data.micro_batch_tokens:  # The budget may cut both further, and alike.
        cuts[1]["data.micro_batch_tokens"] = 1
        what = "split by the token budget and into single samples, without dropout"
    coarse, fine = (run(f"cut{n}", still | cut) for n, cut in zip((each, finer), cuts, strict=True))
    advice = "Return the summed loss and the count it was summed over, never a mean."
    if wraps_module(config):
        advice = MEAN_LOSS
    results.append(_report(what, coarse, fine, TOLERANCE[rounded], advice))
    return all(results)


def _report(what: str, expected: Lines, found: Lines, tolerance: float, advice: str) -> bool:
    """Without a `tolerance`, every weight and buffer is compared too."""
    number = next(_differing_numbers(expected, found, tolerance), None)
    tensor = None if tolerance else next(_differing_tensors(expected, found), None)
    if number or tensor:
        print(f"FAILED   {what}: {'; '.join(filter(None, (number, tensor)))}. {advice}")
        return False
    how = f"within {tolerance:g}" if tolerance else "bit for bit"
    print(f"ok       {what}: steps {min(found)} to {max(found)} agree {how}", flush=True)
    return True


def _differing_numbers(expected: Lines, found: Lines, tolerance: float) -> Iterator[str]:
    for step, line in found.items():
        for key in ("train/loss", "train/grad_norm"):
            ours, theirs = line[key], expected[step][key]  # None after a step that the loss scaler skipped
            if ours != theirs and not math.isclose(ours or 0, theirs or 0, rel_tol=tolerance, abs_tol=tolerance):
                yield f"{key} first differs at step {step}, {theirs} against {ours}"


def _differing_tensors(expected: Lines, found: Lines) -> Iterator[str]:
    for step, line in found.items():
        names = [name for name, digest in line["tensors"].items() if digest != expected[step]["tensors"].get(name)]
        if names:
            others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            yield f"the weights first differ after step {step}, in {names[0]}{others}"

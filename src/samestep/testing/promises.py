"""The tests that every task must pass."""

import json
import signal
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pytest
from lightning import Callback, Trainer

from samestep import cli
from samestep.commands.verify import MEAN_LOSS, WithoutNoise
from samestep.config import project
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.config.schema import Config
from samestep.processes import INTERRUPTED, StopRequest
from samestep.run.launch.start import TRAIN, start
from samestep.testing.runs import Run, assert_same_run, distance, fork

TOLERANCE = 1e-9  # in float64, between layouts
SHORT = {"trainer.max_steps": 6, "trainer.precision": "64-true", "trainer.log_every_n_steps": 1, "data.num_workers": 1}
DDP = {"trainer.deterministic": False}  # torch's own all-reduce
Train = Callable[..., Run]


class Fault(Callback):
    """Once `step` steps are done, sends the last rank SIGTERM, or else fails there."""

    def __init__(self, step: int, sigterm: bool) -> None:
        self.step, self.sigterm = step, sigterm

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if (trainer.global_step, trainer.global_rank) == (self.step, trainer.world_size - 1):
            if not self.sigterm:
                raise ValueError("planted")
            signal.raise_signal(signal.SIGTERM)


def _with(callback: type, **arguments: Any) -> dict[str, Any]:
    return {"callbacks.planted": {"_target_": f"{callback.__module__}.{callback.__name__}", **arguments}}


class Promises:
    """Pytest tests that check a project's tasks on real CPU ranks.

    Subclass this as `TestPromises` and set `conf`. Each test then runs for every file in `conf/task`. A task runs with
    its own defaults, so it should give a small data set when `data.root` is not set.

    Attributes:
        conf: The path of the project's `conf` folder.
        metric_tolerance: How far a score may differ between numbers of ranks. The default is 1e-9. Set it to 1e-6 for a
            metric that computes in float32.
    """

    conf: Path
    metric_tolerance = TOLERANCE

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("task", sorted(path.stem for path in self.conf.glob("task/*.yaml")), scope="module")

    @pytest.fixture(scope="module")
    @classmethod
    def small(cls, task: str) -> list[str]:
        """A fixture that returns overrides, such as `["model.width=8"]`, which make `task` small enough to test.

        Override it, with the same two decorators, if a task's defaults are too large.
        """
        return []

    @pytest.fixture(scope="module")
    @classmethod
    def train(cls, task: str, small: list[str]) -> Train:
        project.use_conf(cls.conf)
        uncut = {"data.micro_batch_size": None, "trainer.micro_batches": None, "trainer.deterministic": "auto"}
        config = compose([f"task={task}", *small]).replace(SHORT | uncut | {"logger": {"name": "none"}})
        project.use_conf()

        def run(path: Path, ranks: int, accumulation: int, changes: dict[str, Any] | None = None) -> Run:
            layout = {"trainer.devices": ranks, "trainer.accumulate_grad_batches": accumulation, "run_dir": str(path)}
            settings = check(config.replace(layout | (changes or {})))
            return fork(partial(_train, settings), path, ranks)

        return run

    @pytest.fixture(scope="module")
    @classmethod
    def reference(cls, train: Train, tmp_path_factory: pytest.TempPathFactory) -> Run:
        return train(tmp_path_factory.mktemp("reference"), 1, 4, {"data.num_workers": 0}).ok()

    @pytest.mark.parametrize("ranks", [2, 4])
    def test_same_step_on_any_layout(self, train: Train, reference: Run, ranks: int, tmp_path: Path) -> None:
        """Two and four ranks give the losses and weights of one rank, up to rounding."""
        assert_same_run(train(tmp_path, ranks, 4 // ranks, DDP).ok(), reference, TOLERANCE)

    def test_same_step_on_three_ranks(self, train: Train, tmp_path: Path) -> None:
        """A run that is stopped on three ranks and finished on one matches a run that was never stopped."""
        stopped = train(tmp_path / "spread", 3, 1, DDP | _with(Fault, step=3, sigterm=True))
        assert stopped.code == INTERRUPTED, stopped.output
        spread, alone = (train(tmp_path / name, 1, 3, DDP).ok() for name in ("spread", "alone"))
        assert_same_run(spread, alone, TOLERANCE)

    def test_same_bits_in_the_fixed_order(self, train: Train, reference: Run, tmp_path: Path) -> None:
        """Repeating a run on three ranks gives the same bits."""
        assert reference.result["same_bits"], reference.result["warnings"]
        overrides = (override.split("=") for override in reference.result["repeat"])
        repeat = {name: json.loads(value) for name, value in overrides}
        _assert_same_bits(train(tmp_path, 3, 1, repeat).ok(), reference)

    def test_the_loss_is_a_sum(self, train: Train, reference: Run, tmp_path: Path) -> None:
        """`measure` returns a sum and not a mean, so dividing a batch in another way gives the same gradient."""
        size = reference.checkpoint()["samestep"]["config"]["data"]["global_batch_size"]
        uneven = next(parts for parts in count(3) if size % parts)  # Equal parts would hide a mean of means.
        still = _with(WithoutNoise) | {"trainer.max_steps": 1, "trainer.limit_val_batches": 0}
        still["data.micro_batch_tokens"] = None
        whole, cut = (train(tmp_path / str(parts), 1, parts, still).ok().steps[0] for parts in (1, uneven))
        for name in ("train/loss", "train/grad_norm"):
            assert cut[name] == pytest.approx(whole[name], rel=1e-6), (
                f"{name} is {whole[name]} for one micro-batch and {cut[name]} for {uneven}, without dropout. "
                "`measure` must return the summed loss and the count that it was summed over, never a mean. "
                f"Under task=lightning, {MEAN_LOSS}"
            )

    def test_another_seed_gives_another_run(self, train: Train, reference: Run, tmp_path: Path) -> None:
        """The seed has an effect on the weights."""
        other = train(tmp_path, 1, 4, {"seed": reference.checkpoint()["samestep"]["config"]["seed"] + 1}).ok()
        assert distance(other.weights, reference.weights) > 1e-6, "the seed has no effect"

    def test_exact_metrics_at_any_rank_count(self, reference: Run, tmp_path: Path) -> None:
        """Three ranks give a checkpoint the same validation scores as one."""
        arguments = ["eval", f"ckpt_path={reference.path / 'checkpoints' / 'last.ckpt'}", f"run_dir={tmp_path}"]
        limit = reference.checkpoint()["samestep"]["config"]["trainer"]["limit_val_batches"]
        arguments += ["trainer.devices=3", f"trainer.limit_val_batches={limit}"]
        scored = fork(partial(cli.main, arguments, conf=self.conf), tmp_path, 3).ok().result
        for name, value in reference.result.items():
            if name.startswith("val/") or (name.startswith("val") and name in scored):
                assert scored[name] == pytest.approx(value, abs=self.metric_tolerance), (
                    f"{name} is {scored[name]} on three ranks and {value} on one. If only its last digits differ, "
                    "its metric adds in float32: make that float64, or set metric_tolerance = 1e-6 in your test class."
                )

    def test_exact_resume_on_other_layouts(self, train: Train, reference: Run, tmp_path: Path) -> None:
        """A run that is stopped twice, and each time resumed on another number of ranks, ends with the same bits."""
        for ranks, accumulation, step in [(2, 2, 0), (1, 1, 2)]:
            stopped = train(tmp_path, ranks, accumulation, _with(Fault, step=step, sigterm=True))
            assert stopped.code == INTERRUPTED, stopped.output
        _assert_same_bits(train(tmp_path, 3, 1).ok(), reference)

    def test_a_rank_that_fails_is_named(self, train: Train, tmp_path: Path) -> None:
        """An exception on one rank ends the job, and the last line of output names that rank."""
        run = train(tmp_path, 2, 1, _with(Fault, step=1, sigterm=False))
        assert run.code == 1 and run.result["status"] == "failed", run.output
        assert run.last_line.startswith("error: rank 1 on") and run.last_line.endswith("ValueError: planted"), (
            run.output
        )


def _assert_same_bits(run: Run, reference: Run) -> None:
    assert_same_run(run, reference)
    assert run.result["digest"] == reference.result["digest"], "the digests differ"


def _train(config: Config) -> int:
    return start(TRAIN, config, StopRequest())

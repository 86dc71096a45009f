"""What Lightning calls on a task, handed over to the step, the evaluation and the prediction."""

from typing import Any

from lightning import LightningModule
from lightning.pytorch.trainer.states import RunningStage
from torch import nn

from samestep.batching.loader import MicroBatch, Step
from samestep.engine.ema import EMA
from samestep.engine.origins import Origins
from samestep.engine.predicting import outside_training, predict_micro_batch
from samestep.engine.step import Outcome, Stepper
from samestep.scores.evaluation import Evaluation
from samestep.scores.logs import Logs


class HandOver(LightningModule):
    model: nn.Module  # This and the next two are there once the task is assembled.
    average: EMA | None
    stepper: Stepper
    evaluations: dict[str, Evaluation]  # those under way, by their split

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.average = None
        self.weight_origins = Origins()
        self.logged_values = Logs(self)
        self.scores: dict[str, Any] = {}  # of the latest evaluation

    def configure_model(self) -> None:
        """Lightning's FSDP strategy insists on this hook. The model is built and sharded by now."""

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer.state.stage is RunningStage.TRAINING:
            self.stepper.clock.mark("data")
        return batch

    def training_step(self, step: Step) -> dict[str, Any] | None:
        return self.stepper.take(step)

    def validation_step(self, step: Step, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        def measure(micro: MicroBatch) -> Outcome:
            with outside_training(self, micro):
                return self.stepper.measure(micro, None)

        self.evaluations[step.split].run(step, measure)

    def test_step(self, step: Step, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self.validation_step(step)

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        return predict_micro_batch(self, step.micro_batches[0])

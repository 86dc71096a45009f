"""The keys of the callbacks that save checkpoints and time the step."""

import re
from typing import Annotated, Literal

from samestep.settings import FREE, Count, Number, Settings, Whole, key

LOWER_IS_BETTER = r"loss|error|perplexity|mse|mae|distance|(?<![a-z])(wer|cer|nll|mape|fid)(?![a-z])"


class CheckpointSettings(Settings):
    every_n_steps: Whole | None = key(None, "Save this often, besides after every validation", FREE)
    every_n_minutes: Number | None = key(30, "Save when this long has passed since the last save", FREE)
    background: bool = key(True, "Write while training goes on, from a copy of the state in host memory", FREE)
    trainable_only: bool = key(False, "Leave out the frozen weights, which are read from the base model again", FREE)
    monitor: Annotated[str, "a score such as val/loss"] = key("val/loss", "The score that chooses best.ckpt")
    mode: Literal["auto", "min", "max"] = key("auto", "Which end of it is best. auto: its metric's higher_is_better")

    def likely_mode(self) -> str:
        """`mode`, or for auto what the score's name suggests."""
        if self.mode != "auto":
            return self.mode
        return "min" if re.search(LOWER_IS_BETTER, self.monitor.lower()) else "max"


class MonitorSettings(Settings):
    enabled: bool = key(True, "Measure where each rank's time goes")
    grad_norm_every_n_steps: Count | None = key(25, "How often to measure each rank's own gradient. null: never")

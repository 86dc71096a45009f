"""The keys of the callbacks that save checkpoints and time the step."""

from typing import Annotated, Literal

from samestep.scores.names import higher_is_better
from samestep.settings import FREE, Count, Number, Settings, Whole, key


class CheckpointSettings(Settings):
    every_n_steps: Whole | None = key(None, "Save this often, besides after every validation", FREE)
    every_n_minutes: Number | None = key(30, "Save when this long has passed since the last save", FREE)
    background: bool = key(True, "Write while training goes on, from a copy of the state in host memory", FREE)
    trainable_only: Literal["auto"] | bool = key(
        "auto", "Leave out the base model's frozen weights. auto: with model.lora, and on a resume as before", FREE
    )
    monitor: Annotated[str, "a score such as val/loss"] = key(
        "val/loss", "The score that chooses best.ckpt. The loss breaks ties"
    )
    mode: Literal["auto", "min", "max"] = key("auto", "Which end is best. auto: by its metric or name, or refused")

    def likely_mode(self) -> str:
        """`mode`, or for auto what the score's name suggests."""
        if self.mode != "auto":
            return self.mode
        return "min" if higher_is_better(self.monitor) is False else "max"


class MonitorSettings(Settings):
    enabled: bool = key(True, "Measure where each rank's time goes")
    grad_norm_every_n_steps: Count | None = key(25, "How often to measure each rank's own gradient. null: never")

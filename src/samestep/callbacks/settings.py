"""The keys of the callbacks that save checkpoints and time the step."""

from typing import Annotated, Literal

from samestep.scores.names import higher_is_better
from samestep.settings import FREE, Count, Number, Settings, Whole, key


class CheckpointSettings(Settings):
    every_n_steps: Whole | None = key(None, "Save after this many steps, as well as after every validation", FREE)
    every_n_minutes: Number | None = key(30, "Save when this many minutes have passed since the last save", FREE)
    background: bool = key(True, "Write while training goes on, from a copy of the state in host memory", FREE)
    trainable_only: Literal["auto"] | bool = key(
        "auto",
        "Leave the base model's frozen weights out of checkpoints. auto: do so with model.lora. A "
        "resumed run keeps its choice",
        FREE,
    )
    monitor: Annotated[str, "a score such as val/loss"] = key(
        "val/loss", "The score that chooses the best checkpoint. A tie goes to the lower val/loss"
    )
    mode: Literal["auto", "min", "max"] = key(
        "auto",
        "Whether a lower or a higher score is better. auto: the metric or its name decides, and an "
        "unclear name is an error",
    )

    def likely_mode(self) -> str:
        """`mode`, or for auto what the score's name suggests."""
        if self.mode != "auto":
            return self.mode
        return "min" if higher_is_better(self.monitor) is False else "max"


class MonitorSettings(Settings):
    enabled: bool = key(True, "Measure where each rank's time goes")
    grad_norm_every_n_steps: Count | None = key(
        25, "The steps between two measurements of each rank's own gradient norm. null: never"
    )
